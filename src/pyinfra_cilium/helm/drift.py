"""How live objects differ from what their release rendered."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pyinfra_cilium.core.diff import PlanEntry, diff_fields, summarize_fields
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.diff import format_subject
from pyinfra_cilium.kube.health import WORKLOAD_KINDS
from pyinfra_cilium.kube.objects import Ref

# These are meant to go away, or are rewritten by a controller.
_TRANSIENT = {"Job", "Endpoints", "EndpointSlice"}


@dataclass(frozen=True)
class Drift:
    lines: list[PlanEntry] = field(default_factory=list)
    # Objects that are there with other content.
    edited: list[Ref] = field(default_factory=list)
    notices: list[Finding] = field(default_factory=list)


def get_persistent_objects(release: Release) -> dict[Ref, Json]:
    return {Ref.of(obj): obj for obj in release.objects if obj["kind"] not in _TRANSIENT}


def compute_drift(release: Release, live: Mapping[Ref, Json]) -> Drift:
    drift = Drift()
    for ref, rendered in get_persistent_objects(release).items():
        if ref not in live:
            drift.lines.append(PlanEntry("+", format_subject(ref), "drift: it was deleted"))
            continue
        wanted, actual = _get_compared_fields(rendered), _get_compared_fields(live[ref])
        if changes := tuple(diff_fields({key: actual.get(key) for key in wanted}, wanted)):
            names = summarize_fields(changes)
            drift.lines.append(
                PlanEntry("~", format_subject(ref), f"drift: {names}", tuple(f"{c} (drift)" for c in changes))
            )
            drift.edited.append(ref)
        if ref.kind == "ConfigMap" and (added := sorted(actual.keys() - wanted.keys())):
            drift.notices.append(
                build_notice(
                    "extra-keys",
                    f"{ref.name} keeps keys that were added by hand: {format_truncated_list(added)}",
                )
            )
    return drift


def plan_drift_repair(
    release: Release | None, live: Mapping[Ref, Json], allow: Collection[str]
) -> tuple[Drift, list[Finding]]:
    """Only a finished revision says what should be there. Drift that is allowed is reported and left."""
    drift = compute_drift(release, live) if release and release.status == "deployed" else Drift()
    if "drift" not in allow:
        return drift, list(drift.notices)
    left = [build_notice("drift", f"left as it is: {line.subject}, {line.summary}") for line in drift.lines]
    return Drift(), drift.notices + left


def _get_compared_fields(obj: Json) -> Json:
    """The fields that decide what runs, and that a server stores just as they were given."""
    if obj["kind"] == "ConfigMap":
        return {
            key: "" if value is None else str(value) for key, value in get_nested(obj, "data", {}).items()
        }
    if obj["kind"] not in WORKLOAD_KINDS:
        return {}
    found = {"replicas": get_nested(obj, "spec.replicas")}
    pod = get_nested(obj, "spec.template.spec")
    for container in (*get_nested(pod, "initContainers", []), *get_nested(pod, "containers", [])):
        name = container["name"]
        found |= {f"{name}.{key}": container.get(key) or [] for key in ("image", "command", "args")}
        found |= {
            f"{name}.env.{v['name']}": str(get_nested(v, "value", ""))
            for v in get_nested(container, "env", [])
        }
    return {key: value for key, value in found.items() if value is not None}
