"""The real programs of the lab, installed once from conda-forge into the checkout's .lab/."""

import asyncio
import fcntl
import shutil
from collections.abc import Callable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = CHECKOUT / ".lab"
PACKAGES = ["etcd 3.*", "kubernetes-server 1.34.*", "kubernetes-helm 4.*", "openssh 10.*"]


def cached(name: str, build: Callable[[Path], object], made_of: object = "") -> Path:
    """The folder .lab/<name>, filled by `build` once, however many processes ask.

    It is filled anew when `made_of`, such as a list of packages, has changed.
    """
    folder, done = CACHE / name, CACHE / f"{name}.done"

    def is_current() -> bool:
        return done.exists() and done.read_text() == str(made_of)

    if not is_current():
        CACHE.mkdir(exist_ok=True)
        with (CACHE / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_current():
                done.unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                done.write_text(str(made_of))
    return folder


def from_conda(name: str, packages: list[str]) -> Path:
    """The folder with these packages' programs."""
    return cached(name, lambda prefix: asyncio.run(_install(prefix, packages)), packages) / "bin"


def tool(name: str) -> Path:
    return from_conda("tools", PACKAGES) / name


async def _install(prefix: Path, packages: list[str]) -> None:
    import rattler  # slow to import, and needed once

    downloads = CACHE / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=downloads),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads, show_progress=False)
    shutil.rmtree(downloads)
