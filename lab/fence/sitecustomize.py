"""Python loads this into every pyinfra of the simulated lab. It lets no connection leave loopback."""

import atexit
import errno
import gc
import os
import sys
from typing import Any


def _refuse_others(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        address = arguments[1][0]
        if not address.startswith("127.") and address not in ("::1", "localhost"):
            raise OSError(errno.ENETUNREACH, "the lab has no route there")


sys.addaudithook(_refuse_others)

# A fifth of a short run goes into collecting garbage, and into reading the same entry points for each module
# that gevent patches. The tests do without both. The benchmarks do not.
if os.environ.get("LAB_QUICK_START"):
    import importlib.metadata

    gc.disable()
    atexit.register(gc.freeze)
    vars(importlib.metadata)["entry_points"] = importlib.metadata.entry_points().select
