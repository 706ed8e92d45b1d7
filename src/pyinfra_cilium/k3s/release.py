"""Versions of k3s. SemVer libraries ignore the `+k3s1`, which counts here."""

import re
from typing import Any, NamedTuple

from pyinfra_cilium.core import converters

_FORM = re.compile(r"v?([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})(?:-rc([0-9]{1,4}))?[+-]k3s([0-9]{1,4})", re.I)
# The candidate number of a final release, which sorts after every real candidate.
_FINAL = 10_000


class K3sVersion(NamedTuple):
    """Ordered as k3s releases are."""

    major: int
    minor: int
    patch: int
    build: int
    candidate: int = _FINAL

    def __str__(self) -> str:
        candidate = "" if self.candidate == _FINAL else f"-rc{self.candidate}"
        return f"v{self.major}.{self.minor}.{self.patch}{candidate}+k3s{self.build}"


# A Kubernetes minor that the two newest minors of Cilium are tested on.
DEFAULT_RELEASE = K3sVersion(1, 34, 3, 1)
# Its etcd 3.5.26 must run before the etcd 3.6 of k3s 1.34 does.
ETCD_STOP = K3sVersion(1, 33, 7, 3)


def find_release(text: str) -> K3sVersion | None:
    if not (found := _FORM.search(text)):
        return None
    major, minor, patch, candidate, build = map(int, found.groups(str(_FINAL)))
    return K3sVersion(major, minor, patch, build, candidate)


def parse_release(value: Any) -> K3sVersion:
    text = str(value) if isinstance(value, K3sVersion) else converters.parse_text(value).replace("%2B", "+")
    if not (found := _FORM.fullmatch(text) and find_release(text)):
        raise ValueError(f"must be a whole k3s version, such as {DEFAULT_RELEASE}")
    return found
