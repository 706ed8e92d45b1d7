"""Values that a release has and the inventory lacks."""

from collections.abc import Collection
from pprint import pformat
from textwrap import indent

from pyinfra_cilium.core.masking import mask_secrets
from pyinfra_cilium.core.nested_dict import Json, KeyPath, build_nested, get_nested, iter_leaves, merge_trees
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.release import Release


def find_dropped_values(release: Release, values: Json, marks: Collection[KeyPath] = ()) -> Json:
    """What a release sets beyond its chart's defaults and our own `marks`, and `values` do not."""
    defaults = get_nested(release.chart, "values", {})
    stated = {path[:depth] for path, _ in iter_leaves(values) for depth in range(1, len(path) + 1)}
    return merge_trees(
        *(
            build_nested(path, value)
            for path, value in iter_leaves(record.remove_release_metadata(release.values))
            if path not in stated and path not in marks and value != get_nested(defaults, path)
            if value not in ("", [], {}) or get_nested(defaults, path)
        )
    )


def format_assignment(variable: str, values: Json) -> str:
    return "\n" + indent(f"{variable} = {pformat(mask_secrets(values), width=88)}", " " * 4)
