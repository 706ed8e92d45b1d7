"""A run's report as data, and as JSON. docs/pipelines.md describes the format."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import msgspec

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.diff import PlanEntry
from pyinfra_cilium.core.findings import PreflightError, build_invalid

_FORMAT = 1
NOT_PLANNED, NO_CHANGE, PENDING, PAUSED = "not planned", "no change", "changes pending", "paused"
APPLIED, INTERRUPTED, REFUSED, FAILED = "applied", "interrupted", "refused", "failed"
DRIFTED = "drifted"
# The outcomes that leave something to be done, though nothing is wrong.
UNFINISHED = PENDING, PAUSED, DRIFTED


@dataclass
class ClusterReport:
    """What one call of a deploy has found or done on one cluster."""

    deploy: str
    cluster: str
    call: int = 1
    outcome: str = NOT_PLANNED
    title: str = ""
    lines: list[PlanEntry] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    notices: list[dict[str, str]] = field(default_factory=list)
    errors: list[dict[str, str]] = field(default_factory=list)
    # By variable name: the inputs that are not secret, such as `cilium_verify` or a local chart's digest.
    inputs: dict[str, str] = field(default_factory=dict)
    # A digest of all that the plan would write and of all inputs, including the secret ones.
    seal: str = ""

    @property
    def key(self) -> tuple[str, str, int]:
        return self.deploy, self.cluster, self.call


class _Header(msgspec.Struct):
    format: int


class _Report(_Header):
    clusters: list[ClusterReport]


def encode_report(entries: Sequence[ClusterReport]) -> str:
    return (
        json.dumps({"format": _FORMAT, "clusters": list(map(asdict, entries))}, indent=2, ensure_ascii=False)
        + "\n"
    )


def read_entries(path: str) -> list[ClusterReport]:
    """Read a JSON report. Unknown keys are ignored, so that a later version can add some to format 1."""
    text = yaml_loader.decode_text(yaml_loader.read_file(path), path)
    try:
        report = json.loads(text)
        if msgspec.convert(report, _Header).format > _FORMAT:
            raise PreflightError(
                build_invalid("newer-format", f"a newer pyinfra-cilium wrote {path}; upgrade this package")
            )
        entries = msgspec.convert(report, _Report).clusters
        if len({entry.key for entry in entries}) < len(entries):
            raise ValueError("two clusters have the same deploy, cluster and call")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        message = f"{path} is not a JSON file that cilium_report wrote: {error}"
        raise PreflightError(build_invalid("saved-plan", message)) from None
    return entries
