"""`opstage cache`"""

import os

import pytest

from opstage.cli import invoke
from opstage.loader.store.cache import Cache


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Two models of 1 MB each, the first used longer ago."""
    monkeypatch.setenv("OPSTAGE_CACHE", str(root := tmp_path / "cache"))
    for number in 1, 2:
        (blob := tmp_path / f"blob{number}").write_bytes(bytes(1_000_000))
        Cache(root).write(f"model-{number}", number, {blob.name: blob})
        os.utime(root / f"format-1/notes/model-{number}", (number, number))
    return root


def test_it_shows_where_it_is_and_what_it_holds(cache, capsys):
    assert invoke(["cache"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"Folder     {cache}",
        "Models     2 in 2.0 MB",
        "Built ops  0 in 0 bytes",
        "Total      2.0 MB, of at most 10.7 GB",
    ]


def test_prune_keeps_the_most_recently_used_that_fit(cache, capsys):
    assert invoke(["cache", "prune", "--limit", "1.5MB"]) == 0
    assert "Removed 1.0 MB." in capsys.readouterr().out
    assert [Cache(cache).read(f"model-{number}", int) for number in (1, 2)] == [None, 2]
    assert os.listdir(cache / "format-1/blobs") == ["blob2"]


@pytest.mark.parametrize(
    ("action", "left"), [("prune", {"blob2", "model-2", "tally"}), ("clear", set())]
)
def test_what_is_of_no_use_goes_and_the_users_own_files_stay(cache, action, left):
    for name in "format-0/old", f"ops/{'a' * 32}/old", "ops/mine.cpp", "notes.txt":
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("x")
    (cache / "format-1/notes/model-1").unlink()
    (cache / "format-1/notes/model-1").write_text("damaged")
    assert invoke(["cache", action]) == 0
    names = {path.name for path in cache.rglob("*") if path.is_file()}
    assert names == {"mine.cpp", "notes.txt", *left}


@pytest.mark.parametrize("action", ["show", "prune", "clear"])
def test_an_absent_cache_is_not_made(tmp_path, monkeypatch, capsys, action):
    monkeypatch.setenv("OPSTAGE_CACHE", str(tmp_path / "absent"))
    assert invoke(["cache", action]) == 0
    assert not (tmp_path / "absent").exists()
    monkeypatch.setenv("OPSTAGE_CACHE", "off")
    assert invoke(["cache", action]) == 0
    assert capsys.readouterr().out.endswith("The cache is turned off.\n")


@pytest.mark.parametrize("words", ["empty", "prune --limit lots", "clear --limit 1GB"])
def test_wrong_arguments_remove_nothing(cache, words):
    assert invoke(["cache", *words.split()]) == 2
    assert Cache(cache).read("model-1", int) == 1


def test_a_cache_that_cannot_be_cleared_says_so(monkeypatch, capsys):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write to any folder.
    assert invoke(["cache", "clear"]) == 1
    assert "read-only" in capsys.readouterr().err


def test_build_needs_an_output_when_nothing_can_be_cached(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPSTAGE_CACHE", "off")
    (source := tmp_path / "op.c").write_text("int f(void) { return 1; }")
    assert invoke(["build", str(source)]) == 1
    assert "--output" in capsys.readouterr().err
    assert invoke(["build", str(source), "-o", str(tmp_path / "libop.so")]) == 0
