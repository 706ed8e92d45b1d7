"""What each side does in the same four situations. `python -m benchmarks.behaviour` prints a table."""

from benchmarks.sides import NEW, OURS, Side
from lab import roles
from lab.harness import Lab
from lab.samples import LONG_BGP

_ADVERTISEMENTS = "/apis/cilium.io/v2/ciliumbgpadvertisements"


def observe(side: Side) -> dict[str, str]:
    cluster, found = side.lab.cluster, {}
    side.reset()
    side.settle()

    mark = cluster.mark()
    side.settle()
    found["API writes of a no-change run"] = str(len(cluster.writes(since=mark)))

    # Each side's own words for one changed Helm value, and for no longer advertising the pod ranges.
    key, value = "bpf-lb-algorithm", "random"
    changes: dict[str, object] = {"bpf_lb_algorithm": value, "cilium_exportPodCIDR": False}
    if side.name == "kubespray":
        services = {"advertisementType": "Service", "service": {"addresses": ["LoadBalancerIP"]}}
        other = LONG_BGP["cilium_bgp_advertisements"][0] | {
            "name": "services",
            "spec": {"advertisements": [services]},
        }
        changes = {
            "cilium_extra_values": {"loadBalancer": {"algorithm": value}},
            "cilium_bgp_advertisements": [other],
        }
    assert side.deploy(NEW, **changes).wait().code == 0
    cluster.wait_for_rollout()
    arrived = {config.get(key) for config in cluster.agent_configs().values()} == {value}
    found["a changed setting reaches the running agents"] = "yes" if arrived else "no"
    found["a withdrawn advertisement is deleted"] = (
        "no" if "PodCIDR" in str(cluster.items(_ADVERTISEMENTS)) else "yes"
    )

    side.deploy("1.17.17").wait()
    release = cluster.release()
    downgraded = release and release["chart"]["metadata"]["version"] == "1.17.17"
    found["a downgrade by two minors"] = "carried out" if downgraded else "refused"
    return found


def main() -> None:
    names = [OURS, *(roles.CHECKOUTS if roles.available() else ())]
    with Lab() as lab:
        columns = [observe(Side(name, lab)) for name in names]
    print(f"| | {' | '.join(names)} |\n|" + "---|" * (len(names) + 1))
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")


if __name__ == "__main__":
    main()
