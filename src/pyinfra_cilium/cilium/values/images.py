"""The values that choose the chart's images: mirrors, tags and digests."""

from packaging.version import Version

from pyinfra_cilium.cilium.settings.images import TAGS, Images
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested, merge_trees

_SPIRE = "authentication.mutual.spire.install"
# The chart's repository for each image, by its Helm path.
_IMAGES = {
    "image": "quay.io/cilium/cilium",
    "operator.image": "quay.io/cilium/operator",
    "envoy.image": "quay.io/cilium/cilium-envoy",
    "certgen.image": "quay.io/cilium/certgen",
    "hubble.relay.image": "quay.io/cilium/hubble-relay",
    "hubble.ui.frontend.image": "quay.io/cilium/hubble-ui",
    "hubble.ui.backend.image": "quay.io/cilium/hubble-ui-backend",
    "preflight.image": "quay.io/cilium/cilium",
    "nodeinit.image": "quay.io/cilium/startup-script",
    "clustermesh.apiserver.image": "quay.io/cilium/clustermesh-apiserver",
    f"{_SPIRE}.initImage": "docker.io/library/busybox",
    f"{_SPIRE}.agent.image": "ghcr.io/spiffe/spire-agent",
    f"{_SPIRE}.server.image": "ghcr.io/spiffe/spire-server",
}
# What later charts add or move.
_LATER = {
    "1.18.0": {"preflight.envoy.image": "quay.io/cilium/cilium-envoy"},
    "1.19.2": {"encryption.ztunnel.image": "docker.io/istio/ztunnel"},
    "1.20.0": {"encryption.ztunnel.image": "quay.io/cilium/ztunnel"},
}
# The upgrade's pre-flight is there to pull these same images.
_PREFLIGHT = {"preflight.image": "image", "preflight.envoy.image": "envoy.image"}
# Images that are released with Cilium and carry its version.
VERSIONED = ("image", "operator.image", "hubble.relay.image")


def _images(version: str) -> Json:
    release = Version(version).release
    return merge_trees(
        _IMAGES, *(more for since, more in _LATER.items() if release >= Version(since).release)
    )


def _is_pin(key: str) -> bool:
    return key in ("tag", "digest", "override") or (key.endswith("Digest") and key != "useDigest")


def build_image_values(settings: Images, named: Json, version: str) -> Json:
    """The values that go under the named ones: mirrors, and whether a digest is used."""
    blocks: dict[str, Json] = {}
    for image, repository in _images(version).items():
        source = _PREFLIGHT.get(image, image)
        own = get_nested(named, source, {})
        block = dict(own)
        if mirror := settings.registry or (source in TAGS and settings.quay_image_repo):
            block.setdefault("repository", f"{mirror}/{repository.partition('/')[2]}")
        if own.keys() & {"digest", "genericDigest"}:
            block["useDigest"] = True
        elif settings.use_digest is False or (
            settings.use_digest is None and own.get("tag") not in (None, f"v{version}")
        ):
            block["useDigest"] = False
        if block:
            blocks[image] = block
    return merge_trees(*(build_nested(image, block) for image, block in blocks.items()))


def remove_image_pins(values: Json) -> Json:
    """`values` without tags and digests, which belong to one version."""
    values = merge_trees(values)
    for image in merge_trees(_IMAGES, *_LATER.values()):
        block = get_nested(values, image)
        if isinstance(block, dict):
            for key in list(filter(_is_pin, block)):
                del block[key]
    return values
