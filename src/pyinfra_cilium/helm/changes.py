"""What changes between two renderings of a chart."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pyinfra_cilium.core.diff import PlanEntry, diff_fields, summarize_fields
from pyinfra_cilium.core.findings import format_count
from pyinfra_cilium.core.nested_dict import Json, get_nested, iter_leaves
from pyinfra_cilium.helm.release import Release
from pyinfra_cilium.kube.diff import diff_object, format_subject, is_main_config
from pyinfra_cilium.kube.health import WORKLOAD_KINDS, is_on_delete
from pyinfra_cilium.kube.objects import Ref


def diff_values(
    old: Json, new: Json, subject: str = "values", *, first: Json | None = None
) -> list[PlanEntry]:
    """Changes to the keys of `first` come before the others."""
    own = tuple(".".join(path) + end for path, _ in iter_leaves(first or {}) for end in ":[")
    changed = tuple(sorted(diff_fields(old or None, new), key=lambda text: not text.startswith(own)))
    return [PlanEntry("~" if old else "+", subject, summarize_fields(changed), changed)] if changed else []


def summarize_revisions(newest: Release | None, versions: Sequence[str | None]) -> Iterator[str]:
    """What a plan says of each new revision. `versions` starts with the running one, or None."""
    if newest and newest.status != "deployed":
        yield f"revision {newest.revision} is {newest.status}, and is replaced"
    for before, after in pairwise(versions):
        yield "a new revision" if before == after else " → ".join(filter(None, (before, after)))


def diff_chart_objects(old: Iterable[Json], new: Iterable[Json]) -> list[PlanEntry]:
    """Secrets count only by being there: the chart makes new certificates for every dry run."""
    before, after = ({Ref.of(obj): obj for obj in objects} for objects in (old, new))
    lines = []
    for ref, obj in after.items():
        if ref in before and ref.kind == "Secret":
            continue
        if line := diff_object(ref, before.get(ref), obj):
            lines.append(line if ref in before or is_main_config(ref) else replace(line, fields=()))
    return lines + [PlanEntry("-", format_subject(ref)) for ref in before if ref not in after]


def get_pod_templates(objects: Iterable[Json]) -> dict[Ref, Json]:
    return {Ref.of(obj): get_nested(obj, "spec.template") for obj in objects if obj["kind"] in WORKLOAD_KINDS}


def list_restarts(
    old: Iterable[Json],
    new: Iterable[Json],
    live: Mapping[Ref, Json],
    edited: Iterable[Ref],
    unfinished: Mapping[Ref, Json | None] | None = None,
) -> dict[Ref, str]:
    """The workloads whose pods are replaced. `edited` ones get their template back.

    `unfinished` has the DaemonSets of a rollout that has not ended, each with the template of the pods that
    it
    has yet to reach, where that is known.
    """
    templates, unfinished = get_pod_templates(old), unfinished or {}
    found: dict[Ref, str] = {}
    for obj in new:
        ref, template = Ref.of(obj), get_nested(obj, "spec.template")
        if ref not in templates or ref not in live or is_on_delete(obj):
            continue
        pods = get_nested(live[ref], "status.currentNumberScheduled") or get_nested(
            live[ref], "status.replicas", 0
        )
        reached = get_nested(live[ref], "status.updatedNumberScheduled", 0)
        if template == templates[ref] and ref not in edited:
            pods = pods - reached if ref in unfinished else 0
        elif template == unfinished.get(ref):
            pods = reached
        if pods:
            found[ref] = f"{ref.name} ({format_count(pods, 'pod')})"
    return found


def list_images(tree: Any) -> Iterator[str]:
    """The image of every container in rendered objects."""
    if isinstance(tree, dict):
        if isinstance(tree.get("image"), str):
            yield tree["image"]
        tree = list(tree.values())
    if isinstance(tree, list):
        for item in tree:
            yield from list_images(item)
