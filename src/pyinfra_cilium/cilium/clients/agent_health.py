"""Ask an agent how it is."""

import json
import re

from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.kube.api import Api
from pyinfra_cilium.kube.exec import exec_in_pod
from pyinfra_cilium.kube.objects import Ref

# Each answer starts a program on a node, and opens a connection of its own.
MAX_CONCURRENCY = 3
# A leaf of the tree that `cilium-dbg status --verbose` prints, without the age and count at its end.
_DEGRADED = re.compile(r"── (\S.*?) +\[DEGRADED\] (.*?)(?: \([^()]*, x\d+\))?$", re.M)


def _run_status(api: Api, pod: Json, *flags: str) -> str:
    return exec_in_pod(
        api, Ref.of(pod), pod["spec"]["containers"][0]["name"], ["cilium-dbg", "status", *flags]
    )


def read_agent_status(api: Api, pod: Json) -> Json:
    status: Json = json.loads(_run_status(api, pod, "-o", "json"))
    return status


def read_degraded_modules(api: Api, pod: Json) -> dict[str, str]:
    """Their messages, by name."""
    return dict(_DEGRADED.findall(_run_status(api, pod, "--verbose")))
