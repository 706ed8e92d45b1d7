"""The variables that the roles ignore or get wrong."""

from collections.abc import Iterator

from pyinfra_cilium.cilium.settings.images import TAGS
from pyinfra_cilium.cilium.settings.model import BGP_LISTS, Settings
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.model import ResolvedSetting
from pyinfra_cilium.core.nested_dict import Json


def check_kubespray_variables(chosen: Json) -> Iterator[Finding]:
    """What kubespray's next run would do to Cilium."""
    plugin, owner = chosen.get("kube_network_plugin", "cilium"), chosen.get("kube_owner", "root")
    if plugin not in ("cilium", "cni", "none") and not chosen.get("deploy_additionally"):
        yield build_notice(
            "kubespray", f"kube_network_plugin is {plugin}, so kubespray installs another CNI; write cni"
        )
    if owner != "root":
        yield build_notice(
            "kubespray", f"kube_owner is {owner}; write root, or Cilium cannot write to /opt/cni/bin"
        )


def list_corrected_variables(given: dict[str, ResolvedSetting], chosen: Json) -> dict[str, str]:
    paths = {name: v.helm[0] for name, v in Settings.by_attribute.items() if v.role_ignores}
    paths |= {attribute: f"{image}.useDigest" for image, attribute in TAGS.items()}
    if chosen.get("tunnel_mode") == "disabled":
        paths["tunnel_mode"] = "routingMode"
    if chosen.get("identity_allocation_mode", "crd") != "crd":
        paths["identity_allocation_mode"] = "etcd.enabled"
    if chosen.get("encryption_type") != "wireguard":
        paths["encryption_node_encryption"] = "encryption.nodeEncryption"
    if not chosen.get("enable_bgp_control_plane"):
        paths |= dict.fromkeys(BGP_LISTS, "bgpControlPlane.enabled")
    return {given[attribute].name: path for attribute, path in paths.items() if chosen.get(attribute)}
