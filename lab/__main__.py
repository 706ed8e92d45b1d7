"""`python -m lab up` leaves a lab running; `python -m lab demo` deploys to one."""

import argparse
import contextlib
import signal
import sys

from lab import upstream
from lab.harness import PYINFRA, Lab
from lab.samples import BGP

STEPS = [  # title, flags, and whether it should write to the cluster
    ("A dry run", ["--dry", "--diff"], False),
    ("The install, with BGP", ["-y"], True),
    ("The same again: no change", ["-y"], False),
]


def up(lab: Lab) -> int:
    inventory = lab.inventory(cli=False)
    print(f"\n{inventory.read_text()}\nThat is {inventory}. Add settings to it, and try:\n")
    print(f"  {PYINFRA} {inventory} deploys/cilium.py --dry --diff")
    print(f"  kubectl --kubeconfig {lab.cluster.kubeconfig} get pods -A\n\nCtrl-C ends the lab.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        signal.pause()
    return 0


def demo(lab: Lab) -> int:
    for title, flags, should_write in STEPS:
        print(f"\n=== {title} ===", flush=True)
        mark = lab.cluster.mark()
        result = lab.run("deploys/cilium.py", *flags, data=BGP, cli=False)
        writes = lab.cluster.writes(mark)
        print(f"Writes in the API server's audit log: {len(writes)}")
        if result.code or bool(writes) != should_write:
            return 1
    return 0


def main() -> int:
    commands = {"up": up, "demo": demo}
    parser = argparse.ArgumentParser("python -m lab", description=__doc__)
    parser.add_argument("command", choices=commands)
    command = commands[parser.parse_args().command]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"{upstream.describe()}\nStarting a three-node cluster on loopback...", flush=True)
    with Lab() as lab:
        lab.reset()
        return command(lab)


if __name__ == "__main__":
    sys.exit(main())
