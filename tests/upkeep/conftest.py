import pytest

from expstore.upkeep import proof


@pytest.fixture(autouse=True)
def _no_pause_before_the_second_look(monkeypatch):
    monkeypatch.setattr(proof, "PAUSE_SECONDS", 0)
