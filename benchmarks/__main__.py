"""Times whole commands on the lab and prints a Markdown table."""

import argparse
import compileall
import contextlib

from benchmarks.jobs import JOBS
from benchmarks.measure import medians
from benchmarks.sides import FLOOR, OURS, Side
from lab import roles, upstream
from lab.harness import Lab
from lab.tools import CHECKOUT


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - JOBS.keys():
        parser.error(f"no such job: {', '.join(unknown)}")
    # As an installed package has it.
    for folder in ("src", "deploys", "facts", "operations", "templates"):
        compileall.compile_dir(CHECKOUT / folder, quiet=1)

    names = [OURS, FLOOR, *(roles.CHECKOUTS if roles.available() else ())]
    print(f"{upstream.describe()}; {'with' if roles.available() else 'without'} the Ansible roles\n")
    print(
        "| job | side | seconds | × the first | peak MB | SSH commands | API requests |\n|---|---|"
        + "--:|" * 5
    )
    with contextlib.ExitStack() as stack:
        sides = {name: Side(name, stack.enter_context(Lab())) for name in names}
        for job in arguments.jobs or JOBS:
            for commands in JOBS[job](sides):
                results = medians(commands, arguments.rounds)
                first = next(iter(results.values())).seconds
                for name, (seconds, *counts) in results.items():
                    cells = [
                        job,
                        name,
                        f"{seconds:.2f}",
                        f"{seconds / first:.2f}",
                        *(f"{n:.0f}" for n in counts),
                    ]
                    print(f"| {' | '.join(cells)} |", flush=True)
            for side in sides.values():
                side.lab.reset()


if __name__ == "__main__":
    main()
