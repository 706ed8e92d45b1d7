"""pyinfra's prompts in a run without -y. They have no public interface, so this wraps its functions."""

import sys
from collections.abc import Callable
from typing import Any, cast

from pyinfra.api import BaseStateCallback, Host, State
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.state import StateStage
from pyinfra.context import ctx_state

_UNCONFIRMED = "standard input is closed, so the run cannot be confirmed; pass -y to execute it"


class _UnconfirmedRun(BaseStateCallback):
    """Stops `pyinfra exec`, which has no second prompt."""

    @staticmethod
    def operation_start(state: State, op_hash: str) -> None:
        raise PyinfraError(_UNCONFIRMED)

    @staticmethod
    def operation_host_start(state: State, host: Host, op_hash: str) -> None:
        # --serial and --no-wait do not call `operation_start`.
        raise PyinfraError(_UNCONFIRMED)


def reject_empty_inventory() -> None:
    """Fail a run whose inventory has no hosts. Call it in `config.py`.

    pyinfra executes a deploy file once per host, so no deploy can detect this, and the run would exit 0.
    """
    command_line = vars(sys.modules["pyinfra_cli.cli"])
    connect_all: Callable[[State], None] = command_line["connect_all"]

    def connect_hosts(state: State) -> None:
        if not len(state.inventory):
            raise PyinfraError("[inventory] the inventory has no hosts; define a group as a list of hosts")
        connect_all(state)

    command_line["connect_all"] = connect_hosts


def defer_connect_prompt() -> None:
    """Let a run without a terminal load its deploy files although a host is down. Call it in `config.py`.

    pyinfra prompts before it loads them, and ends in an EOFError. With this, status and a dry run print
    their result. The run still executes no operation, and exits 1.

    It also calls `reject_empty_inventory`, so that every existing `config.py` has that check.
    """
    reject_empty_inventory()
    command_line = vars(sys.modules["pyinfra_cli.cli"])
    prompt: Callable[[str], bool] = command_line["_do_confirm"]

    def confirm(message: str) -> bool:
        state = cast(State, ctx_state.get())
        try:
            return prompt(message)
        except EOFError:
            if state.current_stage != StateStage.Connect:
                raise PyinfraError(_UNCONFIRMED) from None
        print("no answer; no operation will be executed", file=sys.stderr)
        state.add_callback_handler(_UnconfirmedRun())
        return True

    command_line["_do_confirm"] = confirm


def exit_before_prompt(should_exit: Callable[[], bool]) -> None:
    """End the run after the last deploy file has loaded, if `should_exit()` is true then.

    Without -y, pyinfra lists the changes and prompts even if no operation has anything to execute.
    """
    command_line = vars(sys.modules["pyinfra_cli.cli"])

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: command_line["_exit"]() if should_exit() else function(*arguments)

    for name in ("print_meta", "_do_confirm"):
        command_line[name] = wrap(command_line[name])
