"""Cilium's agents as they run: their versions, and the nodes that have one."""

import re
from collections.abc import Iterable

from packaging.version import Version

from pyinfra_cilium.cilium.chart import get_version_by_digest
from pyinfra_cilium.cilium.names import AGENTS
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.placement import select_nodes

# Other numbers, such as a date or a build number, are not taken for a version of Cilium.
_VERSION_TAG = re.compile(r"v?(1\.[0-9]{2}\.[0-9]+(-(pre|rc)\.[0-9]+)?)")


def find_agent_daemon_set(daemon_sets: Iterable[Json]) -> Json | None:
    """Cilium's DaemonSet, in whichever namespace."""
    return next((obj for obj in daemon_sets if obj["metadata"]["name"] == AGENTS.name), None)


def get_agent_daemon_set(observed: Observed) -> Json | None:
    return find_agent_daemon_set(observed.daemon_sets)


def get_agent_container(observed: Observed) -> Json:
    """The agent's container in the DaemonSet's template, or {}."""
    return dict(get_nested(get_agent_daemon_set(observed), "spec.template.spec.containers", [{}])[0])


def split_image(image: str) -> tuple[str, str]:
    """The tag and the digest of `repository:tag@digest`. Either may be empty."""
    name, _, digest = image.partition("@")
    return name.rpartition("/")[2].partition(":")[2], digest


def parse_tag_version(tag: str) -> str | None:
    found = _VERSION_TAG.match(tag)
    return found[1] if found else None


def get_stored_version(observed: Observed) -> str | None:
    """The version of the chart that Helm last finished. The agents may run another."""
    release = observed.deployed or observed.release
    return release.version if release else None


def get_image_version(image: str, observed: Observed) -> str | None:
    """A digest decides what is pulled, so a digest that we know beats the tag."""
    tag, digest = split_image(image)
    for release in (observed.release, observed.deployed):
        if release and digest and digest == get_nested(release.chart, "values.image.digest"):
            return release.version
    return (digest and get_version_by_digest(digest)) or parse_tag_version(tag)


def list_running_versions(observed: Observed) -> list[str]:
    """The versions that agents run, oldest first. An image that does not tell counts as its chart's."""
    images = observed.agent_images or [get_agent_container(observed).get("image", "")]
    versions = (get_image_version(image, observed) or get_stored_version(observed) for image in images)
    return sorted(set(filter(None, versions)), key=Version)


def get_running_version(observed: Observed) -> str | None:
    """The oldest version that an agent runs."""
    return next(iter(list_running_versions(observed)), None)


def get_pinned_version(values: Json, observed: Observed) -> str | None:
    """The version of the agent's image, where the values and not the chart decide it."""
    image = get_nested(values, "image", {})
    if get_nested(image, "override"):
        return get_image_version(str(image["override"]), observed)
    if not get_nested(image, "useDigest", True):
        return parse_tag_version(str(get_nested(image, "tag", "")))
    digest = get_nested(image, "digest")
    return get_image_version(f"cilium:{get_nested(image, 'tag', '')}@{digest}", observed) if digest else None


def list_nodes_with_agent(observed: Observed) -> set[str]:
    """The nodes on which the DaemonSet, as it is now, puts an agent."""
    agents = get_agent_daemon_set(observed)
    return select_nodes(get_nested(agents, "spec.template.spec", {}), observed.nodes) if agents else set()


def list_nodes_needing_agent(observed: Observed) -> set[str]:
    """Cilium runs only on Linux, and a dead node runs nothing."""
    return {node.name for node in observed.nodes if node.is_linux and not node.dead}
