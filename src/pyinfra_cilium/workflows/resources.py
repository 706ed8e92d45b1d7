"""A set of objects, of any kind."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pyinfra_cilium.core.files import read_manifest
from pyinfra_cilium.core.findings import PreflightError, build_invalid, format_count, raise_for_findings
from pyinfra_cilium.core.model import load_settings
from pyinfra_cilium.core.nested_dict import Json, compute_digest
from pyinfra_cilium.core.plan import Plan
from pyinfra_cilium.core.run_settings import RunSettings
from pyinfra_cilium.core.schema import FieldReader
from pyinfra_cilium.kube.applier import Applier
from pyinfra_cilium.kube.manifests import Manifests, read_manifests
from pyinfra_cilium.kube.metadata import DNS_LABEL
from pyinfra_cilium.kube.pruning import ObjectPlan, outline_manifests
from pyinfra_cilium.workflows.protocol import WorkflowContext, WorkflowOptions

# The deploys own these sets.
_RESERVED_OWNERS = ("cilium", "kube-vip")


@dataclass(frozen=True, kw_only=True)
class ResourcesPlan(Plan):
    objects: ObjectPlan = field(default_factory=ObjectPlan)


class ResourcesWorkflow:
    def __init__(
        self, hosts: dict[str, Json], caller_data: Json, items: Sequence[Json | str], owner: str | None
    ) -> None:
        self.settings, self._findings = load_settings(RunSettings, hosts)
        if owner is not None and (owner in _RESERVED_OWNERS or not re.fullmatch(DNS_LABEL, owner)):
            reserved = " or ".join(f'"{name}"' for name in _RESERVED_OWNERS)
            raise PreflightError(
                build_invalid(
                    "setting", f'owner must be lower-case letters, digits and "-", and not {reserved}'
                )
            )
        listed = [items] if isinstance(items, str | dict) else items
        reader = FieldReader()
        objects = read_manifests(
            reader, [obj for item in listed for obj in read_manifest(item, caller_data)], "manifests"
        )
        raise_for_findings(reader.findings)
        self._manifests, self._owner = Manifests({"manifests": objects}), owner
        # A template may give each host other objects.
        self.options = WorkflowOptions(execution_key=compute_digest([objects, owner]))

    def build_plan(self, context: WorkflowContext) -> ResourcesPlan:
        subject, findings = (
            format_count(len(self._manifests.objects), "object"),
            context.findings + self._findings,
        )
        title = context.format_title(f'{subject} of "{self._owner}"' if self._owner else subject)
        if not context.connection:
            notices = raise_for_findings(findings, self.settings.allow)
            return ResourcesPlan(
                title=title, lines=outline_manifests(self._manifests), notices=notices, provisional=True
            )
        if self._owner:
            key = context.connection.cluster_uid, self._owner
            if context.shared.object_sets.setdefault(key, self._manifests) != self._manifests:
                raise PreflightError(
                    build_invalid(
                        "setting", f'two sets have owner="{self._owner}", and would prune each other'
                    )
                )
        self._applier = Applier(context.connection.api, self._owner)
        objects, more = self._applier.plan(
            self._manifests,
            self._applier.read(),
            lambda _, missing: context.follows_operations and missing != "schema",
        )
        notices = raise_for_findings(findings + more, self.settings.allow)
        return ResourcesPlan(
            title=title,
            lines=objects.lines,
            notices=notices,
            objects=objects,
            fingerprint=objects.fingerprint,
        )

    def apply_plan(
        self, context: WorkflowContext, plan: ResourcesPlan, refresh_plan: Callable[[], ResourcesPlan]
    ) -> bool:
        with context.require_connection().api.transport.retry_for(self.settings.timeout):
            objects = refresh_plan().objects
            self._applier.apply(objects, self.settings.timeout, context.log)
        return False
