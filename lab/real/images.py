"""Container images for nodes that can pull none."""

import hashlib
import json
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from lab import upstream
from lab.real import system
from lab.tools import cached

# The version that is upgraded from, and the one that all else runs on.
VERSIONS = OLD, NEW = "1.19.12", "1.20.6"
# Debian with curl, and a web server on port 8080.
WEB = f"{system.REPOSITORY}/web:1"
_UNTIL_STOPPED = "trap exit TERM; {} & wait"
_PARTS = "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler"
# For each image: the program that it adds to Debian, and its entry point.
_IMAGES = {
    system.PAUSE: ("", ["sh", "-c", _UNTIL_STOPPED.format("sleep infinity")]),
    WEB: ("", ["sh", "-c", _UNTIL_STOPPED.format("busybox httpd -f -p 8080 -h /etc")]),
    f"{system.REPOSITORY}/coredns:v1.12.1": ("coredns", ["coredns"]),
    **{f"{system.REPOSITORY}/{part}:v{system.KUBERNETES}": (part, [part]) for part in _PARTS},
}


def cilium_archives() -> list[Path]:
    return sorted(upstream.IMAGES.glob("*.tar")) if upstream.IMAGES else []


def pinned_names() -> Iterator[tuple[str, str]]:
    """Each of Cilium's images by tag, and by the digest in its chart, which `docker save` drops."""
    assert upstream.CHARTS
    for version in VERSIONS:
        with tarfile.open(upstream.CHARTS / f"cilium-{version}.tgz") as chart:
            values = yaml.safe_load(chart.extractfile("cilium/values.yaml") or "")
        for image, suffix, key in (
            (values["image"], "", "digest"),
            (values["envoy"]["image"], "", "digest"),
            (values["operator"]["image"], "-generic", "genericDigest"),
        ):
            name = image["repository"] + suffix
            yield f"{name}:{image['tag']}", f"{name}@{image[key]}"


def kubernetes_archive() -> Path:
    return cached("real-images", _write_archive, (system.PACKAGES, _IMAGES)) / "images.tar"


def _write_archive(folder: Path) -> None:
    """In the format of `docker save`."""
    with tarfile.open(folder / "images.tar", "w") as archive, tempfile.TemporaryDirectory() as scratch:

        def add_layer(name: str, source: Path, place: str) -> tuple[str, str]:
            path = Path(scratch, f"{name}.tar")
            with tarfile.open(path, "w") as layer:
                layer.add(source, place, filter=lambda member: None if member.isdev() else member)
            archive.add(path, path.name)
            with path.open("rb") as content:
                return path.name, f"sha256:{hashlib.file_digest(content, 'sha256').hexdigest()}"

        def add_json(name: str, content: object) -> str:
            Path(scratch, name).write_text(json.dumps(content))
            archive.add(Path(scratch, name), name)
            return name

        base, manifest = add_layer("debian", system.debian(), "."), []
        for number, (name, (program, entry_point)) in enumerate(_IMAGES.items()):
            layers = [base]
            if program:
                layers.append(add_layer(program, system.program(program), f"usr/local/bin/{program}"))
            config = {
                "os": "linux",
                "architecture": "amd64",
                "config": {"Entrypoint": entry_point, "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"]},
                "rootfs": {"type": "layers", "diff_ids": [digest for _, digest in layers]},
            }
            files = [file for file, _ in layers]
            manifest.append(
                {"RepoTags": [name], "Config": add_json(f"{number}.json", config), "Layers": files}
            )
        add_json("manifest.json", manifest)
