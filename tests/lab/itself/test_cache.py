"""What the lab keeps in .lab/ follows the list that it was made of."""

from lab import tools


def test_cache_is_rebuilt_only_when_its_key_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "CACHE", tmp_path)

    def files(made_of, written):
        folder = tools.cached("programs", lambda folder: (folder / written).touch(), made_of)
        return [file.name for file in folder.iterdir()]

    assert files(["ip"], "first") == ["first"]
    assert files(["ip"], "second") == ["first"]
    assert files(["ip", "nft"], "third") == ["third"]
