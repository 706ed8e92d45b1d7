"""What `cilium_chart` names, and the version of a chart archive or directory."""

import io
import re
import zlib
from enum import Enum, auto
from pathlib import Path

from pyinfra_cilium.core import converters, yaml_loader
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.nested_dict import get_nested

_ARCHIVE_NAME = re.compile(r"cilium-(\d+\.\d+\.\d+(?:-(?:pre|rc)\.\d+)?)\.tgz")


class ChartLocation(Enum):
    UNSET = auto()
    # On the control machine: one archive, one unpacked chart, or `cilium-<version>.tgz` files.
    ARCHIVE = auto()
    UNPACKED = auto()
    ARCHIVE_DIRECTORY = auto()
    # Fetched by a host.
    ARCHIVE_URL = auto()
    REPOSITORY = auto()
    OCI_REPOSITORY = auto()


def classify_chart(chart: str | None) -> ChartLocation:
    if not chart:
        return ChartLocation.UNSET
    if chart.startswith("oci://"):
        return ChartLocation.OCI_REPOSITORY
    if "://" in chart:
        is_archive = chart.partition("?")[0].endswith((".tgz", ".tar.gz"))
        return ChartLocation.ARCHIVE_URL if is_archive else ChartLocation.REPOSITORY
    try:
        path = Path(chart).expanduser()
        if (path / "Chart.yaml").exists():
            return ChartLocation.UNPACKED
        return ChartLocation.ARCHIVE_DIRECTORY if path.is_dir() else ChartLocation.ARCHIVE
    except (OSError, RuntimeError):
        # Reading it as an archive reports the cause.
        return ChartLocation.ARCHIVE


def parse_archive_name(source: str) -> str | None:
    """Return the version in a path or URL whose file name is `cilium-<version>.tgz`."""
    match = _ARCHIVE_NAME.fullmatch(source.partition("?")[0].rpartition("/")[2])
    return match[1] if match else None


def find_archives(directory: str | Path) -> dict[str, Path]:
    """Return the `cilium-<version>.tgz` files in `directory`, by version."""
    paths = sorted(Path(directory).expanduser().glob("cilium-*.tgz"))
    return {version: path for path in paths if (version := parse_archive_name(path.name))}


def read_unpacked_chart(directory: str) -> dict[str, bytes]:
    root = Path(directory).expanduser()
    return {
        str(path.relative_to(root)): yaml_loader.read_file(path) for path in root.rglob("*") if path.is_file()
    }


def read_archive_version(archive: bytes, name: str) -> str:
    """Return the version in the archive's Chart.yaml. `name` identifies the archive in errors."""
    import tarfile

    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            for member in members:
                if member.name.split("/")[1:] == ["Chart.yaml"] and (file := members.extractfile(member)):
                    return _parse_version(file.read(yaml_loader.MAX_BYTES + 1), name)
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        pass
    raise PreflightError(
        build_invalid("file", f"cilium_chart: {name} is not a packed Helm chart, or is cut short")
    )


def read_local_chart_version(chart: str) -> str | None:
    """Return the version of a chart on the control machine, or None for a directory of archives."""
    location = classify_chart(chart)
    if location is ChartLocation.UNPACKED:
        return _parse_version(yaml_loader.read_file(Path(chart, "Chart.yaml")), chart)
    if location is ChartLocation.ARCHIVE_DIRECTORY:
        if not find_archives(chart):
            message = f"cilium_chart: {chart} contains neither Chart.yaml nor any cilium-<version>.tgz"
            raise PreflightError(build_invalid("file", message))
        return None
    try:
        archive = yaml_loader.read_file(chart)
    except PreflightError as refusal:
        message = f"cilium_chart: {refusal.problems[0].message}; a repository needs https:// or oci://"
        raise PreflightError(build_invalid("file", message)) from None
    return read_archive_version(archive, chart)


def _parse_version(chart_yaml: bytes, name: str) -> str:
    metadata = yaml_loader.parse_documents(chart_yaml, f"Chart.yaml of {name}")
    try:
        return converters.parse_version(get_nested(next(iter(metadata), None), "version", ""))
    except ValueError as error:
        raise PreflightError(build_invalid("file", f"the version in Chart.yaml of {name} {error}")) from None
