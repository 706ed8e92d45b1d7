"""A network like flannel's, of the bridge plugin and VXLAN. It has flannel's names for all that it makes."""

import json

from lab.api import Obj
from lab.real import images

RANGE = "10.244.0.0/16"
_SCRIPT = f"""
own=${{NODE#node}}
ip link show flannel.1 || {{
  ip link add flannel.1 address 02:00:00:00:02:0$own up type vxlan id 1 dstport 8472 dev eth0 nolearning
  ip address add 10.244.$own.0/32 dev flannel.1
  for other in 1 2 3; do
    [ $other != $own ] || continue
    bridge fdb add 02:00:00:00:02:0$other dev flannel.1 dst 192.0.2.1$other
    ip neighbour add 10.244.$other.0 lladdr 02:00:00:00:02:0$other dev flannel.1
    ip route add 10.244.$other.0/24 via 10.244.$other.0 dev flannel.1 onlink
  done
  iptables -t nat -N FLANNEL-POSTRTG
  iptables -t nat -A POSTROUTING -m comment --comment 'flanneld masq' -j FLANNEL-POSTRTG
  masquerade() {{ iptables -t nat -A FLANNEL-POSTRTG "$@"; }}
  masquerade -s {RANGE} -d {RANGE} -j RETURN
  masquerade ! -s {RANGE} -d 10.244.$own.0/24 -j RETURN
  masquerade -s {RANGE} -j MASQUERADE
  masquerade -d {RANGE} -j MASQUERADE
}}
cp -n /usr/lib/cni/* /opt/cni/bin
sed "s/OWN/$own/" /config/cni-conf.json >/etc/cni/net.d/10-flannel.conflist
trap exit TERM; sleep infinity & wait
"""
_BRIDGE = {
    "type": "bridge",
    "bridge": "cni0",
    "mtu": 1450,
    "isDefaultGateway": True,
    "hairpinMode": True,
    "ipam": {"type": "host-local", "subnet": "10.244.OWN.0/24"},
}
_PORTS = {"type": "portmap", "capabilities": {"portMappings": True}}


def objects() -> list[Obj]:
    files = {
        "cni-conf.json": json.dumps({"name": "cbr0", "cniVersion": "0.4.0", "plugins": [_BRIDGE, _PORTS]}),
        "net-conf.json": json.dumps({"Network": RANGE, "Backend": {"Type": "vxlan"}}),
    }
    folders = {"conf": "/etc/cni/net.d", "bin": "/opt/cni/bin"}
    container = {
        "name": "flannel",
        "image": images.WEB,
        "command": ["sh", "-ec", _SCRIPT],
        "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
        "volumeMounts": [
            {"name": n, "mountPath": path} for n, path in {**folders, "config": "/config"}.items()
        ],
    }
    volumes = [
        {"name": n, "hostPath": {"path": path, "type": "DirectoryOrCreate"}} for n, path in folders.items()
    ]
    pod = {
        "hostNetwork": True,
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
        "volumes": [*volumes, {"name": "config", "configMap": {"name": "kube-flannel-cfg"}}],
    }
    labels = {"app": "flannel"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}

    def named(name: str) -> Obj:
        return {"metadata": {"name": name, "namespace": "kube-system"}}

    return [
        {"apiVersion": "v1", "kind": "ConfigMap", **named("kube-flannel-cfg"), "data": files},
        {"apiVersion": "apps/v1", "kind": "DaemonSet", **named("kube-flannel-ds"), "spec": spec},
    ]
