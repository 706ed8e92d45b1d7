"""The text inside Secrets."""

from base64 import b64decode, b64encode

from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import Ref


def encode_base64(text: str) -> str:
    return b64encode(text.encode()).decode()


def build_secret(ref: Ref, key: str, text: str) -> Json:
    metadata = {"name": ref.name, "namespace": ref.namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {key: encode_base64(text)}}


def get_secret_text(obj: Json | None, key: str) -> str:
    """From a live Secret. Empty if it or the key is missing."""
    return b64decode(get_nested(obj, ("data", key), "")).decode(errors="replace")
