import pytest

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.findings import PreflightError

TEXT = "name: café\nnote: |\n  one\n  two\nports: [1, 2]\n"
DATA = {"name": "café", "note": "one\ntwo\n", "ports": [1, 2]}


def get_error(content):
    with pytest.raises(PreflightError) as caught:
        yaml_loader.parse_documents(content, "f.yaml")
    return caught.value.problems[0].message


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_reads_the_same_however_it_was_saved(encoding, newline):
    assert yaml_loader.parse_documents(TEXT.replace("\n", newline).encode(encoding), "f") == [DATA]


def test_text_with_a_byte_order_mark():
    assert yaml_loader.parse_documents("\ufeff" + TEXT, "f") == [DATA]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2024-01-02", "2024-01-02"),
        ("2024-01-02T03:04:05Z", "2024-01-02T03:04:05Z"),
        ("65000:10", "65000:10"),
        ("=", "="),
        (".inf", ".inf"),
        ("yes", True),
        ("'yes'", "yes"),
        ("!!str 1", "1"),
        ("0644", 0o644),
        ("~", None),
        ("{80: a, true: b, 2024-01-02: c}", {"80": "a", "true": "b", "2024-01-02": "c"}),
    ],
)
def test_values_are_json(text, value):
    assert yaml_loader.parse_documents(f"key: {text}", "f") == [{"key": value}]


def test_empty_documents_are_left_out():
    assert yaml_loader.parse_documents("---\n# none\n---\na: 1\n---\n", "f") == [{"a": 1}]


def test_merge_keys_lose_to_own_keys_and_to_earlier_maps():
    [data] = yaml_loader.parse_documents(
        "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 0, <<: [*a, *b]}", "f"
    )
    assert data["c"] == {"x": 0, "y": 1, "z": 2}


def test_a_repeated_key_must_agree():
    assert yaml_loader.parse_documents("a: 1\na: 1", "f") == [{"a": 1}]
    assert get_error("a: 1\nb: 2\na: 3").startswith("f.yaml, line 3: repeats the key of line 1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a: 1\npassword: hunter2: x", "line 2: is not valid YAML"),
        ("a:\n\tpassword: hunter2", "tabs"),
        ("a: 1\npassword:\u00a0hunter2\nb: 1", "non-breaking"),
        ("a:\n\u00a0\u00a0password: hunter2", "line 2: replace the non-breaking"),
        ("```yaml\npassword: hunter2\n```", "Markdown"),
        ("password: *hunter2", "quotes"),
        ("password: !hunter2 x", "quotes"),
        ("password: !!int hunter2", "quotes"),
        ("password: {{ hunter2 }}", "quotes"),
        ("password: !vault hunter2", "Vault"),
        ("a: &a [*a, hunter2]", "anchor"),
        (b"a: 1\npassword: hunter2\xe9", "line 2: is not UTF-8"),
        ("password: hunter2\x01", "control characters"),
    ],
)
def test_errors_name_the_cause_and_not_the_content(content, cause):
    assert cause in get_error(content)
    assert "hunter2" not in get_error(content)


def test_nesting_is_limited():
    assert yaml_loader.parse_documents("[" * 100 + "]" * 100, "f")
    assert "100 levels" in get_error("[" * 200 + "]" * 200)
    assert "nest" in get_error("[" * 1_000_000)
    chain = "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(200))
    assert "100 levels" in get_error("k0: &k0 x\n" + chain)


def test_alias_expansion_is_limited():
    doubling = "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60))
    assert "aliases repeat" in get_error("k0: &k0 x\n" + doubling)
    assert "aliases repeat" in get_error(f"a: &a {'x' * 2**20}\nb: [{'*a, ' * 17}]")
    assert (
        len(yaml_loader.parse_documents(f"a: &a [{'1, ' * 100}]\nb: [{'*a, ' * 1000}]", "f")[0]["b"]) == 1000
    )


def test_read_names_the_file(tmp_path):
    (tmp_path / "big").write_bytes(b"#" * (yaml_loader.MAX_BYTES + 1))
    for name, cause in (("big", "16 MiB"), ("absent", "No such file"), ("", "directory")):
        with pytest.raises(PreflightError, match=f"{tmp_path / name}: .*{cause}"):
            yaml_loader.read_file(tmp_path / name)
