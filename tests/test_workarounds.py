"""What workarounds.py and prompts.py assume of their libraries. A failure means that one has changed."""

import inspect
import logging
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import paramiko
import pyinfra
import pytest
import urllib3
from pyinfra.api import Config, FactBase, FunctionCommand, Inventory, State, StringCommand
from pyinfra.api.connect import connect_all
from pyinfra.connectors.ssh import SSHConnector
from pyinfra.connectors.util import make_unix_command

from lab.tools import CHECKOUT
from pyinfra_cilium import workarounds


def run_python(source):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def run_locally(tmp_path):
    def run(source, *flags, yes=True):
        (tmp_path / "deploy.py").write_text(textwrap.dedent(source))
        command = [Path(sys.executable).with_name("pyinfra"), "@local", "deploy.py", *flags]
        command += ["-y"] if yes else []
        return subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=60)

    return run


@pytest.fixture
def host():
    state = State(Inventory((["@local"], {})), Config())
    connect_all(state)
    return state.inventory.get_host("@local")


def test_an_import_leaves_the_process_alone():
    run_python("""
        import logging, signal, sys, gevent, paramiko, pyinfra.api, pyinfra.facts.server

        def process():
            kubernetes = [name for name in sys.modules if name.partition(".")[0] == "kubernetes"]
            filters = list(logging.getLogger("paramiko.transport").filters)
            return signal.getsignal(signal.SIGINT), gevent.get_hub().NOT_ERROR, filters, kubernetes

        before = process()
        from pyinfra_cilium.deploys import cilium, istio, k3s, status, uninstall
        from pyinfra_cilium.operations import cilium, kubernetes
        assert process() == before
        from kubernetes import client, utils
        assert client.CoreV1Api and utils.create_from_yaml
    """)


def test_urllib3_uses_the_socket_that_it_is_handed():
    ours, theirs = socket.socketpair()
    with ours, theirs, urllib3.PoolManager(retries=False) as pools:
        theirs.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        workarounds.connect_pools_by(pools, lambda host, port: ours)
        assert pools.request("GET", "http://127.0.0.1:1/").status == 204


def test_pyinfra_keeps_the_ssh_client_in_its_connector_and_paramiko_logs_refused_channels():
    assert SSHConnector.client is None
    assert "self.client = SSHClient()" in inspect.getsource(SSHConnector)
    assert "open FAILED" in inspect.getsource(paramiko.Transport)
    assert "TCP_NODELAY" not in inspect.getsource(paramiko.SSHClient) + inspect.getsource(SSHConnector)


def test_urllib3_hands_out_a_connected_socket():
    with socket.create_server(("127.0.0.1", 0)) as server, urllib3.PoolManager() as pools:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with workarounds.connected_socket(pools, url) as connection:
            assert connection.getpeername() == server.getsockname()


def test_pyinfra_pipes_the_password_into_su():
    command = make_unix_command(
        StringCommand("cat"), _su_user="root", _su_password="x", _su_askpass_path="/a"
    )
    assert "| su " in command.get_raw_value()


def test_fact_reads_global_arguments_of_its_caller(host):
    class Timeout(FactBase):
        def command(self):
            return "echo output"

        def process(self, output):
            return workarounds.get_fact_arguments()["_timeout"]

    assert host.get_fact(Timeout, _timeout=7) == 7


def test_only_a_function_with_state_and_host_can_fail_by_returning_false(host):
    assert workarounds.function_command(lambda host: False).execute(host.state, host, {}) is False
    assert FunctionCommand(lambda: False, (), {}).execute(host.state, host, {}) is not False


def test_runtime_patches_are_reverted_after_job(host, monkeypatch):
    def process():
        return signal.getsignal(signal.SIGINT), list(logging.getLogger("paramiko.transport").filters)

    monkeypatch.setattr(pyinfra, "is_cli", True)
    with socket.socket() as connection:
        client = SimpleNamespace(get_transport=lambda: SimpleNamespace(sock=connection))
        host.connector = SimpleNamespace(client=client)
        hosts, before = [host], process()
        with workarounds.while_working(host.state, hosts):
            with workarounds.while_working(host.state, hosts):
                pass
            assert all(now != then for now, then in zip(process(), before, strict=True))
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert process() == before
        assert not connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_pyinfra_by_itself_exits_0_at_ctrl_c(run_locally):
    assert run_locally("import os, time; os.kill(os.getpid(), 2); time.sleep(5)").returncode == 0


def test_a_deploy_file_knows_that_pyinfra_runs_it_and_its_errors_show_no_source(run_locally):
    done = run_locally("""
        from pyinfra_cilium import workarounds as w
        raise w.prepare_error(f"own {w.is_run_by_pyinfra(__name__)}")
    """)
    assert done.returncode == 1
    assert "own True" in done.stderr
    assert "deploy.py line" not in done.stderr


@pytest.mark.parametrize("flags", [[], ["--no-wait"], ["--serial"]])
def test_ending_a_run_exits_non_zero_without_a_traceback(run_locally, flags):
    source = """
        from pyinfra.api import operation
        from pyinfra_cilium import workarounds as w
        w.install_process_handlers()
        operation()(lambda: iter([w.function_command(lambda host: bool(w.end_run(host)))]))()
    """
    done = run_locally(source, *flags)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("flags", [[], ["--no-wait"], ["--serial"]])
@pytest.mark.parametrize("at_work", ["press()", "threading.Thread(target=press).start()"])
def test_ctrl_c_ends_the_run_whichever_greenlet_is_at_work(run_locally, flags, at_work):
    source = f"""
        import signal, threading, time
        from pyinfra.operations import python
        from pyinfra_cilium import workarounds
        workarounds.install_process_handlers()
        def press():
            signal.raise_signal(signal.SIGINT)
        def change():
            {at_work}
            time.sleep(30)
        python.call(function=change)
        python.call(function=lambda: print("a later operation"))
    """
    done = run_locally(source, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Interrupted; run again to finish" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_command_ends_in_one_function_whose_code_can_be_changed(run_locally):
    source = "from pyinfra_cilium import workarounds\nworkarounds.exit_code_instead_of_zero(lambda: 7)"
    assert run_locally(source).returncode == run_locally(source, "--dry").returncode == 7


def test_run_exits_before_prompt_only_after_last_deploy_file(run_locally, tmp_path):
    (tmp_path / "later.py").write_text("print('later file')")
    source = "from pyinfra_cilium import prompts\nprompts.exit_before_prompt(lambda: True)"
    done = run_locally(source, "later.py", yes=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "later file\n"


@pytest.mark.parametrize("command", [["deploy.py"], ["exec", "--", "touch executed"]])
@pytest.mark.parametrize("flags", [[], ["--serial"], ["--no-wait"]])
def test_unanswered_connect_prompt_executes_no_operation(tmp_path, command, flags):
    (tmp_path / "deploy.py").write_text("from pyinfra.operations import files\nfiles.file(path='executed')")
    shutil.copy(CHECKOUT / "config.py", tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hosts = ["@local", ("127.0.0.1", {"ssh_port": closed.getsockname()[1]})]
        (tmp_path / "inventory.py").write_text(f"hosts = {hosts}")
        arguments = [Path(sys.executable).with_name("pyinfra"), *flags, "inventory.py", *command]
        done = subprocess.run(arguments, cwd=tmp_path, input="", capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "no operation will be executed" in done.stderr
    assert not (tmp_path / "executed").exists()
