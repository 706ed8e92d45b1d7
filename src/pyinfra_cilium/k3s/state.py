"""What a host has of k3s, read with one command."""

import base64
import hashlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from shlex import quote

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.host.report import KeyValueOutput
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.k3s import options, units
from pyinfra_cilium.k3s.options import CONFIG
from pyinfra_cilium.k3s.release import K3sVersion, find_release
from pyinfra_cilium.k3s.settings import DesiredNode

KUBECONFIG = "/etc/rancher/k3s/k3s.yaml"
# There from the first write until the service runs what was written. It names the version from before.
UNFINISHED = "/etc/rancher/k3s/.restart-pending"
# There from the founding of a cluster until its first manifests are applied.
UNBOOTSTRAPPED = "/etc/rancher/k3s/.manifests-pending"
DATA_DIR = "/var/lib/rancher/k3s"
_HEADER = "# Written by pyinfra-cilium; change the inventory instead. {digest}\n"

_SCRIPT = f"""\
set +e
PATH=$PATH:/usr/sbin:/sbin
show() {{ for f; do [ -f "$f" ] && echo "file $(base64 <"$f" | tr -d '\\n') $f"; done; }}
[ "$(id -u)" = 0 ] && echo "has root"
echo "machine $(uname -m)"; echo "hostname $(uname -n)"
command -v systemctl >/dev/null && echo "has systemd"
systemctl is-enabled --quiet nm-cloud-setup.service && echo "has nm-cloud-setup"
[ "$(getenforce)" = Enforcing ] && ! [ -f /usr/share/selinux/packages/k3s.pp ] && echo "has selinux"
awk '$1 == "memory" && $4 == 0 {{ print "has no-memory-cgroup" }}' /proc/cgroups
grep -w cgroup_disable=memory /proc/cmdline | grep -qvw cgroup_enable=memory && echo "has no-memory-cgroup"
ip -o addr show scope global | awk '{{ print "address", $2, $4 }}'
{{ ip route show default; ip -6 route show default; }} |
  awk '{{ for (i = 1; i < NF; i++) if ($i == "dev") print "link", $(i + 1) }}'
for unit in {units.FOLDER}/k3s*.service /usr/lib/systemd/system/k3s*.service; do
  [ -f "$unit" ] || continue
  name=${{unit##*/}}
  show "$unit" "$unit.env" "$unit.d"/*.conf "/etc/default/${{name%.*}}" "/etc/sysconfig/${{name%.*}}"
  systemctl is-active --quiet "$name" && echo "active $name"
  systemctl is-enabled --quiet "$name" && echo "enabled $name"
  runs=$(sed -nE 's,^ExecStart=(/[^ ]*/k3s) .*,\\1,p' "$unit")
  binary=${{runs:-$binary}}
done
echo "version $("$binary" --version | head -n 1)"
show {CONFIG} {CONFIG}.d/*.yaml {CONFIG}.d/*.yml {UNFINISHED} {UNBOOTSTRAPPED} "$kubeconfig"
[ -n "$(find {CONFIG} -perm /077)" ] && echo "has open-config"
show "$data/server/token" "$data/server/agent-token" "$data/agent/server-ca.crt"
[ -d "$data/server/db/etcd/member" ] && echo "datastore etcd"
[ -f "$data/server/db/state.db" ] && echo "datastore sqlite"
find "$data/server/manifests" -type f | grep -E '[.](ya?ml|json)$' | while IFS= read -r path; do
  echo "manifest $path"
  grep -q HelmChart "$path" && grep -q cilium "$path" && show "$path"
done
true
"""


def format_config(body: str) -> str:
    """The digest tells our file from one that someone else wrote or edited."""
    return _HEADER.format(digest=hashlib.sha256(body.encode()).hexdigest()[:16]) + body


def get_token_password(token: str) -> str:
    """A full token is `K10<CA hash>::<user>:<password>`."""
    return re.sub(r"^K10\w*::[^:]*:", "", token.strip())


@dataclass(frozen=True)
class NodeState:
    """The defaults describe a bare host."""

    desired: DesiredNode
    machine: str = "x86_64"
    hostname: str = ""
    # Of root, systemd, nm-cloud-setup, no-memory-cgroup, selinux (enforcing, without k3s's policy) and
    # open-config.
    has: frozenset[str] = frozenset({"root", "systemd"})
    # Link, and address with prefix length.
    addresses: tuple[tuple[str, ...], ...] = ()
    link: str = ""
    release: K3sVersion | None = None
    unit: units.Unit | None = None
    active: bool = False
    enabled: bool = False
    stored: str = ""
    manifests: tuple[str, ...] = ()
    files: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.desired.name

    @property
    def role(self) -> str:
        return self.desired.role

    @property
    def binary(self) -> str:
        return self.unit.binary if self.unit else _get_new_binary_path(self.desired)

    @property
    def unit_name(self) -> str:
        return self.unit.name if self.unit else units.NAMES[self.role]

    def _parse_file(self, path: str) -> Json:
        found: object = next(
            iter(yaml_loader.parse_documents(self.files.get(path, ""), f"{path} on {self.name}")), {}
        )
        if not isinstance(found, dict):
            raise PreflightError(
                build_invalid("file", f"{path} on {self.name} is not a map of k3s's options")
            )
        return found

    @cached_property
    def own(self) -> Json:
        """The options in the two places that we rewrite: config.yaml and the unit's command."""
        return options.combine_options(self._parse_file(CONFIG), self.unit.flags if self.unit else {})

    @cached_property
    def drop_ins(self) -> dict[str, Json]:
        return {
            path: self._parse_file(path) for path in sorted(self.files) if path.startswith(f"{CONFIG}.d/")
        }

    def effective(self, config: Json, flags: Json | None = None) -> Json:
        """What k3s runs with, given that content of config.yaml."""
        environment = self.unit.environment if self.unit else {}
        return options.combine_options(
            environment, options.merge_drop_ins(config, self.drop_ins.values()), flags or {}
        )

    @cached_property
    def running(self) -> Json:
        return self.effective(self._parse_file(CONFIG), self.unit.flags if self.unit else None)

    @property
    def is_ours(self) -> bool:
        text = self.files.get(CONFIG, "")
        return text == format_config(text.partition("\n")[2]) and not (self.unit and self.unit.flags)

    def data(self, path: str) -> str:
        return self.files.get(
            f"{options.get_last_value(self.running, 'data-dir', DATA_DIR)}/{path}", ""
        ).strip()

    @property
    def kubeconfig(self) -> str:
        return self.files.get(options.get_last_value(self.running, "write-kubeconfig", KUBECONFIG), "")

    @property
    def datastore(self) -> str:
        """etcd, sqlite or external, on a server that holds a cluster."""
        return (
            "external" if "datastore-endpoint" in self.running and self.data("server/token") else self.stored
        )

    @property
    def is_member(self) -> bool:
        return bool(self.datastore if self.role == "server" else self.data("agent/server-ca.crt"))

    @property
    def oldest_release(self) -> K3sVersion | None:
        """The version that may still be running, if an upgrade was cut off."""
        return find_release(self.files.get(UNFINISHED, "")) or self.release


def _get_new_binary_path(desired: DesiredNode) -> str:
    return f"{desired.host.bin_dir.rstrip('/')}/k3s"


def _list_paths(stated: Json) -> tuple[str, str]:
    return options.get_last_value(stated, "data-dir", DATA_DIR), options.get_last_value(
        stated, "write-kubeconfig", KUBECONFIG
    )


def read_state(shell: Shell, desired: DesiredNode) -> NodeState:
    def read(places: tuple[str, str]) -> NodeState:
        given = zip(("data", "kubeconfig", "binary"), (*places, _get_new_binary_path(desired)), strict=True)
        variables = "".join(f"{name}={quote(value)}\n" for name, value in given)
        return parse_state(desired, shell.run(f"{variables}({_SCRIPT}) 2>/dev/null"))

    state = read(_list_paths(desired.options))
    return (
        state
        if _list_paths(state.running) == _list_paths(desired.options)
        else read(_list_paths(state.running))
    )


def parse_state(desired: DesiredNode, output: str) -> NodeState:
    report = KeyValueOutput(output)
    files = {
        path: base64.b64decode(content).decode(errors="replace")
        for content, _, path in (entry.partition(" ") for entry in report.all("file"))
    }
    unit = _select_unit(desired.name, files)
    return NodeState(
        desired,
        machine=report.first("machine"),
        hostname=report.first("hostname"),
        has=frozenset(report.all("has")),
        addresses=tuple(tuple(entry.split()) for entry in report.all("address")),
        link=report.first("link"),
        release=find_release(report.first("version")),
        unit=unit,
        active=bool(unit and unit.name in report.all("active")),
        enabled=bool(unit and unit.name in report.all("enabled")),
        stored=report.first("datastore"),
        manifests=tuple(sorted(report.all("manifest"))),
        files=files,
    )


def _select_unit(host: str, files: dict[str, str]) -> units.Unit | None:
    found = []
    for path in (path for path in files if path.endswith(".service")):
        try:
            unit = units.read_unit(path, files)
        except ValueError as error:
            advice = f"make it `ExecStart=/usr/local/bin/k3s server` (or agent), with the flags in {CONFIG}"
            raise PreflightError(build_invalid("k3s-unit", f"{host}: {path}: {error}; {advice}")) from None
        if unit and not path.startswith(units.FOLDER):
            raise PreflightError(
                build_invalid("k3s-unit", f"{host}: {path} belongs to a package; manage k3s with that")
            )
        found += [unit] if unit else []
    if len(found) > 1:
        names = " and ".join(unit.name for unit in found)
        raise PreflightError(
            build_invalid("k3s-unit", f"{host}: both {names} run k3s; remove the one that is not in use")
        )
    return next(iter(found), None)
