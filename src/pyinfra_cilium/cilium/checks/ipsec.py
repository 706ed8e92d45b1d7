"""An IPsec key is there, is sound, and changes only when that is safe."""

import re
import time
from collections.abc import Iterable

from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.objects import ipsec
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import Finding, build_invalid, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import Ref

# The chart's default for encryption.ipsec.keyRotationDuration.
_ROTATION = "5m"
# A kubelet may take this long to show a changed Secret to its pods: its sync period, and its cache's life.
_KUBELET_SECONDS = 120
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_MAKE_ONE = 'make one with: echo "1+ rfc4106(gcm(aes)) $(openssl rand -hex 20) 128"'


def check(desired: Desired, observed: Observed) -> Iterable[Finding]:
    settings, values = desired.settings, desired.values
    if not ipsec.uses_ipsec(values):
        if settings.ipsec_key:
            yield build_notice(
                "ipsec-key-unused", "cilium_ipsec_key has no effect, since IPsec encryption is off"
            )
        return
    try:
        wanted = ipsec.get_desired_key(settings)
    except ValueError as error:
        yield build_invalid("ipsec-key", f"cilium_ipsec_key {error}; {_MAKE_ONE}")
        return
    ref, occupied = ipsec.get_ipsec_ref(values), bool(ipsec.get_live_key_text(observed, values))
    listed = ref in map(Ref.of, desired.manifests.objects)
    if wanted is None:
        if not occupied and not listed:
            yield Finding(
                "ipsec-key", f"IPsec is on and {ref} holds no key; set cilium_ipsec_key; {_MAKE_ONE}"
            )
        return
    if listed:
        yield build_invalid(
            "ipsec-key", f"both cilium_ipsec_key and cilium_manifests write {ref}; keep the former"
        )
    if not occupied or not ipsec.build_ipsec_secret(settings, observed, values):
        return

    live = ipsec.get_live_key(observed, values)
    if not live or not ipsec.is_written_by_us(observed.objects[ref], live):
        yield Finding(
            "ipsec-foreign-key",
            f"{ref} holds another key, which pyinfra-cilium did not write; remove cilium_ipsec_key "
            'to keep it, or add "ipsec-foreign-key" to cilium_allow to rotate to yours',
        )
    release = observed.release
    if not release or not ipsec.uses_ipsec(release.values):
        return
    if release.version != desired.version or release.status == "pending-upgrade":
        yield Finding(
            "ipsec-rotation",
            f"cilium_ipsec_key changes during an upgrade to {desired.version}, which cuts traffic; "
            "finish the upgrade with the old key, then change the key",
        )
    if live and (spreading := _still_spreading(observed, observed.objects[ref], live, release.values)):
        yield Finding(
            "ipsec-rotation",
            f"the last key is still spreading: {spreading}. A node that skips a key cannot read what "
            "the others encrypt with it; run again later",
        )
    if live and live.length != wanted.length:
        yield Finding(
            "ipsec-key-length",
            "cilium_ipsec_key has another length than the running key, and running agents reject that; "
            "keep the algorithm and length",
        )


def _still_spreading(observed: Observed, secret: Json, live: ipsec.IpsecKey, values: Json) -> str:
    """Why some node may still need the key before `live`, or empty."""
    alive = {node.name for node in observed.nodes if not node.dead}
    behind = [
        obj["metadata"]["name"]
        for obj in observed.list_kind("CiliumNode")
        if obj["metadata"]["name"] in alive and get_nested(obj, "spec.encryption.key", live.id) != live.id
    ]
    if behind:
        return f"{format_truncated_list(behind)} do not use key {live.id} yet"
    duration = str(get_nested(values, "encryption.ipsec.keyRotationDuration", _ROTATION))
    seconds = sum(
        float(number) * _UNITS[unit] for number, unit in re.findall(r"([0-9.]+)(ms|[hms])", duration)
    )
    remaining = ipsec.get_rotation_time(secret) + _KUBELET_SECONDS + seconds - time.time()
    return f"agents may use the key before it for another {remaining:.0f} s" if remaining > 0 else ""
