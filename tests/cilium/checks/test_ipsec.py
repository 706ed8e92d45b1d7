from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta

import pytest

from pyinfra_cilium.cilium.checks import ipsec
from pyinfra_cilium.cilium.objects.ipsec import build_ipsec_secret, parse_key
from pyinfra_cilium.core.nested_dict import merge_trees
from pyinfra_cilium.helm.release import Release
from tests.cilium.objects.support import build_settings, checked, cluster, ids, live

ON = {"encryption": {"enabled": True}}
OLD, NEW = (f"rfc4106(gcm(aes)) {digits * 20} 128" for digits in ("ab", "cd"))


def secret_for(key, *objects, values=ON):
    return build_ipsec_secret(build_settings({"cilium_ipsec_key": key}), cluster(*objects), values)


def line(secret):
    return b64decode(secret["data"]["keys"]).decode()


def findings(key, *objects, running="1.19.5", values=ON):
    release = Release("cilium", "kube-system", 1, "deployed", running, ON)
    return checked(ipsec, {"cilium_ipsec_key": key}, cluster(*objects, release=release), values=values)


@pytest.mark.parametrize(
    "typed",
    [
        f"3 {OLD}",
        f" 3+  {OLD}\r\n",
        f"3 rfc4106(gcm(aes)) 0x{'AB' * 20} 128",
        b64encode(f"3 {OLD}\n".encode()).decode(),
    ],
)
def test_every_spelling_gives_one_secret(typed):
    secret = secret_for(typed)
    assert line(secret) == f"3+ {OLD}"
    assert secret["metadata"]["labels"] == {"app.kubernetes.io/managed-by": "pyinfra-cilium"}
    assert secret_for(typed, secret) is None
    assert "abab" not in repr(parse_key(typed))


@pytest.mark.parametrize(
    "typed", [f"16 {OLD}", f"0 {OLD}", OLD.replace("abab ", " "), f"1 {OLD}\n2 {NEW}", "ab" * 20, "ababé"]
)
def test_a_bad_key_is_refused_without_being_shown(typed):
    (finding,) = findings(typed)
    assert (finding.id, finding.level) == ("ipsec-key", "invalid")
    assert "abab" not in finding.message
    assert secret_for(typed) is None


def test_the_key_id_is_ours_to_manage():
    first = secret_for(f"15 {OLD}")
    second = secret_for(f"15 {NEW}", first)
    assert line(second) == f"1+ {NEW}"
    assert findings(f"15 {NEW}", first) == findings(OLD, second) == []
    assert secret_for(f"15 {NEW}", second) is None


def test_a_key_is_needed_unless_one_is_live():
    assert ids(findings(None)) == ["ipsec-key"]
    assert findings(None, secret_for(OLD)) == []
    wireguard = {"encryption": {"enabled": True, "type": "wireguard"}}
    assert findings(None, values=wireguard) == []
    assert ids(findings(OLD, values=wireguard)) == ["ipsec-key-unused"]
    assert secret_for(OLD, values=wireguard) is None


def test_unsafe_rotations_are_refused():
    written = secret_for(OLD)
    assert ids(findings(NEW, written, running="1.19.4")) == ["ipsec-rotation"]
    assert findings(OLD, written, running="1.19.4") == []
    assert ids(findings(f"hmac(sha256) {'ab' * 32} cbc(aes) {'cd' * 32}", written)) == ["ipsec-key-length"]
    rotated_by_hand = written | {"data": secret_for(f"2 {NEW}")["data"]}
    assert ids(findings(OLD, rotated_by_hand)) == ["ipsec-foreign-key"]
    assert findings(NEW, rotated_by_hand) == []


def test_the_secret_follows_the_charts_names():
    values = {"encryption": {"enabled": True, "ipsec": {"secretName": "mine", "keyFile": "k"}}}
    secret = secret_for(OLD, values=values)
    assert (secret["metadata"]["name"], list(secret["data"])) == ("mine", ["k"])


def test_a_rotation_waits_until_the_last_key_has_spread():
    def rotated(minutes_ago):
        written = (datetime.now(UTC) - timedelta(minutes=minutes_ago)).isoformat()
        metadata = {"creationTimestamp": "2020-01-01T00:00:00Z", "managedFields": [{"time": written}]}
        return merge_trees(secret_for(f"2 {OLD}"), {"metadata": metadata})

    def node(key):
        return live("CiliumNode", "node1", {"encryption": {"key": key}})

    assert ids(findings(NEW, rotated(6), node(2))) == ["ipsec-rotation"]
    assert "node1 do not use key 2 yet" in findings(NEW, rotated(8), node(1))[0].message
    assert findings(NEW, rotated(8), node(2)) == []
