"""Version numbers."""

import re
from collections.abc import Iterable

from packaging.version import Version


def get_minor(version: str) -> tuple[int, int]:
    parsed = Version(version)
    return parsed.major, parsed.minor


def count_minors_between(one: str, other: str) -> int:
    return abs(get_minor(one)[1] - get_minor(other)[1])


def parse_kubernetes_minor(git_version: str) -> tuple[int, int] | None:
    """Parse the API server's gitVersion, which can have a suffix, as in `v1.33.5-eks-113cf36`."""
    match = re.match(r"v?(\d+)\.(\d+)", git_version)
    return (int(match[1]), int(match[2])) if match else None


def select_newest_patches(versions: Iterable[str]) -> dict[tuple[int, int], str]:
    """Return the newest of `versions` in each minor, in ascending order."""
    return {get_minor(version): version for version in sorted(versions, key=Version)}
