"""What is hidden in plans and messages, and what must stay readable."""

import json

import pytest

from pyinfra_cilium.core.diff import diff_fields
from pyinfra_cilium.core.masking import mask_secrets, mask_text, mask_url


def build_env(name, value):
    return {"extraEnv": [{"name": name, "value": value}]}


@pytest.mark.parametrize(
    "tree",
    [
        {"azure": {"clientSecret": "s3cret"}},
        {"tls": {"ca": {"key": "LS0tLS1CRUdJTs3cret"}}},
        build_env("AWS_SECRET_ACCESS_KEY", "s3cret"),
        build_env("AWS_SECRET_KEY", "s3cret"),
        build_env("DD_APP_KEY", "s3cret"),
        build_env("PGPASSWORD", "s3cret"),
        build_env("HTTP_PROXY", "me:s3cret@proxy:3128"),
        build_env("HTTP_PROXY", "me:s3/c@ret@proxy"),
        {"env": [{"name": "DB_PASSWORD", "value": "s3cret", "padding": "x" * 200}]},
        {"extraArgs": ["--kvstore-opt=etcd.password=s3cret"]},
        {"extraArgs": ["--debug", "--token", "s3cret"]},
        {"extraArgs": ["--token s3cret"]},
        {"extraArgs": ["--api-key=a s3cret"]},
        {"extraConfig": {"kvstore-opt": json.dumps({"etcd.password": 'a"s3cret', "user": "me"})}},
        {"extraConfig": {"nested": json.dumps({"inner": json.dumps({"token": "s3cret"})})}},
        {"extraConfig": {"file": "user: me\npassword: |\n  s3cret\n"}},
        {"proxy": ["http://me:s3cret@proxy:3128"]},
        {"proxy": "http://me:s3@cret@proxy:3128"},
        {"proxy": "http://me:a/b s3cret@proxy:3128"},
        {"url": "https://git.test/file?ref=main&private_token=s3cret"},
    ],
)
def test_secrets_are_hidden_in_values_and_diffs(tree):
    shown = repr(
        [mask_secrets(tree), *diff_fields({}, tree), *diff_fields(tree, {}), *diff_fields(None, tree)]
    )
    assert "s3" not in shown
    assert "ret@" not in shown
    assert "(hidden)" in shown


@pytest.mark.parametrize(
    "tree",
    [
        {"hubble": {"tls": {"server": {"existingSecret": "hubble-certs"}}}},
        {"encryption": {"ipsec": {"secretName": "keys", "keyFile": "keys"}}},
        {"imagePullSecrets": [{"name": "registry"}], "tolerations": [{"key": "role"}]},
        {"spec": {"authSecretRef": "tor"}, "topologyKey": "zone", "tls": {"secretsBackend": "k8s"}},
        {"image": "quay.io/cilium/cilium:v1.19.5@sha256:" + "0" * 64},
        {"extraArgs": ["--token-file", "/run/token", "--bgp-secrets-namespace=bgp", "--token", "--debug"]},
        {"etcd": "https://etcd.test:2379/v3 is kept by ana@example.test", "v6": "https://[fd00::1]:2379"},
    ],
)
def test_names_stay_readable(tree):
    assert mask_secrets(tree) == tree


def test_an_error_of_helm_that_quotes_an_environment_hides_its_secrets():
    quoted = json.dumps(build_env("API_TOKEN", "s3cret"), separators=(",", ":"))
    assert "s3" not in mask_text(f"cannot patch: {quoted} {json.dumps(quoted)}")


@pytest.mark.parametrize("password", ["s3cret", "12/s3cret", "a s3cret", "a?s3@cret", "a#s3cret"])
def test_a_url_is_shown_without_its_login_and_query(password):
    url = f"https://me:{password}@files.test/cli.tgz?private_token=s3cret"
    assert mask_url(url) == "https://(hidden)@files.test/cli.tgz?(hidden)"
