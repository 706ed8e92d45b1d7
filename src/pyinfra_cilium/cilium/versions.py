"""The known versions of Cilium and its CLI, and what differs between minors."""

from dataclasses import dataclass

from packaging.version import Version

from pyinfra_cilium.core.version_data import VERSION_DATA
from pyinfra_cilium.core.versions import get_minor


@dataclass(frozen=True)
class Minor:
    # The newest known patch.
    patch: str
    kernel: str
    # The first RHEL release whose 4.18 kernel has the backports.
    rhel: str
    # The oldest and newest Kubernetes that Cilium tests.
    kubernetes: list[str]
    gateway_api: str

    @property
    def bgp_api(self) -> str:
        """The API version of the BGP and pool kinds."""
        return "v2" if get_minor(self.patch) >= (1, 18) else "v2alpha1"

    @property
    def peering_policy(self) -> bool:
        return get_minor(self.patch) < (1, 19)


MINORS = {get_minor(minor): Minor(**row) for minor, row in VERSION_DATA["cilium"].items()}
# In ascending order.
KNOWN_VERSIONS: tuple[str, ...] = tuple(VERSION_DATA["digests"]["chart"])
# What a first install gets if the cluster supports it.
DEFAULT_VERSION = MINORS[max(MINORS)].patch
CLI_VERSION: str = VERSION_DATA["defaults"]["cli"]


def get_known_minor(version: str) -> tuple[int, int]:
    """The minor of `version`, or the nearest one in the table."""
    return min(max(get_minor(version), min(MINORS)), max(MINORS))


def get_minor_row(version: str) -> Minor:
    return MINORS[get_known_minor(version)]


def get_embedded_patches(cli_version: str) -> list[str]:
    """Return the newest embedded patch of each minor, in ascending order.

    An unknown CLI is assumed to embed what the nearest older one does, as releases only add charts.
    """
    by_cli: dict[str, list[str]] = VERSION_DATA["embedded_charts"]
    older = [known for known in by_cli if Version(known) <= Version(cli_version)]
    return by_cli[older[-1]] if older else []


def is_embedded(version: str, cli_version: str) -> bool:
    return any(
        get_minor(patch) == get_minor(version) and Version(version) <= Version(patch)
        for patch in get_embedded_patches(cli_version)
    )
