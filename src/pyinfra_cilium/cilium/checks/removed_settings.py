"""What a setting that has gone missing would undo: a protection, a password, a pool, or a derived value.

A missing setting is often a slip, as when group_data/ was not loaded or a CI secret is unset.
"""

from collections.abc import Callable, Iterator
from ipaddress import ip_interface
from typing import NamedTuple

from pyinfra_cilium.cilium.chart import get_agent_option
from pyinfra_cilium.cilium.checks.config import Config, get_agent_options, get_running_config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects import short
from pyinfra_cilium.cilium.objects.kinds import CLUSTER_CONFIG, PEER_CONFIG, PEERING_POLICY, POOL
from pyinfra_cilium.cilium.objects.projected_state import ProjectedState, list_neighbors, list_peers
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.values.derived import get_first_install_value
from pyinfra_cilium.cilium.values.written import describe_assignment
from pyinfra_cilium.core.findings import Finding, build_invalid, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested, merge_trees
from pyinfra_cilium.helm.record import parse_release_metadata
from pyinfra_cilium.kube.pruning import get_source_setting


class Protection(NamedTuple):
    name: str
    # Its Helm keys. A message names the first that the chart has.
    paths: tuple[str, ...]
    # Further options of the agent that turn it on, beside the one that its Helm key sets.
    options: tuple[str, ...] = ()
    on: object = True
    off: object = False
    # It is a part of encryption, and goes when that does.
    of_encryption: bool = False


_PROTECTIONS = (
    Protection("encryption", ("encryption.enabled",), ("enable-wireguard", "enable-ipsec")),
    Protection("node encryption", ("encryption.nodeEncryption",), of_encryption=True),
    Protection(
        "strict encryption",
        ("encryption.strictMode.egress.enabled", "encryption.strictMode.enabled"),
        ("enable-encryption-strict-mode-egress", "enable-encryption-strict-mode"),
        of_encryption=True,
    ),
    Protection(
        "strict encryption of ingress",
        ("encryption.strictMode.ingress.enabled",),
        ("enable-encryption-strict-mode-ingress",),
        of_encryption=True,
    ),
    Protection("the host firewall", ("hostFirewall.enabled",)),
    Protection("policy enforcement", ("policyEnforcementMode",), on="always", off="default"),
)
_PUT_BACK = "Put the setting back (was group_data/ loaded, and is each secret set?)"


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    yield from _check_protections(desired, observed)
    yield from _check_derived_values(desired, observed)
    outcome = ProjectedState(desired.manifests, observed)
    if outcome.knows(CLUSTER_CONFIG, PEER_CONFIG, PEERING_POLICY):
        yield from _check_bgp_passwords(desired, outcome)
        yield from _check_short_form_pool(desired, outcome)


def _said(protection: Protection, values: Json) -> list[str]:
    """What the values say of a protection, in lower case. An option overrules the Helm key."""
    options = get_agent_options(values)
    said = [
        options[name]
        for name in (*map(get_agent_option, protection.paths), *protection.options)
        if options.get(name)
    ]
    said = said or [str(value) for path in protection.paths if (value := get_nested(values, path, "")) != ""]
    return [word.lower() for word in said]


def _check_protections(desired: Desired, observed: Observed) -> Iterator[Finding]:
    before, after = get_running_config(desired, observed), Config(desired)
    written = desired.written
    if before.encryption == "ipsec" and desired.settings.ipsec_enabled is False:
        written = merge_trees(build_nested("encryption.enabled", False), written)
    for protection in _PROTECTIONS:
        on = str(protection.on).lower()
        goes_off = on in _said(protection, before.values) and on not in _said(protection, after.values)
        if not goes_off or _said(protection, written):
            continue
        if protection.of_encryption and not (before.encryption and after.encryption == before.encryption):
            continue
        path = next((path for path in protection.paths if path in after.chart.keys), protection.paths[0])
        yield build_invalid(
            "protection",
            f"{protection.name} is on, and the inventory no longer mentions it. {_PUT_BACK}, or write "
            f"{describe_assignment(path, protection.off)} to turn it off",
        )


def _check_derived_values(desired: Desired, observed: Observed) -> Iterator[Finding]:
    """A derived value is kept from the release, so deleting its line would otherwise change nothing."""
    for path in parse_release_metadata(observed.deployed or observed.release).written:
        kept = get_nested(desired.derived, path)
        if kept is None:
            continue
        usual = get_first_install_value(desired.settings, observed, desired.written, path)
        if str(kept).lower() != str(usual).lower():
            yield build_invalid(
                "removed-setting",
                f"the inventory no longer sets {path}, and a running cluster does not change that by itself; "
                f"write {describe_assignment(path, usual)} to go back, or {describe_assignment(path, kept)} "
                "to keep it",
            )


def _has_password(objects_of: Callable[[str], dict[str, Json]]) -> dict[str, bool]:
    """For each router, whether all sessions with it are authenticated."""
    sessions = [
        (neighbor["peerAddress"], neighbor.get("authSecretRef"))
        for policy in objects_of(PEERING_POLICY).values()
        for neighbor in list_neighbors(policy)
    ]
    for config in objects_of(CLUSTER_CONFIG).values():
        for _, peer in list_peers(config):
            peer_config = objects_of(PEER_CONFIG).get(get_nested(peer, "peerConfigRef.name"))
            sessions.append(
                (peer.get("peerAddress") or peer["name"], get_nested(peer_config, "spec.authSecretRef"))
            )
    found: dict[str, bool] = {}
    for router, secret in sessions:
        found[_plain_address(router)] = found.get(_plain_address(router), True) and bool(secret)
    return found


def _plain_address(router: str) -> str:
    try:
        return str(ip_interface(router).ip)
    except ValueError:
        return router


def _check_bgp_passwords(desired: Desired, outcome: ProjectedState) -> Iterator[Finding]:
    settings = desired.settings
    if settings.bgp_password is False:
        return
    meant = {_plain_address(one.peer_address) for one in settings.bgp_neighbors if one.password is False}
    before, after = _has_password(outcome.live), _has_password(outcome.after)
    if routers := [
        router for router in after if before.get(router) and not after[router] and router not in meant
    ]:
        yield build_invalid(
            "protection",
            f"the BGP sessions with {format_truncated_list(routers)} have a password, and the inventory no "
            "longer gives one. "
            f"{_PUT_BACK}, or write cilium_bgp_password=False to remove it",
        )


def _check_short_form_pool(desired: Desired, outcome: ProjectedState) -> Iterator[Finding]:
    settings, pool = desired.settings, outcome.live(POOL).get(short.POOL_NAME)
    would_go = (
        pool and get_source_setting(pool) == short.SETTING and short.POOL_NAME not in outcome.after(POOL)
    )
    if would_go and settings.bgp and settings.bgp_lb_cidr is None:
        yield build_invalid(
            "forgotten-data",
            f"{POOL}/{short.POOL_NAME} came from cilium_bgp_lb_cidr, which the inventory no longer has; "
            "put it back, or write cilium_bgp_lb_cidr=False to delete",
        )
