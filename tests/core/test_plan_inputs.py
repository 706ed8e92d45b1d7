"""What invalidates a saved plan, and what does not."""

import shutil

import pytest

from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.core.masking import SecretValue
from pyinfra_cilium.core.plan_inputs import collect_inputs


def collect(host_data=None, keywords=None, **settings):
    return collect_inputs(Settings(settings, **settings), [host_data or {}], keywords or {})


def test_digest_changes_when_any_setting_that_affects_the_apply_changes():
    default_digest = collect().digest
    ignored = {name for name in Settings.by_attribute if collect(**{name: 7}).digest == default_digest}
    assert ignored == {"report", "plan", "detailed_exitcode", "list_images", "values_files"}


@pytest.mark.parametrize("name", ["cilium_cli_sha256", "cilium_cli_url", "istio_download_url", "k3s_token"])
def test_digest_changes_when_a_host_variable_selects_another_program_or_token(name):
    assert collect({name: "a"}).digest != collect({name: "b"}).digest


def test_digest_changes_with_a_keyword_and_not_with_the_route_to_the_cluster():
    assert collect(keywords={"sha256": "a"}).digest != collect(keywords={"sha256": "b"}).digest
    assert collect({"cilium_kubeconfig": "a", "https_proxy": "b"}, {"kubeconfig": "c"}) == collect()


def test_public_inputs_omit_secrets_that_the_digest_covers():
    first, second = (collect({"k3s_token": pin}, bgp_password=SecretValue(str(pin))) for pin in (1234, 5678))
    assert first.public == second.public == {"cilium_timeout": "600.0"}
    assert collect(bgp_password=SecretValue("a")).digest != collect(bgp_password=SecretValue("b")).digest


@pytest.mark.parametrize(
    ("chart", "changed_file"),
    [
        ("archives/cilium-1.19.5.tgz", "archives/cilium-1.19.5.tgz"),
        ("archives", "archives/cilium-1.19.5.tgz"),
        ("unpacked", "unpacked/templates/agent.yaml"),
    ],
)
def test_inputs_follow_a_local_charts_content_and_not_its_path(tmp_path, chart, changed_file):
    for name in (changed_file, "unpacked/Chart.yaml"):
        (path := tmp_path / "first" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("original")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    original = collect(chart=f"{tmp_path}/first/{chart}")
    assert collect(chart=f"{tmp_path}/second/{chart}") == original
    (tmp_path / "first" / changed_file).write_text("replaced")
    replaced = collect(chart=f"{tmp_path}/first/{chart}")
    assert replaced.public != original.public and replaced.digest != original.digest
