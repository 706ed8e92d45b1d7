"""A file of values that the chart would not read: a wrapper chart's, a HelmRelease, or another chart's."""

from collections.abc import Iterator, Mapping
from typing import Any

from pyinfra_cilium.cilium.chart import Chart, chart_of, get_helm_key
from pyinfra_cilium.cilium.checks.removed import LONG_GONE
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.values.written import EXTRA_VALUES, list_raw_layers
from pyinfra_cilium.core.findings import Finding, format_count, format_truncated_list
from pyinfra_cilium.core.nested_dict import KeyPath, iter_leaves
from pyinfra_cilium.core.spelling import find_respelling

# Argo CD keeps the values four levels down, at spec.source.helm.valuesObject.
_DEEPEST = 4
# Below this share of its values, a file counts as one that the chart does not read.
_LEAST_SHARE = 0.25
# Keys under which a HelmChart or an Argo CD Application holds the values as text.
_AS_TEXT = "values", "valuesContent"


def check_misplaced_sources(desired: Desired) -> dict[str, Finding]:
    """For each file, or `cilium_extra_values`, whose values would be ignored: why."""
    chart, found = chart_of(desired.version), {}
    for source, values in list_raw_layers(desired.settings).items():
        read, total = _count_read(chart, values), len(list(iter_leaves(values)))
        places = [(count, place) for count, place in _places(chart, values, ()) if count]
        # A wrapper chart's own keys may look like Cilium's too.
        wrapped = [(count, place) for count, place in places if place == ("cilium",)]
        count, place = max(wrapped or places, default=(0, ()))
        if wrapped or count > read:
            message = (
                f'{source}: the values seem to be under "{".".join(place)}:", where the chart does not look, '
                "so Cilium would get its defaults; move them to the top level"
            )
            found[source] = Finding("misplaced-values", message)
        elif read < _LEAST_SHARE * total and source != EXTRA_VALUES and chart.exact:
            message = (
                f"{source}: chart {desired.version} reads {read} of its {format_count(total, 'value')}, and "
                "has "
                "no key "
                f"{format_truncated_list(str(key) for key in values if not _is_meant_for(chart, key))}; is "
                "this Cilium's file?"
            )
            found[source] = Finding("misplaced-values", message)
    return found


def _is_meant_for(chart: Chart, key: Any) -> bool:
    """A key that is misspelt, dotted, too old or too new has a finding of its own."""
    name = str(key).partition(".")[0]
    is_known = name in chart.keys or name in LONG_GONE or chart.earlier(name) or chart.later(name)
    return bool(is_known or find_respelling(name, chart.children[""]) or get_helm_key(name) is not None)


def _count_read(chart: Chart, values: Mapping[str, Any]) -> int:
    return len(list(iter_leaves({key: value for key, value in values.items() if _is_meant_for(chart, key)})))


def _places(chart: Chart, tree: Mapping[str, Any], above: KeyPath) -> Iterator[tuple[int, KeyPath]]:
    """Below the keys that the chart ignores: each place, with the number of the chart's values there."""
    for key, value in tree.items():
        path = (*above, str(key))
        if not above and _is_meant_for(chart, key):
            continue
        if key in _AS_TEXT and isinstance(value, str):
            yield value.count(":"), path
        elif isinstance(value, Mapping) and len(path) <= _DEEPEST:
            own = {name: item for name, item in value.items() if name in chart.keys}
            yield len(list(iter_leaves(own))), path
            yield from _places(chart, {name: item for name, item in value.items() if name not in own}, path)
