import pytest

from tests.support.replay import pictured


@pytest.fixture
def with_pictures(store):
    """A store of a hundred steps with pictures, in three shards."""
    with store.writer(max_rows=40) as writer:
        writer.write(pictured(100))
    return store
