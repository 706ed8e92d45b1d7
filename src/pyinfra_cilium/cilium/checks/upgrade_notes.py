"""What Cilium's upgrade guide asks of a cluster before a version, for the clusters that it concerns."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from packaging.version import Version

from pyinfra_cilium.cilium.checks.config import Config
from pyinfra_cilium.cilium.checks.policies import build_policy_finder, find_service_port_rules
from pyinfra_cilium.cilium.desired import Desired
from pyinfra_cilium.cilium.inspection.agents import get_running_version
from pyinfra_cilium.cilium.objects.kinds import GROUP
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import Finding, build_notice, format_truncated_list
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.core.versions import get_minor
from pyinfra_cilium.kube.objects import Ref

_NODE_CONFIGS = Ref("apiextensions.k8s.io", "CustomResourceDefinition", "", f"ciliumnodeconfigs.{GROUP}")
# What is read for these notes, besides the network policies.
CRDS = [_NODE_CONFIGS]


class Note(NamedTuple):
    # The minor of Cilium 1 that the note is for.
    minor: int
    # Given the target's values and the cluster. A list names the objects that are concerned.
    applies: Callable[[Config, Observed], object]
    finding: Finding
    # For a change that was backported: the first patch of each minor with it, from `minor` on.
    patches: tuple[str, ...] = ()

    def is_included(self, version: str) -> bool:
        """Return whether Cilium `version` has the change that the note describes."""
        first = next((patch for patch in self.patches if get_minor(patch) == get_minor(version)), None)
        return Version(version) >= Version(first) if first else get_minor(version) >= (1, self.minor)


def _is_meshed(config: Config) -> bool:
    return config.on("clustermesh.useAPIServer") or config.on("clustermesh.config.enabled")


def _must(message: str) -> Finding:
    return Finding("upgrade-note", message)


def _mind(message: str) -> Finding:
    return build_notice("upgrade-note", message)


NOTES = (
    Note(
        17,
        lambda c, _: not c.number("MTU"),
        _mind("the MTU is now the lowest of all of a node's links, not the main one's; cilium_mtu sets it"),
    ),
    Note(
        18,
        lambda c, _: c.encryption == "ipsec" and c.tunnel,
        _mind("IPsec now wraps the tunnel, so firewalls between nodes must let ESP through"),
    ),
    Note(
        18,
        lambda c, _: c.on("labels") and "serviceaccount" not in c.text("labels"),
        _mind(
            "the service account joins your own identity labels, so pods get new identities, with some drops"
        ),
    ),
    Note(
        18,
        lambda c, _: c.on("eni.enabled"),
        _mind("the operator needs the IAM permission ec2:DescribeRouteTables"),
    ),
    Note(
        18,
        find_service_port_rules,
        _mind(
            "a rule with toServices and toPorts now denies its traffic while the Service is missing, or has "
            "no selector and no backends; check the Services of these policies"
        ),
        patches=("1.18.17", "1.19.11", "1.20.5"),
    ),
    Note(
        19,
        lambda c, _: _is_meshed(c) and get_nested(c.values, "clustermesh.policyDefaultLocalCluster") is None,
        _must(
            "policies select pods of the own cluster alone, which can cut traffic across the mesh; set "
            "clustermesh.policyDefaultLocalCluster to false to keep them as they are, or to true once they "
            "name clusters"
        ),
    ),
    Note(
        19,
        lambda c, _: (
            c.on("clustermesh.useAPIServer")
            and not c.on("clustermesh.config.enabled")
            and get_nested(c.values, "clustermesh.apiserver.tls.authMode") is None
        ),
        _must(
            "the mesh's API server needs the ConfigMap clustermesh-remote-users; or set "
            "clustermesh.apiserver.tls.authMode: legacy"
        ),
    ),
    Note(
        19,
        lambda c, _: c.encryption == "ipsec" and c.bpf_host_routing,
        _mind(
            "IPsec now uses eBPF host routing, which needs a kernel with commit c43272299488; "
            "cilium_enable_host_legacy_routing avoids it"
        ),
    ),
    Note(
        19,
        build_policy_finder(lambda above, key, value: key in ("fromRequires", "toRequires") and value),
        _must("fromRequires and toRequires are gone; rewrite these policies"),
    ),
    Note(
        19,
        build_policy_finder(lambda above, key, value: key == "matchPattern" and str(value).startswith("**.")),
        _mind('a DNS pattern that starts with "**." now allows subdomains of any depth'),
    ),
    Note(
        20,
        build_policy_finder(lambda above, key, value: above == "rules" and key in ("kafka", "l7", "l7proto")),
        _must("rules for Kafka and other L7 parsers are gone; take them out of these policies"),
    ),
    Note(
        20,
        lambda c, _: c.on("authentication.mutual.spire.enabled"),
        _mind("mutual authentication is deprecated"),
    ),
    Note(
        20,
        lambda c, _: c.replaces_kube_proxy and c.on("socketLB.hostNamespaceOnly"),
        _mind(
            "a pod's connection to a NodePort is now balanced at that pod, so policies must allow it to the "
            "backends"
        ),
    ),
    Note(
        20,
        # From 1.20.2 the CRD has that version again.
        lambda c, observed: (
            c.version < Version("1.20.2")
            and "v2alpha1" in get_nested(observed.objects.get(_NODE_CONFIGS), "status.storedVersions", ())
        ),
        Finding(
            "stored-version",
            f"the operator cannot update the CRD {_NODE_CONFIGS.name} while that lists v2alpha1 as stored. "
            "Run:\n      kubectl get ciliumnodeconfigs -A -o json | kubectl replace -f -\n"
            f"      kubectl patch crd {_NODE_CONFIGS.name} --subresource status --type merge "
            """-p '{"status": {"storedVersions": ["v2"]}}'""",
        ),
    ),
)


def select_notes(running: str, target: str) -> list[Note]:
    return [note for note in NOTES if note.is_included(target) and not note.is_included(running)]


def check(desired: Desired, observed: Observed) -> Iterator[Finding]:
    running, config = get_running_version(observed), Config(desired)
    for note in select_notes(running, desired.version) if running else ():
        if found := note.applies(config, observed):
            which = f": {format_truncated_list(found)}" if isinstance(found, list) else ""
            since = ", ".join(note.patches) or f"1.{note.minor}"
            yield replace(note.finding, message=f"Cilium {since}: {note.finding.message}{which}")
