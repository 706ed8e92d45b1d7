"""The fixtures contain every stored format, and nothing of the machine that captured them."""

import re

from pyinfra_cilium.core.report_file import read_entries
from tests.released.storage import FIXTURES_DIRECTORY

RELEASE_DIRECTORY = FIXTURES_DIRECTORY / "f239050"
STORED_NAMES = [
    "pyinfraCilium:",
    "pyinfraCiliumHold:",
    *(f"pyinfra-cilium-{name}" for name in ("journal", "migration", "cilium", "istio", "k3s")),
    *(
        f"pyinfra-cilium/{name}"
        for name in ("concluded", "paused", "k3s-marks", "cluster", "key-id", "purpose")
    ),
    *(f"pyinfra-cilium/{name}" for name in ("restarted-at-revision", "gateway-api", "migration", "cordoned")),
    *(
        f"pyinfra-cilium/{name}"
        for name in ("owner", "digest", "source", "owned", "fallback", "undone", "sick.")
    ),
]


def read_files(directory):
    return "\n".join(path.read_text(encoding="utf-8") for path in directory.rglob("*.*") if path.is_file())


def test_fixtures_cover_every_stored_name():
    text = read_files(RELEASE_DIRECTORY)
    assert [name for name in STORED_NAMES if name not in text] == []


def test_fixtures_contain_no_path_account_or_private_key():
    text = read_files(FIXTURES_DIRECTORY)
    assert re.findall(r"/tmp/|/home/|cilium-lab-|PRIVATE KEY|LS0tLS1CRUdJT", text) == []
    assert set(re.findall(r"(?:holderIdentity|user): '?(\S+@[\w.-]+)", text)) == {"operator@workstation"}


def test_released_json_report_is_readable():
    [entry] = read_entries(str(RELEASE_DIRECTORY / "plan.json"))
    assert (entry.key, entry.outcome, len(entry.seal)) == (("cilium", "prod", 1), "changes pending", 64)
    assert ("-", "ConfigMap/default/pruned") in [(line.sign, line.subject) for line in entry.lines]
