"""The host as a Kubernetes node."""

from pyinfra.api import FactBase

from pyinfra_cilium.host.kernel import parse_kernel


class KernelVersion(FactBase[tuple[int, int, int] | None]):
    """Returns the running kernel as numbers that compare: `(6, 1, 0)` for `6.1.0-18-amd64`."""

    def command(self) -> str:
        return "uname -r"

    def process(self, output: list[str]) -> tuple[int, int, int] | None:
        # A login shell's profile may print lines before it.
        return parse_kernel(output[-1])
