"""The settings that every job reads for a whole cluster."""

import re
from typing import Annotated, Any

from pyinfra_cilium.core import converters
from pyinfra_cilium.core.check_ids import CHECK_IDS, PROBE_ALLOW_IDS
from pyinfra_cilium.core.converters import Converter, Count
from pyinfra_cilium.core.model import Model, define_setting
from pyinfra_cilium.core.spelling import find_closest


def _parse_timeout(value: Any) -> float:
    if not (seconds := converters.parse_seconds(value)):
        raise ValueError("must be more than 0")
    return seconds


def _parse_allowed_ids(value: Any) -> frozenset[str]:
    """An id that is unlike any other may be that of a newer or an older version, and does no harm."""
    ids = frozenset(converters.parse_words(value))
    for unknown in sorted(ids.difference(CHECK_IDS, PROBE_ALLOW_IDS)):
        if unknown.startswith("traffic:"):
            raise ValueError(f'has "{unknown}", which names no probe; there are {", ".join(PROBE_ALLOW_IDS)}')
        if meant := find_closest(unknown, CHECK_IDS, likeness=0.8):
            raise ValueError(f'has "{unknown}", which is the id of no check; did you mean "{meant}"?')
    return ids


def _parse_report_paths(value: Any) -> list[str]:
    """On the command line, several are written with commas between them."""
    paths = [
        path.strip()
        for item in converters.parse_list(value)
        for path in re.split(r"(?<=\.md),|(?<=\.json),", converters.parse_text(item))
    ]
    if not all(path.endswith((".json", ".md")) for path in paths):
        raise ValueError("must name files that end in .json or .md")
    return paths


class RunSettings(Model):
    """Every deploy"""

    allow: Annotated[frozenset[str], Converter("list", _parse_allowed_ids)] = define_setting(
        "Ids of checks to overrule, such as `downgrade`.", default=frozenset()
    )
    stated_timeout: Annotated[float | None, Converter("seconds", _parse_timeout)] = define_setting(
        "How long to wait without progress. Unset, 600 s.", name="cilium_timeout"
    )
    stage: Count = define_setting(
        "Clusters change in the order of these numbers, and equal ones together. Unset, one at a time in "
        "inventory order."
    )
    report: Annotated[list[str], Converter("paths", _parse_report_paths)] = define_setting(
        "Write the plan, the result or the status to these `.json` or `.md` files.", default=[]
    )
    plan: converters.Text = define_setting("Apply only if the plan equals this saved JSON report.")
    detailed_exitcode: converters.Switch = define_setting(
        "Exit 2 for pending changes or drift.", default=False
    )
    rolling_restart_wait_retries_count: Count = define_setting(
        "Multiplied by `..._delay_seconds` to give the default `cilium_timeout`, as in kubespray."
    )
    rolling_restart_wait_retries_delay_seconds: Count = define_setting("See `..._count`.")

    @property
    def timeout(self) -> float:
        count, delay = (
            self.rolling_restart_wait_retries_count,
            self.rolling_restart_wait_retries_delay_seconds,
        )
        # Where only one of the two is set, the other has kubespray's default.
        by_retries = (count or 30) * (delay or 10) if count or delay else None
        return float(self.stated_timeout or by_retries or 600)
