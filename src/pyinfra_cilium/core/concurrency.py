"""Tasks outside pyinfra's bounded pool. Apart from workarounds.py, only this module imports gevent."""

import contextvars
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import gevent
import gevent.pool
from gevent import GreenletExit as TaskCancelled
from gevent.event import Event
from gevent.lock import BoundedSemaphore

__all__ = [
    "BoundedSemaphore",
    "Event",
    "Task",
    "TaskCancelled",
    "abort_on_error",
    "map_concurrently",
    "start_in_thread",
    "yield_to_tasks",
]

T = TypeVar("T")
R = TypeVar("R")


class Task(Generic[R]):
    """A call that runs in the background, with the context variables of its caller.

    Its error is raised by `result`; gevent would print it.
    """

    def __init__(self, call: Callable[..., R], *args: Any, pool: Any = gevent) -> None:
        def run() -> Exception | None:
            try:
                self._value = call(*args)
            except Exception as error:
                return error
            return None

        self._greenlet = pool.spawn(contextvars.copy_context().run, run)

    @property
    def done(self) -> bool:
        return bool(self._greenlet.ready())

    def result(self) -> R:
        if error := self._greenlet.get():
            raise error
        return self._value

    def cancel(self) -> None:
        self._greenlet.kill()


def map_concurrently(call: Callable[[T], R], items: Iterable[T], max_concurrency: int = 32) -> list[R]:
    """`map`, concurrently and in order."""
    pool = gevent.pool.Pool(max_concurrency)
    try:
        return [task.result() for task in [Task(call, item, pool=pool) for item in items]]
    finally:
        pool.kill()


def start_in_thread(call: Callable[[], R]) -> Callable[[], R]:
    """Run `call`, which would block all tasks, in a native thread. The result awaits its return value."""
    wait: Callable[[], R] = gevent.get_hub().threadpool.spawn(call).get
    return wait


def yield_to_tasks() -> None:
    """Let every task that is ready run until it blocks."""
    gevent.sleep(0)


class _Abort(BaseException):
    """Unwinds the block of `abort_on_error`. An `except Exception` inside the block does not catch it."""


@contextmanager
def abort_on_error(check: Callable[[], object], interval_seconds: float) -> Iterator[None]:
    """Call `check` periodically in the background. If it raises, stop the block and raise that error."""
    block, abort, is_active = gevent.getcurrent(), _Abort(), True

    def monitor() -> None:
        try:
            while True:
                gevent.sleep(interval_seconds)
                check()
        except Exception as error:
            abort.args = (error,)
            gevent.get_hub().loop.run_callback(lambda: is_active and block.throw(abort))

    task = Task(monitor)
    try:
        yield
    except _Abort as raised:
        raise (abort.args[0] if raised is abort else raised) from None
    finally:
        is_active = False
        task.cancel()
