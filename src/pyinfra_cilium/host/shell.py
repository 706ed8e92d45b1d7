"""Run scripts on a host, with their files and secrets on standard input."""

import base64
import io
import logging
import re
import shlex
import socket
import sys
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import pyinfra
from paramiko import SSHException, Transport
from pyinfra.api import Host
from pyinfra.api.arguments import CONNECTOR_ARGUMENT_KEYS, pop_global_arguments
from pyinfra.api.exceptions import ConnectError
from pyinfra.api.output import format_text

from pyinfra_cilium.core.findings import ConnectionLost, DeploymentError
from pyinfra_cilium.core.masking import mask_logins
from pyinfra_cilium.host.settings import HostSettings
from pyinfra_cilium.workarounds import connect_anew, run_script, ssh_transport

T = TypeVar("T")

# A terminal would echo standard input, and the others belong to the caller's own commands.
_NOT_PASSED_ON = {"_get_pty", "_stdin", "_success_exit_codes"}
_WORK_DIRECTORY = """\
umask 077
work=$(mktemp -d "${TMPDIR:-/tmp}/pyinfra-cilium.XXXXXXXX")
trap 'rm -rf "$work" ${staged:+"$staged"}' EXIT
trap 'exit 1' HUP INT PIPE TERM
base64 -d | tar -xmof - -C "$work"
. "$work/environment"
"""
# paramiko copies the rest of a line for every packet that it sends. A multiple of 3, for base64.
_LINE_BYTES = 48 * 1024
_COLOURS = {logging.WARNING: "yellow", logging.ERROR: "red"}
_START = "pyinfra-cilium-output"
_TRANSIENT_FAULT = re.compile(
    r"timed? ?out|connection (refused|reset)|no such host|could(n't| not) (resolve|connect)|unable to resolve"
    r"|failed to connect|temporary failure|server misbehaving|unreachable|\bEOF\b|empty reply|transfer closed"
    r"|(error|status code|:) (408|429|50[0234])\b|too many requests|unable to handle the request",
    re.I,
)


class CommandFailed(DeploymentError):
    """The script ran, and exited non-zero."""


def get_current_arguments(host: Host) -> dict[str, Any]:
    """The global arguments, such as `_sudo`, in force for the host's current operation or deploy."""
    return dict(host.current_op_global_arguments or pop_global_arguments(host.state, host, {})[0])


def log_message(host: Host, message: str, level: int = logging.INFO) -> None:
    message = mask_logins(message)
    # Rich redirects sys.stderr while pyinfra's live view runs, and prints what is written there above it.
    # Through the logger, the view would crop each line to a column and show only a host's last five.
    if pyinfra.is_cli and sys.stderr is not sys.__stderr__:
        print(f"    {host.print_prefix}{format_text(message, _COLOURS.get(level))}", file=sys.stderr)
        if level == logging.WARNING:
            host.state.increment_warning_counter()
    else:
        host.log(message, log_func=partial(pyinfra.logger.log, level))


def log_warning(host: Host, message: str) -> None:
    log_message(host, message, logging.WARNING)


class Shell:
    """A host, with its settings and the global arguments that our commands run under.

    Output never goes through pyinfra's log, so `-vvv` shows the scripts and no secret.
    """

    def __init__(
        self, host: Host, settings: HostSettings, arguments: Mapping[str, Any] | None = None
    ) -> None:
        self.host = host
        self.name = host.name
        self.settings = settings
        given = get_current_arguments(host) if arguments is None else arguments
        self.arguments = {
            key: given[key] for key in given.keys() & set(CONNECTOR_ARGUMENT_KEYS) - _NOT_PASSED_ON
        }

    def __repr__(self) -> str:
        return f"<shell on {self.name}>"

    @property
    def transport(self) -> Transport | None:
        """The open SSH connection, where the host has one."""
        return ssh_transport(self.host)

    @property
    def ssh_port(self) -> int | None:
        if not self.transport:
            return None
        if isinstance(self.transport.sock, socket.socket) and self.transport.is_active():
            return int(self.transport.sock.getpeername()[1])
        # Through a jump host the connection's own port is that of the jump host.
        return int(self.host.data.get("ssh_port") or 22)

    @property
    def has_lost_connection(self) -> bool:
        return bool(self.transport and not self.transport.is_active())

    def run(
        self,
        script: str,
        *,
        files: Mapping[str, bytes] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> str:
        """Run `script` under `set -e` and return its standard output.

        With `files` or `environment`, the script has a private folder `$work` that holds the files. It is
        removed however the script ends, and so is the path in `$staged`.
        """
        stdin = None
        if files is not None or environment is not None:
            exports = "".join(f"export {shlex.quote(f'{k}={v}')}\n" for k, v in (environment or {}).items())
            stdin = _pack_files({"environment": exports.encode(), **(files or {})})
            script = _WORK_DIRECTORY + script
        # A login shell's profile may print a greeting first.
        has_profile = self.arguments.get("_use_sudo_login") or self.arguments.get("_use_su_login")
        start = f"echo {_START}\n" if has_profile else ""
        with self.translate_errors():
            succeeded, output = run_script(self.host, f"set -e\n{start}{script}", stdin, self.arguments)
        if succeeded:
            return output.stdout.partition(_START)[2].removeprefix("\n") if has_profile else output.stdout
        if self.has_lost_connection:
            raise ConnectionLost(f"lost the connection to {self.name}; run again to finish")
        raise CommandFailed(output.stderr.strip() or f"a command failed on {self.name} without a message")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn what pyinfra and paramiko raise for a command into a message."""
        try:
            yield
        except (OSError, EOFError, SSHException) as error:
            if isinstance(error, EOFError) and not self.has_lost_connection:
                raise DeploymentError(
                    f"sudo on {self.name} asks for a password, and there is no terminal to type it at; "
                    "set _sudo_password"
                ) from None
            raise ConnectionLost(
                f"lost the connection to {self.name} ({error!r}); run again to finish"
            ) from None

    def try_new_connection(self) -> str:
        """Log in beside the open connection, and out again. Returns what went wrong."""
        try:
            connect_anew(self.host, keep=False)
        except ConnectError as error:
            return str(error)
        return ""

    def reconnect(self, seconds: float, cause: DeploymentError) -> None:
        """Replace a connection that was lost. Raises `cause` if that does not succeed in time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(ConnectError):
                connect_anew(self.host, keep=True)
                return
            time.sleep(1)
        raise cause

    def retrying(self, action: Callable[[], T]) -> T:
        """Repeat `action` while its command fails in a way that a network usually gets over."""
        for _ in range(self.settings.download_retries):
            try:
                return action()
            except CommandFailed as error:
                if not _TRANSIENT_FAULT.search(str(error)):
                    raise
                log_warning(self.host, f"trying again: {str(error).splitlines()[-1]}")
                time.sleep(self.settings.download_delay)
        return action()


def _pack_files(files: Mapping[str, bytes]) -> list[str]:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o600
            archive.addfile(member, io.BytesIO(content))
    data = buffer.getbuffer()
    return [base64.b64encode(data[at : at + _LINE_BYTES]).decode() for at in range(0, len(data), _LINE_BYTES)]
