"""The fixture files: tests/released/fixtures/<release>/<scenario>.yaml.

A file holds only the objects that differ from those of its `base`. Helm's revisions refer to charts/.
"""

import base64
import copy
from dataclasses import dataclass
from pathlib import Path

import yaml

from lab.snapshot import Snapshot

FIXTURES_DIRECTORY = Path(__file__).with_name("fixtures")
# Written on one line each, since their content is rarely of interest.
FLOW_STYLE_KEYS = {"managedFields", "ownerReferences", "status", "spec", "template", "versions"}


@dataclass(frozen=True)
class Fixture:
    # The deploy file and the host data of the run that left this state.
    deploy: str
    data: dict
    snapshot: Snapshot
    # By node name: its `links` and `cni_files`. Empty if the run had no host for any node.
    node_hosts: dict


class FixtureDumper(yaml.SafeDumper):
    def represent_str(self, data):
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)

    def represent_dict(self, data):
        node = super().represent_dict(data)
        for key_node, value_node in node.value:
            if key_node.value in FLOW_STYLE_KEYS and isinstance(value_node, yaml.CollectionNode):
                value_node.flow_style = True
        return node


FixtureDumper.add_representer(str, FixtureDumper.represent_str)
FixtureDumper.add_representer(dict, FixtureDumper.represent_dict)


def write_yaml(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"sort_keys": False, "width": 2**20, "default_flow_style": None, "allow_unicode": True}
    path.write_text(yaml.dump(document, Dumper=FixtureDumper, **options), encoding="utf-8")


def read_yaml(path):
    return yaml.load(path.read_bytes(), yaml.CSafeLoader)


def get_helm_releases(objects):
    return [
        obj["decodedData"]["release"] for obj in objects.values() if obj.get("type") == "helm.sh/release.v1"
    ]


def get_chart_files(chart):
    return chart["templates"] + (chart["files"] or [])


def save_fixture(release, name, fixture, base_name):
    directory = FIXTURES_DIRECTORY / release
    base_objects = load_fixture(release, base_name).snapshot.objects if base_name else {}
    snapshot = fixture.snapshot
    objects = copy.deepcopy(
        {key: obj for key, obj in snapshot.objects.items() if base_objects.get(key) != obj}
    )
    for helm_release in get_helm_releases(objects):
        chart = helm_release["chart"]
        for file in get_chart_files(chart):
            file["data"] = base64.b64decode(file["data"]).decode()
        helm_release["chart"] = "charts/{name}-{version}.yaml".format(**chart["metadata"])
        write_yaml(directory / helm_release["chart"], chart)
    document = {
        "deploy": fixture.deploy,
        "data": fixture.data,
        "base": base_name,
        "captured_at": snapshot.captured_at,
        "node_hosts": fixture.node_hosts,
        "crd_names": snapshot.crd_names,
        "pod_configs": snapshot.pod_configs,
        "deleted_keys": sorted(base_objects.keys() - snapshot.objects.keys()),
        "objects": objects,
    }
    write_yaml(directory / f"{name}.yaml", document)


def load_fixture(release, name):
    directory = FIXTURES_DIRECTORY / release
    document = read_yaml(directory / f"{name}.yaml")
    for helm_release in get_helm_releases(document["objects"]):
        helm_release["chart"] = read_yaml(directory / helm_release["chart"])
        for file in get_chart_files(helm_release["chart"]):
            file["data"] = base64.b64encode(file["data"].encode()).decode()
    base_objects = load_fixture(release, document["base"]).snapshot.objects if document["base"] else {}
    objects = {key: obj for key, obj in base_objects.items() if key not in document["deleted_keys"]}
    snapshot = Snapshot(
        document["captured_at"], objects | document["objects"], document["pod_configs"], document["crd_names"]
    )
    return Fixture(document["deploy"], document["data"], snapshot, document["node_hosts"])
