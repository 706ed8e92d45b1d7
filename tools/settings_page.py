"""Writes docs/settings.md: `python tools/settings_page.py > docs/settings.md`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pyinfra_cilium.cilium.roles.profiles import get_profile_defaults
from pyinfra_cilium.cilium.roles.unused import UNUSED
from pyinfra_cilium.cilium.settings.cli import CliSettings
from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.model import Model

_INTRODUCTION = """\
# Settings

<!-- Generated: python tools/settings_page.py > docs/settings.md -->

Settings are pyinfra host data, or keywords of the deploy without `cilium_`. Keywords beat host data.

```python
cluster = (
    ["192.0.2.10", "192.0.2.11"],
    {
        "_sudo": True,
        "cilium_version": "1.20.6",
        "cilium_enable_hubble": True,
        "cilium_extra_values": {"socketLB": {"hostNamespaceOnly": True}},
    },
)
```

- Values may be text: `"true"`, `"no"`, `"64513"`, `"v1.20.6"`. `None`, `"null"` and `""` mean unset.
- Except under [Each host](#each-host), a setting holds for the whole cluster. A host that is silent agrees.
  Two values, on two hosts or under two names, are an error. [Lists of objects](bgp.md#racks) add up instead.
- A name after "else" is read only when the names before it are unset.
- A `cilium_*` name that is one keystroke from an unset setting is refused (`misspelt-setting`).
  Any other unknown one gets a notice.
- The keyword `gateway_api_enabled` is `cilium_gateway_api_enabled`. The variable `gateway_api_enabled`
  has the keyword `install_gateway_api`.
- Relative paths start in the folder where pyinfra runs.

## How Helm values are made

Each layer beats the ones above it. What no layer sets has the chart's default.

1. Derived values.
2. The defaults of `cilium_profile`: see [kubespray](from-kubespray.md) and
   [k3s-ansible](from-k3s-ansible.md).
3. The named settings on this page.
4. `cilium_values_files`, in order.
5. `cilium_extra_values`.

A file that gives one of your named settings another value is refused. `cilium_extra_values` may, with
a notice.

Derived values are worked out at first install. From then on they are kept from the release unless you set
them. Deleting the line of one that you changed is refused, with what to write to go back or to keep it.

| Value | At first install |
|---|---|
| Cluster name | The kubeconfig's, in the form that Cilium accepts |
| Operator replicas | 2, or 1 on a single node |
| Routing | A VXLAN tunnel |
| kube-proxy replacement | On where no kube-proxy runs |
| API endpoint | Only without kube-proxy, or once replacement is on. k3s and RKE2: the port on each node's \
loopback. Otherwise `loadbalancer_apiserver`, kubeadm's endpoint, `cluster-info`, an API server's own \
address or the kubeconfig's: the first that is not loopback |
| Address families | Those of the cluster's pod range. Without IPv4, the tunnel runs over IPv6. |
| `cni.exclusive` | Off where Multus runs |
| Beside another CNI | A free pod range and the tunnel port 8473. With `cilium_deploy_additionally`, \
`cni.exclusive` is off too |
| Hubble's cluster domain | kubeadm's or k3s's, once the relay is on |
| On Talos | The capabilities, cgroups, IPAM mode and API endpoint of Cilium's guide |
| Pod range | kubeadm's, k3s's or RKE2's, the distribution's default, the nodes' `podCIDRs`, or a private \
range: the first that overlaps no node, host, Service, pool or API address |

The IPAM mode, the mask sizes and [`upgradeCompatibility`](upgrades.md#the-path) are kept in the same way.
 EKS, GKE and AKS get no derived routing or
address values.

## Files

Values files, manifests and group_vars may be UTF-8 or UTF-16, with any line ending. Dates and BGP communities
such as `65000:10` stay text. A key that is repeated with another value is an error. A file may have
16 MiB and 100 levels, and its aliases may repeat a million values. A template may take a million loop steps.
An empty values or manifests file is refused. Errors give the line's number, never its text.
"""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table without its empty columns."""
    body = list(rows)
    used = [column for column in range(len(header)) if any(row[column] for row in body)]
    lines = (header, ["---"] * len(header), *body)
    return "".join(f"| {' | '.join(line[column] for column in used)} |\n" for line in lines)


def _code(value: Any) -> str:
    if not value and not isinstance(value, int):
        return ""
    text = value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
    return f"`{text}`" if len(text) < 60 else "the role's" if isinstance(value, list) else f"<{text}>"


def section(model: type[Model], profiles: Mapping[str, Mapping[str, Any]]) -> str:
    """A model's variables under its docstring, with a column of defaults for each of `profiles`."""
    rows = [
        (
            "<br>".join([*map(_code, v.names), *(f"else `{name}`" for name in v.fallbacks)]),
            v.kind.label,
            v.description,
            "<br>".join(map(_code, v.helm)),
            _code(v.default),
            *(_code(defaults.get(attribute)) for defaults in profiles.values()),
        )
        for attribute, v in model.by_attribute.items()
    ]
    header = ("Variable", "Type", "Meaning", "Helm value", "Default", *profiles)
    return f"## {model.__doc__}\n\n{table(header, rows)}"


def page() -> str:
    profiles = {name: get_profile_defaults({"profile": name}) for name in ("kubespray", "k3s-ansible")}
    every_deploy, general, *others = (base for base in Settings.__bases__ if issubclass(base, Model))
    sections = [section(general, profiles), section(every_deploy, {}), section(CliSettings, {})]
    sections += [section(model, profiles) for model in others]
    unused = table(("Variable", "Why"), ((f"`{name}`", why) for name, why in UNUSED.items()))
    return "\n".join(
        [_INTRODUCTION, *sections, f"## Without effect\n\nEach of these gets a notice.\n\n{unused}"]
    )


if __name__ == "__main__":
    print(page(), end="")
