"""The files that settings name."""

import tarfile

import pytest

from tests.cilium.settings.support import load, only_finding


def test_manifests_become_plain_dicts(tmp_path):
    (tmp_path / "a.yaml").write_text("kind: A\n---\nkind: B\n", encoding="utf-16")
    (tmp_path / "b.j2").write_bytes(
        b"\xef\xbb\xbfkind: C\r\n{% if on | bool %}\r\nn: {{ n | to_json }}\r\n{% endif %}\r\n"
    )
    listed = [{"kind": "Z"}, tmp_path / "a.yaml", str(tmp_path / "b.j2")]
    settings = load(cilium_manifests=listed, n=[1], on="yes")
    assert settings.manifests == [{"kind": "Z"}, {"kind": "A"}, {"kind": "B"}, {"kind": "C", "n": [1]}]
    assert load().manifests is None


@pytest.mark.parametrize(
    ("variable", "name", "content", "cause"),
    [
        ("cilium_manifests", "a.j2", "a: 1\nb: {{ absent }}", "line 2: 'absent' is undefined"),
        ("cilium_manifests", "a.j2", "a: 1\nb: {{ hunter2 hunter2 }}", "line 2: the Jinja syntax"),
        ("cilium_manifests", "a.yaml", "hunter2", "Kubernetes object"),
        ("cilium_values_files", "a.yaml", "- hunter2", "map of Helm keys"),
        ("cilium_chart", "a.tgz", "hunter2", "not a packed Helm chart"),
    ],
)
def test_a_bad_file_is_named(tmp_path, variable, name, content, cause):
    (tmp_path / name).write_text(content)
    message = only_finding({variable: tmp_path / name}).message
    assert name in message
    assert cause in message
    assert "hunter2" not in message


def test_a_local_chart_tells_its_version(tmp_path):
    (tmp_path / "cilium").mkdir()
    (tmp_path / "cilium/Chart.yaml").write_text("name: cilium\nversion: 1.18.6\n")
    with tarfile.open(tmp_path / "c.tgz", "w:gz") as archive:
        archive.add(tmp_path / "cilium", "cilium")
    for chart in ("cilium", "c.tgz"):
        assert load(cilium_chart=tmp_path / chart).chart_version == "1.18.6"
    assert only_finding({"cilium_chart": tmp_path / "c.tgz", "cilium_version": "1.19.5"}).id == "conflict"
    assert "https://" in only_finding({"cilium_chart": "charts.example.com"}).message
