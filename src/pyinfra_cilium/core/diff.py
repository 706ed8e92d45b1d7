"""The lines of a plan."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyinfra_cilium.core.findings import format_truncated_list
from pyinfra_cilium.core.masking import HIDDEN, mask_secrets

_LONGEST_VALUE = 100
_WIDEST_SUBJECT = 44
_POD_TEMPLATE = re.compile(r"^spec\.template\.(spec|metadata)\.")
_SHA256 = re.compile(r"\b([0-9a-f]{10})[0-9a-f]{54}\b")


@dataclass(frozen=True)
class PlanEntry:
    # One of + ~ -
    sign: str
    subject: str
    summary: str = ""
    # Field by field, for --diff.
    fields: tuple[str, ...] = ()


def format_table(lines: Iterable[PlanEntry], *, detailed: bool) -> list[str]:
    rows = [
        (line.sign, line.subject, text)
        for line in lines
        for text in (line.fields if detailed and line.fields else [line.summary])
    ]
    width = min(_WIDEST_SUBJECT, max((len(subject) for _, subject, _ in rows), default=0))
    return [f"  {sign} {subject:<{width}}  {text}".rstrip() for sign, subject, text in rows]


def summarize_fields(changes: Iterable[str]) -> str:
    """The last name in the path of each line of `fields`."""
    return format_truncated_list(
        dict.fromkeys(change.partition(": ")[0].rpartition("].")[2] for change in changes), 3
    )


def diff_fields(old: Any, new: Any, *, hide: bool = False) -> Iterator[str]:
    """`path: old → new` for each difference, or `path: new` for each field where there is no `old` at all."""
    for path, name, *pair in _list_differences(old, new, "", ""):
        before, after = (_format_value(value, name, hide) for value in pair)
        # Two long values are shown from just before their first difference.
        same = next((at for at, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(before))
        start = max(0, same - 20) if max(len(before), len(after)) > _LONGEST_VALUE else 0
        change = _truncate_text(after, start)
        if old is not None:
            change = f"{_truncate_text(before, start)} → {change}"
        yield f"{_POD_TEMPLATE.sub('', path)}: {change}"


def _list_differences(old: Any, new: Any, path: str, name: str) -> Iterator[tuple[str, str, Any, Any]]:
    """Path, name, old and new value. List items are matched by their `name` where they have one."""
    if old == new:
        return
    old_parts, new_parts = _split_children(old), _split_children(new)
    whole_item = path.endswith("]") and None in (old, new) and len(str(old or new)) < _LONGEST_VALUE
    if old_parts is None or new_parts is None or whole_item:
        yield path, name, old, new
        return
    if isinstance(old, list):
        orders = [
            [key[1:-1] for key in a if key in b] for a, b in ((old_parts, new_parts), (new_parts, old_parts))
        ]
        yield from _list_differences(orders[0], orders[1], f"{path} order", "")
    variable = str((new_parts or old_parts).get(".name", name))
    for key in old_parts | new_parts:
        inner = variable if key == ".value" else key.removeprefix(".")
        below = path + key if path else key.removeprefix(".")
        before, after = old_parts.get(key), new_parts.get(key)
        # An empty map may mean something by being there, as an empty selector selects everything.
        if {} in (before, after) and None in (before, after) and not below.startswith("metadata."):
            yield below, inner, before, after
        else:
            yield from _list_differences(before, after, below, inner)


def _split_children(value: Any) -> dict[str, Any] | None:
    if value is None or isinstance(value, dict):
        return {f".{key}": item for key, item in (value or {}).items()}
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        names = [item.get("name") for item in value]
        keys = names if all(names) and len(set(map(str, names))) == len(names) else range(len(value))
        return {f"[{key}]": item for key, item in zip(keys, value, strict=True)}
    return None


def _format_value(value: Any, name: str, hide: bool) -> str:
    if value is None:
        return "(unset)"
    shown = HIDDEN if hide else mask_secrets(value, name)
    plain = isinstance(shown, str) and shown.isprintable() and shown
    return _SHA256.sub(r"\1…", plain or _format_json(shown))


def _format_json(value: Any) -> str:
    """Only characters that are not printable are escaped."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return "".join(
        character if character.isprintable() else json.dumps(character)[1:-1] for character in text
    )


def _truncate_text(text: str, start: int) -> str:
    end = start + _LONGEST_VALUE
    before = "…" if start else ""
    after = "…" if len(text) > end else ""
    return before + text[start:end] + after
