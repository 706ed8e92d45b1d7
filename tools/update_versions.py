"""Regenerate core/version_data.json and cilium/chart_table.json from upstream.

    python -m tools.update_versions [--charts DIRECTORY] [--cilium CLONE] ...

Each source is upstream's URL by default, and can be a local copy. Nothing is written unless every source
was read, every chart matches the index, and no pinned digest has changed.
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import yaml
from packaging.version import Version

from pyinfra_cilium.core.versions import get_minor, select_newest_patches
from pyinfra_cilium.helm.chart_file import find_archives
from tools import chart_table

PACKAGE = Path(__file__).parents[1] / "src/pyinfra_cilium"
DATA_FILE, TABLE_FILE = "core/version_data.json", "cilium/chart_table.json"
REPOSITORIES = {
    "cilium": "https://github.com/cilium/cilium",
    "cli": "https://github.com/cilium/cilium-cli",
    "istio": "https://github.com/istio/istio",
    "kubespray": "https://github.com/kubernetes-sigs/kubespray",
    "k3s-ansible": "https://github.com/timothystewart6/k3s-ansible",
}
# For each artifact: its table and architecture in kubespray's checksums.yml, and the oldest version to pin.
CHECKSUM_TABLES = {
    "cli/amd64": ("ciliumcli_binary_checksums", "amd64", "0.18.0"),
    "cli/arm64": ("ciliumcli_binary_checksums", "arm64", "0.18.0"),
    "gateway-api/experimental": ("gateway_api_experimental_crds_checksums", "no_arch", "1.1.0"),
    "gateway-api/standard": ("gateway_api_standard_crds_checksums", "no_arch", "1.1.0"),
    "helm/amd64": ("helm_archive_checksums", "amd64", "3.18.0"),
    "helm/arm64": ("helm_archive_checksums", "arm64", "3.18.0"),
}
OLDEST_CILIUM, OLDEST_CLI, OLDEST_ISTIO = "1.16.0", "0.16.0", "1.24.0"
STABLE_VERSION = r"\d+\.\d+\.\d+"

Digests = dict[str, dict[str, str]]


class UpdateError(Exception):
    """A source is unreadable, or contradicts the pinned data."""


def run_git(*arguments: str | Path) -> str:
    result = subprocess.run(["git", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise UpdateError(f"git {' '.join(map(str, arguments))}: {result.stderr.strip()}")
    return result.stdout


class GitRepository:
    """A local clone. A URL is cloned into `clone_directory`, without the blobs that are never read."""

    def __init__(self, source: str, clone_directory: Path) -> None:
        self._path = clone_directory if "://" in source else Path(source)
        if "://" in source:
            run_git("clone", "--bare", "--filter=blob:none", source, clone_directory)

    def list_releases(self, oldest: str) -> list[str]:
        tags = run_git("-C", self._path, "tag").split()
        return filter_releases((tag.removeprefix("v") for tag in tags), oldest)

    def list_files(self, revision: str, directory: str) -> str:
        return run_git("-C", self._path, "ls-tree", "--name-only", revision, f"{directory}/")

    def read_file(self, revision: str, path: str) -> str:
        return run_git("-C", self._path, "show", f"{revision}:{path}")

    def find_matches(self, pattern: str, revision: str, *paths: str) -> list[Any]:
        """Return the matches of `pattern` in `paths`. Raise if there is none, as upstream has moved it."""
        matches = re.findall(pattern, "\n".join(self.read_file(revision, path) for path in paths), re.M)
        if not matches:
            raise UpdateError(f"{', '.join(paths)} at {revision} has no match for {pattern}")
        return matches


def filter_releases(versions: Iterable[str], oldest: str) -> list[str]:
    """Return the stable versions from `oldest` on, in ascending order."""
    stable = (version for version in versions if re.fullmatch(STABLE_VERSION, version))
    return sorted((version for version in stable if Version(version) >= Version(oldest)), key=Version)


def read_repository_file(repository: str, name: str) -> bytes:
    if "://" not in repository:
        return Path(repository, name).read_bytes()
    with urlopen(f"{repository.rstrip('/')}/{name}", timeout=60) as response:
        return bytes(response.read())


def copy_charts(repository: str, output_directory: Path) -> dict[str, str]:
    """Copy each supported chart of the Helm repository's index, and return the verified digests."""
    index = yaml.load(read_repository_file(repository, "index.yaml"), yaml.CSafeLoader)
    published = {entry["version"]: entry["digest"] for entry in index["entries"]["cilium"]}
    digests = {version: published[version] for version in filter_releases(published, OLDEST_CILIUM)}
    for version, expected in digests.items():
        name = f"cilium-{version}.tgz"
        archive = read_repository_file(repository, name)
        if (actual := hashlib.sha256(archive).hexdigest()) != expected:
            raise UpdateError(f"the SHA-256 of {name} is {actual}, and index.yaml has {expected}")
        (output_directory / name).write_bytes(archive)
    return digests


def read_checksums(kubespray: GitRepository) -> Digests:
    text = kubespray.read_file("HEAD", "roles/kubespray_defaults/vars/main/checksums.yml")
    tables = yaml.load(text, yaml.CBaseLoader)
    return {
        artifact: {
            version: tables[table][architecture][version].removeprefix("sha256:")
            for version in filter_releases(tables[table][architecture], oldest)
        }
        for artifact, (table, architecture, oldest) in CHECKSUM_TABLES.items()
    }


def merge_digests(pinned: Digests, published: Digests) -> Digests:
    """Add `published` to `pinned`. A pin stays when upstream drops its version, and never changes."""
    merged = {}
    for artifact in sorted(pinned.keys() | published.keys()):
        old, new = pinned.get(artifact, {}), published.get(artifact, {})
        for version in old.keys() & new.keys():
            if old[version] != new[version]:
                raise UpdateError(
                    f"the digest of {artifact} {version} is pinned as {old[version]}, "
                    f"and upstream now has {new[version]}"
                )
        merged[artifact] = dict(sorted((old | new).items(), key=lambda item: Version(item[0])))
    return merged


def read_requirements(cilium: GitRepository, version: str) -> dict[str, Any]:
    """Read what the documentation of Cilium `version` requires."""

    def find_in_docs(pattern: str, *pages: str) -> list[Any]:
        return cilium.find_matches(pattern, f"v{version}", *(f"Documentation/{page}" for page in pages))

    kernel, rhel = find_in_docs(
        r"`Linux kernel`_ >= ([\d.]+) or equivalent .* RHEL ([\d.]+)", "operations/system_requirements.rst"
    )[0]
    kubernetes = sorted(find_in_docs(r"^\* (1\.\d+)$", "network/kubernetes/requirements.rst"), key=Version)
    gateway_api = find_in_docs(
        rf"(?:gateway_api_version = '|gateway-api/)v({STABLE_VERSION})",
        "conf.py",
        "network/servicemesh/gateway-api/installation.rst",
    )[0]
    return {
        "patch": version,
        "kernel": kernel,
        "rhel": rhel,
        "kubernetes": [kubernetes[0], kubernetes[-1]],
        "gateway_api": gateway_api,
    }


def read_embedded_charts(cli: GitRepository, version: str) -> list[str]:
    files = cli.list_files(f"v{version}", "vendor/github.com/cilium/charts")
    charts = filter_releases(re.findall(r"/cilium-(.+)\.tgz$", files, re.M), OLDEST_CILIUM)
    return list(select_newest_patches(charts).values())


def read_istio_releases(istio: GitRepository) -> dict[str, str]:
    path, pattern = "istioctl/pkg/install/k8sversion/version.go", r"MinK8SVersion\s*= (\d+)"
    patches = select_newest_patches(istio.list_releases(OLDEST_ISTIO)).values()
    return {version: f"1.{istio.find_matches(pattern, version, path)[0]}" for version in patches}


def build_version_data(
    repositories: Mapping[str, GitRepository], chart_digests: dict[str, str], pinned: Digests
) -> dict[str, Any]:
    digests = merge_digests(pinned, {"chart": chart_digests, **read_checksums(repositories["kubespray"])})

    def select_default(program: str) -> str:
        return max(digests[f"{program}/amd64"].keys() & digests[f"{program}/arm64"].keys(), key=Version)

    cli = repositories["cli"]
    embedded = {version: read_embedded_charts(cli, version) for version in cli.list_releases(OLDEST_CLI)}
    if not embedded.get(select_default("cli")):
        raise UpdateError(f"--cli has no tag v{select_default('cli')} with embedded charts; fetch its tags")
    minors = {
        "{}.{}".format(*get_minor(version)): read_requirements(repositories["cilium"], version)
        for version in select_newest_patches(chart_digests).values()
    }
    for row in minors.values():
        if row["gateway_api"] not in digests["gateway-api/standard"]:
            raise UpdateError(f"--kubespray has no digest of Gateway API {row['gateway_api']}")
    kube_vip = repositories["k3s-ansible"].find_matches(
        rf"^kube_vip_tag_version: \"?v({STABLE_VERSION})", "HEAD", "roles/k3s_server/defaults/main.yml"
    )[0]
    return {
        "defaults": {"cli": select_default("cli"), "helm": select_default("helm"), "kube_vip": kube_vip},
        "cilium": minors,
        "embedded_charts": {version: charts for version, charts in embedded.items() if charts},
        "istio": read_istio_releases(repositories["istio"]),
        "digests": digests,
    }


def format_version_data(data: Mapping[str, Any]) -> str:
    """Indent the maps, and keep each list on one line."""
    text = json.dumps(data, indent=1)
    return re.sub(r"\[[^]]*]", lambda match: json.dumps(json.loads(match[0])), text) + "\n"


def update_versions(charts: str, sources: Mapping[str, str], package: Path) -> None:
    pinned = json.loads((package / DATA_FILE).read_bytes())["digests"]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        repositories = {key: GitRepository(source, directory / key) for key, source in sources.items()}
        data = build_version_data(repositories, copy_charts(charts, directory), pinned)
        if missing := sorted(data["digests"]["chart"].keys() - find_archives(directory).keys()):
            raise UpdateError(f"--charts lacks the pinned versions {', '.join(missing)}; update that copy")
        table = chart_table.format_table(chart_table.build(directory))
    (package / DATA_FILE).write_text(format_version_data(data))
    (package / TABLE_FILE).write_text(table)


def main() -> None:
    parser = argparse.ArgumentParser(description="Regenerate the version data from upstream.")
    parser.add_argument(
        "--charts", default="https://helm.cilium.io", help="a URL or directory with index.yaml and the charts"
    )
    for name, url in REPOSITORIES.items():
        parser.add_argument(f"--{name}", dest=name, default=url, help=f"a clone of {url}, with its tags")
    arguments = vars(parser.parse_args())
    try:
        update_versions(arguments.pop("charts"), arguments, PACKAGE)
    except (UpdateError, OSError) as error:
        sys.exit(f"error: {error}")
    # The page shows the defaults, so it is rendered by a process that imports the new data.
    page = subprocess.check_output([sys.executable, "-m", "tools.settings_page"], cwd=PACKAGE.parents[1])
    (PACKAGE.parents[1] / "docs/settings.md").write_bytes(page)


if __name__ == "__main__":
    main()
