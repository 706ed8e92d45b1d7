"""Helm revisions that are hard to come by otherwise."""

import base64
import gzip
import json


def store_revision(lab, release, status):
    """Writes a revision from `lab.cluster.revisions()` with another status, keeping any labels it has."""
    name, number = release["name"], release["version"]
    payload = json.dumps(release | {"info": release["info"] | {"status": status}}).encode()
    metadata = {
        "name": f"sh.helm.release.v1.{name}.v{number}",
        "namespace": release["namespace"],
        "labels": {"owner": "helm", "name": name, "version": str(number), "status": status},
    }
    data = {"release": base64.b64encode(base64.b64encode(gzip.compress(payload))).decode()}
    lab.cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
