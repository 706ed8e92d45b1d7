"""The types of variables, taken as people type them. A converter's error completes "<name> ..."."""

import ipaddress
import math
import re
import shlex
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any

from pyinfra_cilium.core.addresses import join_endpoint, split_endpoint
from pyinfra_cilium.core.masking import SecretValue
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.yaml_loader import MAX_DEPTH, format_key

_FLAGS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "0"), False
)
# Brackets and quotes belong to a list that was written as text, unless they hold a host's IPv6 address.
_WORD = re.compile(r"""(?:(?<=[/@])\[[\w:.%]+\]|\[[\w:.%]+\](?=:[0-9])|[^\s,\[\]'"])+""")
_ADDRESSES = (ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network)


@dataclass(frozen=True)
class Converter:
    """A type's name in the docs, and the function that checks and converts a value."""

    label: str
    convert: Callable[[Any], Any]


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip() in ("", "null", "None", "~"))


def to_plain_data(value: Any, depth: int = 0) -> Any:
    """A copy of Python data that JSON can hold."""
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {format_key(to_plain_data(key)): to_plain_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_data(item, depth + 1) for item in value]
    if isinstance(value, (PurePath, *_ADDRESSES)):
        return str(value)
    if isinstance(value, str) and (surrogate := re.search(r"[\ud800-\udfff]", value)):
        raise ValueError(f"contains the surrogate U+{ord(surrogate[0]):X}, which is not valid Unicode text")
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(f"holds a {type(value).__name__} that JSON cannot express; use text, lists and maps")


def _is_visible_line(line: str) -> bool:
    """Joiners and wide spaces belong to emoji and to many scripts. After ASCII they are paste errors."""
    return line.isprintable() or all(
        character.isprintable()
        or (category := unicodedata.category(character)) in ("Cn", "Co")
        or (category in ("Cf", "Zs") and not previous.isascii())
        for previous, character in zip(f" {line}", line, strict=False)
    )


def parse_text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float, PurePath, *_ADDRESSES)):
        raise ValueError("must be text")
    if not _is_visible_line(stripped := str(value).strip()):
        raise ValueError("must be one line of text, without invisible characters")
    return stripped


def parse_secret(value: Any) -> SecretValue:
    if isinstance(value, SecretValue):
        return value
    if not isinstance(value, str):
        # YAML reads 0123 as 83 and 1.50 as 1.5: the digits as typed are lost.
        raise ValueError("must be text; put it in quotes")
    return SecretValue(value)


def allow_false(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a setting whose removal must be asked for, since an unset one may be a slip."""
    return lambda value: False if value is False else convert(value)


def parse_flag(value: Any) -> bool:
    if (found := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError("must be true or false")
    return found


def build_integer_parser(least: int = 0, most: int = 2**32 - 1) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        digits = re.fullmatch(r"([0-9]{1,20})(\.0)?", str(value).strip())
        if not digits or not least <= int(digits[1]) <= most:
            raise ValueError(f"must be a whole number from {least} to {most}")
        return int(digits[1])

    return convert


def parse_ratio(value: Any) -> float:
    if not re.fullmatch(r"0|1|1\.0+|0?\.[0-9]+|[1-9](\.[0-9]+)?e-[0-9]+", str(value).strip()):
        raise ValueError("must be a number from 0 to 1, such as 0.0025")
    return float(value)


def parse_seconds(value: Any) -> float:
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smh]?)", str(value).strip())
    if not found:
        raise ValueError('must be seconds, or a time such as "90s" or "10m"')
    return float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1)


def parse_version(value: Any) -> str:
    if isinstance(value, float):
        raise ValueError(
            "arrived as a number, in which 1.20 and 1.2 are the same; write all three parts, as in 1.20.0"
        )
    found = re.fullmatch(
        r"[vV]?([0-9]+\.[0-9]+\.[0-9]+(-(pre|rc|dev|alpha|beta)(\.?[0-9]+)?)?)", parse_text(value)
    )
    if not found:
        raise ValueError("must be a version in three parts, such as 1.19.5")
    return found[1]


def build_pattern_parser(pattern: str, wanted: str) -> Callable[[Any], str]:
    """Text of a fixed form. The pattern's first group is the result."""

    def convert(value: Any) -> str:
        if not (found := re.fullmatch(pattern, parse_text(value))):
            raise ValueError(f"must be {wanted}")
        return found[1]

    return convert


def parse_sha256(value: Any) -> str:
    return build_pattern_parser(r"(?:sha256:)?([0-9a-fA-F]{64})", "a SHA-256 digest: 64 hex digits")(
        value
    ).lower()


def build_choice_parser(*options: str, **synonyms: str) -> Converter:
    spellings = {option.lower(): option for option in options} | synonyms

    def convert(value: Any) -> str:
        if (found := spellings.get(str(value).strip().lower())) is None:
            raise ValueError(f"must be {', '.join(options[:-1])} or {options[-1]}")
        return found

    return Converter(", ".join(f"`{option}`" for option in options), convert)


def parse_words(value: Any) -> list[str]:
    """A list of names, or one text with commas or spaces between them."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple) or value == {}:
        return [parse_text(item) for item in value]
    if not isinstance(value, (str, *_ADDRESSES)):
        raise ValueError("must be a list of text")
    return _WORD.findall(str(value))


def parse_argument_list(value: Any) -> list[str]:
    """A list of arguments, or one text that is split as a shell would."""
    if not isinstance(value, str):
        return parse_words(value)
    try:
        return shlex.split(value)
    except ValueError:
        raise ValueError("has a quote that is never closed") from None


def build_cidrs_parser(family: int | None = None) -> Callable[[Any], list[str]]:
    def convert(value: Any) -> list[str]:
        ranges = parse_words(value)
        try:
            # Host bits pass, as they do in Kubernetes and Cilium.
            families = {ipaddress.ip_network(cidr, strict=False).version for cidr in ranges}
        except ValueError:
            families = set()
        if not families or not all("/" in cidr for cidr in ranges) or (family and families != {family}):
            example = "fd00:10:244::/104" if family == 6 else "10.244.0.0/16"
            raise ValueError(f"must be an {f'IPv{family}' if family else 'address'} range, such as {example}")
        return ranges

    return convert


def build_cidr_parser(family: int) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        first, *more = build_cidrs_parser(family)(value)
        if more:
            raise ValueError("must be a single range")
        return first

    return convert


def parse_endpoint(value: Any) -> str:
    try:
        return join_endpoint(*split_endpoint(parse_text(value)))
    except ValueError:
        raise ValueError("must be a host, host:port or URL, such as 192.0.2.10:6443") from None


def parse_mapping(value: Any) -> Json:
    if not isinstance(value, Mapping) and value != []:
        raise ValueError("must be a map of keys to values")
    return dict(to_plain_data(value))


def parse_maps(value: Any) -> list[Json]:
    if not isinstance(value, list | tuple) and value != {}:
        hint = "; put the one item in [ ]" if isinstance(value, Mapping) else ""
        raise ValueError(f"must be a list{hint}")
    for position, item in enumerate(value, 1):
        if not isinstance(item, Mapping):
            raise ValueError(f"must be a list of maps, and item {position} is not a map")
    return list(to_plain_data(value))


def parse_list(value: Any) -> list[Any]:
    """One item stands for a list of one."""
    return list(to_plain_data(value if isinstance(value, list | tuple) else [value]))


FLAG = Converter("boolean", parse_flag)
TEXT = Converter("text", parse_text)
COUNT = Converter("number", build_integer_parser())
SECONDS = Converter("seconds", parse_seconds)
MAP = Converter("map", parse_mapping)
URL = Converter("URL", build_pattern_parser(r"(\w+://\S+?)/*", "a URL, such as https://example.com/files"))

Flag = Annotated[bool | None, FLAG]
Switch = Annotated[bool, FLAG]
Text = Annotated[str | None, TEXT]
Secret = Annotated[SecretValue | None, Converter("secret", parse_secret)]
Count = Annotated[int | None, COUNT]
Port = Annotated[int | None, Converter("port", build_integer_parser(1, 65535))]
Version = Annotated[str | None, Converter("version", parse_version)]
Sha256 = Annotated[str | None, Converter("digest", parse_sha256)]
Url = Annotated[str | None, URL]
Words = Annotated[list[str] | None, Converter("list", parse_words)]
Arguments = Annotated[list[str] | None, Converter("list", parse_argument_list)]
Cidr4 = Annotated[str | None, Converter("IPv4 range", build_cidr_parser(4))]
Cidr6 = Annotated[str | None, Converter("IPv6 range", build_cidr_parser(6))]
Map = Annotated[Json | None, MAP]
Maps = Annotated[list[Json] | None, Converter("list of maps", parse_maps)]
