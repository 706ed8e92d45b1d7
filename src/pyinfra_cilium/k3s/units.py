"""systemd units: ours, and those that another installer wrote."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from posixpath import basename

from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.templates import render_text
from pyinfra_cilium.k3s import options
from pyinfra_cilium.k3s.settings import AGENT, SERVER

FOLDER = "/etc/systemd/system"
# The names that k3s's own installer uses.
NAMES = {SERVER: "k3s.service", AGENT: "k3s-agent.service"}
# With its continuation lines.
_EXEC_START = re.compile(r"^[ \t]*ExecStart[ \t]*=((?:.*\\\n)*.*)", re.M)


@dataclass(frozen=True)
class Unit:
    name: str
    text: str = field(repr=False)
    binary: str
    role: str
    flags: Json = field(repr=False)
    environment: Json = field(repr=False)


@cache
def build_unit(binary: str, role: str) -> str:
    return render_text("k3s.service.j2", command=_parse_command(binary, role)) + "\n"


def remove_flags(unit: Unit) -> str:
    """Only the command changes, so whatever else the unit says stays in force."""
    line = f"ExecStart={_parse_command(unit.binary, unit.role)}"
    return _EXEC_START.sub(lambda _: line, unit.text) if unit.flags else unit.text


def _parse_command(binary: str, role: str) -> str:
    return shlex.join([binary, role]).replace("%", "%%")


def _parse_assignments(texts: list[str]) -> dict[str, str]:
    pairs = (
        re.findall(r"""(?<![\w#])(K3S_\w+)=["']?([^\s"']*)""", re.sub(r"(?m)^\s*#.*", "", t)) for t in texts
    )
    return {name: value for found in pairs for name, value in found}


def read_unit(path: str, files: Mapping[str, str]) -> Unit | None:
    """None for a unit that does not run k3s itself. Raises ValueError for one that cannot be taken over."""
    name, text = basename(path), files[path]
    if not (start := _EXEC_START.search(text)):
        return None
    command = re.sub(r"(?m)^\s*[#;].*\n", "", start[1]).replace("\\\n", " ").rstrip("\\ \t")
    if not re.search(r"\bk3s\b.*\b(server|agent)\b", command) or re.search(
        r"\b(etcd-snapshot|kubectl) ", command
    ):
        return None
    binary, *words = shlex.split(command.replace("%%", "%"))
    role = words.pop(0) if words else ""
    if role not in NAMES or not binary.startswith("/") or re.search(r"[$%]", command.replace("%%", "")):
        raise ValueError("its ExecStart is not a plain `/path/k3s server|agent --flag ...`")
    drop_ins = {other: files[other] for other in files if other.startswith(f"{path}.d/")}
    for other, content in drop_ins.items():
        if _EXEC_START.search(content):
            raise ValueError(f"{other} replaces its ExecStart")
    stem = name.removesuffix(".service")
    sourced = [files.get(f, "") for f in (f"/etc/default/{stem}", f"/etc/sysconfig/{stem}", f"{path}.env")]
    environment = _parse_assignments([_EXEC_START.sub("", text), *drop_ins.values(), *sourced])
    flags = options.parse_flags(words)
    unit = Unit(name, text, binary, role, flags, options.parse_environment(environment))
    if "config" in unit.flags | unit.environment:
        if (unit.environment | unit.flags)["config"] != options.CONFIG:
            raise ValueError(f"it reads another file than {options.CONFIG}")
        unit.flags["config"] = unit.environment["config"] = None
    return unit
