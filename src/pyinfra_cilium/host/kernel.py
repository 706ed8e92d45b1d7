"""Kernel release strings, as `uname -r` prints them."""

import re


def parse_kernel(text: str) -> tuple[int, int, int] | None:
    """`6.1.0-18-amd64` is (6, 1, 0), and `6.8-rc3` is (6, 8, 0). None for anything else."""
    found = re.match(r"(\d{1,3})\.(\d{1,3})(?:\.(\d{1,5}))?", text.strip())
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


def parse_rhel_build(text: str) -> tuple[int, int] | None:
    """The major release and build of a kernel of RHEL or a rebuild: `4.18.0-553.5.1.el8_10` is (8, 553)."""
    found = re.match(r"[\d.]+-(\d{1,6})[\d.]*(?:\.rt[\d.]+)?\.el(\d{1,2})(?!\d|uek|\.elrepo)", text.strip())
    return (int(found[2]), int(found[1])) if found else None
