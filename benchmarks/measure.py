"""Time commands in turn, and count what they do."""

import contextlib
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lab.harness import Lab
from lab.process import LabError
from lab.runs import Run


@dataclass(frozen=True)
class Command:
    lab: Lab
    start: Callable[[], Run]
    # Runs before each timed run, and is not timed.
    prepare: Callable[[], object] = lambda: None
    # The output must hold this, so that a run that skipped its work is not taken for a fast one.
    expect: str = ""


class Sample(NamedTuple):
    seconds: float
    megabytes: float
    ssh_commands: float
    api_requests: float


def once(command: Command) -> Sample:
    command.prepare()
    lab = command.lab
    for host in lab.hosts:
        host.clear_logs()
    mark, peak = lab.cluster.mark(), 0
    run = command.start()
    began = time.perf_counter()
    while run.running:
        with contextlib.suppress(OSError):
            found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{run.pid}/status").read_text())
            peak = int(found[1]) if found else peak
        time.sleep(0.005)
    seconds = time.perf_counter() - began
    result = run.wait()
    if result.code or command.expect not in result.output + result.stdout:
        raise LabError(f"expected {command.expect!r} and exit 0, got {result}")
    ssh_commands = sum(len(host.commands()) for host in lab.hosts)
    return Sample(seconds, peak / 1024, ssh_commands, len(lab.cluster.requests(since=mark)))


def medians(commands: Mapping[str, Command], rounds: int) -> dict[str, Sample]:
    """The commands take turns, so that a busy moment of the machine hits them all."""
    runs = [[once(command) for command in commands.values()] for _ in range(rounds)]
    columns = zip(commands, zip(*runs, strict=True), strict=True)
    return {name: Sample(*map(statistics.median, zip(*samples, strict=True))) for name, samples in columns}
