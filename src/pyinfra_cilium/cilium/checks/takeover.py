"""A Cilium that something else installed or changed."""

from collections.abc import Iterator

from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_agent_daemon_set
from pyinfra_cilium.cilium.names import NAMESPACE, RBAC, RELEASE
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.cilium.settings.images import TAGS
from pyinfra_cilium.cilium.values.restarts import STAMPS, SWITCHES
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.masking import mask_secrets
from pyinfra_cilium.core.nested_dict import build_nested, get_nested, iter_leaves, merge_trees
from pyinfra_cilium.helm import record
from pyinfra_cilium.helm.values import find_dropped_values, format_assignment
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.ownership import get_controller

_HUBBLE = ("hubble-generate-certs", "hubble-relay", "hubble-ui")
_ACCOUNTS = ("cilium", "cilium-operator", *_HUBBLE)
# What a Cilium from plain manifests consists of, as kubespray installed it up to 2.27.
PLAIN_INSTALL = [
    Ref(group, kind, "" if group == RBAC else NAMESPACE, name)
    for group, kind, names in (
        ("apps", "DaemonSet", ("cilium",)),
        ("apps", "Deployment", ("cilium-operator", "hubble-relay", "hubble-ui")),
        ("batch", "CronJob", ("hubble-generate-certs",)),
        ("batch", "Job", ("hubble-generate-certs",)),
        (
            "",
            "Service",
            ("hubble-metrics", "hubble-relay-metrics", "hubble-relay", "hubble-ui", "hubble-peer"),
        ),
        ("", "ConfigMap", ("cilium-config", "ip-masq-agent", "hubble-relay-config", "hubble-ui-nginx")),
        ("", "Secret", ("hubble-ca-secret", "hubble-relay-client-certs", "hubble-server-certs")),
        (RBAC, "ClusterRoleBinding", _ACCOUNTS),
        (RBAC, "ClusterRole", _ACCOUNTS),
        ("", "ServiceAccount", _ACCOUNTS),
    )
    for name in names
]


def find_other_manager(observed: Observed) -> str | None:
    """What manages Cilium here, if that is a controller or a release that is not ours to change."""
    for chart in observed.list_kind("HelmChart"):
        unmanaged = "helmcharts.helm.cattle.io/unmanaged" in get_nested(chart, "metadata.annotations", {})
        if chart["metadata"]["name"] in ("cilium", "rke2-cilium") and not unmanaged:
            return str(Ref.of(chart))
    agents = get_agent_daemon_set(observed)
    if agents is None:
        return None
    namespace = agents["metadata"]["namespace"]
    release = get_nested(agents, ("metadata", "annotations", "meta.helm.sh/release-name"), RELEASE)
    elsewhere = (namespace, release) != (NAMESPACE, RELEASE)
    return get_controller(agents) or (
        f'the release "{release}" in the namespace {namespace}' if elsewhere else None
    )


def build_managed_elsewhere_error(manager: str) -> Finding:
    way_out = ""
    if manager.startswith("HelmChart"):
        way_out = 'The k3s deploy takes a HelmChart over with cilium_allow=["takeover"]; '
    return Finding(
        "managed-elsewhere",
        f"Cilium is managed by {manager}, so it is left alone; change it there. "
        f"{way_out}cilium_install_only=True makes this run pass",
        "invalid",
    )


def build_adoption_error(refs: list[Ref]) -> Finding:
    return Finding(
        "adopt",
        f"Cilium runs without a Helm release ({format_truncated_list(map(str, refs), 40)}); "
        'set cilium_allow=["adopt"] to take these over in place',
    )


def check_lost_values(desired: Desired, observed: Observed, *, is_metadata_only: bool) -> Iterator[Finding]:
    """Values that the next revision would drop or change without the user having said so."""
    release = observed.release
    if not release:
        return
    # The role's tags belong to the chart version that it installed.
    role_tags = [(*image.split("."), "tag") for image in TAGS if desired.settings.profile == "kubespray"]
    dropped = find_dropped_values(release, desired.values, {*SWITCHES, *STAMPS, *role_tags})
    # What is kept here belongs in the inventory too, or a rebuilt cluster would come up different.
    kept = (build_nested(path, value) for path, value in iter_leaves(desired.derived) if value != "")
    paste = format_assignment("cilium_extra_values", merge_trees(*kept, dropped))
    if record.is_pristine(release):
        if dropped and not desired.settings.configured:
            yield Finding(
                "forgotten-data",
                "the inventory has no Cilium settings, but the release has. Put them back, "
                f"or write cilium_extra_values={{}} to drop them:{paste}",
                "invalid",
            )
        return
    if dropped and is_metadata_only:
        paths = format_truncated_list((".".join(path) for path, _ in iter_leaves(dropped)), 40)
        yield build_notice(
            "foreign-values", f"dropping values that change nothing in {release.version}: {paths}"
        )
    elif dropped:
        yield Finding(
            "foreign-values",
            "something else wrote values that the inventory lacks. Set cilium_profile if a role did, "
            f'or cilium_allow=["foreign-values"] to drop them, or add them:{paste}',
        )
    if not is_metadata_only and not record.parse_release_metadata(release).sent:
        running = merge_trees(get_nested(release.chart, "values", {}), release.values)
        for variable, path in desired.settings.corrected.items():
            before, after = get_nested(running, path), get_nested(desired.values, path)
            if after is not None and (before or after) and before != after:
                yield Finding(
                    "takeover-change",
                    f"the role ignored {variable} or got it wrong; it would now set {path} "
                    f'to {mask_secrets(after, path)!r}. Remove it, or set cilium_allow=["takeover-change"]',
                )
