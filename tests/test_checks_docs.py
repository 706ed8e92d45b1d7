"""docs/checks.md lists exactly the ids that the source can report."""

import ast
import re

from lab.tools import CHECKOUT
from pyinfra_cilium.core.check_ids import CHECK_IDS

# Where an id stands among a call's arguments.
ID_POSITION = {"Finding": 0, "build_notice": 0, "build_invalid": 0, "refuse": 2, "_refused": 0}
# Ids that reach a Finding through a table or as a default.
INDIRECT = re.compile(r'"([a-z-]+-change)"|\b(?:id|downgrade)(?:: str = |=)"([a-z-]+)"')


def list_check_ids(source):
    yield from map("".join, INDIRECT.findall(source))
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        position = ID_POSITION.get(ast.unparse(call.func).rpartition(".")[2])
        if position is not None:
            given = call.args[position : position + 1] + [k.value for k in call.keywords if k.arg == "id"]
            yield from (node.value for node in given if isinstance(node, ast.Constant))


def test_the_page_has_a_row_for_every_id_and_for_no_other():
    files = [
        file
        for folder in ("src", "deploys", "operations", "facts")
        for file in (CHECKOUT / folder).rglob("*.py")
    ]
    used = {id for file in files for id in list_check_ids(file.read_text())}
    # The other deploys list their own ids, under their page's "Checks".
    pages = [page.read_text().partition("\n## Checks\n")[2] for page in sorted(CHECKOUT.glob("docs/*.md"))]
    text = (CHECKOUT / "docs/checks.md").read_text() + "".join(page.partition("\n## ")[0] for page in pages)
    rows = re.findall(r"^\| `([a-z0-9-]+)` \|", text, re.MULTILINE)
    assert sorted(rows) == sorted(used)
    # These permit a step, and no finding has them.
    assert used | {"takeover", "uninstall", "istio-crds"} == CHECK_IDS
