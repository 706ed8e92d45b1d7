"""The one place that reads YAML. Files may hold secrets, so errors give a line and never its text."""

import json
import math
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml import MappingNode, Node, ScalarNode
from yaml._yaml import CParser
from yaml.composer import Composer
from yaml.resolver import Resolver

from pyinfra_cilium.core.findings import PreflightError, build_invalid

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 100
# How many values the aliases of one file may repeat.
MAX_REPEATED_VALUES = 1_000_000

_CORE = "tag:yaml.org,2002:"
_KNOWN_TAGS = ("str", "null", "bool", "int", "float", "map", "seq", "timestamp", "binary", "merge", "value")
_NBSP = "\u00a0"
_HINTS = {
    "\t": "indent with spaces, not tabs",
    _NBSP: "replace the non-breaking space with a plain one",
    "```": "remove the Markdown fence",
}
_SCALARS = yaml.constructor.SafeConstructor()
# JSON allows these unescaped, and YAML 1.1 rejects them or reads them as line breaks.
_YAML_UNSAFE = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD](?=[89a-fA-F])")
_ESCAPE = re.compile(r"(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|\\.")


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that is an error only if it is used."""

    reason: str

    def to_json(self) -> str:
        """How `pyinfra debug-inventory` shows it."""
        return f"(not resolved: {self.reason})"


class Literal(str):
    """Text that Ansible's `!unsafe` marks as no template."""


def parse_trusted(text: str) -> list[Any]:
    """The documents of a stream that a program wrote, such as a Helm manifest."""
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document is not None]


def dump_json(data: Any) -> bytes:
    """Encode `data` as JSON that a YAML parser reads unchanged, as Helm and server-side apply require.

    `json.dumps` escapes a character above U+FFFF as a surrogate pair, which YAML rejects.
    """
    text = json.dumps(data, ensure_ascii=False)
    return _YAML_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def _join_surrogate_pairs(text: str) -> str:
    """Replace JSON's surrogate pairs by their characters, in double-quoted scalars only."""
    if not _SURROGATE_ESCAPE.search(text):
        return text
    parts, position = [], 0
    # The scanner rejects surrogates too, so it gets other escapes of the same length.
    for token in yaml.scan(_SURROGATE_ESCAPE.sub(r"\\u0", text), yaml.CSafeLoader):
        if isinstance(token, yaml.ScalarToken) and token.style == '"':
            assert token.start_mark and token.end_mark
            start, end = token.start_mark.index, token.end_mark.index
            scalar = _ESCAPE.sub(lambda m: json.loads(f'"{m[1]}"') if m[1] else m[0], text[start:end])
            parts += [text[position:start], scalar]
            position = end
    return "".join([*parts, text[position:]])


def format_key(key: Any) -> str:
    """A map's key as JSON has it."""
    return key if isinstance(key, str) else json.dumps(key)


def _build_error(source: object, problem: str) -> PreflightError:
    return PreflightError(build_invalid("file", f"{source}: {problem}"))


class _Size(NamedTuple):
    """What a node stands for once its aliases are written out."""

    values: int
    characters: int
    depth: int


class _Loader(Composer, CParser, Resolver):
    """PyYAML's own composer on its fast parser, with limits, and with JSON data as the result."""

    def __init__(self, text: str, source: str, ansible: bool) -> None:
        CParser.__init__(self, text)
        Composer.__init__(self)
        Resolver.__init__(self)
        self._source, self._ansible = source, ansible
        self._depth = 0
        self._sizes: dict[Node, _Size] = {}
        self._repeated_values = self._repeated_characters = 0

    def documents(self) -> list[Any]:
        found = []
        while self.check_node():
            found.append(self._construct_data(self.get_node()))
        return [document for document in found if document is not None]

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stops at a limit before the rest of the file is paid for."""
        event: Any = self.peek_event()
        depth = self._depth + self._count_alias(event) if isinstance(event, yaml.AliasEvent) else self._depth
        if depth > MAX_DEPTH:
            raise self._build_error(event, f"nested more than {MAX_DEPTH} levels deep")
        if not isinstance(event, yaml.AliasEvent):
            # YAML lets a later anchor take the name of an earlier one, and PyYAML does not.
            self.anchors.pop(event.anchor, None)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_alias(self, alias: Any) -> int:
        """Adds what an alias repeats to the totals, and returns how deep that goes."""
        node = self.anchors.get(alias.anchor)
        if node is None or node.end_mark is None:
            raise self._build_error(
                alias, "an alias has no finished anchor; put quotes around text that starts with *"
            )
        size = self._get_size(node)
        self._repeated_values += size.values
        self._repeated_characters += size.characters
        if self._repeated_values > MAX_REPEATED_VALUES or self._repeated_characters > MAX_BYTES:
            raise self._build_error(alias, "aliases repeat more than a million values or 16 MiB of text")
        return size.depth

    def _get_size(self, node: Node) -> _Size:
        if isinstance(node, ScalarNode):
            return _Size(1, len(node.value), 0)
        if node not in self._sizes:
            children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
            sizes = [self._get_size(child) for child in children]
            self._sizes[node] = _Size(
                1 + sum(size.values for size in sizes),
                sum(size.characters for size in sizes),
                1 + max((size.depth for size in sizes), default=0),
            )
        return self._sizes[node]

    def _build_error(self, place: Any, problem: str) -> PreflightError:
        return _build_error(f"{self._source}, line {place.start_mark.line + 1}", problem)

    def _build_unreadable(self, node: Node, problem: str) -> Unreadable:
        refusal = self._build_error(node, problem)
        if not self._ansible:
            raise refusal
        return Unreadable(refusal.problems[0].message)

    def _construct_data(self, node: Any) -> Any:
        tag = node.tag.removeprefix(_CORE)
        if tag == "!vault":
            return self._build_unreadable(
                node, "is encrypted by Ansible Vault, which only load_inventory can open"
            )
        if tag == "!unsafe" and self._ansible and isinstance(node, ScalarNode):
            return Literal(node.value)
        if tag not in _KNOWN_TAGS:
            return self._build_unreadable(node, "has a YAML tag; put quotes around text that starts with !")
        if isinstance(node, MappingNode):
            return self._construct_mapping(node)
        if isinstance(node, ScalarNode):
            return self._construct_scalar(node, tag)
        return [self._construct_data(item) for item in node.value]

    def _construct_scalar(self, node: ScalarNode, tag: str) -> Any:
        # Dates stay text, as in JSON. So does 65000:10, a BGP community and not a number in base 60.
        if tag not in ("null", "bool", "int", "float") or ":" in node.value:
            return node.value
        try:
            value = getattr(_SCALARS, f"construct_yaml_{tag}")(node)
        except (ValueError, LookupError):
            return self._build_unreadable(node, f"is not a valid {tag}; put it in quotes")
        return node.value if isinstance(value, float) and not math.isfinite(value) else value

    def _construct_mapping(self, node: MappingNode) -> Any:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key, value = self._construct_data(key_node), self._construct_data(value_node)
            if isinstance(key, dict | list | Unreadable):
                return self._build_unreadable(key_node, 'a key is not text; put quotes around "{{ ... }}"')
            if isinstance(key, str) and key.startswith(_NBSP):
                # This is pasted indentation, which would silently move the key to another level.
                raise self._build_error(key_node, _HINTS[_NBSP])
            if key_node.tag == f"{_CORE}merge":
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        raise self._build_error(key_node, "<< merges only maps")
                    inherited = part | inherited
                continue
            key = format_key(key)
            if key in own and own[key] != value:
                problem = f"repeats the key of line {lines[key]} with another value; keep one"
                value = self._build_unreadable(key_node, problem)
            own[key], lines[key] = value, key_node.start_mark.line + 1
        return inherited | own


def decode_text(content: str | bytes, source: str) -> str:
    """The text of a file in UTF-8 or UTF-16, with or without a byte order mark."""
    if len(content) > MAX_BYTES:
        raise _build_error(source, f"is larger than {MAX_BYTES >> 20} MiB")
    if isinstance(content, str):
        return content.removeprefix("\ufeff")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _build_error(f"{source}, line {line}", "is not UTF-8; save the file as UTF-8") from None


def parse_documents(content: str | bytes, source: str, *, ansible: bool = False) -> list[Any]:
    """The documents of a stream that a person wrote, as JSON data. `source` names it in errors.

    With `ansible`, where most values are not ours to judge, a doubtful one becomes `Unreadable`.
    """
    text = decode_text(content, source)
    try:
        return _Loader(_join_surrogate_pairs(text), source, ansible).documents()
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        # The parser often notices a fault one line late.
        near = "".join(text.splitlines()[max(number - 1, 0) : number + 1])
        hint = "".join(f"; {advice}" for sign, advice in _HINTS.items() if sign in near)
        raise _build_error(
            f"{source}, line {number + 1}", f"is not valid YAML: {error.problem}{hint}"
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise _build_error(source, "holds control characters, so it is not a YAML file") from None


def read_file(path: str | Path, limit: int = MAX_BYTES) -> bytes:
    """A file that the inventory names, on the control machine."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(limit + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise _build_error(path, getattr(error, "strerror", None) or "is not a usable path") from None
    if len(content) > limit:
        raise _build_error(path, f"is larger than {limit >> 20} MiB")
    return content
