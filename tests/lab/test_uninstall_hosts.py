"""The clean-up script, only ever inside a namespace made for the test."""

import itertools

import pytest

from lab import node as nodes
from pyinfra_cilium.cilium.migration import old_cni
from pyinfra_cilium.cilium.planner import kube_proxy
from pyinfra_cilium.cilium.steps import cleanup
from pyinfra_cilium.host import network_cleanup

pytestmark = pytest.mark.skipif(not nodes.available(), reason="needs user and network namespaces, and ip")

LIST, REMOVE = (
    network_cleanup.build_script(cleanup.build_full_cleanup("/etc/cni/net.d"), apply=apply)
    for apply in (False, True)
)
NETWORK = "ip -o link | cut -d' ' -f2; for f in -4 -6; do ip $f rule; ip $f route show table all; done"
FILES = "find /etc/cni/ /sys/fs/bpf | sort; cat /etc/cni/net.d/*"
OTHERS = """
ip link add name eth0 type veth peer name lxcbr0
ip rule add pref 9 fwmark 0x1 lookup 7
ip rule add pref 1 from 192.0.2.0/24 lookup 200
ip route add blackhole 198.51.100.0/24 table 200
echo flannel >/etc/cni/net.d/10-flannel.conflist
mkdir -p /sys/fs/bpf/tc/globals; touch /sys/fs/bpf/tc/globals/calico_map
"""
CILIUM = """
ip link add name cilium_host type veth peer name cilium_net
ip link add name lxc0123456789ab type veth peer name lxc_health
for f in -4 -6; do
  ip $f rule add pref 100 lookup local proto kernel; ip $f rule del pref 0
  ip $f rule add pref 9 fwmark 0x200/0xf00 lookup 2004 proto kernel
  ip $f route add local default dev lo table 2004
done
ip rule add pref 10 fwmark 0xa00/0xf00 lookup 2005 proto kernel
ip rule add pref 1 fwmark 0xd00/0xf00 lookup 200 proto kernel
cd /etc/cni/net.d
mv 10-flannel.conflist 10-flannel.conflist.cilium_bak; touch 05-cilium.conflist 05-cilium.conf.cilium_bak
cd /sys/fs/bpf
mkdir -p cilium/devices/eth0/links
touch cilium/devices/eth0/links/cil_from_netdev tc/globals/cilium_calls_netdev_00002
"""


@pytest.fixture
def node(tmp_path):
    with nodes.Node(tmp_path) as node:
        node.sh(OTHERS)
        yield node


def test_cleanup_lists_without_writes_and_restores_original_host(node):
    before = node.sh(f"{NETWORK}; {FILES}")
    node.sh(CILIUM)
    with_cilium = node.sh(f"{NETWORK}; {FILES}")
    listed = node.sh(LIST)
    assert node.sh(f"{NETWORK}; {FILES}") == with_cilium
    assert "link: cilium_host" in listed
    assert "restored CNI file: /etc/cni/net.d/10-flannel.conflist" in listed

    assert node.sh(REMOVE) == listed
    assert node.sh(f"{NETWORK}; {FILES}") == before
    assert [line for line in node.sh(REMOVE).splitlines() if not line.startswith(network_cleanup.LEFT)] == []


def test_interrupted_cleanup_keeps_host_reachable_and_resumes(node, tmp_path):
    before = node.sh(NETWORK)
    real, steps = node.sh("command -v ip").strip(), tmp_path / "steps"
    for cut in itertools.count(1):
        node.sh(CILIUM)
        steps.write_text("")
        count = f"echo >>{steps}; [ $(wc -l <{steps}) -lt {cut} ] || exit 1"
        node.shim("ip", f'case "$*" in *" add "* | *" del "* | *" flush "*) {count};; esac; exec {real} "$@"')
        finished = node.run(REMOVE).returncode == 0
        (node.shims / "ip").unlink()
        assert (
            node.sh("ip -4 rule show table local; echo and; ip -6 rule show table local").count("local") >= 2
        )
        assert node.sh("ip route get 127.0.0.1").startswith("local")
        node.sh(REMOVE)
        assert node.sh(NETWORK) == before
        if finished:
            break
    assert cut > 10


@pytest.mark.parametrize("tool", ["iptables-nft", "iptables-legacy", "ip6tables-nft"])
def test_only_cilium_firewall_rules_are_removed(node, tool):
    others = f"""{tool} -N KUBE-FORWARD; {tool} -A FORWARD -j KUBE-FORWARD; {tool} -P INPUT DROP
    {tool} -A INPUT -p tcp --dport 22 -m comment --comment "before -j CILIUM_INPUT" -j ACCEPT
    {tool} -t nat -A POSTROUTING -j RETURN"""
    if node.run(others).returncode:
        pytest.skip(f"needs a working {tool}")
    saved = f"{tool}-save | grep -v '^#' | sort"
    before = node.sh(saved)
    node.sh(f"""for chain in CILIUM_INPUT OLD_CILIUM_INPUT; do
      {tool} -N $chain; {tool} -A $chain -j ACCEPT
      {tool} -I INPUT -m comment --comment "cilium-feeder: $chain" -j $chain
    done
    {tool} -t nat -N CILIUM_POST_nat; {tool} -t nat -I POSTROUTING -j CILIUM_POST_nat""")
    assert f"firewall chain: CILIUM_* in {tool}" in node.sh(REMOVE)
    assert node.sh(saved) == before


def test_maps_are_removed_only_after_their_programs(node, tmp_path):
    """Loading a BPF program takes real root, so `tc` is a script here."""
    maps, log = node.bpf / "tc/globals/cilium_calls_netdev_00002", tmp_path / "tc.log"
    node.sh(CILIUM)
    shown = (
        "filter protocol all pref 1 bpf chain 0\n"
        "filter protocol all pref 1 bpf chain 0 handle 0x1 cil_from_netdev-eth0 direct-action id 7\n"
        "filter protocol all pref 2 bpf chain 0 handle 0x1 calico_from_host direct-action id 8"
    )
    node.shim(
        "tc",
        f"""case "$*" in "filter show dev eth0 ingress") echo '{shown}';;
        "filter del"*) [ -e {maps} ] && echo "$*" >>{log};; esac""",
    )
    real = node.sh("command -v ip").strip()
    node.shim(
        "ip", f'[ "$*" != "-d link show" ] || echo "prog/xdp id 9 name cil_xdp_entry"; exec {real} "$@"'
    )
    assert "left: Cilium's BPF maps, as its XDP program is still attached" in node.sh(REMOVE)
    assert log.read_text() == "filter del dev eth0 ingress pref 1 handle 0x1 bpf\n"
    assert maps.exists()


def test_a_cni_file_that_was_written_again_is_not_replaced_by_its_backup(node):
    node.sh(f"{CILIUM}\necho newer >/etc/cni/net.d/10-flannel.conflist")
    node.sh(REMOVE)
    assert (node.cni / "10-flannel.conflist").read_text() == "newer\n"


def test_a_user_other_than_root_is_reported_and_removes_nothing(node):
    node.sh(CILIUM)
    node.shim("id", "echo 1000")
    assert node.sh(LIST).startswith("not root")
    assert node.run(REMOVE).returncode != 0
    assert (node.cni / "05-cilium.conflist").exists()


@pytest.mark.parametrize(
    ("pieces", "chains"),
    [
        (kube_proxy.LEFTOVERS, ["KUBE-SERVICES", "KUBE-SVC-ABC", "KUBE-PROXY-CANARY", "KUBE-MARK-MASQ"]),
        (
            old_cni.build_cleanup_script("Calico", ["192.0.0.0/16"], "/etc/cni/net.d"),
            ["cali-INPUT", "cali-fw-cali12"],
        ),
        (
            old_cni.build_cleanup_script("k3s's flannel", ["192.0.0.0/16"], "/etc/cni/net.d"),
            ["FLANNEL-FWD", "KUBE-ROUTER-INPUT"],
        ),
    ],
    ids=["kube-proxy", "Calico", "k3s"],
)
def test_old_cni_rules_are_removed_and_kubelet_and_lan_rules_stay(node, pieces, chains):
    if node.run(
        "iptables -N KUBE-FIREWALL; iptables -N KUBE-KUBELET-CANARY; iptables -A INPUT -j KUBE-FIREWALL"
    ).returncode:
        pytest.skip("needs a working iptables")
    node.sh("ip link set eth0 up; ip link set lxcbr0 up; ip address add 192.0.2.7/24 dev eth0")
    state = "iptables-save | grep -v '^#' | sort; ip -4 route"
    before = node.sh(state)
    for chain in chains:
        node.sh(f"iptables -N {chain}; iptables -A {chain} -j ACCEPT; iptables -A INPUT -j {chain}")
    if "cali-INPUT" in chains:
        node.sh('iptables -A FORWARD -m comment --comment "cali:abc" -j ACCEPT')
        node.sh("ip route add blackhole 192.0.9.0/26 proto bird")
    if "FLANNEL-FWD" in chains:
        node.sh("""iptables -A INPUT -m comment --comment 'dnat name: "cbr0" id: "1"' -j ACCEPT""")
        node.sh("ip route add 192.0.9.0/24 via 192.0.2.9")
    node.sh(network_cleanup.build_script(pieces, apply=True))
    assert node.sh(state) == before


def test_only_kube_proxy_nftables_tables_are_removed(node):
    if node.run("nft add table ip mine").returncode:
        pytest.skip("needs a working nft")
    node.sh("nft add table ip kube-proxy; nft add chain ip kube-proxy services; nft add table ip6 kube-proxy")
    node.sh(network_cleanup.build_script(kube_proxy.LEFTOVERS, apply=True))
    assert node.sh("nft list tables") == "table ip mine\n"


def test_kube_proxy_ipsets_are_removed_after_their_rules(node):
    if node.run("ipset create mine hash:ip; iptables -N KUBE-SERVICES").returncode:
        pytest.skip("needs a working ipset and iptables")
    node.sh("ipset create KUBE-CLUSTER-IP hash:ip,port; ipset create KUBE-6-LOOP-BACK hash:ip family inet6")
    node.sh("iptables -A KUBE-SERVICES -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT")
    node.sh(network_cleanup.build_script(kube_proxy.LEFTOVERS, apply=True))
    assert node.sh("ipset list -n") == "mine\n"


REMOVE_CALICO = network_cleanup.build_script(
    old_cni.build_cleanup_script("Calico", [], "/etc/cni/net.d"), apply=True
)


def test_calico_nftables_tables_are_removed_and_others_stay(node):
    if node.run("nft add table ip mine").returncode:
        pytest.skip("needs a working nft")
    node.sh("nft add table ip calico; nft add chain ip calico filter-INPUT; nft add table ip6 calico")
    # Not every kernel has the arp family.
    node.run("nft add table arp calico-arp")
    node.sh(REMOVE_CALICO)
    assert node.sh("nft list tables") == "table ip mine\n"


def test_calico_directory_is_removed_when_cgroup2_is_mounted_in_it(node):
    if node.run(
        "mkdir -p /run/calico/cgroup; unshare -C mount -t cgroup2 none /run/calico/cgroup"
    ).returncode:
        pytest.skip("needs cgroup namespaces and cgroup2")
    # A regression must not reach the machine's cgroups.
    node.sh("mount -o remount,bind,ro /run/calico/cgroup; test -e /run/calico/cgroup/cgroup.procs")
    assert "file: /run/calico" in node.sh(REMOVE_CALICO)
    assert "calico" not in node.sh("ls /run; cut -d' ' -f5 /proc/self/mountinfo | grep ^/run")


def test_files_of_another_filesystem_stay_whether_or_not_it_can_be_unmounted(node):
    node.sh("""mkdir -p '/run/calico/a b' /run/calico-other /run/data; touch /run/data/file
    mount -t tmpfs none '/run/calico/a b'; mount --bind /run/data '/run/calico/a b'
    mount --bind /run/data /run/calico-other""")
    node.shim("umount", "exit 1")
    assert node.run(REMOVE_CALICO).returncode != 0
    (node.shims / "umount").unlink()
    node.sh(REMOVE_CALICO)
    assert node.sh("ls /run/calico-other; ls -d /run/calico*") == "file\n/run/calico-other\n"
