"""Keep two runs apart."""

import contextlib
import getpass
import os
import socket
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from pyinfra_cilium.core.concurrency import TaskCancelled, abort_on_error
from pyinfra_cilium.core.findings import DeploymentError, PreflightError, RunAborted, build_invalid
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import Api, retry_on_conflict
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.transport import ApiError, ApiUnreachableError

_SECONDS = 15
_RENEW_SECONDS = 2


def _format_now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def get_user_identity() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        # A container's UID may have no passwd entry. Python 3.13 changed the KeyError to an OSError.
        user = f"uid-{os.getuid()}"
    return f"{user}@{socket.gethostname()}"


def get_other_holder(held: Json | None, run: str) -> str:
    """Who holds the Lease, unless `run` does: a run that is under way, or one that was cut off."""
    holder: str = get_nested(held, "spec.holderIdentity", run)
    return "" if run in holder else holder


@contextlib.contextmanager
def acquire_lease(
    api: Api, ref: Ref, run: str, log: Callable[[str], None], seconds: int = _SECONDS
) -> Iterator[None]:
    """Hold the Lease `ref`. If another run takes it over, the block is aborted with `RunAborted`.

    An interrupted run leaves the Lease behind, which tells the next run that there is work to finish.
    """
    holder = f"{get_user_identity()} (pid {os.getpid()}, run {run})"
    retry_on_conflict(lambda: _take_lease(api, ref, holder, log, seconds))
    is_interrupted = False
    try:
        with abort_on_error(lambda: _renew_lease(api, ref, holder), _RENEW_SECONDS):
            yield
    except (ApiUnreachableError, SystemExit, TaskCancelled):
        is_interrupted = True
        raise
    finally:
        if not is_interrupted:
            with contextlib.suppress(DeploymentError):
                retry_on_conflict(lambda: _release_lease(api, ref, holder))


def _release_lease(api: Api, ref: Ref, holder: str) -> None:
    """Another run may have taken the Lease since our last renewal, and then it is not ours to delete."""
    if get_nested(held := api.get(ref), "spec.holderIdentity") == holder:
        api.delete(ref, as_read=held)


def _take_lease(api: Api, ref: Ref, holder: str, log: Callable[[str], None], seconds: int) -> None:
    spec = {"holderIdentity": holder, "leaseDurationSeconds": seconds, "renewTime": _format_now()}
    if held := _wait_until_free(api, ref, holder, log):
        # The API server creates a Lease that a PUT does not find, and answers 409 for one that has changed.
        api.replace(held | {"spec": spec})
    else:
        metadata = {"name": ref.name, "namespace": ref.namespace}
        api.create({"apiVersion": f"{ref.group}/v1", "kind": ref.kind, "metadata": metadata, "spec": spec})


def _wait_until_free(api: Api, ref: Ref, holder: str, log: Callable[[str], None]) -> Json | None:
    """Returns the Lease, if it still exists. Time is counted here, since the holder's clock may be wrong."""
    first = held = api.get(ref)
    other = get_nested(first, "spec.holderIdentity", holder)
    if other == holder:
        return held
    log(f"{other} holds the Lease {ref.namespace}/{ref.name}; waiting to see if that run is alive")
    deadline = time.monotonic() + get_nested(first, "spec.leaseDurationSeconds", _SECONDS)
    while held and time.monotonic() < deadline:
        time.sleep(0.25)
        held = api.get(ref)
        if held and get_nested(held, "spec") != get_nested(first, "spec"):
            other = get_nested(held, "spec.holderIdentity")
            raise PreflightError(
                build_invalid("locked", f"{other} is changing this cluster now; run again when it is done")
            )
    return held


def _renew_lease(api: Api, ref: Ref, holder: str) -> None:
    is_ours = {"op": "test", "path": "/spec/holderIdentity", "value": holder}
    try:
        api.patch(ref, [is_ours, {"op": "replace", "path": "/spec/renewTime", "value": _format_now()}])
    except DeploymentError as error:
        if isinstance(error, ApiError) and error.code in (404, 422):
            raise RunAborted("another run took the Lease over; run again when it is done") from None


def describe_awaited_run(holder: str) -> list[str]:
    """What a plan says that it waits for while another run holds the Lease."""
    return [f"the run that holds the Lease, {holder}"] if holder else []
