import pytest


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """MuJoCo writes a log into the working directory."""
    monkeypatch.chdir(tmp_path)
