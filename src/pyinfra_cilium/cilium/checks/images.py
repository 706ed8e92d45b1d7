"""The images that Cilium's pods will run are those of the version that the plan names."""

import re
from collections.abc import Iterator

from pyinfra_cilium.cilium.chart import DIGEST_KEYS, get_version_by_digest
from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import parse_tag_version, split_image
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import Json, get_nested

# The switch without which an image is not used.
_SWITCHES = {
    "operator.image": "operator.enabled",
    "hubble.relay.image": "hubble.relay.enabled",
    "clustermesh.apiserver.image": "clustermesh.useAPIServer",
}


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    config = Config(desired)
    for image in DIGEST_KEYS:
        if image in _SWITCHES and not config.on(_SWITCHES[image]):
            continue
        (tag_path, tag), (digest_path, digest) = _list_pins(desired.values, image)
        by_tag, by_digest = _get_tag_version(tag), _get_digest_version(digest, image, desired, observed)
        for path, version in (tag_path, by_tag), (digest_path, by_digest):
            if version and not f"{desired.version}.".startswith(f"{version}."):
                yield Finding(
                    "image-version",
                    f"{desired.source_of(path)} names the image of Cilium {version}, but the version is "
                    f"{desired.version}; remove it, so that the image follows cilium_version",
                )
        if (digest and not by_digest) or (tag and not by_tag and not digest):
            yield build_notice(
                "image-version",
                f"{desired.source_of(digest_path if digest else tag_path)} does not tell which Cilium that "
                f"image holds; it is taken to be {desired.version}",
            )


def _list_pins(values: Json, image: str) -> tuple[tuple[str, str], tuple[str, str]]:
    """The tag and the digest that the values set for an image, each after its Helm path."""
    if override := get_nested(values, f"{image}.override"):
        tag, digest = split_image(str(override))
        return (f"{image}.override", tag or ("" if digest else "latest")), (f"{image}.override", digest)
    tag_path, digest_path = f"{image}.tag", f"{image}.{DIGEST_KEYS[image]}"
    digest = (
        str(get_nested(values, digest_path, "")) if get_nested(values, f"{image}.useDigest", True) else ""
    )
    # A tag may carry a digest of its own.
    tag, _, tagged_digest = str(get_nested(values, tag_path, "")).partition("@")
    return (tag_path, tag), (tag_path, tagged_digest) if tagged_digest else (digest_path, digest)


def _get_tag_version(tag: str) -> str | None:
    """A whole version, or the minor that a moving tag such as `v1.18` stands for."""
    minor = re.fullmatch(r"v?(1\.[0-9]{2})", tag)
    return minor[1] if minor else parse_tag_version(tag)


def _get_digest_version(digest: str, image: str, desired: Desired, observed: Observed) -> str | None:
    if not digest:
        return None
    if known := get_version_by_digest(digest):
        return known
    release = observed.deployed or observed.release
    if release and digest == get_nested(release.chart, f"values.{image}.{DIGEST_KEYS[image]}"):
        return release.version
    # A private image stays what it is when only the version beside it is changed.
    if release and release.version != desired.version and _list_pins(release.values, image)[1][1] == digest:
        return release.version
    return None
