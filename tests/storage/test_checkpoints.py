import polars as pl
import pytest
from polars.testing import assert_frame_equal

import expstore
from expstore.storage.log import checkpoints
from tests.support.batches import assert_holds, assert_same, steps

# The newest, the last of a checkpoint of the third level, one inside it, and the first with rows.
VERSIONS = (None, 26, 16, 2)


@pytest.fixture
def long_log(memory_place, monkeypatch):
    """Three levels of checkpoints, over episodes that span commits and tags that change type."""
    monkeypatch.setattr(checkpoints, "LENGTHS", (3, 9, 27))
    with memory_place.open("a").writer() as writer:
        for number in range(38):
            writer.write(steps(1, number, ends="truncated" if number % 7 == 6 else None))
            mixed = [True, 2, 3.5, "four"][min(number // 7, 3)]
            writer.write_episode(steps(1), tags={"mixed": mixed})
            writer.flush()
    return memory_place


def answers(store):
    return store.episodes().collect(), store.ring().all(), store.files()


def assert_same_answers(left, right):
    assert_frame_equal(left[0], right[0])
    assert_same(left[1], right[1])
    assert left[2] == right[2]


@pytest.mark.slow
def test_checkpoints_change_no_answer(long_log):
    with_checkpoints = [answers(long_log.open(version=version)) for version in VERSIONS]
    for path in long_log.paths("_checkpoints"):
        long_log.remove(path)
    for version, expected in zip(VERSIONS, with_checkpoints, strict=True):
        assert_same_answers(answers(long_log.open(version=version)), expected)
    assert set(with_checkpoints[0][0]["mixed"]) == {None, "true", "2", "3.5", "four"}


def test_a_folded_entry_is_not_read(long_log):
    for version in range(1, 36):
        long_log.write(f"_log/{version:012}.json", b"unreadable")
    assert_holds(long_log.open().where(pl.col("mixed").is_null()).read(), steps(38))


@pytest.mark.parametrize("part", ["checkpoint", "manifest", "episodes"])
@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_log(long_log, part):
    expected = answers(long_log.open())
    for path in long_log.paths("_checkpoints"):
        kind = (
            "checkpoint" if "-" in path else "episodes" if path.endswith("parquet") else "manifest"
        )
        if kind == part:
            long_log.write(path, long_log.read(path).replace(b"1", b"2"))
    with pytest.warns(expstore.ExpstoreWarning, match="reading the log instead"):
        assert_same_answers(answers(long_log.open()), expected)


@pytest.mark.slow
def test_a_reader_far_behind_catches_up(long_log):
    store = long_log.open(version=1)
    store.refresh()
    assert_same_answers(answers(store), answers(long_log.open()))


def test_a_checkpoint_that_fails_does_not_commit_its_entry_twice(local_place):
    store = local_place.open("a")
    local_place.write("_checkpoints", b"in the way")
    with store.writer() as writer:
        for number in range(29):
            writer.write(steps(1, number))
            writer.flush()
        writer.write(steps(1, 29))
        # The tests turn warnings into errors.
        with pytest.raises(expstore.ExpstoreWarning, match="commit 31 is safe"):
            writer.flush()
    assert_holds(store.read(), steps(30))
