"""What is timed. Each job sets its labs up and yields the commands that take turns."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import yaml

from benchmarks.delay import delayed
from benchmarks.measure import Command
from benchmarks.sides import DEPLOY, FLOOR, NEW, OLD, OURS, Side
from lab import istio, sandbox
from lab.cluster import Cluster
from lab.harness import UNSET
from lab.runs import Run
from lab.standin.k3s import K3s
from pyinfra_cilium.cilium.versions import CLI_VERSION
from pyinfra_cilium.istio.components import DEFAULT_VERSION as DEFAULT_ISTIO

Sides = dict[str, Side]
Commands = Iterator[dict[str, Command]]
NO_CHANGE = ": no change"


def _deployers(sides: Sides) -> list[Side]:
    return [side for side in sides.values() if side.name != FLOOR]


def _unchanged(side: Side, start: Callable[[], Run] | None = None) -> Command:
    return Command(side.lab, start or side.deploy, expect=NO_CHANGE if side.name == OURS else "")


def no_change(sides: Sides, hosts: int) -> Commands:
    # k3s-ansible's role touches one host, however many there are.
    taking_part = [side for side in _deployers(sides) if hosts == 3 or side.name != "k3s-ansible"]
    for side in taking_part:
        side.reset(hosts)
        side.settle()
    yield {side.name: _unchanged(side) for side in taking_part} | {
        FLOOR: Command(sides[OURS].lab, sides[OURS].bare)
    }


def first_install(sides: Sides) -> Commands:
    floor = sides[FLOOR]
    starts = {side.name: side.deploy for side in _deployers(sides)} | {
        FLOOR: partial(floor.bare, "install", download=True)
    }
    yield {
        name: Command(sides[name].lab, start, partial(sides[name].reset, cli=False))
        for name, start in starts.items()
    }


def patch_upgrade(sides: Sides) -> Commands:
    def at_old_version(side: Side) -> None:
        side.reset()
        side.settle(OLD)

    starts = {side.name: side.deploy for side in _deployers(sides)}
    starts[FLOOR] = partial(sides[FLOOR].bare, "upgrade", f"--version={NEW}")
    yield {
        name: Command(sides[name].lab, start, partial(at_old_version, sides[name]))
        for name, start in starts.items()
    }


def dry_run(sides: Sides) -> Commands:
    side = sides[OURS]
    side.reset()
    side.settle(OLD)
    yield {
        OURS: Command(
            side.lab, partial(side.pyinfra, DEPLOY, "--dry", "--diff", cilium_version=NEW), expect="restarts:"
        ),
        FLOOR: Command(side.lab, partial(side.bare, "upgrade", f"--version={NEW}", "--dry-run")),
    }


def large_cluster(sides: Sides) -> Commands:
    large, small = sides[OURS], sides[FLOOR]
    large.reset(nodes=1000)
    overrides = [
        {
            "name": f"node{n + 1}",
            "spec": {
                "bgpInstances": [{"name": "instance-64513", "routerID": f"192.0.{n // 250}.{n % 250 + 1}"}]
            },
        }
        for n in range(1000)
    ]
    # Pods need 1,000 blocks. The override list stands once, as it would in an inventory's group data.
    large.hosts = large.hosts[:1]
    large.data = {
        **large.data,
        "cilium_bgp_node_config_overrides": overrides,
        "cilium_pool_cidr": "10.128.0.0/12",
    }
    small.reset()
    for side in (large, small):
        side.settle()
    status = Command(large.lab, partial(large.pyinfra, "deploys/status.py"), expect="1000 nodes")
    yield {"1,000 nodes": _unchanged(large), "3 nodes": _unchanged(small), "status of 1,000 nodes": status}


def rollout(sides: Sides, nodes: int, cli_nodes: int) -> Commands:
    """A change that restarts agents which take 4 s to start. The probes and `cilium status` are on."""
    ours, cli, changes = sides[OURS], sides[FLOOR], itertools.count()
    for side, count in ((ours, nodes), (cli, cli_nodes)):
        side.reset(hosts=1, nodes=count)
        side.data = {**side.data, "cilium_pool_cidr": "10.128.0.0/12"}
        side.settle()
        side.lab.cluster.faults.start_delay(4)

    def with_probes() -> Run:
        values = {"podAnnotations": {"change": str(next(changes))}}
        return ours.deploy(cilium_extra_values=values, cilium_verify=True, cilium_status_check=True)

    def with_cli() -> Run:
        change = f"--set-string=podAnnotations.change={next(changes)}"
        return cli.bare(
            "upgrade", f"--version={NEW}", "--reuse-values", change, "--wait", "--wait-duration=1h"
        )

    yield {
        f"{OURS}, {nodes:,} nodes": Command(ours.lab, with_probes, expect="traffic flows"),
        f"cilium upgrade --wait, {cli_nodes} nodes": Command(cli.lab, with_cli),
    }


def many_clusters(sides: Sides) -> Commands:
    side = sides[OURS]
    side.reset(hosts=1)
    with contextlib.ExitStack() as stack:
        hosts = [(side.hosts[0], {"cilium_cluster": "0"})]
        for number in range(1, 10):
            cluster = Cluster(side.lab.folder / f"cluster{number}")
            stack.callback(cluster.close)
            cluster.reset()
            hosts.append((side.lab.host(f"site{number}", cluster=cluster), {"cilium_cluster": str(number)}))

        def start(count: int) -> Run:
            return side.lab.start(DEPLOY, "-y", data=side.data, hosts=hosts[:count])

        assert start(10).wait(600).code == 0
        yield {
            "10 clusters": _unchanged(side, partial(start, 10)),
            "1 cluster": _unchanged(side, partial(start, 1)),
        }


def far_away(sides: Sides) -> Commands:
    side = sides[OURS]
    side.reset()
    side.settle()
    with delayed(side.hosts[0], seconds=0.05) as ssh_data:
        side.data = {**side.data, **ssh_data}
        yield {OURS: _unchanged(side), FLOOR: Command(side.lab, side.bare)}


def interfaces(sides: Sides) -> Commands:
    side = sides[OURS]
    side.reset()
    side.settle()
    imported = side.lab.script("from pyinfra_cilium.deploys.cilium import cilium\ncilium()", "imported.py")
    facts, reports = "pyinfra_cilium.facts", side.lab.folder / "report"
    arguments = {
        "deploy file": ([DEPLOY, "-y"], NO_CHANGE),
        "import": ([imported, "-y"], NO_CHANGE),
        "dry run": ([DEPLOY, "--dry", "--diff"], NO_CHANGE),
        "with reports": ([DEPLOY, "-y", f"--data=cilium_report={reports}.json,{reports}.md"], NO_CHANGE),
        "status": (["deploys/status.py"], NEW),
        "CiliumRelease": (["fact", f"{facts}.cilium.CiliumRelease"], "deployed"),
        "CiliumCliVersion": (["fact", f"{facts}.cilium.CiliumCliVersion"], CLI_VERSION),
        "KernelVersion": (["fact", f"{facts}.node.KernelVersion"], "8"),
    }
    commands = {
        name: Command(side.lab, partial(side.pyinfra, *words), expect=text)
        for name, (words, text) in arguments.items()
    }
    host = side.hosts[0]
    context = yaml.safe_load(host.kubeconfig.read_text())["contexts"][0]["name"]
    data = {**side.data, "cilium_kubeconfig": str(host.kubeconfig), "cilium_bin_dir": str(host.bin)}
    laptop = side.lab.script(f"hosts = {[(f'@kube/{context}', data)]}", "laptop.py")
    commands["@kube"] = _unchanged(side, partial(side.lab.start, DEPLOY, "-y", inventory=laptop))
    yield commands | {FLOOR: Command(side.lab, side.bare)}


def uninstall(sides: Sides) -> Commands:
    side = sides[OURS]

    def installed() -> None:
        side.reset()
        side.settle()
        for host in side.hosts:
            # The lab's hosts are this machine, whose network must not be cleaned.
            host.shim("id", "echo 1000")

    yield {
        OURS: Command(
            side.lab,
            partial(side.pyinfra, "deploys/uninstall.py", "-y", cilium_allow=["uninstall"]),
            installed,
        )
    }


def istio_deploy(sides: Sides) -> Commands:
    side = sides[OURS]

    def empty() -> None:
        side.reset()
        istio.give_helm(side.hosts[0])
        side.data = istio.publish(side.lab.mirror, DEFAULT_ISTIO) | {"istio_version": DEFAULT_ISTIO}

    start = partial(side.pyinfra, "deploys/istio.py", "-y")
    yield {"install": Command(side.lab, start, empty), "no change": _unchanged(side, start)}


def k3s_deploy(sides: Sides) -> Commands:
    if not sandbox.available():
        return
    side, version = sides[OURS], "v1.34.3+k3s1"
    standins: list[K3s] = []

    def bare_hosts() -> None:
        while standins:
            standins.pop().stop()
        side.lab.reset()
        standins.append(k3s := K3s(side.lab))
        k3s.publish(version)
        side.hosts = [k3s.host(f"server{number}") for number in range(3)]
        side.data = {
            "k3s_role": "server",
            "k3s_version": version,
            "k3s_download_url": k3s.download_url,
            "cilium_bin_dir": UNSET,
        }

    start = partial(side.pyinfra, "deploys/k3s.py", "-y")
    yield {"install": Command(side.lab, start, bare_hosts), "no change": _unchanged(side, start)}
    standins.pop().stop()


def ansible_inventory(sides: Sides) -> Commands:
    side = sides[OURS]
    side.reset()

    def loading(count: int) -> Command:
        folder = f"ansible{count}"
        hosts = side.lab.script(
            "\n".join(["[k8s_cluster]", *(f"node{n} lb_third={n % 2}" for n in range(count))]),
            f"{folder}/hosts.ini",
        )
        side.lab.script(
            'asn: 64513\ncilium_bgp_my_asn: "{{ asn }}"\ncilium_mtu: 1400', f"{folder}/group_vars/all.yml"
        )
        source = (
            f"from pyinfra_cilium.ansible import load_inventory\nglobals().update(load_inventory({hosts!r}))"
        )
        inventory = Path(side.lab.script(source, f"{folder}/inventory.py"))
        return Command(
            side.lab, partial(side.lab.start, "debug-inventory", inventory=inventory), expect="64513"
        )

    yield {f"{count:,} hosts": loading(count) for count in (3, 1000)}


JOBS: dict[str, Callable[[Sides], Commands]] = {
    "no-change": partial(no_change, hosts=3),
    "no-change-20-hosts": partial(no_change, hosts=20),
    "first-install": first_install,
    "patch-upgrade": patch_upgrade,
    "dry-run": dry_run,
    "large-cluster": large_cluster,
    "rollout": partial(rollout, nodes=100, cli_nodes=100),
    # The CLI replaces two agents at a time in any cluster, so a small one gives its rate.
    "large-rollout": partial(rollout, nodes=1000, cli_nodes=20),
    "many-clusters": many_clusters,
    "50-ms-away": far_away,
    "interfaces": interfaces,
    "uninstall": uninstall,
    "istio": istio_deploy,
    "k3s": k3s_deploy,
    "load-inventory": ansible_inventory,
}
