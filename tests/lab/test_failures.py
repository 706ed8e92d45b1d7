"""Mistakes and faults end in a plain message and a non-zero exit."""

import pytest
import yaml

from lab.harness import UNSET
from lab.process import wait_for
from lab.sim.objects import is_agent
from tests.lab.support import (
    BGP,
    assert_no_changes,
    assert_rejected,
    get_agent_config_values,
    get_cilium_objects,
    run_dry,
    run_expecting_failure,
    run_expecting_success,
)


def write_edited_kubeconfig(lab, edit):
    config = yaml.safe_load(lab.cluster.kubeconfig.read_text())
    edit(config)
    return lab.script(yaml.safe_dump(config), "edited.conf")


@pytest.mark.parametrize("flag", ["--serial", "--no-wait"])
def test_crashing_agents_fail_at_once_and_the_next_run_repairs_the_install(lab, flag):
    lab.cluster.faults.crash(
        lambda pod, c: is_agent(pod) and c["routing-mode"] == "native", log="no direct route"
    )
    native = {"cilium_tunnel_mode": "disabled", "cilium_native_routing_cidr": "10.244.0.0/16"}
    output = run_expecting_failure(lab, native | {"cilium_timeout": 20}, "-y", flag, hosts=2)
    assert "no progress" not in output
    assert "CrashLoopBackOff" in output
    assert " on node" in output
    assert "| no direct route" in output
    assert len(lab.cluster.revisions()) == 1
    if flag == "--serial":
        run_expecting_success(lab, {"cilium_tunnel_mode": "vxlan"})
        assert get_agent_config_values(lab, "routing-mode") == {"tunnel"}


def test_stalled_agent_fails_each_run_at_timeout(lab):
    lab.cluster.faults.stall(
        lambda pod, _: is_agent(pod) and pod["spec"]["nodeName"] == "node2", log="waiting"
    )
    for _ in range(2):
        output = run_expecting_failure(lab, {"cilium_timeout": 2})
        assert "no progress for 2 s" in output
        assert "agents 2/3: pod cilium-" in output
        assert "on node2" in output
        assert "| waiting" in output
    assert len(lab.cluster.revisions()) == 1


def test_a_dead_node_is_named_and_does_not_block(lab):
    run_expecting_success(lab)
    lab.cluster.set_node("node3", dead=True)
    assert "node3" in run_expecting_success(lab, {"cilium_debug": True})
    assert {lab.cluster.agent_configs()[node]["debug"] for node in ("node1", "node2")} == {"true"}
    assert_no_changes(lab, {"cilium_debug": True})

    # Two dead nodes use up the DaemonSet's own maxUnavailable.
    lab.cluster.add_nodes(2)
    wait_for(lambda: len(lab.cluster.agent_configs()) == 4)
    lab.cluster.set_node("node2", dead=True)
    run_expecting_success(lab, {"cilium_debug": False})
    assert lab.cluster.agent_configs()["node1"]["debug"] == "false"


def test_an_unhealthy_agent_fails_the_run_and_a_refused_exec_is_a_notice(lab):
    checked = {"cilium_status_check": True, "cilium_timeout": 3}
    lab.cluster.faults.no_exec()
    assert "cilium status could not ask every agent" in run_expecting_success(
        lab, checked | {"cilium_timeout": 30}
    )

    lab.cluster.faults.clear()
    lab.cluster.faults.unhealthy(message="datapath is broken")
    assert "datapath is broken" in run_expecting_failure(lab, checked | {"cilium_debug": True})
    assert get_agent_config_values(lab, "debug") == {"true"}, "cilium status alone causes no rollback"


def test_a_wrong_digest_leaves_the_old_binary(lab):
    host = lab.host()
    (host.bin / "cilium").write_text("the old one")
    assert f"expected {'0' * 64}" in run_expecting_failure(lab, {"cilium_cli_sha256": "0" * 64}, cli=False)
    assert [(path.name, path.read_text()) for path in host.bin.iterdir()] == [("cilium", "the old one")]
    assert not list(host.tmp.iterdir())
    assert lab.cluster.release() is None


def test_unreachable_cluster_is_not_treated_as_empty(lab):
    assert "does not exist" in assert_rejected(lab, {"cilium_kubeconfig": "/no/such file"})
    dead = f"https://127.0.0.1:{lab.dead_port}"
    path = write_edited_kubeconfig(lab, lambda config: config["clusters"][0]["cluster"].update(server=dead))
    assert f"cannot reach the API server at {dead}" in assert_rejected(
        lab, {"cilium_kubeconfig": path}, "--dry", "-y"
    )
    assert "refused" in assert_rejected(lab, {"cilium_kubeconfig": path}, local=True)
    assert "is not a kubeconfig" in assert_rejected(
        lab, {"cilium_kubeconfig": lab.script("hello", "other.conf")}
    )


def test_several_contexts_need_a_choice(lab):
    path = write_edited_kubeconfig(
        lab, lambda config: config["contexts"].append(config["contexts"][0] | {"name": "it's b"})
    )
    assert "choose one by cilium_context" in assert_rejected(lab, {"cilium_kubeconfig": path})
    assert "+ cilium-config" in run_dry(lab, {"cilium_kubeconfig": path, "cilium_context": "it's b"})


def test_an_exec_plugin_runs_on_the_host_that_has_the_kubeconfig(lab):
    def use_plugin(config):
        user = config["users"][0]["user"]
        pem = {
            key: f"$(echo {user[f'client-{key.lower()}-data']} | base64 -d | awk 1 ORS='\\\\n')"
            for key in ("Certificate", "Key")
        }
        status = ",".join(f'\\"client{key}Data\\":\\"{value}\\"' for key, value in pem.items())
        lab.host().shim("login", f'printf %s "{{\\"status\\":{{{status}}}}}"')
        config["users"][0]["user"] = {
            "exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "login"}
        }

    assert "(3 nodes)" in run_dry(
        lab, {"cilium_kubeconfig": write_edited_kubeconfig(lab, use_plugin)}, cli=False
    )


def test_all_problems_come_in_one_list_before_any_operation_runs(lab):
    lab.cluster.set_node("node3", kernel="5.4.0-150-generic")
    script = lab.script("""
        from pyinfra import host
        from pyinfra.operations import files
        from pyinfra_cilium.deploys.cilium import cilium
        files.file(path=f"{host.data.cilium_bin_dir}/touched")
        cilium(version="1.19.5", extra_values={"loadbalancer": {"mode": "dsr"}})
    """)
    output = assert_rejected(lab, deploy=script, hosts=2, cli=False)
    assert "2 problems" in output
    assert "loadBalancer" in output
    assert "[kernel] node3" in output
    assert not list(lab.host().bin.iterdir())


def test_ignored_key_and_unread_range_are_notices_and_unknown_device_is_refused(lab):
    data = {"cilium_extra_values": {"mtu": 0}, "kube_service_addresses_ipv6": "fd00:::/108"}
    output = run_dry(lab, data)
    assert "correcting it would change nothing" in output
    assert "it is ignored while cilium_enable_ipv6 is off" in output

    data = {"cilium_kube_proxy_replacement": True, "cilium_iface": "absent0"}
    assert "[device] devices matches no interface of cp1; cp1 has lo" in assert_rejected(lab, data)


def test_an_invalid_bgp_object_stops_a_first_install(lab):
    configs = [{"name": "tor", "spec": {"bgpInstances": [{"name": "main", "localASN": 64513, "pears": []}]}}]
    assert "pears" in assert_rejected(lab, {"cilium_bgp_cluster_configs": configs})


def test_an_unknown_architecture_is_refused(lab):
    hosts = [lab.host("cp1", machine="riscv64")]
    assert "only amd64 and arm64" in assert_rejected(
        lab, {"cilium_cli_sha256": UNSET}, hosts=hosts, cli=False
    )


def test_transient_cli_failure_is_retried(lab):
    once = lab.folder / "once"
    lab.host().before_cli(
        f'[ "$1" != install ] || [ -e {once} ] || {{ touch {once}; echo "lookup: i/o timeout" >&2; exit 1; }}'
    )
    assert "trying again" in run_expecting_success(lab, BGP | {"download_delay": 0})
    assert get_cilium_objects(lab, "ciliumloadbalancerippools")


def test_errors_and_plans_show_no_secret(lab):
    host = lab.mirror.cli_url.split("/")[2]
    for url in (
        f"http://me:open/s3same@{host}/cli.tgz",
        f"http://me:s3same@{host}/cli.tgz?private_token=s3same",
    ):
        output = run_expecting_failure(
            lab, {"ciliumcli_download_url": url, "cilium_cli_sha256": "0" * 64}, "-y", "-vvv", cli=False
        )
        assert f"http://(hidden)@{host}/cli.tgz" in output
        assert "s3same" not in output + repr(lab.host().commands())
    data = {"gateway_api_enabled": True, "gateway_api_url": f"http://me:open s3same@{host}/gateway.yaml"}
    assert "s3same" not in assert_rejected(lab, data)

    environment = {"AWS_SECRET_KEY": "s3same", "HTTP_PROXY": "me:s3same@proxy.test"}
    data = {
        "cilium_agent_extra_env_vars": [
            {"name": name, "value": value} for name, value in environment.items()
        ],
        "cilium_agent_extra_args": ["--token", "s3same"],
        "cilium_config_extra_vars": {"kvstore-opt": '{"password": "s3same"}'},
    }
    output = run_dry(lab, data)
    assert ("AWS_SECRET_KEY" in output, "kvstore-opt" in output, "s3same" in output) == (True, True, False)


def test_delimited_text_settings_reach_helm_as_lists(lab):
    data = {
        "etcd_access_addresses": "https://[fd00::1]:2379,https://[fd00::2]:2379",
        "cilium_agent_extra_args": "--label a --debug",
        "cilium_agent_custom_args": "--debug --label b",
    }
    output = run_dry(lab, data, cli=False)
    assert 'etcd.endpoints: ["https://[fd00::1]:2379", "https://[fd00::2]:2379"]' in output
    assert 'extraArgs: ["--label", "a", "--debug", "--label", "b"]' in output


def test_a_template_that_would_never_end_is_refused(lab):
    templates = (
        "{% for n in range(10**10) %}{% endfor %}",
        "{% set all = range(10**4) | list %}{% for a in all %}{% for b in all %}{% endfor %}{% endfor %}",
        "{{ 10 ** (10 ** 10) }}",
        "{{ 'a' * 10**12 }}",
    )
    files = [lab.script(source, f"{number}.yaml.j2") for number, source in enumerate(templates)]
    assert "4 problems" in assert_rejected(lab, {"cilium_manifests": files}, timeout=60)
