"""Names that no model reads: keywords of a deploy, and misspelt variables."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid, build_notice
from pyinfra_cilium.core.masking import HIDDEN
from pyinfra_cilium.core.model import Model
from pyinfra_cilium.core.spelling import find_closest, is_typo


def _find_closest_setting(name: str, known: Collection[str], prefix: str) -> str | None:
    def sorted_words(setting: str) -> str:
        """This makes hubble_enabled close to enable_hubble."""
        words = re.split(r"[_\W]+", setting.lower().removeprefix(prefix))
        return " ".join(sorted(word.removesuffix("d") for word in words))

    return find_closest(name, known, key=sorted_words)


def check_unknown_names(
    unknown: Iterable[str],
    known: Collection[str],
    present: Collection[str],
    prefix: str,
    other_hint: Callable[[str], str] = lambda name: "",
) -> Iterator[Finding]:
    """A slip of a name that is not set is refused. Anything else may be the user's own helper."""
    for name in unknown:
        meant = _find_closest_setting(name, known, prefix)
        if meant and meant not in present and is_typo(name, meant):
            yield Finding("misspelt-setting", f"{name} is not a setting; write {meant}")
        else:
            hint = f"; the closest setting is {meant}" if meant else other_hint(name)
            yield build_notice("unknown-setting", f"{name} is not a setting and is ignored{hint}")


def convert_keywords(
    keywords: Mapping[str, Any], *models: type[Model], also: Collection[str] = ()
) -> dict[str, Any]:
    """Keywords as host data. A keyword is an attribute, or a variable's name with or without its prefix."""
    prefix = models[0].prefix
    known = [*also, *(name for model in models for name in model.by_name)]
    spellings = {name.removeprefix(prefix): name for name in known} | {name: name for name in known}
    spellings |= {attribute: v.name for model in models for attribute, v in model.by_attribute.items()}
    data: dict[str, Any] = {}
    problems = []
    for keyword, value in keywords.items():
        if keyword not in spellings:
            meant = _find_closest_setting(keyword, spellings, prefix)
            hint = f"; did you mean {meant.removeprefix(prefix)}?" if meant else ""
            problems.append(build_invalid("unknown-setting", f"the keyword {keyword} is not a setting{hint}"))
        elif data.setdefault(spellings[keyword], value) != value:
            problems.append(
                build_invalid("conflict", f"two keywords give {spellings[keyword]}; keep one of them")
            )
    if problems:
        raise PreflightError(*problems)
    return data


def override_data(
    data: Mapping[str, Any], winners: Mapping[str, Any], *models: type[Model]
) -> dict[str, Any]:
    """`data` with `winners` in place of the same settings, whichever of their names it uses."""
    winners = {name: value for name, value in winners.items() if value is not None}
    beaten = {
        name
        for model in models
        for winner in winners
        if (variable := model.by_name.get(winner)) and winner in variable.names
        for name in variable.names
    }
    return {name: value for name, value in data.items() if name not in beaten} | winners


def build_placeholder_error(where: str) -> Finding:
    return build_invalid(
        "placeholder", f"{where} holds {HIDDEN}, which stands for a secret; write the real value"
    )
