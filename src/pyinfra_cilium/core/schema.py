"""Hold what a person typed to a shape: take it as it was meant, or say where it is wrong.

A shape is a dict of fields, a list of one shape, a range of integers, a tuple of words, `Labels`,
`Constrained`, or a function that returns the clean value or raises ValueError.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from pyinfra_cilium.core.converters import build_integer_parser
from pyinfra_cilium.core.findings import Finding, build_invalid
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.spelling import find_closest


@dataclass(frozen=True)
class Field:
    """A field that is required, or that only some minors have."""

    shape: Any
    required: bool = False
    since: tuple[int, int] = (0, 0)
    # The last minor that has it. Later ones drop it if it holds `harmless`, and refuse it otherwise.
    until: tuple[int, int] | None = None
    harmless: Any = None


@dataclass(frozen=True)
class Labels:
    """A map with keys of the user's choice."""

    key: Any
    value: Any


@dataclass(frozen=True)
class Constrained:
    """A shape with a rule across its parts. `fault` says what is wrong with a clean value, if anything."""

    shape: Any
    fault: Callable[[Any], str]


def require_field(shape: Any) -> Field:
    return Field(shape, required=True)


def parse_string(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int):
        raise ValueError("must be text; put it in quotes")
    return str(value)


@dataclass(frozen=True)
class Pattern:
    regex: str
    expected: str

    def fits(self, value: Any) -> bool:
        return isinstance(value, str | int) and bool(re.fullmatch(self.regex, str(value)))

    def __call__(self, value: Any) -> str:
        if not self.fits(clean := parse_string(value)):
            raise ValueError(f"must be {self.expected}")
        return clean


def _suggest_field(word: str, choices: Collection[str]) -> str:
    meant = find_closest(word, choices)
    return f'did you mean "{meant}"?' if meant else f"choose from {', '.join(choices)}"


class FieldReader:
    """Reads values, and collects what is wrong with them."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def refuse(self, path: str, why: str, id: str = "invalid-field") -> None:
        self.findings.append(build_invalid(id, f"{path}: {why}"))

    def read(self, value: Any, shape: Any, path: str) -> Any:
        """The clean value, or None if any part of it is wrong."""
        before = len(self.findings)
        clean = self._read_value(value, shape, path)
        return clean if len(self.findings) == before else None

    def _read_value(self, value: Any, shape: Any, path: str) -> Any:
        if isinstance(shape, Constrained):
            if (clean := self.read(value, shape.shape, path)) is not None and (fault := shape.fault(clean)):
                self.refuse(path, fault)
            return clean
        if isinstance(shape, list):
            return self._read_list(value, shape[0], path)
        if isinstance(shape, (dict, Labels)):
            if not isinstance(value, dict):
                return self.refuse(path, f"must be a map, not {type(value).__name__}")
            if isinstance(shape, dict):
                return self._read_fields(value, shape, path)
            return {
                self._read_value(key, shape.key, path): self._read_value(
                    "" if item is None else item, shape.value, f"{path}.{key}"
                )
                for key, item in value.items()
            }
        try:
            return _read_scalar(value, shape)
        except ValueError as error:
            shown = repr(value)[:80] if isinstance(value, str | int | float) else f"a {type(value).__name__}"
            return self.refuse(path, f"{'an empty entry' if value is None else shown} {error}")

    def _read_list(self, value: Any, shape: Any, path: str) -> list[Any]:
        if isinstance(value, str) and not isinstance(shape, dict | Constrained):
            value = [value]
        if not isinstance(value, list | tuple):
            self.refuse(path, f"must be a list, not {type(value).__name__}")
            return []
        items, names = [], set()
        for index, item in enumerate(value):
            items.append(clean := self._read_value(item, shape, f"{path}[{get_item_label(item, index)}]"))
            if isinstance(clean, dict) and (name := clean.get("name")):
                if name in names:
                    self.refuse(path, f'two entries are named "{name}"; rename one', "duplicate-name")
                names.add(name)
        return items

    def _read_fields(self, value: Json, shape: Json, path: str) -> Json:
        clean = {}
        for key, item in value.items():
            field, where = shape.get(key), f"{path}.{key}"
            if field is None and self.takes_unknown_fields(path):
                clean[key] = item
            elif field is None:
                self.refuse(where, f"unknown field; {_build_advice(str(key), shape)}", "unknown-field")
            elif item is not None and not isinstance(field, Field):
                clean[key] = self._read_value(item, field, where)
            elif item is not None and self.takes(field, item, where):
                clean[key] = self._read_value(item, field.shape, where)
        for key, field in shape.items():
            if isinstance(field, Field) and field.required and value.get(key) in (None, "", [], ()):
                self.refuse(f"{path}.{key}", "is required and may not be empty")
        return clean

    def takes_unknown_fields(self, path: str) -> bool:
        return False

    def takes(self, field: Field, item: Any, path: str) -> bool:
        """A reader for one version of an API leaves out, or refuses, the fields of other versions."""
        return True


def get_item_label(item: Any, index: int) -> str:
    """How a path names an entry of a list."""
    name = item.get("name") if isinstance(item, dict) else None
    return name[:80] if isinstance(name, str) and name else str(index)


def _read_scalar(value: Any, shape: Any) -> Any:
    if isinstance(shape, range):
        return build_integer_parser(shape.start, shape.stop - 1)(value)
    if isinstance(shape, tuple):
        if value not in shape:
            raise ValueError(f"is not allowed; {_suggest_field(str(value), shape)}")
        return value
    return shape(value)


def _build_advice(key: str, shape: Json) -> str:
    for parent, field in shape.items():
        below = field.shape if isinstance(field, Field) else field
        if isinstance(below, dict) and key in below:
            return f'it belongs under "{parent}"'
    return _suggest_field(key, shape)
