"""The Helm values that make pods restart when something changes that they read only at their start."""

import re

from pyinfra_cilium.core.nested_dict import Json, KeyPath, get_nested, remove_paths
from pyinfra_cilium.helm.record import get_restart_annotation_path

# Each ConfigMap, and where in the values the workloads are that read it only when they start.
READERS: dict[str, tuple[KeyPath, ...]] = {
    "cilium-config": ((), ("operator",)),
    "cilium-envoy-config": (("envoy",),),
    "hubble-relay-config": (("hubble", "relay"),),
    "hubble-ui-nginx": (("hubble", "ui"),),
}
_COMPONENTS = [component for components in READERS.values() for component in components]
# With these the chart hashes a ConfigMap into the pod template of its readers.
SWITCHES = [(*component, "rollOutPods") if component else ("rollOutCiliumPods",) for component in _COMPONENTS]
GATEWAY_STAMP = ("operator", "podAnnotations", "pyinfra-cilium/gateway-api")
STAMPS = [*map(get_restart_annotation_path, _COMPONENTS), GATEWAY_STAMP]
_ANNOTATIONS = "spec", "template", "metadata", "annotations"


def remove_restart_annotations(objects: list[Json]) -> list[Json]:
    """For a plan, whose `restarts:` remark stands for the checksums and the stamps in pod templates."""
    stamps = {path[-1] for path in STAMPS}

    def plain(obj: Json) -> Json:
        annotations = get_nested(obj, _ANNOTATIONS, {})
        marks = [key for key in annotations if key in stamps or re.fullmatch("cilium.io/.*-checksum", key)]
        return remove_paths(obj, [(*_ANNOTATIONS, key) for key in marks]) if marks else obj

    return list(map(plain, objects))
