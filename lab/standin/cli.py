"""A stand-in for the Cilium CLI's flags. `commands` does the work, and the launcher answers `version`."""

import argparse
import os
import sys

from lab.standin import commands, versions


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("cilium", allow_abbrev=False)
    flags.add_argument("command", choices=["install", "upgrade", "uninstall", "status"])
    flags.add_argument("--kubeconfig", default=os.environ.get("KUBECONFIG", "~/.kube/config"))
    flags.add_argument("--context")
    flags.add_argument("--namespace", "-n", default=os.environ.get("CILIUM_NAMESPACE", "kube-system"))
    flags.add_argument("--helm-release-name", default="cilium")
    flags.add_argument("--version", default=versions.DEFAULT)
    flags.add_argument("--values", "-f", action="append", default=[])
    flags.add_argument("--set", action="append", default=[])
    flags.add_argument("--chart-directory")
    flags.add_argument("--repository")
    flags.add_argument("--history-max", default="10")
    flags.add_argument("--wait-duration")  # only a time limit, as there is no --wait
    flags.add_argument("--output", "-o", choices=["json"])
    for switch in ("--reset-values", "--dry-run"):
        flags.add_argument(switch, action="store_true")
    return flags


def main() -> None:
    args = parser().parse_args()
    try:
        commands.run(args)
    except (OSError, ValueError) as error:
        sys.exit(f"\nError: Unable to {args.command} Cilium: {error}")


if __name__ == "__main__":
    main()
