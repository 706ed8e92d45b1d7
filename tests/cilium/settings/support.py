"""Short ways to load settings."""

from pyinfra_cilium.cilium.settings.load import load_cluster


def load(**data):
    settings, findings = load_cluster({"a": data})
    assert not findings
    return settings


def only_finding(*hosts):
    _, [finding] = load_cluster({f"h{number}": data for number, data in enumerate(hosts)})
    return finding
