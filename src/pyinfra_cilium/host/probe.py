"""Everything that the checks need to know of a host, in one command."""

import base64
from dataclasses import dataclass, field
from shlex import quote

from pyinfra_cilium.host.connector import is_context
from pyinfra_cilium.host.report import KeyValueOutput
from pyinfra_cilium.host.shell import Shell
from pyinfra_cilium.host.state import HostState

# The kernel modules of tunnels, encryption and traffic shaping that the probe looks for.
MODULES = ("xfrm_user", "vxlan", "geneve", "wireguard", "esp4", "esp6", "sch_fq", "tcp_bbr")
_KUBECONFIGS = (
    "/etc/kubernetes/admin.conf",
    "/etc/rancher/k3s/k3s.yaml",
    "/etc/rancher/rke2/rke2.yaml",
    "/var/lib/k0s/pki/admin.conf",
    "${KUBECONFIG:-}",
    "$HOME/.kube/config",
)
# A host that has one of these belongs to a cluster. The last ones are those of a kubelet.
_CREDENTIALS = (
    *_KUBECONFIGS[:4],
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/k0s/kubelet.conf",
)
_FIND_KUBECONFIG = """\
for path in {candidates}; do
  if [ -f "$path" ] && [ -r "$path" ]; then
    case $path in /*) ;; *) path=$PWD/$path;; esac
    echo "kubeconfig $path"; echo "content $(base64 <"$path" | tr -d '\\n')"; break
  elif [ -e "$path" ]; then echo "unreadable $path"
  else case $path in *?:?*) echo "several $path"; break;; esac
  fi
done
"""
_MACHINE = 'echo "machine $(uname -m)"; echo "system $(uname -s)"\n'
# Without BTF in sysfs, the agent looks for a vmlinux in /lib/modules, the one such directory that it mounts.
_NODE = """\
set +e
PATH=$PATH:/usr/sbin:/sbin
kernel=$(uname -r)
echo "kernel $kernel"; echo "hostname $(uname -n)"
for path in {credentials}; do [ -e "$path" ] && echo "member $path"; done
read -r id </etc/machine-id && echo "machine_id $id"
[ -d /opt/cni/bin ] && echo "cni_bin $(ls -ldnL /opt/cni/bin)"
grep -q k3s/agent/etc/cni /var/lib/rancher/k3s/agent/etc/containerd/config.toml && echo "k3s flannel"
{{ ip -o addr show scope global; ip route show default; }} | awk '
  $3 ~ /^inet/ && $2 !~ /^(cilium_|lxc|kube-ipvs|nodelocaldns|cni0|flannel)/ {{ print "network", $4 }}
  $1 == "default" {{ for (i = 1; i < NF; i++) if ($i == "dev") print "interface", $(i + 1) }}'
ip -o link show | awk '$2 !~ /^(cilium_|lxc)/ {{
  sub(/(@.*)?:$/, "", $2); print "link", $2
  for (i = 3; i < NF; i++) if ($i == "altname") {{ sub(/\\\\$/, "", $(i + 1)); print "link", $(i + 1) }} }}'
[ -e /proc/net/dev ] && [ ! -e /proc/net/if_inet6 ] && echo ipv6 no
echo "unprivileged_port $(cat /proc/sys/net/ipv4/ip_unprivileged_port_start)"
if cd "/lib/modules/$kernel" && [ -s modules.builtin ] && [ -f modules.dep ]; then
  echo modules known
  {{ cut -d: -f1 modules.builtin modules.dep; ls /sys/module; }} | tr - _ |
    sed -nE 's,^(.*/)?({modules})(\\.ko.*)?$,module \\2,p'
fi
if [ -e /sys/kernel/btf/vmlinux ]; then echo btf yes
elif [ -d /sys/kernel ] && cd "/lib/modules/$kernel" && [ ! -e "vmlinux-$kernel" ] && [ ! -e build/vmlinux ]
then echo btf no
fi
true
"""


@dataclass(frozen=True)
class Probe:
    state: HostState
    # The admin kubeconfig's path, or empty.
    kubeconfig: str
    content: bytes = field(repr=False)
    why_no_kubeconfig: str = ""
    # A file that shows that the host has a cluster already, whether we can use it or not.
    sign_of_cluster: str = ""


def probe_host(shell: Shell) -> Probe:
    named = shell.settings.kubeconfig
    script = _MACHINE
    # The machine behind a context is the user's own, and is never taken for a node.
    if not is_context(shell.name):
        script += (
            f"({_NODE.format(modules='|'.join(MODULES), credentials=' '.join(_CREDENTIALS))}) 2>/dev/null"
        )
    candidates = _expand_path(named) if named else " ".join(f'"{path}"' for path in _KUBECONFIGS)
    script = _FIND_KUBECONFIG.format(candidates=candidates) + script
    report = KeyValueOutput(shell.run(script))
    # This is a line of `ls -ln`: the mode, the number of links, and then the owner.
    cni_bin = report.first("cni_bin").split()
    state = HostState(
        name=shell.name,
        hostname=report.first("hostname"),
        machine_id=report.first("machine_id"),
        kernel=report.first("kernel"),
        machine=report.first("machine"),
        system=report.first("system"),
        networks=tuple(report.all("network")),
        interface=report.first("interface"),
        interfaces=tuple(report.all("link")),
        has_ipv6=report.first("ipv6") != "no",
        unprivileged_port_start=int(report.first("unprivileged_port") or 1024),
        modules=frozenset(report.all("module")) if report.first("modules") else None,
        has_btf={"yes": True, "no": False}.get(report.first("btf")),
        cni_bin_uid=int(cni_bin[2]) if cni_bin else None,
        runs_k3s_flannel=report.first("k3s") == "flannel",
    )
    signs = map(report.first, ("kubeconfig", "unreadable", "several", "member"))
    return Probe(
        state,
        kubeconfig=report.first("kubeconfig"),
        content=base64.b64decode(report.first("content")),
        why_no_kubeconfig=_explain_missing_kubeconfig(report, named),
        sign_of_cluster=next(filter(None, signs), ""),
    )


def is_endpoint_reachable(shell: Shell, endpoint: str) -> bool | None:
    """Whether anything takes the host's connection to a `host:port`. None if the host cannot try."""
    curl = "curl -gsk --noproxy '*' --connect-timeout 3 --max-time 5 -o /dev/null"
    curl += " -w 'connected %{time_connect}\\n'"
    url = quote(f"https://{endpoint}/")
    report = KeyValueOutput(shell.run(f'{curl} {url} 2>/dev/null || echo "exit $?"'))
    if report.first("connected").strip("0.,"):
        return True
    # These are curl's codes for an unknown name, a refused connection and a timeout.
    return False if report.first("exit") in ("6", "7", "28") else None


def _explain_missing_kubeconfig(report: KeyValueOutput, named: str | None) -> str:
    if several := report.first("several"):
        return f"KUBECONFIG lists several files ({several}); set cilium_kubeconfig to one"
    if unreadable := report.first("unreadable"):
        return f"cannot read {unreadable}; set _sudo=True"
    if named:
        return f"cilium_kubeconfig {named} does not exist or cannot be read"
    return "no kubeconfig in the usual places; set cilium_kubeconfig, or _sudo=True"


def _expand_path(path: str) -> str:
    return f'"$HOME"/{quote(path[2:])}' if path.startswith("~/") else quote(path)
