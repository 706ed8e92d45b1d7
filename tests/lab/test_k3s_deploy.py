"""The k3s deploy on sandbox hosts. k3s and systemctl are stand-ins; the API server is real."""

import hashlib
import re
import runpy
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from lab.harness import UNSET
from lab.process import wait_for
from lab.standin.k3s import CONFIG, DATA, K3s
from lab.tools import CHECKOUT
from tests.lab.support import LEASE

pytestmark = pytest.mark.sandbox

OLD, NEW = "v1.33.7+k3s3", "v1.34.3+k3s1"
K3S, CILIUM = "deploys/k3s.py", "deploys/cilium.py"
TOKEN = "s3cret%pass'word"
VIP = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-vip"


@pytest.fixture
def k3s(lab):
    standin = K3s(lab)
    for version in (OLD, NEW):
        standin.publish(version)
    yield standin
    standin.stop()


@pytest.fixture
def deploy(lab, k3s):
    """Hosts named s* are servers."""

    def run(hosts, *arguments, code=0, **data):
        listed = [(host, {"k3s_role": "server" if host.name[0] == "s" else "agent"}) for host in hosts]
        base = {"k3s_download_url": k3s.download_url, "cilium_bin_dir": UNSET, "cilium_timeout": 30}
        result = lab.run(*arguments, hosts=listed, data=base | data, cli=False)
        assert result.code == code
        assert "Traceback" not in result.output
        return result

    return run


def read_config(host):
    return yaml.safe_load(host.path(CONFIG).read_text())


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_file(host, inside, text, mode=0o644):
    host.path(inside).parent.mkdir(parents=True, exist_ok=True)
    host.path(inside).write_text(text)
    host.path(inside).chmod(mode)


def read_files(host):
    folders = (host.path(f) for f in ("/etc/rancher", "/etc/systemd/system", "/usr/local/bin", DATA))
    return {path: path.lstat().st_mtime_ns for folder in folders for path in folder.rglob("*")}


@pytest.mark.smoke
def test_the_example_goes_from_bare_hosts_to_cilium_with_bgp(lab, k3s, deploy):
    hosts = [k3s.host("s1"), k3s.host("s2"), k3s.host("s3"), k3s.host("a1", machine="aarch64")]
    kubeconfig = lab.folder / "kube" / "config"
    data = runpy.run_path(CHECKOUT / "inventories/k3s_bgp.py")["master"][1]
    # The lab's API server stands in for the VIP, and the range is left for the two to agree on.
    data |= {"apiserver_endpoint": "127.0.0.1", "k3s_fetch_kubeconfig": kubeconfig, "cluster_cidr": UNSET}

    dry = deploy(hosts, K3S, CILIUM, "--dry", "--diff", **data).output
    for text in (
        "cluster-init: true",
        "disable-kube-proxy: true",
        "DaemonSet/kube-vip",
        "CiliumBGPClusterConfig",
    ):
        assert text in dry
    assert 'clusterPoolIPv4PodCIDRList: ["10.42.0.0/16"]' in dry
    # pyinfra 3.10 prints a table, and later versions a tree.
    assert re.search(r"k3s +(4 \(|\[4 change)", dry)
    assert not any(map(read_files, hosts))
    assert not kubeconfig.exists()

    output = deploy(hosts, K3S, CILIUM, "-y", "--no-wait", "--diff", "-vvv", **data).output
    assert [start.host for start in k3s.starts] == ["s1", "s2", "s3", "a1"]
    assert k3s.founded == ["s1"]
    for start in k3s.starts[:3]:
        assert start.options["disable"] == ["servicelb", "traefik"]
        assert start.options["flannel-backend"] == ["none"]
        assert start.options["cluster-cidr"] == [lab.cluster.config()["cluster-pool-ipv4-cidr"]]
    assert set(read_config(hosts[3])) == {"server", "token"}
    assert f"/k3s/{NEW}/k3s-arm64" in lab.mirror.requests
    assert lab.cluster.release()["config"]["k8sServicePort"] == "6444"
    assert len(lab.cluster.agent_configs()) == 4
    assert lab.cluster.get(VIP)["status"]["numberReady"] == 3
    assert {get_mode(path) for path in (kubeconfig, *(host.path(CONFIG) for host in hosts))} == {0o600}
    password = hosts[0].path(f"{DATA}/server/token").read_text().strip().rpartition(":")[2]
    assert password in read_config(hosts[3])["token"]
    assert password not in output + "".join(c for host in hosts for c in host.commands())

    before, mark = list(map(read_files, hosts)), lab.cluster.mark()
    for host in hosts:
        host.clear_logs()
    assert "no change" in deploy(hosts, K3S, "-y", **data).output
    assert [len(host.commands()) for host in hosts] == [1] * 4
    assert list(map(read_files, hosts)) == before
    assert not lab.cluster.writes(mark)

    # Only the data is lost, and systemd starts the founder again by itself.
    shutil.rmtree(hosts[0].path(DATA))
    assert hosts[0].run("systemctl", "restart", "k3s.service").returncode == 0
    # The whole host is lost.
    for folder in (DATA, "/etc/rancher/k3s"):
        shutil.rmtree(hosts[0].path(folder))
    assert "[k3s-founding]" in deploy(hosts, K3S, "-y", "--limit", "s1", code=1, **data).output
    lab.cluster.delete("/api/v1/nodes/s1")
    deploy(hosts, K3S, "-y", **data)
    assert k3s.founded == ["s1"]
    assert read_config(hosts[0])["server"] == "https://192.0.2.12:6443"


def test_upgrade_is_ordered_rolls_back_and_masks_token(lab, k3s, deploy):
    hosts = [k3s.host("a1"), k3s.host("s1"), k3s.host("s2")]
    script = lab.script(f"from pyinfra_cilium.deploys.k3s import k3s\nk3s(token={TOKEN!r}, version={OLD!r})")
    results = [deploy(hosts, script, "--dry", "--diff", "--json", "-vvv")]
    results.append(deploy(hosts, script, "-y", "--serial", "--diff", "--json", "-vvv"))
    assert read_config(hosts[0])["token"].endswith(TOKEN)

    k3s.starts.clear()
    lab.mirror.add(f"k3s/{NEW}/k3s", "something else")
    before = list(map(read_files, hosts))
    assert "SHA-256" in deploy(hosts, K3S, "-y", "--no-wait", k3s_version=NEW, code=1).output
    assert list(map(read_files, hosts)) == before

    k3s.publish(NEW)
    deploy(hosts, K3S, "-y", "--parallel", "1", k3s_version=NEW)
    assert [(start.host, start.version) for start in k3s.starts] == [("s1", NEW), ("s2", NEW), ("a1", NEW)]

    k3s.starts.clear()
    good = read_config(hosts[1])
    results.append(deploy(hosts, K3S, "-y", k3s_config={"snapshotter": "none"}, code=1))
    assert "unknown snapshotter" in results[-1].output
    assert "it runs with its old options again" in results[-1].output
    assert read_config(hosts[1]) == good
    assert [start.host for start in k3s.starts] == ["s1"]

    # Every command line that a host saw: those are all that could be in its process list.
    seen = [text for r in results for text in (r.output, r.stdout)] + [c for h in hosts for c in h.commands()]
    assert not [text for text in seen if "s3cret" in text]
    assert not [path for host in hosts for path in host.tmp.iterdir() if "pyinfra-cilium" in path.name]


def test_first_manifests_survive_a_failed_run_and_apply_once(lab, k3s, deploy):
    hosts, path = [k3s.host("s1")], "/api/v1/namespaces/default/configmaps"
    manifest = "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {}}}, data: {{version: '{}'}}}}"
    pinned = manifest.format("pinned", 1)
    data = {
        "k3s_server_manifests_templates": [lab.script(manifest.format("own", "{{ k3s_role }}"), "m.yaml.j2")],
        "k3s_server_manifests_urls": [
            {"url": lab.mirror.add("a.yaml", pinned), "sha256": hashlib.sha256(pinned.encode()).hexdigest()},
            {"url": lab.mirror.add("b.yaml", manifest.format("plain", 1)), "filename": "b.yaml"},
        ],
        "cilium_allow": ["k3s-unverified"],
    }
    hosts[0].shim("timeout", 'shift; "$@"; exit 1')
    deploy(hosts, K3S, "-y", code=1, **data)
    hosts[0].shim("timeout", 'shift; "$@"')
    deploy(hosts, K3S, "-y", **data)
    assert len(k3s.starts) == 2
    assert {obj["metadata"]["name"] for obj in lab.cluster.items(path)} >= {"own", "pinned", "plain"}
    assert lab.cluster.get(f"{path}/own")["data"] == {"version": "server"}
    assert hosts[0].path(f"{DATA}/server/db/state.db").exists()

    lab.cluster.delete(f"{path}/own")
    # 127.0.0.2 is loopback too, and the API server does not listen there.
    silent = deploy(hosts, K3S, "-y", code=1, apiserver_endpoint="127.0.0.2", cilium_timeout=3, **data)
    assert "for the API at apiserver_endpoint" in silent.output
    deploy(hosts, K3S, "-y", kube_vip_enabled=False, **data)
    assert not lab.cluster.get(VIP)
    assert not lab.cluster.get(f"{path}/own")


def test_hosts_and_a_helmchart_of_other_installers_are_taken_over(lab, k3s, deploy):
    server, agent = hosts = [k3s.host("s1"), k3s.host("a1")]
    flags = "--flannel-backend=none --disable-network-policy --disable traefik"
    units = {
        "k3s.service": f"/usr/local/bin/k3s server \\\n  --token hunter2 {flags}",
        "k3s-node.service": "/usr/local/bin/k3s agent --server https://192.0.2.11:6443 --token hunter2",
    }
    for host, (name, command) in zip(hosts, units.items(), strict=True):
        write_file(host, "/usr/local/bin/k3s", k3s.binary(NEW), 0o755)
        write_file(host, f"/etc/systemd/system/{name}", f"[Service]\nExecStart={command}\nCPUWeight=500\n")
        for verb in ("daemon-reload", "enable", "restart"):
            assert host.run("systemctl", verb, name).returncode == 0
    assert lab.host("control").cilium("install", "--version=1.19.5").returncode == 0
    k3s.add_crds()
    metadata = {"namespace": "kube-system", "finalizers": ["wrangler.cattle.io/on-helm-chart-remove"]}
    chart = {
        "apiVersion": "helm.cattle.io/v1",
        "kind": "HelmChart",
        "metadata": metadata | {"name": "cilium"},
    }
    addons = [
        {
            "apiVersion": "k3s.cattle.io/v1",
            "kind": "Addon",
            "metadata": {"namespace": "kube-system", "name": n},
        }
        for n in ("custom-cilium", "coredns")
    ]
    for obj in (chart, *addons):
        lab.cluster.apply(obj)
    write_file(server, f"{DATA}/server/manifests/custom-cilium.yaml", yaml.safe_dump(chart))
    write_file(server, f"{DATA}/server/manifests/coredns.yaml", "kind: Deployment")

    refused = deploy(hosts, K3S, "-y", code=1).output
    assert "k3s_server_config = {'disable': ['traefik']}" in refused
    data = {"extra_server_args": flags, "cilium_debug": True}
    assert "[managed-elsewhere]" in deploy(hosts, K3S, CILIUM, "-y", code=1, **data).output

    mark, running = lab.cluster.mark(), k3s.starts[:]
    output = deploy(hosts, K3S, CILIUM, "-y", "--diff", cilium_allow=["takeover"], **data).output
    assert k3s.starts[2:] == running
    assert "hunter2" not in output
    for host, name in zip(hosts, units, strict=True):
        [unit] = host.path("/etc/systemd/system").iterdir()
        assert unit.name == name
        assert "CPUWeight=500" in unit.read_text()
        assert "--" not in unit.read_text()
    steps = [(w.verb, w.resource) for w in lab.cluster.writes(mark) if w.resource in ("helmcharts", "addons")]
    assert steps == [
        ("patch", "helmcharts"),
        ("delete", "addons"),
        ("delete", "helmcharts"),
        ("patch", "helmcharts"),
    ]
    assert [bool(lab.cluster.get(lab.cluster.path(obj))) for obj in (chart, *addons)] == [False, False, True]
    assert [path.name for path in server.path(f"{DATA}/server/manifests").glob("*.yaml")] == ["coredns.yaml"]
    assert lab.cluster.release()["version"] == 2
    assert lab.cluster.agent_configs()[agent.name]["debug"] == "true"


def list_restarted(k3s):
    hosts = [start.host for start in k3s.starts]
    k3s.starts.clear()
    return hosts


def test_agents_restart_when_flannel_goes_even_if_the_run_is_cut_off(lab, k3s, deploy):
    _, agent = hosts = [k3s.host("s1"), k3s.host("a1")]
    deploy(hosts, K3S, "-y", k3s_server_config={"flannel-backend": "vxlan"})
    off = {"k3s_server_config": {"flannel-backend": "none"}}
    agent.shim("timeout", "exit 1")
    deploy(hosts, K3S, "-y", code=1, **off)
    assert "k3s on a1 has not restarted since flannel" in deploy(hosts, CILIUM, "-y", code=1).output
    agent.shim("timeout", 'shift; "$@"')
    k3s.starts.clear()
    deploy(hosts, K3S, "-y", **off)
    assert list_restarted(k3s) == ["a1"]
    deploy(hosts, CILIUM, "--dry")


def test_labels_taints_token_rotation_and_restore_converge(lab, k3s, deploy):
    hosts = [k3s.host("s1"), k3s.host("s2"), k3s.host("a1")]
    deploy(
        hosts, K3S, "-y", k3s_agent_config={"node-label": ["a=1", "b=1"], "node-taint": ["old=1:NoSchedule"]}
    )
    lab.cluster.patch("/api/v1/nodes/a1", {"metadata": {"labels": {"theirs": "1"}}})
    k3s.starts.clear()
    marks = {"k3s_agent_config": {"node-label": ["a=2"], "node-taint": ["new=1:NoSchedule"]}}
    deploy(hosts, K3S, "-y", **marks)
    node = lab.cluster.get("/api/v1/nodes/a1")
    assert [node["metadata"]["labels"].get(key) for key in ("a", "b", "theirs")] == ["2", None, "1"]
    assert ([taint["key"] for taint in node["spec"]["taints"]], list_restarted(k3s)) == (["new"], [])

    k3s.rotate_token(hosts[1], "rotated-s3cret")
    assert "rotated-s3cret" not in deploy(hosts, K3S, "-y", "--diff", **marks).output
    assert {"s2", "a1"} <= set(list_restarted(k3s))
    assert all(read_config(host)["token"].endswith(":rotated-s3cret") for host in hosts)
    assert "no change" in deploy(hosts, K3S, "-y", **marks).output

    [restore] = set(re.findall("`(k3s server --server= .*?)`", (CHECKOUT / "docs/k3s.md").read_text()))
    assert hosts[0].run("/usr/local/bin/k3s", "server", "--cluster-reset").returncode != 0
    assert hosts[0].run("/usr/local/bin/k3s", *restore.split()[1:]).returncode == 0


def test_the_binary_is_labelled_and_a_second_run_is_kept_out(lab, k3s, deploy):
    [host] = hosts = [k3s.host("s1")]
    host.shim("getenforce", "echo Enforcing")
    host.shim("chcon", 'echo "$@" >"$LAB_HOST/labelled"')
    data = {"cilium_allow": ["k3s-selinux"]}
    deploy(hosts, K3S, "-y", k3s_version=OLD, **data)
    assert "container_runtime_exec_t /usr/local/bin/" in (host.folder / "labelled").read_text()
    host.shim("chcon", "echo cannot label >&2; exit 1")
    assert "cannot label" in deploy(hosts, K3S, "-y", code=1, k3s_version=NEW, **data).output

    host.shim("timeout", 'until [ -e "$LAB_HOST/go" ]; do sleep 0.1; done; shift; "$@"')
    with ThreadPoolExecutor() as pool:
        first = pool.submit(deploy, hosts, K3S, "-y", k3s_config={"debug": True})
        wait_for(lambda: lab.cluster.get(f"{LEASE}-k3s"))
        second = deploy(hosts, K3S, "-y", code=1, k3s_config={"v": 2})
        (host.folder / "go").touch()
        first.result()
    assert "[locked]" in second.output


def test_no_host_is_changed_when_any_if_is_false(lab, k3s, deploy):
    hosts = [k3s.host("s1"), k3s.host("a1")]
    before = [read_files(host) for host in hosts]

    def run(holds_on, **options):
        source = f"""
            from pyinfra import host
            from pyinfra_cilium.deploys.k3s import k3s
            k3s(_if=lambda: host.name in {holds_on})
        """
        return deploy(hosts, lab.script(source), "-y", k3s_version=NEW, **options).output

    assert "`_if` is false on a1" in run(["s1"], code=1)
    assert "`_if` is false on s1" in run(["a1"], code=1)
    run([])
    assert [read_files(host) for host in hosts] == before
    assert "the agent runs k3s" in run(["s1", "a1"])
