"""Helm's release records, which are Secrets."""

import base64
import gzip
import json
from dataclasses import replace
from datetime import datetime

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.concurrency import map_concurrently
from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.nested_dict import Json, build_nested, get_nested
from pyinfra_cilium.helm import update_strategy
from pyinfra_cilium.helm.record import CONCLUDED, compute_values_digest
from pyinfra_cilium.helm.release import Release, Revisions
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.objects import Ref


def _get_secret_ref(name: str, namespace: str, revision: int) -> Ref:
    return Ref("", "Secret", namespace, f"sh.helm.release.v1.{name}.v{revision}")


def _decode_payload(secret: Json) -> Json:
    try:
        payload: Json = json.loads(
            gzip.decompress(base64.b64decode(base64.b64decode(secret["data"]["release"])))
        )
    except (KeyError, ValueError, OSError, EOFError):
        raise DeploymentError(f"{Ref.of(secret)} is not a readable Helm release") from None
    return payload


def _parse_release(secret: Json) -> Release:
    payload = _decode_payload(secret)
    held = update_strategy.remove_on_delete_override(payload)
    objects = yaml_loader.parse_trusted(get_nested(payload, "manifest", ""))
    daemon_sets = {obj["metadata"]["name"]: Ref.of(obj) for obj in objects if obj["kind"] == "DaemonSet"}
    return Release(
        name=payload["name"],
        namespace=payload["namespace"],
        revision=payload["version"],
        status=payload["info"]["status"],
        version=payload["chart"]["metadata"]["version"].removeprefix("v"),
        values=get_nested(payload, "config", {}),
        # The server's clock, which is closer to ours than that of whoever ran Helm.
        written=datetime.fromisoformat(secret["metadata"]["creationTimestamp"]).timestamp(),
        objects=objects,
        chart=payload["chart"],
        program=get_nested(secret, "metadata.managedFields", [{}])[0].get("manager", ""),
        labels=secret["metadata"]["labels"],
        annotations=get_nested(secret, "metadata.annotations", {}),
        held=tuple(daemon_sets[name] for name in sorted(held) if name in daemon_sets),
    )


def read_revision(api: Api, name: str, namespace: str, number: int) -> Release | None:
    secret = api.get(_get_secret_ref(name, namespace, number))
    return _parse_release(secret) if secret else None


def read_revisions(api: Api, name: str, namespace: str) -> Revisions:
    selector = f"owner=helm,name={name},status!=superseded"
    listed = api.items(make_collection_ref("", "Secret", namespace), labelSelector=selector)
    secrets = sorted(listed, key=_get_revision_number, reverse=True)
    if not secrets:
        return Revisions()
    newest = _parse_release(secrets[0])
    if newest.status == "deployed":
        return Revisions(newest, newest)
    deployed = (
        _parse_release(secret) for secret in secrets if secret["metadata"]["labels"]["status"] == "deployed"
    )
    return Revisions(newest, next(deployed, None))


def mark_failed(api: Api, release: Release) -> None:
    """End a pending revision as Helm does when it sees a fault, so that the next upgrade may start."""
    secret = api.read(api.path(_get_secret_ref(release.name, release.namespace, release.revision)))
    payload = _decode_payload(secret)
    if payload["info"]["status"].startswith("pending-"):
        payload["info"] |= {"status": "failed", "description": "Interrupted"}
        secret["metadata"]["labels"]["status"] = "failed"
        _store_payload(api, secret, payload)


def _store_payload(api: Api, secret: Json, payload: Json) -> None:
    packed = base64.b64encode(base64.b64encode(gzip.compress(json.dumps(payload).encode(), 6)))
    api.replace(secret | {"data": {"release": packed.decode()}})


def restore_update_strategy(api: Api, release: Release) -> Release:
    """Give the DaemonSets their own strategy, and remove the OnDelete override from every stored revision.

    A further revision would restore the strategy too, but `helm rollback` would then bring the override back.
    """
    map_concurrently(
        lambda ref: api.patch(ref, build_nested("spec.updateStrategy.type", update_strategy.ROLLING)),
        release.held,
    )
    selector = f"owner=helm,name={release.name}"
    secrets = api.items(make_collection_ref("", "Secret", release.namespace), labelSelector=selector)
    # The newest goes last, since its override is what makes a later run repeat this.
    for secret in sorted(secrets, key=_get_revision_number):
        payload = _decode_payload(secret)
        if update_strategy.remove_on_delete_override(payload):
            _store_payload(api, secret, payload)
    return replace(release, held=())


def mark_rollout_complete(api: Api, release: Release) -> None:
    """Stop `record.is_open` from reading the progress that f239050 or earlier stored with `release`."""
    secret = _get_secret_ref(release.name, release.namespace, release.revision)
    api.patch(secret, {"metadata": {"annotations": {CONCLUDED: "true"}}})


def _get_revision_number(secret: Json) -> int:
    return int(secret["metadata"]["labels"]["version"])


def clean_up_failed_revision(api: Api, broken: Release, deployed: Release | None, values: Json) -> None:
    """Prepare for a new revision with these values, after one that Helm did not finish."""
    if broken.pending:
        mark_failed(api, broken)
    if not deployed or compute_values_digest(broken.values) == compute_values_digest(values):
        return
    # Helm starts from the last deployed revision, and would keep the broken one's new keys for good.
    known = {Ref.of(obj): get_nested(obj, "data", {}) for obj in deployed.objects}
    for obj in broken.objects:
        ref = Ref.of(obj)
        added = get_nested(obj, "data", {}).keys() - known.get(ref, {}).keys()
        if ref.kind == "ConfigMap" and added and api.get(ref):
            api.patch(ref, {"data": dict.fromkeys(added)})


def extract_stored_chart(release: Release) -> dict[str, bytes]:
    """The files of a revision's own chart, so that going back to it needs no repository."""
    chart = release.chart
    files = {
        f["name"]: base64.b64decode(f["data"] or "")
        for f in chart["templates"] + get_nested(chart, "files", [])
    }
    files |= {
        "Chart.yaml": yaml_loader.dump_json(chart["metadata"]),
        "values.yaml": yaml_loader.dump_json(chart["values"]),
    }
    return {name: content for name, content in files.items() if ".." not in name.split("/")}
