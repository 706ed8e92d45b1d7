"""The package, installed outside the checkout, inside a project with folders of the same names."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from lab.tools import CHECKOUT
from tests.lab.support import BGP, get_cilium_objects, run_expecting_success

PACKAGED = ("src", "deploys", "facts", "operations", "templates")


def run_command(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def clone(tmp_path):
    """The working tree's package files, as a git repository."""
    folder = tmp_path / "clone"
    for name in PACKAGED:
        ignored = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(CHECKOUT / name, folder / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@b.test", "commit", "-m", "a"],
    ):
        run_command("git", *command, cwd=folder)
    return folder


def build_wheel(clone):
    # By way of the sdist, as a release is built.
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=clone)
    [wheel] = clone.glob("dist/*.whl")
    sources = {
        path
        for name in PACKAGED
        for path in (clone / name).rglob("*")
        if path.suffix in (".py", ".j2", ".json")
    }
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    expected = {
        f"pyinfra_cilium/{path.relative_to(clone)}".replace("/src/pyinfra_cilium", "") for path in sources
    }
    assert packed == expected | {"pyinfra_cilium/py.typed"}
    return wheel


@pytest.mark.parametrize(
    "source",
    [build_wheel, lambda clone: f"git+{clone.as_uri()}"],
    ids=["wheel", "git"],
)
def test_it_runs_inside_a_project_with_its_own_facts_operations_and_deploys(lab, clone, tmp_path, source):
    environment = tmp_path / "environment"
    run_command(sys.executable, "-m", "venv", "--without-pip", environment)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    run_command(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        packages,
        source(clone),
    )
    # Borrow the dependencies. The checkout's own editable install is a .pth file, which this does not read.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pyinfra = Path(
        lab.script(f"#!{environment}/bin/python\nfrom pyinfra_cli.main import main\nmain()\n", "pyinfra")
    )
    pyinfra.chmod(0o755)

    for folder in ("facts", "operations", "deploys"):
        lab.script("", f"project/{folder}/__init__.py")
        lab.script(f"OWN = {folder!r}", f"project/{folder}/cilium.py")
    site = lab.script(
        f"""
        import deploys.cilium, facts.cilium, operations.cilium, pyinfra_cilium
        from pyinfra_cilium.deploys.cilium import cilium
        for own in (deploys.cilium, facts.cilium, operations.cilium):
            assert own.OWN == own.__package__
        assert pyinfra_cilium.__file__.startswith("{packages}")
        cilium(version="1.19.4")
        """,
        "project/site.py",
    )
    assert "Cilium 1.19.4" in run_expecting_success(
        lab, BGP, deploy=site, cwd=Path(site).parent, pyinfra=pyinfra
    )
    assert get_cilium_objects(lab, "ciliumbgpclusterconfigs")


@pytest.mark.parametrize(
    "use",
    [
        "import kubernetes; kubernetes.config.load_kube_config, kubernetes.__version__",
        "from kubernetes import client, config, utils; client.ApiClient(), utils.parse_quantity('1')",
        "from kubernetes.utils import parse_quantity",
        "import kubernetes.dynamic, kubernetes.stream; kubernetes.utils.create_from_dict",
    ],
)
def test_the_kubernetes_package_stays_whole_for_the_project_around_us(use):
    light = (
        "import sys, pyinfra_cilium.deploys.cilium; assert not {'pydantic', 'requests'} & set(sys.modules)"
    )
    run_command(sys.executable, "-c", f"{light}; {use}")
