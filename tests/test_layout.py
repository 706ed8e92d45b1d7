"""The layout is as docs/development.md says."""

import ast
from collections import Counter

from lab.tools import CHECKOUT

PACKAGE = CHECKOUT / "src/pyinfra_cilium"
# Each row imports only from itself and from the rows below it.
LAYERS = [
    ["__main__"],
    ["deploys"],
    ["operations"],
    ["facts"],
    ["adapter"],
    ["ansible"],
    ["k3s", "istio"],
    ["cilium"],
    ["workflows"],
    ["engine"],
    ["connection"],
    ["helm"],
    ["kube", "host"],
    ["workarounds", "prompts"],
    ["core"],
]
CILIUM_LAYERS = [
    *("workflows", "steps", "probes", "planner", "migration", "observer", "clients", "checks", "objects"),
    *("desired", "values", "inspection", "observed", "settings", "roles", "chart", "versions", "names"),
]
PURE = ["core", *(f"cilium/{p}" for p in ("settings", "values", "objects", "checks", "roles", "inspection"))]
PARTS = [part for layer in LAYERS for part in layer]


def list_ast_nodes(part):
    files = list((PACKAGE / part).rglob("*.py")) or [PACKAGE / f"{part}.py"]
    return [(file.name, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]


def find_importers(part, *modules):
    """The files of a part that import one of these modules, or something inside it."""
    found = set()
    for file, node in list_ast_nodes(part):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            if any(f"{prefix}{name.name}.".startswith(f"{m}.") for name in node.names for m in modules):
                found.add(file)
    return found


def test_every_package_belongs_to_a_layer():
    found = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
    assert found - {"__init__", "templates"} == set(PARTS)


def test_no_part_imports_one_above_it():
    above = []
    for layer in LAYERS:
        for part in layer:
            assert find_importers(part, *above) == set(), part
        above += [f"pyinfra_cilium.{part}" for part in layer]


def test_no_part_of_cilium_imports_one_above_it():
    paths = (PACKAGE / "cilium").iterdir()
    found = {path.stem for path in paths if path.suffix == ".py" or any(path.glob("*.py"))}
    assert found - {"__init__"} == set(CILIUM_LAYERS)
    for index, part in enumerate(CILIUM_LAYERS):
        above = [f"pyinfra_cilium.cilium.{name}" for name in CILIUM_LAYERS[:index]]
        assert find_importers(f"cilium/{part}", *above) == set(), part


def test_engine_and_workflows_do_not_import_pyinfra():
    for part in ("engine", "workflows", "cilium", "istio", "k3s"):
        assert find_importers(part, "pyinfra") == set(), part


def test_the_pure_parts_reach_no_host_and_no_cluster():
    outside = "pyinfra", "kubernetes", "paramiko", "pyinfra_cilium.kube.api", "pyinfra_cilium.host.shell"
    for part in PURE:
        assert find_importers(part, *outside) == set(), part


def test_cilium_needs_neither_k3s_nor_istio():
    others = "pyinfra_cilium.k3s", "pyinfra_cilium.istio"
    users = {file for part in ("deploys", "operations", "facts") for file in find_importers(part, *others)}
    assert users == {"k3s.py", "istio.py"}


def test_a_public_class_name_has_one_meaning():
    names = Counter(
        node.name for part in PARTS for _, node in list_ast_nodes(part) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_gevent_is_imported_by_two_modules_only():
    assert {file for part in PARTS for file in find_importers(part, "gevent")} == {
        "concurrency.py",
        "workarounds.py",
    }
