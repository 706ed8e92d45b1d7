"""Changes that are certain to interrupt BGP sessions."""

from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, OVERRIDE, PEERING_POLICY
from pyinfra_cilium.cilium.objects.projected_state import ProjectedState, list_peers
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.manifests import Manifests

# An agent rebuilds a router, or a session, when one of these fields changes.
_ROUTER = ("name", "localASN", "localPort", "routerID")


def _list_sessions(config: Json | None) -> dict[tuple[object, ...], str]:
    """Each session's address, by all that identifies the session."""
    return {
        (*map(instance.get, _ROUTER), peer["name"], peer.get("peerASN", 0), peer.get("peerAddress")): (
            peer.get("peerAddress") or peer["name"]
        )
        for instance, peer in list_peers(config)
    }


def _list_routers(override: Json) -> set[tuple[object, ...]]:
    return {tuple(map(instance.get, _ROUTER)) for instance in get_nested(override, "spec.bgpInstances", ())}


def describe_session_resets(manifests: Manifests, observed: Observed) -> list[str]:
    """Lines for the plan."""
    outcome, lines = ProjectedState(manifests, observed), []
    configs = outcome.after(CLUSTER_CONFIG)
    if configs and (gone := outcome.live(PEERING_POLICY).keys() - outcome.after(PEERING_POLICY).keys()):
        lines.append(
            f"BGP sessions reset: {PEERING_POLICY} {format_truncated_list(sorted(gone))} gives way to BGP v2"
        )
    for name, live in outcome.live(CLUSTER_CONFIG).items():
        after = _list_sessions(configs.get(name))
        if ended := [address for key, address in _list_sessions(live).items() if key not in after]:
            lines.append(
                f"BGP sessions reset or end: {CLUSTER_CONFIG}/{name}, with {format_truncated_list(ended)}"
            )
    live_overrides = outcome.live(OVERRIDE)
    if nodes := [
        name
        for name, override in outcome.wanted(OVERRIDE).items()
        if name in live_overrides and not _list_routers(live_overrides[name]) <= _list_routers(override)
    ]:
        lines.append(
            f"BGP sessions reset: the router ID, ASN or port changes on {format_truncated_list(nodes)}"
        )
    return lines
