"""The options of the agent whose default a new chart changes, as opposed to those that the user changes."""

from pyinfra_cilium.cilium.chart import get_helm_key
from pyinfra_cilium.cilium.names import CONFIG
from pyinfra_cilium.cilium.values.restarts import STAMPS, SWITCHES
from pyinfra_cilium.core.nested_dict import Json, get_nested, iter_leaves, merge_trees
from pyinfra_cilium.kube.objects import Ref


def find_changed_defaults(
    old: list[Json], new: list[Json], old_values: Json, new_values: Json
) -> dict[str, tuple[str, str]]:
    """Given two renderings and their values: each such key of cilium-config, with its old and new value."""
    before, after = _get_options(old), _get_options(new)
    ours = {*SWITCHES, *STAMPS, ("upgradeCompatibility",)}
    paths = {path for values in (old_values, new_values) for path, _ in iter_leaves(values)} - ours
    edited = {path for path in paths if get_nested(old_values, path) != get_nested(new_values, path)}

    def is_default(option: str) -> bool:
        # An option that several Helm keys decide may follow any value that the user has changed.
        source = get_helm_key(option)
        return (
            not edited.intersection([tuple(source.split(".")), ("extraConfig", option)])
            if source
            else not edited
        )

    differing = (key for key in sorted(before.keys() & after.keys()) if str(before[key]) != str(after[key]))
    return {key: (before[key], after[key]) for key in differing if is_default(key)}


def _get_options(objects: list[Json]) -> Json:
    return next((get_nested(obj, "data", {}) for obj in objects if Ref.of(obj) == CONFIG), {})


def set_options(objects: list[Json], options: Json) -> list[Json]:
    return [merge_trees(obj, {"data": options}) if Ref.of(obj) == CONFIG else obj for obj in objects]
