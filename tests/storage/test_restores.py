"""Stores that were restored, copied in haste, or have lost an entry."""

import shutil
from pathlib import Path

import pytest

import expstore
from expstore.errors import DamageError, StorageError, StoreNotFoundError
from expstore.storage.log import checkpoints
from tests.support.batches import assert_holds, steps


def commit(writer, first, count=1):
    for number in range(first, first + count):
        writer.write(steps(1, number))
        writer.flush()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def swap(root, tmp_path):
    """Exchanges the store with its backup, which is taken by the first call."""

    def swap():
        backup, aside = tmp_path / "backup", tmp_path / "aside"
        if not backup.exists():
            shutil.copytree(root, backup)
        root.rename(aside)
        backup.rename(root)
        aside.rename(backup)

    return swap


@pytest.mark.parametrize("commits_since_the_restore", [0, 1, 5])
def test_a_writer_does_not_commit_to_a_restored_store(root, swap, commits_since_the_restore):
    writer = expstore.open(root, "a").writer()
    commit(writer, 0)
    swap()
    commit(writer, 1, 2)
    swap()
    for number in range(commits_since_the_restore):
        expstore.open(root, "a").snapshot(f"since {number}")
    entries = sorted(root.glob("_log/*"))
    with pytest.raises(StorageError, match="replaced by a backup"):
        commit(writer, 3)
    assert sorted(root.glob("_log/*")) == entries
    expstore.open(root).verify()

    # As the message says, the newer files can be put back. They lack what was just uploaded.
    swap()
    writer.close()
    assert_holds(expstore.open(root).read(), steps(4))


def test_a_reader_does_not_mix_two_histories(root, swap):
    expstore.open(root, "a")
    swap()
    with expstore.open(root, "a").writer() as writer:
        commit(writer, 0)
    reader = expstore.open(root)
    swap()
    with expstore.open(root, "a").writer() as writer:
        commit(writer, 100, 3)
    for _ in range(2):
        with pytest.raises(StorageError, match="replaced by a backup"):
            reader.refresh()


def test_a_run_is_not_published_over_its_backup(root, swap):
    run = expstore.open(root, "a").run("training")
    for turn in range(3):
        run.log({"loss": turn})
        run.flush()
        if turn == 0:
            swap()
    swap()
    run.log({"loss": 3})
    with pytest.raises(StorageError, match="replaced by a backup"):
        run.flush()
    expstore.open(root).verify()
    swap()
    run.close()
    assert expstore.open(root).metrics().collect()["value"].to_list() == [0, 1, 2, 3]


def test_a_store_that_is_gone_does_not_look_empty(root):
    store = expstore.open(root, "a")
    shutil.rmtree(root)
    with pytest.raises(StoreNotFoundError, match="no longer a store"):
        store.metrics()


def test_the_versions_before_a_gap_open(root):
    store = expstore.open(root, "a")
    with store.writer() as writer:
        commit(writer, 0, 2)
        store.snapshot("early")
        commit(writer, 2, 3)
    (root / "_log/000000000006.json").unlink()
    for version in (None, 6, 7):
        with pytest.raises(DamageError, match=r"6\.json is missing.*version=5"):
            expstore.open(root, version=version)
    assert_holds(expstore.open(root, version=5).read(), steps(3))
    with pytest.warns(expstore.ExpstoreWarning, match="what it did at version 5"):
        assert_holds(expstore.open(root, version="early").read(), steps(2))


def test_a_copy_whose_checkpoints_are_ahead_opens_at_its_log_and_can_grow(root, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4, 8))
    with expstore.open(root, "a").writer() as writer:
        commit(writer, 0, 6)
    for version in (6, 7):
        Path(root, f"_log/{version:012}.json").unlink()

    with pytest.warns(expstore.ExpstoreWarning, match="ends at version 5") as caught:
        store = expstore.open(root, "a")
    assert len(caught) == 1
    assert_holds(store.read(), steps(4))
    # With no new checkpoint in their way, the stray ones would be read in place of these commits.
    monkeypatch.setattr(checkpoints, "LENGTHS", ())
    with store.writer() as writer:
        commit(writer, 50, 3)
    assert expstore.open(root).read()["reward"].tolist() == [0, 1, 2, 3, 50, 51, 52]
