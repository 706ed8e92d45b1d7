"""`python -m pyinfra_cilium` gives a project the deploy files that the manual's commands name."""

import argparse
import pkgutil
import sys
from pathlib import Path

from pyinfra_cilium import deploys

_CONFIG = """\
from pyinfra_cilium.prompts import defer_connect_prompt

# Lets deploys/status.py report a host that is down, in a job without a terminal and without -y.
defer_connect_prompt()
"""


def write_project_files(deploy_directory: Path) -> None:
    """Each only calls the package, so it stays right after an upgrade. A file that exists is kept."""
    deploy_directory.mkdir(parents=True, exist_ok=True)
    files = {
        deploy_directory
        / f"{module.name}.py": f"from {deploys.__name__}.{module.name} import main\n\nmain()\n"
        for module in pkgutil.iter_modules(deploys.__path__)
    }
    # pyinfra reads config.py from the working directory.
    for path, text in (files | {Path("config.py"): _CONFIG}).items():
        if path.exists():
            print(f"kept {path}")
        else:
            path.write_text(text)
            print(f"wrote {path}")


parser = argparse.ArgumentParser(
    "python -m pyinfra_cilium", description="Write the deploy files and config.py into a project."
)
parser.add_argument(
    "directory", nargs="?", type=Path, default="deploys", help="where the deploy files go (default: deploys)"
)
try:
    write_project_files(parser.parse_args().directory)
except OSError as error:
    sys.exit(f"cannot write {error.filename}: {error.strerror}")
