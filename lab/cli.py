"""The `cilium` that hosts get: a launcher that logs the call, then starts the real CLI or the stand-in."""

import shlex
import sys
import sysconfig
from pathlib import Path

from lab import upstream
from lab.standin import versions
from lab.tools import CHECKOUT, tool

_LAUNCHER = """#!/bin/sh
if [ -n "$LAB_HOST" ]; then
  printf '%s\\n' "$*" >>"$LAB_HOST/cilium.log"
  [ ! -f "$LAB_HOST/before-cli" ] || . "$LAB_HOST/before-cli"
fi
{start} "$@"
"""
# Every deploy asks for this, and Python would take longer to start than all else on the host.
_VERSION = f"""if [ "$1 $2" = "version --client" ]; then
  echo "cilium-cli: {versions.CLI} compiled with go1.26.3 on linux/amd64"
  echo "cilium image (default): v{versions.DEFAULT}"
  echo "cilium image (stable): unknown"
  exit
fi"""


def launcher(charts: Path) -> str:
    """LAB_REAL is where a sandbox shows the real machine, whose /usr/local/bin may hold these programs."""
    if upstream.CLI:
        return _LAUNCHER.format(start=f'exec "$LAB_REAL"{shlex.quote(str(upstream.CLI))}')
    env = {
        "LAB_HELM": tool("helm"),
        "LAB_CHARTS": charts,
        "PYTHONPATH": f"{CHECKOUT}:{sysconfig.get_path('purelib')}",
    }
    settings = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in env.items())
    python = shlex.quote(str(Path(sys.executable).resolve()))
    return _LAUNCHER.format(
        start=f'{_VERSION}\nexport {settings}\nexec "$LAB_REAL"{python} -S -P -m lab.standin.cli'
    )
