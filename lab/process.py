"""Child processes that cannot outlive the lab, ports, and waiting."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# The pipe closes when we do, even by kill -9; the watcher then ends the child's own process group.
_TETHER = '(read _ </dev/fd/"$0"; kill -KILL 0) >/dev/null 2>&1 & exec "$@"'
_RESERVED: list[socket.socket] = []


class LabError(Exception):
    pass


class Child:
    def __init__(self, command: Sequence[object], log: Path, **popen: Any) -> None:
        self.log = log
        theirs, ours = os.pipe()
        self._tether = os.fdopen(ours, "wb")
        with log.open("ab") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "env": {"PATH": os.defpath}, **popen}
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, str(theirs), *map(str, command)],
                stderr=output,
                pass_fds=[theirs],
                start_new_session=True,
                **options,
            )
        os.close(theirs)

    def stop(self) -> None:
        self.process.kill()
        self._tether.close()
        self.process.wait()

    def wait_until(self, ready: Callable[[], object], timeout: float = 120) -> None:
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: self.process.poll() is not None or ready(), timeout, interval=0.05)
            if self.process.poll() is None:
                return
        raise LabError(f"{self.log.stem} did not start:\n{self.log.read_text()[-3000:]}")


def wait_for(condition: Callable[[], T | None], timeout: float = 30, interval: float = 0.02) -> T:
    """The first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still {result!r} after {timeout} s")
        time.sleep(interval)
    return result


def reserve_port() -> int:
    """A loopback port for a server that starts later, or that stops and starts again.

    The port stays bound here and never listens, so the kernel gives it to nobody else. The server
    can still bind it, because both sockets set SO_REUSEADDR, as sshd and all Go programs do.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _RESERVED.append(holder)
    return int(holder.getsockname()[1])
