"""The record that we keep with each revision: in its values, or in its labels for a chart that takes no stray
value.

Helm stores both before it touches anything, so a record cannot be out of step with the release.
"""

import json
import re
from dataclasses import asdict, dataclass, field, fields

from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import (
    Json,
    KeyPath,
    build_nested,
    compute_digest,
    get_nested,
    merge_trees,
)
from pyinfra_cilium.helm.release import Release

_KEY = "pyinfraCilium"
# Format 2 added `undone`, `written`, `together` and `user`, and the annotation below. A record of format 1
# is read as it is.
_FORMAT = 2
# On the Secret of a revision with a `fallback`, once its rollout has ended.
CONCLUDED = "pyinfra-cilium/concluded"
_LABEL = "pyinfra-cilium/"
_LABELLED = {
    "format": int,
    "revision": int,
    "sent": str,
    "host": str,
    "run": str,
    "fallback": int,
    "undone": str,
}
# The stored name of `Record.unavailable`. As labels, each workload is `sick.<kind>.<name>`.
_UNAVAILABLE = "sick"


def get_restart_annotation_path(component: KeyPath) -> KeyPath:
    """The Helm key of a pod annotation whose new value restarts the component's pods."""
    return *component, "podAnnotations", "pyinfra-cilium/restarted-at-revision"


@dataclass(frozen=True)
class ReleaseMetadata:
    format: int = _FORMAT
    # The revision that this was written for. `helm upgrade --reuse-values` copies it into another.
    revision: int = 0
    # Digests of the values that the inventory asked for, and of all that were sent.
    wanted: str = ""
    sent: str = ""
    # Names the Gateway API CRDs that the operator started with.
    gateway: str = ""
    # In a rollback's revision: the digest of the change that it rolls back.
    undone: str = ""
    # The Helm paths of derived values that the inventory set itself.
    written: list[str] = field(default_factory=list)
    # f239050 and earlier stored a rollout's progress in these three. See engine/released_formats.py.
    fallback: int = 0
    unavailable: dict[str, int] = field(default_factory=dict)
    together: bool = False
    # Who ran the CLI: an inventory host, and a token in that process's command line.
    host: str = ""
    run: str = ""
    # The account and the machine that ran pyinfra.
    user: str = ""


def parse_release_metadata(release: Release | None) -> ReleaseMetadata:
    stored = (get_nested(release.values, _KEY) or _decode_labels(release)) if release else {}
    if stored.get("format", _FORMAT) > _FORMAT:
        raise PreflightError(
            build_invalid("newer-format", "a newer pyinfra-cilium wrote this release; upgrade this package")
        )
    known = {each.name: stored[each.name] for each in fields(ReleaseMetadata) if each.name in stored}
    return ReleaseMetadata(**known, unavailable=stored.get(_UNAVAILABLE, {}))


def encode_label(text: str) -> str:
    return re.sub(r"[^\w.-]", "-", text, flags=re.A)[:63].strip("-_.")


def encode_labels(record: ReleaseMetadata, before: Release | None = None) -> dict[str, str]:
    """Helm keeps the labels of the revision `before`, unless they are given as `null`."""
    labels = dict.fromkeys(_list_workload_labels(before), "null") if before else {}
    return labels | {_LABEL + name: encode_label(str(getattr(record, name))) for name in _LABELLED}


def _list_workload_labels(release: Release) -> list[str]:
    return [label for label in release.labels if label.startswith(f"{_LABEL}{_UNAVAILABLE}.")]


def _decode_labels(release: Release) -> Json:
    labels = release.labels
    stored: Json = {
        name: read(labels[_LABEL + name]) for name, read in _LABELLED.items() if _LABEL + name in labels
    }
    stored[_UNAVAILABLE] = {}
    for label in _list_workload_labels(release):
        _, kind, name = label.split(".", 2)
        stored[_UNAVAILABLE][f"{kind}/{release.namespace}/{name}"] = int(labels[label])
    return stored


def add_release_metadata(values: Json, record: ReleaseMetadata) -> Json:
    stored = asdict(record)
    stored[_UNAVAILABLE] = stored.pop("unavailable")
    return values | {_KEY: stored}


def remove_release_metadata(values: Json) -> Json:
    return {key: value for key, value in values.items() if key != _KEY}


def compute_values_digest(values: Json) -> str:
    # Helm gives 1.0 back as 1.
    text = json.dumps(remove_release_metadata(values))
    return compute_digest(
        json.loads(text, parse_float=lambda number: int(n) if (n := float(number)).is_integer() else n)
    )


def is_written_by_us(release: Release) -> bool:
    return parse_release_metadata(release).revision == release.revision


def is_in_progress(release: Release | None, lease_holder: str) -> bool:
    """Whether f239050 or earlier wrote this revision, and was interrupted before its rollout ended."""
    stored = parse_release_metadata(release)
    if not release or not is_written_by_us(release) or not stored.fallback:
        return False
    if stored.format == 1:
        # It had no annotation, so the only sign is that its run still holds the Lease.
        return bool(stored.unavailable) and stored.run in lease_holder
    return CONCLUDED not in release.annotations


def is_pristine(release: Release) -> bool:
    """Whether the values are still exactly those that we sent."""
    return parse_release_metadata(release).sent == compute_values_digest(release.values)


def select_existing_values(release: Release | None, paths: list[KeyPath]) -> Json:
    """Those of `paths` that the release has set. Dropping one would restart pods."""
    values = release.values if release else {}
    return merge_trees(
        *(build_nested(path, get_nested(values, path)) for path in paths if get_nested(values, path))
    )
