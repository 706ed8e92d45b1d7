"""Packs the stand-in chart once for each Cilium version."""

import gzip
import hashlib
import io
import tarfile
from pathlib import Path

from lab.standin.versions import RELEASED

SOURCE = Path(__file__).with_name("chart")


def tgz(files: dict[str, bytes], mode: int = 0o644) -> bytes:
    """The same bytes for the same files."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), mode
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), 1, mtime=0)


def pack_all(folder: Path) -> Path:
    folder.mkdir()
    files = {
        f"cilium/{p.relative_to(SOURCE)}": p.read_text() for p in sorted(SOURCE.rglob("*")) if p.is_file()
    }
    for version in RELEASED:
        digest = hashlib.sha256(version.encode()).hexdigest()
        filled = {
            name: text.replace("@VERSION@", version).replace("@DIGEST@", digest).encode()
            for name, text in files.items()
        }
        (folder / f"cilium-{version}.tgz").write_bytes(tgz(filled))
    return folder
