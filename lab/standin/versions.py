"""The CLI release that the stand-in imitates, and the charts that it embeds."""

import json
from pathlib import Path

# The data file is read directly, as importing the product would slow down each start of the stand-in.
_DATA = json.loads((Path(__file__).parents[2] / "src/pyinfra_cilium/core/version_data.json").read_bytes())
_NEWEST_EMBEDDED = dict(patch.rsplit(".", 1) for patch in _DATA["embedded_charts"][_DATA["defaults"]["cli"]])


def _is_embedded(version: str) -> bool:
    minor, patch = version.rsplit(".", 1)
    return int(patch) <= int(_NEWEST_EMBEDDED.get(minor, -1))


CLI = f"v{_DATA['defaults']['cli']}"
RELEASED: list[str] = list(_DATA["digests"]["chart"])
EMBEDDED = list(filter(_is_embedded, RELEASED))
# What the CLI installs without --version.
DEFAULT = EMBEDDED[-1]
