"""Why a pod does not run, in words."""

import re

from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.masking import mask_text
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.objects import Ref

_TERMINAL_REASONS = ("CrashLoopBackOff", "InvalidImageName")
_LOG_LINES = 10
_FATAL = re.compile(r'level=fatal|"level":"fatal"|^panic: ')
_USAGE = re.compile(r"\s|$|Usage:|Flags:|Use \"")


def read_last_warning(api: Api, ref: Ref) -> str:
    selector = f"involvedObject.name={ref.name},type=Warning"
    events = api.items(make_collection_ref("", "Event", ref.namespace), fieldSelector=selector)
    return str(
        get_nested(max(events, key=lambda e: get_nested(e, "lastTimestamp", ""), default=None), "message", "")
    )


def extract_error_lines(log: str) -> list[str]:
    """The line that a program died with, or else the end of its log without any usage text."""
    lines = [line for line in log.splitlines() if not _USAGE.match(line)]
    return [line for line in lines if _FATAL.search(line)][-1:] or lines[-_LOG_LINES:]


def has_terminal_error(pod: Json) -> bool:
    _, reason = _find_unready_container(pod)
    return reason.startswith(_TERMINAL_REASONS)


def _find_unready_container(pod: Json) -> tuple[str, str]:
    """The first container that is not ready, and why."""
    for status in (
        *get_nested(pod, "status.initContainerStatuses", []),
        *get_nested(pod, "status.containerStatuses", []),
    ):
        if not status.get("ready") and get_nested(status, "state.terminated.reason") != "Completed":
            state = (
                get_nested(status, "state.waiting")
                or get_nested(status, "state.terminated")
                or {"reason": "not ready"}
            )
            is_oom = "OOMKilled" in (state.get("reason"), get_nested(status, "lastState.terminated.reason"))
            oom = "it was OOM-killed; raise its memory limit" if is_oom else ""
            return status["name"], ": ".join(filter(None, (state.get("reason"), oom or state.get("message"))))
    unmet = [
        c["message"]
        for c in get_nested(pod, "status.conditions", [])
        if c["status"] != "True" and c.get("message")
    ]
    return "", next(iter(unmet), get_nested(pod, "status.phase", "not ready"))


def describe_pod(api: Api, pod: Json) -> str:
    ref, (container, reason) = Ref.of(pod), _find_unready_container(pod)
    lines = [f"pod {ref.name} on {pod['spec'].get('nodeName') or 'no node yet'}: {reason}"]
    if (warning := read_last_warning(api, ref)) not in reason:
        lines.append(warning)
    if container:
        query = {"container": container, "tailLines": 100, "limitBytes": 2**20}
        # For a crashed container the kubelet serves the log of the run that ended.
        try:
            with api.transport.retry_for(0):
                text = api.transport.call("GET", f"{api.path(ref)}/log", query, None, {"Accept": "*/*"})
            lines += [f"| {line}" for line in extract_error_lines(mask_text(text.decode(errors="replace")))]
        except DeploymentError as error:
            lines.append(f"(no log: {error})")
    return "\n    ".join(filter(None, lines))
