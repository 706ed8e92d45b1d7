"""`cilium_install_extra_flags` as settings. No flag is ever passed on to the CLI."""

import re
from collections.abc import Iterator
from typing import Any

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.arguments import parse_arguments
from pyinfra_cilium.core.converters import to_plain_data
from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import Json

# In the order in which Helm applies them.
_SETTERS = ("--set", "--set-string", "--set-file")
_INSTEAD = {
    "--version": "set cilium_version",
    "--values": "list the file in cilium_values_files",
    "-f": "list the file in cilium_values_files",
    "--chart-directory": "set cilium_chart",
    "--kubeconfig": "set cilium_kubeconfig",
    "--context": "set cilium_context",
    "--wait": "remove it: every run waits",
    "--wait-duration": "set cilium_timeout",
    "--restart": "remove it: it deletes pods even in a dry run, and changed pods are rolled anyway",
}
_ASSIGNMENT = r"((?:\\.|[^\\=,])+)=(?:\{((?:\\.|[^\\}])*)\}|((?:\\.|[^\\,])*))(?:,|\Z)"


def _build_error(message: str) -> Finding:
    return build_invalid("extra-flags", f"cilium_install_extra_flags: {message}")


def _unescape_text(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _parse_typed_value(flag: str, key: str, text: str) -> Any:
    if flag == "--set-file":
        return yaml_loader.decode_text(yaml_loader.read_file(text), text)
    words = {"true": True, "false": False, "null": None}
    # As text, "false" would switch the feature on.
    if text.lower() in words and (flag == "--set" or key.endswith(".enabled")):
        return words[text.lower()]
    return int(text) if flag == "--set" and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def _parse_assignments(flag: str, text: str) -> Iterator[tuple[str, Any]]:
    position = 0
    while position < len(text):
        if not (found := re.compile(_ASSIGNMENT, re.DOTALL).match(text, position)):
            raise PreflightError(
                _build_error(rf"{flag} takes key=value pairs; write a comma in a value as '\,'")
            )
        key, items, value = found.groups()
        if items is None:
            yield key, _parse_typed_value(flag, key, _unescape_text(value))
        else:
            yield (
                key,
                [
                    _parse_typed_value(flag, key, _unescape_text(item))
                    for item in re.findall(r"(?:\\.|[^\\,])+", items)
                ],
            )
        position = found.end()


def _assign(values: Json, key: str, value: Any) -> None:
    parts = re.findall(r"\[([0-9]{1,6})\]|((?:\\.|[^\\.\[])+)", key)
    steps = [int(index) if index else _unescape_text(name) for index, name in parts]
    if not 0 < len(steps) <= yaml_loader.MAX_DEPTH or isinstance(steps[0], int):
        raise PreflightError(_build_error(f"{key:.80} is not a Helm key"))
    holder: Any = values
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if isinstance(step, str):
            holder.setdefault(step, None)
        elif step > len(holder):
            raise PreflightError(
                _build_error(f"{key} leaves a gap; write the whole list in cilium_extra_values")
            )
        elif step == len(holder):
            holder.append(None)
        if following is None:
            holder[step] = value
        elif not isinstance(holder[step], container := list if isinstance(following, int) else dict):
            holder[step] = container()
        holder = holder[step]


def read_flags(words: list[str], extra_values: Json) -> tuple[str | None, Json, list[Finding]]:
    """The repository that the flags name, and `extra_values` with their assignments on top."""
    taken: dict[str, list[str]] = {flag: [] for flag in ("--repository", *_SETTERS)}
    findings = []
    for flag, argument, _ in parse_arguments(words):
        flag = flag.replace("--helm-set", "--set")
        if not flag:
            findings.append(_build_error("a word follows no flag; put quotes around a value with spaces"))
        elif flag not in taken:
            advice = _INSTEAD.get(flag, "only --repository, --set, --set-string and --set-file are")
            findings.append(_build_error(f"{flag} is not taken; {advice}"))
        elif not argument:
            findings.append(_build_error(f"{flag} needs a value"))
        else:
            taken[flag].append(argument)
    values = to_plain_data(extra_values)
    for flag in _SETTERS:
        for argument in taken[flag]:
            try:
                for key, value in _parse_assignments(flag, argument):
                    _assign(values, key, value)
            except PreflightError as refusal:
                findings += refusal.problems
    return next(reversed(taken["--repository"]), None), values, findings
