"""All the objects that an inventory asks for."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pyinfra_cilium.cilium.objects import short
from pyinfra_cilium.cilium.objects.convert import convert_peering_policy
from pyinfra_cilium.cilium.objects.ipsec import get_ipsec_ref, uses_ipsec
from pyinfra_cilium.cilium.objects.items import convert_to_item, convert_to_object, is_known_kind, read_item
from pyinfra_cilium.cilium.objects.kinds import (
    KINDS,
    MANIFESTS,
    PEERING_POLICY,
    POOL,
    get_auth_secret_ref,
    get_cilium_ref,
)
from pyinfra_cilium.cilium.objects.projected_state import Incomplete
from pyinfra_cilium.cilium.objects.reader import VersionedReader
from pyinfra_cilium.cilium.objects.spans import list_pool_spans
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.versions import get_minor_row
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.core.schema import get_item_label
from pyinfra_cilium.kube.manifests import Manifests, flatten_lists, format_object_path, read_manifests
from pyinfra_cilium.kube.metadata import NAME
from pyinfra_cilium.kube.objects import Ref


class _Assembly:
    def __init__(self, version: str) -> None:
        self.reader = VersionedReader(version)
        self.by_setting: dict[str, list[Json]] = {}
        self.replaces: set[Ref] = set()
        # The kinds of which an object was refused.
        self.refused_kinds: set[str] = set()

    def add_items(self, setting: str, kind: str, given: list[tuple[str, Any]]) -> None:
        """`given` holds each item after its path."""
        converts = kind == PEERING_POLICY and not get_minor_row(self.reader.version).peering_policy
        items: dict[str, list[Json]] = defaultdict(list)
        for path, typed in given:
            if (item := read_item(self.reader, kind, typed, path)) is None:
                self.refused_kinds.add(kind)
            elif converts:
                self.replaces.add(get_cilium_ref(kind, item["name"]))
                for new_kind, new_items in convert_peering_policy(self.reader, item, path).items():
                    items[new_kind] += new_items
            else:
                items[kind].append(item)
        objects = self.by_setting.setdefault(setting, [])
        for each in KINDS:
            objects += [convert_to_object(each, item, self.reader.version) for item in items[each]]

    def add_manifests(self, manifests: list[Json]) -> None:
        objects = read_manifests(self.reader, manifests, MANIFESTS)
        if len(objects) < len(flatten_lists(manifests)):
            self.refused_kinds |= {*KINDS, "Secret"}
        self.by_setting[MANIFESTS] = [obj for obj in objects if not is_known_kind(obj)]
        for kind in KINDS:
            list_kind = (obj for obj in objects if obj["kind"] == kind and is_known_kind(obj))
            self.add_items(
                MANIFESTS,
                kind,
                [(format_object_path(obj, MANIFESTS), convert_to_item(obj)) for obj in list_kind],
            )

    def add_short_form(self, settings: Settings, values: Json) -> None:
        pools = (obj for objects in self.by_setting.values() for obj in objects if obj["kind"] == POOL)
        ipv6_pools = any(span.ipv6 for pool in pools if is_known_kind(pool) for span in list_pool_spans(pool))
        self.by_setting[short.SETTING] = short.expand_short_form(self.reader, settings, values, ipv6_pools)
        self.replaces.add(get_cilium_ref(PEERING_POLICY, short.OLD_POLICY))
        if not self.by_setting[short.SETTING]:
            self.refused_kinds |= set(KINDS)

    def drop_duplicates(self) -> set[Ref]:
        """Refuse every object that is given twice, keep its first, and return all that are left."""
        sources: dict[Ref, list[str]] = defaultdict(list)
        for setting, objects in self.by_setting.items():
            firsts = []
            for obj in objects:
                sources[ref := Ref.of(obj)].append(setting)
                if len(sources[ref]) == 1:
                    firsts.append(obj)
            objects[:] = firsts
        for ref, settings in sources.items():
            if len(settings) > 1:
                self.refused_kinds.add(ref.kind)
                why = (
                    f"is given {len(settings)} times, in {format_truncated_list(dict.fromkeys(settings))}; "
                    "keep one"
                )
                self.reader.refuse(str(ref), why, "duplicate-object")
        return set(sources)


def build_manifests(settings: Settings, version: str, values: Json) -> tuple[Manifests, list[Finding]]:
    """The objects as Cilium `version` serves them. What is wrong becomes a finding, never an exception."""
    assembly = _Assembly(version)
    # These come first, since they may hold a Secret or a Namespace that the others need.
    if settings.manifests is not None:
        assembly.add_manifests(settings.manifests)
    for kind, row in KINDS.items():
        if (items := getattr(settings, row.attribute)) is not None:
            given = [
                (f"{row.setting}[{get_item_label(item, index)}]", item) for index, item in enumerate(items)
            ]
            assembly.add_items(row.setting, kind, given)
    if settings.bgp:
        assembly.add_short_form(settings, values)
    elif settings.bgp is not None:
        assembly.by_setting[short.SETTING] = []
    elif idle := [
        f"cilium_{name}" for name in short.ATTRIBUTES if name in settings.stated and getattr(settings, name)
    ]:
        message = f"without {short.SETTING}=True nothing reads {format_truncated_list(idle)}"
        assembly.reader.findings.append(build_notice("bgp-unused", message))

    wanted = assembly.drop_duplicates()
    parts = assembly.by_setting, frozenset(assembly.replaces - wanted)
    manifests = (
        Incomplete(*parts, frozenset(assembly.refused_kinds)) if assembly.refused_kinds else Manifests(*parts)
    )
    return manifests, assembly.reader.findings


def _list_auth_secret_names(tree: Any) -> Iterator[str]:
    if isinstance(tree, dict):
        if NAME.fits(name := tree.get("authSecretRef")):
            yield str(name)
        tree = list(tree.values())
    for below in tree if isinstance(tree, list) else ():
        yield from _list_auth_secret_names(below)


def list_referenced_secrets(settings: Settings, values: Json) -> set[Ref]:
    """The Secrets that the checks look for in the cluster."""
    manifests = [
        obj for obj in flatten_lists(settings.manifests or ()) if str(get_nested(obj, "kind")) in KINDS
    ]
    names = _list_auth_secret_names([settings.bgp_peer_configs, settings.bgp_peering_policies, manifests])
    refs = {get_auth_secret_ref(name, values) for name in names}
    return refs | {get_ipsec_ref(values)} if uses_ipsec(values) else refs
