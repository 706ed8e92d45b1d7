"""The keys that each chart reads, from the table that `make update-versions` generates.

In the table, `charts` lists the versions in order. `keys` has, for each dotted key, spans of
`[first chart, last chart, JSON types by their first letters, default]`. A key with no keys below it
is a plain value or a free-form map. `options` has each key of cilium-config with its Helm key.
`digests` has, for each chart, the start of the digests of Cilium's own images.
"""

import json
from bisect import bisect_right
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from pyinfra_cilium.core.spelling import find_respelling

# The images that are released with Cilium and carry its version, each with the key of its digest.
DIGEST_KEYS = {
    "image": "digest",
    "operator.image": "genericDigest",
    "preflight.image": "digest",
    "hubble.relay.image": "digest",
    "clustermesh.apiserver.image": "digest",
}
DIGEST_LENGTH = 12


class ChartKey(NamedTuple):
    # Empty where the schema does not say.
    types: str
    default: Any
    first_chart: str
    last_chart: str


class _Span(NamedTuple):
    # Positions in the list of charts.
    first: int
    last: int
    types: str
    default: Any


@cache
def _load_table() -> Any:
    return json.loads(Path(__file__).with_name("chart_table.json").read_bytes())


def get_helm_key(option: str) -> str | None:
    """The Helm key that sets a key of cilium-config.

    Empty if no single one does, and None for no such key.
    """
    path: str | None = _load_table()["options"].get(option)
    return path


def find_key_by_option_name(name: str) -> str | None:
    """Return the Helm key of the agent option that `name` spells in another style, such as camel case."""
    return get_helm_key(find_respelling(name, _load_table()["options"]) or "")


@cache
def get_agent_option(path: str) -> str:
    """The key of cilium-config, and so the agent's option, behind a Helm key. Empty if there is none."""
    return next((option for option, key in _load_table()["options"].items() if key == path), "")


def get_version_by_digest(digest: str) -> str | None:
    """The version of Cilium whose chart has this image digest."""
    start = digest.removeprefix("sha256:")[:DIGEST_LENGTH]
    charts = zip(_load_table()["charts"], _load_table()["digests"], strict=True)
    return next((version for version, digests in charts if start in digests), None)


class Chart:
    """The chart of a version, or the nearest earlier one that the table has."""

    def __init__(self, version: str) -> None:
        self._charts: list[str] = _load_table()["charts"]
        self._spans = {
            path: [_Span(*span) for span in spans] for path, spans in _load_table()["keys"].items()
        }
        release = Version(Version(version).base_version)
        self._at = max(bisect_right(self._charts, release, key=Version) - 1, 0)
        self.exact = version in self._charts
        self.keys = {
            path: self._find_key(span)
            for path, spans in self._spans.items()
            for span in spans
            if span.first <= self._at <= span.last
        }
        self.children: dict[str, list[str]] = {}
        for path in self.keys:
            parent, _, name = path.rpartition(".")
            self.children.setdefault(parent, []).append(name)

    def _find_key(self, span: _Span) -> ChartKey:
        return ChartKey(span.types, span.default, self._charts[span.first], self._charts[span.last])

    def earlier(self, path: str) -> ChartKey | None:
        """The key as the last earlier chart had it."""
        return next(
            (self._find_key(s) for s in reversed(self._spans.get(path, [])) if s.last < self._at), None
        )

    def later(self, path: str) -> ChartKey | None:
        return next((self._find_key(s) for s in self._spans.get(path, []) if s.first > self._at), None)


chart_of = cache(Chart)
