"""The chart's images: where they come from, and which tag or digest is pulled."""

from typing import Annotated, Any

from pyinfra_cilium.core import converters
from pyinfra_cilium.core.converters import Converter, Flag, Text
from pyinfra_cilium.core.model import Model, define_setting

Registry = Annotated[
    str | None,
    Converter(
        "registry",
        converters.build_pattern_parser(
            r"([\w\[][\w.:\[\]-]*(/[\w.-]+)*)/?", "a host and path without https://"
        ),
    ),
]
Digest = Annotated[str | None, Converter("digest", lambda value: f"sha256:{converters.parse_sha256(value)}")]
Url = Annotated[str | None, converters.URL]


def _define_repository(image: str) -> Any:
    return define_setting("Its repository.", f"{image}.repository")


def _define_tag(image: str) -> Any:
    return define_setting("Its tag, which beats the chart's digest.", f"{image}.tag")


def _define_digest(image: str, key: str = "digest") -> Any:
    return define_setting("Its digest.", f"{image}.{key}", role_ignores=True)


class Images(Model):
    """Images and mirrors"""

    registry: Registry = define_setting(
        "A mirror of every image: `quay.io/cilium/cilium` becomes `<registry>/cilium/cilium`."
    )
    use_digest: Flag = define_setting("Set it to false for a mirror whose images have other digests.")
    quay_image_repo: Registry = define_setting("A mirror of the seven images below.", name="quay_image_repo")
    image_repo: Text = _define_repository("image")
    image_tag: Text = _define_tag("image")
    digest_checksum: Digest = _define_digest("image")
    operator_image_repo: Text = define_setting(
        "The chart adds `-generic` to it.", "operator.image.repository"
    )
    operator_image_tag: Text = _define_tag("operator.image")
    operator_digest_checksum: Digest = _define_digest("operator.image", "genericDigest")
    envoy_image_repo: Text = _define_repository("envoy.image")
    envoy_image_tag: Text = _define_tag("envoy.image")
    envoy_digest_checksum: Digest = _define_digest("envoy.image")
    certgen_image_repo: Text = _define_repository("certgen.image")
    certgen_image_tag: Text = _define_tag("certgen.image")
    certgen_digest_checksum: Digest = _define_digest("certgen.image")
    hubble_relay_image_repo: Text = _define_repository("hubble.relay.image")
    hubble_relay_image_tag: Text = _define_tag("hubble.relay.image")
    hubble_relay_digest_checksum: Digest = _define_digest("hubble.relay.image")
    hubble_ui_image_repo: Text = _define_repository("hubble.ui.frontend.image")
    hubble_ui_image_tag: Text = _define_tag("hubble.ui.frontend.image")
    hubble_ui_digest_checksum: Digest = _define_digest("hubble.ui.frontend.image")
    hubble_ui_backend_image_repo: Text = _define_repository("hubble.ui.backend.image")
    hubble_ui_backend_image_tag: Text = _define_tag("hubble.ui.backend.image")
    hubble_ui_backend_digest_checksum: Digest = _define_digest("hubble.ui.backend.image")
    install_local_chart: Flag = define_setting("kubespray's switch for the two below.")
    helm_cilium_url: Url = define_setting("Sets `cilium_chart_url`.", name="helm_cilium_url", private=True)
    chart_download_url: Url = define_setting("The URL of one archive. Sets `cilium_chart`.", private=True)


# The attribute that sets each image's tag, by the image's Helm path.
TAGS = {
    v.helm[0].removesuffix(".tag"): name for name, v in Images.by_attribute.items() if name.endswith("_tag")
}
