import fsspec
import pytest


@pytest.fixture(autouse=True)
def _forget_stores_in_memory():
    """A listing in memory walks every file there is, so each import would slow the next."""
    yield
    fsspec.filesystem("memory").store.clear()
