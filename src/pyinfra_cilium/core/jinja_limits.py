"""A Jinja sandbox that limits the work of one template, so that a wrong number is an error and not a hang."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import jinja2
from jinja2.nativetypes import NativeEnvironment
from jinja2.sandbox import SandboxedEnvironment

from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.core.yaml_loader import MAX_BYTES

_MAX_STEPS = 1_000_000
_MAX_BITS = 4096
# The variable that counts the loop steps of one rendering. No template can spell this name.
STEP_COUNTER = "loop steps"


class LimitedEnvironment(SandboxedEnvironment, NativeEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and (left.bit_length() - 1) * right > _MAX_BITS:
            raise DeploymentError(f"it has a number of more than {_MAX_BITS} bits")
        for items, repeats in (left, right), (right, left):
            if isinstance(items, Sized) and isinstance(repeats, int) and len(items) * repeats > MAX_BYTES:
                raise DeploymentError(f"it expands to more than {MAX_BYTES >> 20} MiB")
        return super().call_binop(context, operator, left, right)


def build_limited_range(*arguments: int) -> range:
    if (numbers := range(*arguments))[_MAX_STEPS:]:
        raise DeploymentError("it has a range of more than a million numbers")
    return numbers


@jinja2.pass_context
def count_steps(context: jinja2.runtime.Context, items: Iterable[Any]) -> Iterator[Any]:
    """A filter for the iterable of each loop, since the sandbox has no hook for iteration."""
    for item in items:
        if next(context[STEP_COUNTER]) >= _MAX_STEPS:
            raise DeploymentError("its loops take more than a million steps")
        yield item
