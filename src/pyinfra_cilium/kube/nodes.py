"""Writes to Node objects."""

from collections.abc import Collection

from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.objects import Ref


def get_node_ref(name: str) -> Ref:
    return Ref("", "Node", "", name)


def remove_annotations(api: Api, node: str, keys: Collection[str]) -> None:
    if keys:
        api.patch(get_node_ref(node), {"metadata": {"annotations": dict.fromkeys(keys)}})
