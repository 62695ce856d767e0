import pytest


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """A cache that has not been made yet."""
    folder = tmp_path_factory.mktemp("home") / "cache"
    monkeypatch.setenv("OPSTAGE_CACHE", str(folder))
    return folder


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """An empty TMPDIR."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder
