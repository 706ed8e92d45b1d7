"""The IPsec key and its Secret."""

import re
from base64 import b64decode
from dataclasses import dataclass, field
from datetime import datetime

from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.nested_dict import Json, contains, get_nested, merge_trees
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.secrets import build_secret, get_secret_text

# The id of the key that we last wrote. `cilium encryption rotate-key` changes the id and leaves this.
_WRITTEN_ID = "pyinfra-cilium/key-id"
_LAST_ID = 15
_ALGORITHM = r"[a-z][-a-z0-9_,()]*"
_HEX = r"(?:0x)?((?:[0-9a-f]{2})+)"
_AEAD = re.compile(rf"(rfc[-a-z0-9_,()]+) {_HEX} (96|128|256)")
_AUTH_AND_CIPHER = re.compile(rf"({_ALGORITHM}) {_HEX} ({_ALGORITHM}) {_HEX}")
# In hex digits. RFC 4106 adds four bytes of salt to the AES key.
_KEY_DIGITS = {"rfc4106(gcm(aes))": (40, 56, 72), "cbc(aes)": (32, 48, 64)}


@dataclass(frozen=True)
class IpsecKey:
    id: int
    # All that follows the id, in one spelling.
    material: str = field(repr=False)
    # What agents hold constant until they restart: the ICV's length, or the authentication key's.
    length: int


def parse_key(text: str) -> IpsecKey:
    """A key line, plain or in base64. The ValueError quotes none of it."""
    if "(" not in text:
        try:
            text = b64decode("".join(text.split()), validate=True).decode()
        except ValueError:
            raise ValueError("is neither a key line nor one in base64") from None
    words = text.lower().split()
    id = int(words.pop(0).rstrip("+")) if words and re.fullmatch(r"\d{1,9}\+?", words[0]) else 1
    if not 1 <= id <= _LAST_ID:
        raise ValueError(f"has a key id outside 1 to {_LAST_ID}")
    if match := _AEAD.fullmatch(" ".join(words)):
        cipher, digits, length = match[1], match[2], int(match[3]) // 8
    elif match := _AUTH_AND_CIPHER.fullmatch(" ".join(words)):
        cipher, digits, length = match[3], match[4], len(match[2])
    else:
        raise ValueError("is not one key line")
    if len(digits) not in (sizes := _KEY_DIGITS.get(cipher, (len(digits),))):
        raise ValueError(f"has {len(digits)} hex digits, where {cipher} takes {' or '.join(map(str, sizes))}")
    return IpsecKey(id, " ".join(match.groups()), length)


def uses_ipsec(values: Json) -> bool:
    return bool(
        get_nested(values, "encryption.enabled") and get_nested(values, "encryption.type", "ipsec") == "ipsec"
    )


def get_ipsec_ref(values: Json) -> Ref:
    return Ref(
        "", "Secret", "kube-system", get_nested(values, "encryption.ipsec.secretName", "cilium-ipsec-keys")
    )


def _get_key_file(values: Json) -> str:
    return str(get_nested(values, "encryption.ipsec.keyFile", "keys"))


def get_desired_key(settings: Settings) -> IpsecKey | None:
    return parse_key(settings.ipsec_key.text) if settings.ipsec_key else None


def get_live_key_text(observed: Observed, values: Json) -> str:
    return get_secret_text(observed.objects.get(get_ipsec_ref(values)), _get_key_file(values))


def get_live_key(observed: Observed, values: Json) -> IpsecKey | None:
    """Of several lines, agents use the last."""
    try:
        return parse_key(get_live_key_text(observed, values).strip().rpartition("\n")[2])
    except ValueError:
        return None


def is_written_by_us(obj: Json, key: IpsecKey) -> bool:
    return bool(get_nested(obj, ("metadata", "annotations", _WRITTEN_ID)) == str(key.id))


def get_rotation_time(obj: Json) -> float:
    """When the Secret was last written, by the API server's clock. 0 if it still has its first key."""
    created = get_nested(obj, "metadata.creationTimestamp", "")
    written = max(
        (entry.get("time", "") for entry in get_nested(obj, "metadata.managedFields", [])), default=""
    )
    return datetime.fromisoformat(written).timestamp() if written > created else 0


def build_ipsec_secret(settings: Settings, observed: Observed, values: Json) -> Json | None:
    """The Secret to write before the release. None if there is no sound key to write, or it is there."""
    try:
        wanted = get_desired_key(settings) if uses_ipsec(values) else None
    except ValueError:
        return None
    live = get_live_key(observed, values)
    if wanted is None or (live and live.material == wanted.material):
        return None
    return _build_secret(values, live.id % _LAST_ID + 1 if live else wanted.id, wanted)


def build_unchanged_ipsec_secret(observed: Observed, values: Json) -> Json | None:
    """The Secret as we last wrote it, so that its annotations can be brought up to date."""
    live = get_live_key(observed, values) if uses_ipsec(values) else None
    if not live or not is_written_by_us(observed.objects[get_ipsec_ref(values)], live):
        return None
    written = _build_secret(values, live.id, live)
    return written if contains(observed.objects[get_ipsec_ref(values)], written) else None


def _build_secret(values: Json, id: int, key: IpsecKey) -> Json:
    # No owner label: agents cannot start without this Secret, so it is never pruned.
    marks = {
        "labels": {"app.kubernetes.io/managed-by": "pyinfra-cilium"},
        "annotations": {_WRITTEN_ID: str(id)},
    }
    # The "+" asks for a key of its own for each pair of nodes, which Cilium 1.16 must be told.
    line = f"{id}+ {key.material}"
    return merge_trees(build_secret(get_ipsec_ref(values), _get_key_file(values), line), {"metadata": marks})
