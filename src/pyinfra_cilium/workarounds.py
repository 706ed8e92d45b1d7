"""Everything that depends on the internals of pyinfra, paramiko or urllib3.

Each function states why no public interface serves, and has a test in tests/test_workarounds.py that fails
when the library changes. None exists for speed.
"""

import base64
import contextlib
import inspect
import logging
import signal
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import gevent
import gevent.monkey
import pyinfra
from paramiko import SSHException, Transport
from pyinfra.api import FunctionCommand, Host, State, StringCommand
from pyinfra.api.exceptions import DeployError, PyinfraError
from pyinfra.connectors.util import CommandOutput, make_unix_command_for_host
from pyinfra.context import ctx_state

from pyinfra_cilium.core.findings import PreflightError, build_invalid

_KEEPALIVE_INTERVAL_SECONDS, _KEEPALIVE_TIMEOUT_SECONDS = 4, 24


# urllib3


def connect_pools_by(pool_manager: Any, dial: Callable[[str, int], socket.socket]) -> None:
    """urllib3 has no public way to be handed a socket, such as one end of an SSH channel."""

    def dialling(pool: Any) -> Any:
        methods = {"_new_conn": lambda connection: dial(connection.host, connection.port)}
        connection_class = type("Dialled", (pool.ConnectionCls,), methods)
        return type(pool.__name__, (pool,), {"ConnectionCls": connection_class})

    pools = pool_manager.pool_classes_by_scheme
    pool_manager.pool_classes_by_scheme = {scheme: dialling(pool) for scheme, pool in pools.items()}


def connected_socket(pool_manager: Any, url: str) -> socket.socket:
    """urllib3 has no public way to hand out a connection, with its TLS and its proxy, for a WebSocket."""
    pool = pool_manager.connection_from_url(url)
    connection = pool._new_conn()
    connection.timeout = 10
    if pool.proxy:
        pool._prepare_proxy(connection)
    else:
        connection.connect()
    connected: socket.socket = connection.sock
    return connected


# Commands and facts on a host


def ssh_transport(host: Host) -> Transport | None:
    """The host's open SSH connection, which pyinfra keeps in its connector."""
    client: Any = getattr(host.connector, "client", None)
    transport: Transport | None = client.get_transport() if hasattr(client, "get_transport") else None
    return transport


def connect_anew(host: Host, *, keep: bool) -> None:
    """pyinfra connects to a host only once. With `keep`, the new connection takes the old one's place."""
    connector: Any = type(host.connector)(host.state, host)
    connector.connect()
    if keep:
        # This makes it forget the old connection's SFTP session.
        host.connector.disconnect()
        host.connector = connector
    else:
        connector.client.close()


def run_script(
    host: Host, script: str, stdin: list[str] | None, arguments: Mapping[str, Any]
) -> tuple[bool, CommandOutput]:
    """`host.run_shell_command`, for a script of many lines that reads standard input."""
    if arguments.get("_su_user") and arguments.get("_su_password"):
        script = f"exec <&3 3<&-\n{script}"
    if arguments.get("_use_sudo_login"):
        # `sudo -i` passes the script through a second shell, which joins its lines and expands its variables.
        script = f'eval "$(echo {base64.b64encode(script.encode()).decode()} | base64 -d)"'
    command = StringCommand(script)
    if arguments.get("_su_user") and arguments.get("_su_password"):
        # pyinfra pipes the password into `su`, so our own input has to travel on another descriptor.
        wrapping = {key: value for key, value in arguments.items() if key != "_timeout"}
        command = StringCommand(
            "exec 3<&0;", make_unix_command_for_host(host.state, host, command, **wrapping)
        )
        arguments = {"_timeout": arguments.get("_timeout")}
    return host.run_shell_command(command, print_input=host.state.print_input, _stdin=stdin, **arguments)


def get_fact_arguments() -> dict[str, Any]:
    """Return the global arguments, such as `_sudo`, that the calling `FactBase.process` was requested with.

    pyinfra applies them to the fact's one command and passes them to no method. A fact that reads the API
    needs them for the kubeconfig, which that command must not print, since -vvv logs its output.
    """
    frame = next(entry.frame for entry in inspect.stack(context=0) if entry.function == "_get_fact")
    return dict(frame.f_locals["executor_kwargs"])


def require_gevent_patches() -> None:
    """The `pyinfra` command patches the standard library.

    A program that uses pyinfra's API must do so itself.
    """
    if not all(map(gevent.monkey.is_module_patched, ("socket", "ssl", "threading", "time"))):
        message = (
            "start this program with `from gevent import monkey; monkey.patch_all()`, before other imports"
        )
        raise PreflightError(
            build_invalid("gevent", f"pyinfra's Python API needs gevent's patches here; {message}")
        )


def leave_pool(host: Host) -> bool:
    """Free the current greenlet's place in pyinfra's pool, so that a host that it waits for can start.

    Returns False under --serial, where pyinfra runs hosts one by one in the main greenlet.
    """
    greenlet, pool = gevent.getcurrent(), host.state.pool
    if pool is not None and greenlet in pool:
        pool.discard(greenlet)
    return greenlet.parent is not None


# Failing a run


def has_failed(host: Host) -> bool:
    """Under --no-wait, a host that has failed stays among the active ones."""
    return host not in host.state.active_hosts or bool(host.state.results[host].error_ops)


def prepare_error(message: str) -> DeployError:
    """What stops every host before any operation runs."""
    if not pyinfra.is_cli:
        return DeployError(message)
    # The command line prints a line of our source in front of any error but its own kind.
    from pyinfra_cli.exceptions import CliError

    class Stop(CliError, DeployError):
        pass

    error = Stop(message)
    # The live view of pyinfra 3.12 repeats `args[0]` for each host. The whole message follows it once.
    error.args = ("stopped; the cause follows",)
    return error


def function_command(call: Callable[[Host], bool]) -> FunctionCommand:
    """pyinfra counts a function's False as a failure only if its parameters have these two names."""

    def step(state: State, host: Host) -> bool:
        return call(host)

    return FunctionCommand(step, (), {})


def end_run(host: Host) -> None:
    """After a failure that will not be retried: exit non-zero, and start no later operation on any host.

    By itself pyinfra goes on with the other hosts, asks whether to, or under --no-wait exits 0.
    """
    host.state.failed_hosts.add(host)
    host.state.config.FAIL_PERCENT = 0
    host.state.should_raise_failed_hosts = None


def exit_code_instead_of_zero(code: Callable[[], int]) -> None:
    """The `pyinfra` command ends in one function, which knows only 0 and 1."""

    def leave() -> None:
        sys.exit(1 if cast(State, ctx_state.get()).failed_hosts else code())

    if pyinfra.is_cli:
        vars(sys.modules["pyinfra_cli.cli"])["_exit"] = leave


# Changes to the process


def _interrupt(state: State) -> None:
    """Python calls this in whichever greenlet is at work.

    That may be a thread, such as paramiko's, where `sys.exit` would end the thread alone. pyinfra would then
    count the killed operations as done. So it is always the main greenlet that exits.
    """
    message = "Interrupted; run again to finish"
    is_main = gevent.getcurrent().parent is None
    if not is_main:
        # gevent hands a greenlet's SystemExit on to the main one.
        gevent.spawn(sys.exit, message)
    if state.pool is not None:
        state.pool.kill(block=False)
    if is_main:
        sys.exit(message)


@contextlib.contextmanager
def _stopping_at_ctrl_c(state: State) -> Iterator[None]:
    """pyinfra's own handler lets operations run on, and then exits 0 as if half a change were done."""
    before = signal.signal(signal.SIGINT, lambda *_: _interrupt(state))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def _without_channel_errors() -> Iterator[None]:
    """paramiko would log a line of its own for each channel that we retry or report."""

    def is_other(entry: logging.LogRecord) -> bool:
        return "open FAILED" not in entry.getMessage()

    logger = logging.getLogger("paramiko.transport")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


@contextlib.contextmanager
def _without_delay(connection: socket.socket) -> Iterator[None]:
    """Neither pyinfra nor paramiko sets TCP_NODELAY, without which each exchange stalls for 40 ms."""
    option = socket.IPPROTO_TCP, socket.TCP_NODELAY
    before = 0
    # The connection may have been lost, and one through a jump host may be no TCP socket.
    with contextlib.suppress(OSError):
        before = connection.getsockopt(*option)
        connection.setsockopt(*option, 1)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            connection.setsockopt(*option, before)


@contextlib.contextmanager
def _closing_when_unresponsive(host: Host) -> Iterator[None]:
    """paramiko's keepalive never waits for a reply, so a command on a cut connection blocks for hours."""

    def send_keepalives() -> None:
        while True:
            gevent.sleep(_KEEPALIVE_INTERVAL_SECONDS)
            if not (transport := ssh_transport(host)):
                continue
            try:
                with gevent.Timeout(_KEEPALIVE_TIMEOUT_SECONDS, TimeoutError):
                    transport.global_request("keepalive@openssh.com")
            except (OSError, EOFError, SSHException):
                transport.close()

    sender = gevent.spawn(send_keepalives)
    try:
        yield
    finally:
        sender.kill(block=False)


_USERS: Counter[object] = Counter()
_IN_FORCE: dict[object, contextlib.ExitStack] = {}


@contextlib.contextmanager
def _shared(key: object, change: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Several jobs may work at once. The first makes a change, and the last takes it back."""
    if not _USERS[key]:
        _IN_FORCE[key] = contextlib.ExitStack()
        _IN_FORCE[key].enter_context(change)
    _USERS[key] += 1
    try:
        yield
    finally:
        _USERS[key] -= 1
        if not _USERS[key]:
            del _USERS[key]
            _IN_FORCE.pop(key).close()


@contextlib.contextmanager
def while_working(state: State, hosts: Iterable[Host]) -> Iterator[None]:
    """The changes above, for as long as a job plans or works on these hosts."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_channel_errors())
        if pyinfra.is_cli:
            stack.enter_context(_shared(signal.SIGINT, _stopping_at_ctrl_c(state)))
        for host in filter(ssh_transport, hosts):
            stack.enter_context(_shared(host, _closing_when_unresponsive(host)))
            transport = ssh_transport(host)
            if transport and isinstance(transport.sock, socket.socket):
                stack.enter_context(_shared(transport.sock, _without_delay(transport.sock)))
        yield


def is_run_by_pyinfra(module_name: str) -> bool:
    """pyinfra runs a deploy file with exec(), which gives it this name. An import does not."""
    return module_name == "builtins"


def install_process_handlers() -> None:
    """For a deploy file of this package that stands on the command line, and so owns the process."""
    # Between our jobs too, or Ctrl-C just after a failure would turn it into exit 0.
    state = cast(State, ctx_state.get())
    signal.signal(signal.SIGINT, lambda *_: _interrupt(state))
    # Under --no-wait pyinfra reports a failure by an exception that nothing catches, and gevent prints it.
    hub = gevent.get_hub()
    hub.NOT_ERROR = tuple({*hub.NOT_ERROR, PyinfraError})
