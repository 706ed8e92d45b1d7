"""Any valid Unicode text survives parsing, serializing and the settings' converters."""

import json
import random

import pytest
import yaml

from pyinfra_cilium.core import converters, diff, yaml_loader
from pyinfra_cilium.core.findings import PreflightError

PIECES = [
    "😀",
    "𠀀",
    "é",
    "\x00",
    "\x7f",
    "\x85",
    "\xa0",
    "\u2028",
    "\ufeff",
    "\uffff",
    "\\",
    "\\ud83d",
    '"',
    " ",
    "\n",
]


@pytest.mark.parametrize("seed", range(30))
def test_text_is_unchanged_when_json_is_parsed_as_yaml(seed):
    generator = random.Random(seed)
    data = {f"😀{index}": "".join(generator.choices(PIECES, k=12)) for index in range(5)}
    assert yaml.load(yaml_loader.dump_json(data), yaml.CSafeLoader) == data
    assert yaml_loader.parse_documents(f"# é😀\r\n# 𠀀\r\n{json.dumps(data)}".encode(), "file") == [data]


def test_surrogate_pair_stays_literal_outside_double_quotes():
    pair = r"\ud83d\ude00"
    text = f'double: "{pair}"\nsingle: \'{pair}\'\nblock: |-\n  "{pair}"\n'
    assert yaml_loader.parse_documents(text, "file") == [
        {"double": "😀", "single": pair, "block": f'"{pair}"'}
    ]


def test_lone_surrogate_is_rejected_in_a_file_and_in_an_inventory():
    with pytest.raises(PreflightError, match="line 2: is not valid YAML"):
        yaml_loader.parse_documents('a: 1\nb: "\\ud83d"', "file")
    with pytest.raises(ValueError, match="U\\+D83D"):
        converters.parse_mapping({"key": ["\ud83d"]})


@pytest.mark.parametrize("text", ["👩\u200d💻", "می\u200cشود", "東京\u3000一", "\U0001faff"])
def test_text_setting_accepts_joiners_and_wide_spaces_inside_non_ascii_text(text):
    assert converters.parse_text(text) == text


@pytest.mark.parametrize("text", ["eth0\u200b", "\ufeffeth0", "a\xa0b", "é\nb", "é\ud83d"], ids=ascii)
def test_text_setting_rejects_invisible_characters(text):
    with pytest.raises(ValueError, match="invisible"):
        converters.parse_text(text)


def test_diff_escapes_only_characters_that_are_not_printable():
    assert list(diff.diff_fields(None, {"a": "é😀\n\u202e"})) == ['a: "é😀\\n\\u202e"']
