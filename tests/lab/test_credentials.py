"""Credentials are loaded as client-go loads them, and last through a rollout and its rollback."""

import base64
import json
import ssl
import time

import pytest
import urllib3
import yaml

from lab.issuer import Issuer
from lab.process import wait_for
from lab.sim.objects import is_agent
from tests.lab.support import (
    assert_rejected,
    get_agent_config_values,
    run_dry,
    run_expecting_success,
    start_deploy,
)

CERTIFICATE_LIFETIME_SECONDS = 8


@pytest.fixture
def issuer(lab):
    provider = Issuer(lab.cluster)
    yield provider
    provider.stop()


def write_kubeconfig(lab, user, **cluster):
    config = yaml.safe_load(lab.cluster.kubeconfig.read_text())
    config["users"][0]["user"] = user
    config["clusters"][0]["cluster"] |= cluster
    return {"cilium_kubeconfig": lab.script(yaml.safe_dump(config), "user.conf")}


def get_admin_user(lab):
    return yaml.safe_load(lab.cluster.kubeconfig.read_text())["users"][0]["user"]


def build_plugin_user(lab, issuer, query="", **plugin):
    lab.host().shim(
        "login",
        'printf %s "$KUBERNETES_EXEC_INFO" >"$LAB_HOST/exec-info"\n'
        f'curl -fsS "{issuer.url}/certificate?seconds=${{LIFETIME:-{CERTIFICATE_LIFETIME_SECONDS}}}{query}"',
    )
    version = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": version, "command": "login", "interactiveMode": "Never", **plugin}}


def build_oidc_user(issuer, **overrides):
    config = {"idp-issuer-url": issuer.url, "client-id": "kube", "refresh-token": issuer.refresh_token}
    return {"auth-provider": {"name": "oidc", "config": config | overrides}}


def give_cli_admin_kubeconfig(lab):
    """The stand-in CLI reads only static credentials."""
    lab.host().before_cli(f'[ "$1" = version ] || set -- "$@" --kubeconfig={lab.host().kubeconfig}')


def assert_rollback_completes(lab, data, expire_credentials):
    """Hold the second wave of a change, expire the credentials, and then crash the wave's agents."""

    def is_updated_after_canary(pod, config):
        if not is_agent(pod) or config.get("debug") != "true":
            return False
        updated_nodes.setdefault(pod["spec"]["nodeName"])
        return pod["spec"]["nodeName"] != next(iter(updated_nodes))

    updated_nodes = {}
    lab.cluster.faults.stall(is_updated_after_canary)
    run = start_deploy(lab, data | {"cilium_debug": True, "cilium_timeout": 90})
    wait_for(lambda: len(updated_nodes) > 1 or not run.running, 120)
    assert run.running, run.output
    expire_credentials()
    lab.cluster.faults.crash(is_updated_after_canary)
    result = run.wait()
    assert result.code == 1
    assert "rolled back" in result.output, result
    assert len(lab.cluster.agent_configs()) == 3
    assert get_agent_config_values(lab, "debug") == {"false"}
    return result.output


@pytest.mark.parametrize("query", ["", "&silent"], ids=["with expirationTimestamp", "without"])
def test_rollback_completes_when_plugin_certificate_expires_in_a_wave(lab, issuer, query):
    def expire_during_outage():
        issuer.is_down = True
        time.sleep(CERTIFICATE_LIFETIME_SECONDS + 1)
        issuer.is_down = False

    run_expecting_success(lab)
    lab.host().before_cli("export LIFETIME=600")
    if not lab.upstream:
        give_cli_admin_kubeconfig(lab)
    data = write_kubeconfig(lab, build_plugin_user(lab, issuer, query))
    assert_rollback_completes(lab, data, expire_during_outage)


def test_rollback_completes_when_token_file_is_rotated_in_a_wave(lab, issuer):
    def is_first_token_rejected():
        tls = ssl.create_default_context(cafile=lab.cluster.pki.ca)
        url, headers = f"https://127.0.0.1:{lab.cluster.port}/api", {"Authorization": f"Bearer {first_token}"}
        return urllib3.PoolManager(ssl_context=tls).request("GET", url, headers=headers).status == 401

    def rotate_token():
        lab.script(issuer.sign_token(issuer.create_account("second"), 3600), "token")
        lab.cluster.delete("/api/v1/namespaces/default/serviceaccounts/first")
        wait_for(is_first_token_rejected, 30, 0.5)

    run_expecting_success(lab)
    if not lab.upstream:
        give_cli_admin_kubeconfig(lab)
    first_token = issuer.sign_token(issuer.create_account("first"), 3600)
    lab.script(f"{first_token}\n", "token")
    assert_rollback_completes(lab, write_kubeconfig(lab, {"tokenFile": "token"}), rotate_token)


def test_rollback_completes_when_oidc_token_expires_in_a_wave(lab, issuer):
    run_expecting_success(lab)
    give_cli_admin_kubeconfig(lab)
    data = write_kubeconfig(lab, build_oidc_user(issuer))
    assert_rollback_completes(lab, data, lambda: time.sleep(4))
    saved = yaml.safe_load((lab.folder / "user.conf").read_text())["users"][0]["user"]
    assert issuer.refresh_count > 1
    assert saved["auth-provider"]["config"]["refresh-token"] == issuer.refresh_token


def test_oidc_secrets_reach_no_log_and_no_command_line(lab, issuer):
    data = write_kubeconfig(lab, build_oidc_user(issuer, **{"client-secret": "hunter2"}))
    output = run_expecting_success(lab, data, "--dry", "-vvv", "--debug", cli=False)
    assert issuer.refresh_count
    for secret in ("hunter2", base64.b64encode(b"kube:hunter2").decode(), "refresh-0", "refresh-1", "eyJ"):
        assert secret not in output + "".join(lab.host().commands())


@pytest.mark.parametrize(
    ("provider", "expected_message"),
    [
        ({"name": "gcp"}, 'auth-provider "gcp"'),
        ({"name": "oidc", "config": {"id-token": "a.e30.c"}}, "has no refresh-token"),
    ],
)
def test_unusable_auth_provider_is_refused_with_its_cause(lab, provider, expected_message):
    assert expected_message in assert_rejected(lab, write_kubeconfig(lab, {"auth-provider": provider}))


def test_plugin_receives_cluster_info_when_it_asks(lab, issuer):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "prod"}}
    user = build_plugin_user(lab, issuer, provideClusterInfo=True)
    run_dry(lab, write_kubeconfig(lab, user, extensions=[extension]), cli=False)
    cluster = json.loads((lab.host().folder / "exec-info").read_text())["spec"]["cluster"]
    assert cluster["server"] == f"https://127.0.0.1:{lab.cluster.port}"
    assert base64.b64decode(cluster["certificate-authority-data"]) == lab.cluster.pki.ca.read_bytes()
    assert cluster["config"] == {"audience": "prod"}


def test_plugin_is_not_run_beside_a_static_certificate(lab, issuer):
    run_dry(lab, write_kubeconfig(lab, get_admin_user(lab) | build_plugin_user(lab, issuer)), cli=False)
    assert not (lab.host().folder / "exec-info").exists()


def test_cli_inherits_the_cache_directory_of_a_plugin(lab, issuer):
    record = 'echo "$1 ${KUBECACHEDIR-unset} ${XDG_CACHE_HOME-unset}" >>"$LAB_HOST/caches"'
    lab.host().before_cli(f'{record}\n[ "$1" = version ] || set -- "$@" --kubeconfig={lab.host().kubeconfig}')
    run_expecting_success(lab, write_kubeconfig(lab, build_plugin_user(lab, issuer)))
    assert "install unset unset" in (lab.host().folder / "caches").read_text()


def test_impersonation_limits_the_run_to_the_named_identity(lab):
    restricted = get_admin_user(lab) | {"as": "zoë", "as-groups": ["viewers"]}
    assert 'User "zoë" cannot' in assert_rejected(lab, write_kubeconfig(lab, restricted), cli=False)
    extra = {"as-groups": ["viewers", "system:masters"], "as-user-extra": {"example.com/reason": ["a", "b"]}}
    assert "(3 nodes)" in run_dry(lab, write_kubeconfig(lab, restricted | extra), cli=False)


def test_static_token_authenticates(lab, issuer):
    token = issuer.sign_token(issuer.create_account("static"), 3600)
    assert "(3 nodes)" in run_dry(lab, write_kubeconfig(lab, {"token": token}), cli=False)
