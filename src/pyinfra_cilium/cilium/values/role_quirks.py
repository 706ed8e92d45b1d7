"""The Helm values that the roles write without a variable."""

from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.roles.kubespray_endpoint import get_local_proxy_port
from pyinfra_cilium.cilium.settings.images import TAGS
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.derived import get_stored_values
from pyinfra_cilium.cilium.values.images import VERSIONED
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested, merge_trees

# kubespray writes a tag for each of these images, and its defaults change with every release.
_INDEPENDENT_IMAGES = tuple(image for image in TAGS if image not in VERSIONED)


def build_role_values(settings: Settings, observed: Observed, version: str) -> Json:
    """What the role writes without a variable, so that a takeover restarts no pod."""
    stored = get_stored_values(observed)
    if settings.profile == "k3s-ansible" and settings.iface == "auto":
        # The role resolved Ansible's default interface to a name, which `auto` would pick too.
        detected = [host.interface for host in observed.hosts if host.interface]
        return {"devices": stored["devices"]} if stored.get("devices") in detected else {}
    if settings.profile != "kubespray":
        return {}
    return merge_trees(_get_local_endpoint(settings, stored), _get_image_tags(settings, observed, version))


def _get_local_endpoint(settings: Settings, stored: Json) -> Json:
    """kubespray 2.33 writes 127.0.0.1 for the proxy on each node. A release of 2.32 keeps `localhost`."""
    if (port := get_local_proxy_port(vars(settings))) is None:
        return {}
    host = "localhost" if stored.get("k8sServiceHost") == "localhost" else "127.0.0.1"
    return {"k8sServiceHost": host, "k8sServicePort": str(port)}


def _get_image_tags(settings: Settings, observed: Observed, version: str) -> Json:
    """Keep the release's tags until the version changes. Otherwise the chart's own tags apply."""
    if settings.use_digest is False:
        return {}
    tags = dict.fromkeys(VERSIONED, f"v{version}")
    stored, own = (
        get_stored_values(observed),
        merge_trees(*settings.file_values.values(), settings.extra_values),
    )
    for image in _INDEPENDENT_IMAGES if observed.release and observed.release.version == version else ():
        # Where `useDigest` differs, the stored tag came from a tag setting that has since been removed.
        is_same_mode = get_nested(stored, f"{image}.useDigest", True) == get_nested(
            own, f"{image}.useDigest", True
        )
        if is_same_mode and (tag := get_nested(stored, f"{image}.tag")):
            tags[image] = tag
    return merge_trees(*(build_nested(f"{image}.tag", tag) for image, tag in tags.items()))
