"""What Cilium's agent leaves on a node, as pieces of a script for `host.network_cleanup`."""

from shlex import quote

from pyinfra_cilium.host import network_cleanup
from pyinfra_cilium.host.network_cleanup import LEFT

_OWN_LINKS = "^(cilium_.*|lxc_health|lxc[0-9a-f]{12})$"
# First, so that no new pod is handed to Cilium. 05-cilium.conf is its own file of older versions.
_CNI = """\
for file in "$cni"/05-cilium.conflist "$cni"/05-cilium.conf "$cni"/05-cilium.conf.cilium_bak; do
  [ ! -e "$file" ] || step "CNI file: $file" rm -f -- "$file"
done
for file in "$cni"/*.cilium_bak; do
  original=${file%.cilium_bak}
  [ -e "$file" ] && [ "$original" != "$cni/05-cilium.conf" ] || continue
  [ -e "$original" ] || step "restored CNI file: $original" mv -- "$file" "$original"
done
"""
# Programs go before their maps: one that has lost its tail calls drops every packet, those of SSH too.
# Unpinning a BPF link is what detaches a tcx, XDP or cgroup program.
_BPF = f"""\
bpf=/sys/fs/bpf
attached=
for link in $(echo "$links" | grep -Ev '{_OWN_LINKS}'); do
  has tc || {{ attached="there is no tc to find its filters with"; break; }}
  for side in ingress egress; do
    for filter in $(tc filter show dev "$link" $side 2>/dev/null | awk '/ bpf .* handle .* (cil_|cilium)/ {{
      for (i = 1; i < NF; i++) at[$i] = $(i + 1); print at["pref"] "," at["handle"] }}'); do
      step "tc filter: $link $side" \\
        tc filter del dev "$link" $side pref "${{filter%,*}}" handle "${{filter#*,}}" bpf
    done
  done
done
unpin() {{ find $bpf/cilium -path '*/links/*' ! -type d -exec rm -f {{}} +; rm -rf $bpf/cilium; }}
[ ! -d $bpf/cilium ] || step "BPF pin: $bpf/cilium" unpin
if [ -n "$apply" ] || [ ! -d $bpf/cilium ]; then
  ! ip -d link show | grep -q cil_xdp_entry || attached="its XDP program is still attached"
fi
set -- $bpf/tc/globals/cilium_*
if [ -e "$1" ] && [ -n "$attached" ]; then echo "{LEFT}: Cilium's BPF maps, as $attached"
elif [ -e "$1" ]; then step "BPF pin: $bpf/tc/globals/cilium_*" rm -rf "$@"
fi
"""
# Cilium moves the rule for local addresses from 0 to 100. Without either, the host hears nothing.
_RULES = """\
for family in -4 -6; do
  rules=$(ip $family -d rule show 2>/dev/null) || continue
  for table in 2004 2005; do
    [ -z "$(ip $family route show table $table 2>/dev/null)" ] ||
      step "routing table: $table" ip $family route flush table $table
  done
  for rule in $(echo "$rules" | awk '
    /^(9|10):.* fwmark .* lookup 200[45]( |$)/ || /^1:.* fwmark 0x[de]00.0xf00 lookup 200( |$)/ {
      for (i = 1; i < NF; i++) at[$i] = $(i + 1); print $1 at["fwmark"] "," at["lookup"] }'); do
    pref=${rule%%:*} mark=${rule#*:}
    step "ip rule: $pref" ip $family rule del pref "$pref" fwmark "${mark%,*}" table "${rule#*,}"
  done
  if echo "$rules" | grep -Eq '^100:[[:space:]]+from all lookup local proto kernel'; then
    echo "$rules" | grep -Eq '^0:[[:space:]]+from all lookup local' ||
      step "restored ip rule: 0" ip $family rule add pref 0 table local protocol kernel
    step "ip rule: 100" ip $family rule del pref 100 table local protocol kernel
  fi
done
"""


def build_cni_file_cleanup(cni_directory: str) -> str:
    """Cilium's own file goes, and those that it has disabled come back."""
    return f"cni={quote(cni_directory)}\n{_CNI}"


def build_full_cleanup(cni_directory: str) -> str:
    chains = network_cleanup.remove_iptables_rules("CILIUM_*", "(OLD_)?CILIUM_.*")
    return (
        build_cni_file_cleanup(cni_directory)
        + _BPF
        + chains
        + _RULES
        + network_cleanup.remove_links(_OWN_LINKS)
    )
