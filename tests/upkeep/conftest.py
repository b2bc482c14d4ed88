import pytest

from expstore.upkeep import confirmation


@pytest.fixture(autouse=True)
def _no_pause_before_the_second_look(monkeypatch):
    monkeypatch.setattr(confirmation, "PAUSE_SECONDS", 0)
