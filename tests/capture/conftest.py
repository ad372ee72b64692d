import pytest

from canter._capture.cpu import executable


@pytest.fixture(autouse=True)
def _own_graphs(monkeypatch):
    """These tests break lowerings and look at the cache, so they share no code with others."""
    monkeypatch.setattr(executable, "RECENT", {})
