"""Store a `ChangeState` in Secrets, since its snapshots may hold Secrets."""

import base64
import gzip
import hashlib
from collections.abc import Iterator

import msgspec

from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import Finding, PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.engine.state import ChangeState
from pyinfra_cilium.kube.api import METADATA_ONLY, Api, make_collection_ref
from pyinfra_cilium.kube.objects import Ref

_FORMAT = 2
_KEY = "journal"
_CHUNK_LABEL = "pyinfra-cilium/journal"
# The API server accepts 1 MiB of data in a Secret.
CHUNK_BYTES = 768 << 10
MAX_SNAPSHOT_BYTES = 64 << 20


class _Journal(msgspec.Struct, omit_defaults=True):
    """It has the state, or the names of the Secrets whose concatenation is a journal with the state."""

    format: int = msgspec.field(name="format")
    state: ChangeState | None = msgspec.field(name="state", default=None)
    chunks: list[str] = msgspec.field(name="chunks", default=[])


def check_snapshot_size(live_bytes: int) -> Iterator[Finding]:
    if live_bytes > MAX_SNAPSHOT_BYTES:
        yield build_invalid(
            "rollback-size",
            f"the objects that this run changes or prunes take {live_bytes >> 20} MiB, and a rollback can "
            f"store {MAX_SNAPSHOT_BYTES >> 20} MiB; split the change over several runs",
        )


def _encode_journal(journal: _Journal) -> bytes:
    return gzip.compress(msgspec.json.encode(journal), 1, mtime=0)


def _get_content(secret: Json | None) -> bytes:
    return base64.b64decode(get_nested(secret, ("data", _KEY), ""))


class StateStore:
    """The Secret `ref` is written last and atomically, so an interrupted save leaves the previous state."""

    def __init__(self, api: Api, ref: Ref) -> None:
        self._api, self._ref = api, ref

    def load(self, secret: Json) -> ChangeState | bytes:
        """Decode `secret`, the live object of `ref`. A journal of format 1 is returned as its JSON."""
        try:
            content = gzip.decompress(_get_content(secret))
            if (version := msgspec.json.decode(content, type=dict)["format"]) > _FORMAT:
                message = "a newer pyinfra-cilium began a change; upgrade this package"
                raise PreflightError(build_invalid("newer-format", message))
            if version < _FORMAT:
                return content
            journal = msgspec.json.decode(content, type=_Journal)
            if journal.chunks:
                chunks = map_concurrently(
                    self._api.get, (self._ref._replace(name=name) for name in journal.chunks)
                )
                content = gzip.decompress(b"".join(map(_get_content, chunks)))
            return msgspec.json.decode(content, type=_Journal).state or ChangeState()
        except (KeyError, OSError, EOFError, msgspec.DecodeError) as error:
            message = f"{self._ref} is not a readable journal ({type(error).__name__}); delete it to go on"
            raise PreflightError(
                build_invalid("journal", f"{message} without a rollback of the last change")
            ) from None

    def save(self, state: ChangeState) -> None:
        content = _encode_journal(_Journal(_FORMAT, state))
        if len(content) <= CHUNK_BYTES:
            self._write_secret(self._ref.name, content, {})
            return
        prefix = f"{self._ref.name}-{hashlib.sha256(content).hexdigest()[:12]}"
        offsets = {f"{prefix}-{i}": offset for i, offset in enumerate(range(0, len(content), CHUNK_BYTES))}
        metadata: Json = {"labels": {_CHUNK_LABEL: self._ref.name}}
        if uid := get_nested(self._api.get(self._ref), "metadata.uid"):
            # The garbage collector then completes an interrupted `delete`.
            owner = {"apiVersion": "v1", "kind": "Secret", "name": self._ref.name, "uid": uid}
            metadata["ownerReferences"] = [owner]
        map_concurrently(
            lambda name: self._write_secret(name, content[offsets[name] :][:CHUNK_BYTES], metadata),
            offsets,
            4,
        )
        self._write_secret(self._ref.name, _encode_journal(_Journal(_FORMAT, chunks=list(offsets))), {})
        map_concurrently(self._api.delete, (ref for ref in self._list_chunks() if ref.name not in offsets))

    def delete(self) -> None:
        self._api.delete(self._ref)
        map_concurrently(self._api.delete, self._list_chunks())

    def _list_chunks(self) -> list[Ref]:
        secrets, selector = (
            make_collection_ref("", "Secret", self._ref.namespace),
            f"{_CHUNK_LABEL}={self._ref.name}",
        )
        return list(map(Ref.of, self._api.items(secrets, METADATA_ONLY, labelSelector=selector)))

    def _write_secret(self, name: str, content: bytes, metadata: Json) -> None:
        metadata = metadata | {"name": name, "namespace": self._ref.namespace}
        data = {_KEY: base64.b64encode(content).decode()}
        self._api.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
