"""One run of the real `pyinfra` command."""

import re
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.process import Child, LabError, wait_for

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(frozen=True)
class Result:
    code: int
    output: str  # stderr, where pyinfra logs
    stdout: str

    def __repr__(self) -> str:
        return f"exit {self.code}\n{self.output}{self.stdout}"


class Run:
    def __init__(self, command: list[str], folder: Path, stdin: str, **popen: Any) -> None:
        self._stdout = folder / "stdout"
        (folder / "stdin").write_text(stdin)
        with (folder / "stdin").open() as source, self._stdout.open("w") as sink:
            self._child = Child(command, folder / "stderr", stdin=source, stdout=sink, **popen)
        self.pid = self._child.process.pid

    @property
    def output(self) -> str:
        """So far."""
        return _COLOUR.sub("", self._child.log.read_text(errors="replace"))

    @property
    def running(self) -> bool:
        return self._child.process.poll() is None

    def wait_for_output(self, text: str, timeout: float = 60) -> None:
        wait_for(lambda: not self.running or text in self.output, timeout)
        if text not in self.output:
            raise LabError(f"pyinfra ended without printing {text!r}:\n{self.output}")

    def wait(self, timeout: float = 180) -> Result:
        # With a timeout of its own, Popen.wait would poll, in steps that show in the benchmark.
        began, alarm = time.monotonic(), threading.Timer(timeout, self._child.process.kill)
        alarm.start()
        try:
            self._child.process.wait()
        finally:
            alarm.cancel()
        if time.monotonic() - began >= timeout:
            self.close()
            raise LabError(f"pyinfra still ran after {timeout} s:\n{self.output}")
        return Result(self._child.process.returncode, self.output, self._stdout.read_text())

    def kill(self, how: signal.Signals = signal.SIGKILL) -> Result:
        """Signals pyinfra alone. What it started on a host goes on."""
        self._child.process.send_signal(how)
        return self.wait()

    def close(self) -> None:
        self._child.stop()
