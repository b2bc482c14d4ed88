"""A ring with a path saves each row once, wherever its process is killed.

What a kill leaves is the files as they were at that moment, so these tests copy the files
in the middle of a run, and go on from the copy.
"""

import os
import shutil
import threading
from functools import partial

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import DamageError, StorageError
from expstore.replay.persistence import saves_file
from expstore.transfer import saver
from expstore.writer.options import WriterOptions
from expstore.writer.writer import Writer
from tests.support import released
from tests.support.batches import steps, warns_once


def add(ring, start, count):
    numbers = np.arange(start, start + count)
    ring.add(steps(count, start) | {"truncated": numbers % 5 == 4}, stream=numbers % 2)


def rewards_in(folder):
    store = expstore.open(folder / "store", "a")
    return sorted(store.read("reward")["reward"].tolist()) if len(store) else []


@pytest.fixture
def home(tmp_path):
    """A folder for a ring's file and its store."""
    expstore.open(tmp_path / "home/store", "x")
    return tmp_path / "home"


def after_a_kill(folder):
    """A copy of the folder, without the temporary files that other threads may be writing."""
    copy = folder.with_name(f"copy {len(os.listdir(folder.parent))}")
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".*", "*.partial"))


def open_pool(folder, capacity=100):
    return expstore.RingBuffer(capacity, path=folder / "pool")


@pytest.mark.slow
def test_each_row_is_saved_once_whenever_the_kill_comes(home, monkeypatch):
    ring = open_pool(home)
    kills = []
    # Each save takes several handovers and several commits, whose bounds do not coincide.
    monkeypatch.setattr(saver, "_SAVED_BYTES", 400)
    monkeypatch.setattr(WriterOptions, "checked", partial(WriterOptions.checked, max_rows=9))
    one_at_a_time = threading.Lock()

    def with_a_kill_after(step):
        def both(source, target, **options):
            with one_at_a_time:
                step(source, target, **options)
                if "/steps/" not in str(target) and "/episodes/" not in str(target):
                    kills.append(after_a_kill(home))

        return both

    add(ring, 0, 14)
    ring.flush()
    with monkeypatch.context() as patch:
        for name in ("replace", "link"):
            patch.setattr(os, name, with_a_kill_after(getattr(os, name)))
        add(ring, 14, 2)
        ring.save_latest(home / "store")
        add(ring, 16, 4)
        ring.flush()
        ring.save_latest(home / "store")

    assert {len(rewards_in(folder)) for folder in kills} == {0, 9, 16, 20}
    for folder in kills:
        reopened = open_pool(folder)
        before = len(rewards_in(folder))
        expected = list(range(max(len(reopened), before)))
        add(reopened, 100, 2)
        assert reopened.save_latest(folder / "store") == len(expected) - before + 2
        assert rewards_in(folder) == [*expected, 100, 101]


def kill_after_the_commit(ring, folder, monkeypatch, **options):
    kills = []
    flush = Writer.flush
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "flush", lambda w: (flush(w), kills.append(after_a_kill(folder))))
        ring.save_latest(folder / "store", **options)
    return kills[0]


def test_kill_after_kill_with_no_flush_between_loses_and_doubles_nothing(home, monkeypatch):
    ring = open_pool(home)
    folder = home
    add(ring, 0, 10)
    ring.flush()
    for life in range(1, 4):
        # These get the same indices in each life, and are different rows all the same.
        add(ring, 10 * life, 10)
        folder = kill_after_the_commit(ring, folder, monkeypatch)
        ring = open_pool(folder)
    add(ring, 40, 10)
    ring.flush()
    folder = after_a_kill(folder)
    assert open_pool(folder).save_latest(folder / "store") == 10
    assert rewards_in(folder) == list(range(50))


def test_gaps_loaded_rows_and_upkeep_do_not_upset_the_count(home, store, monkeypatch):
    with store.writer() as writer:
        writer.write(steps(4, 500))
    ring = open_pool(home, 12)
    add(ring, 0, 5)
    ring.save_latest(home / "store")
    add(ring, 5, 10)
    ring.load(store)
    add(ring, 15, 5)
    ring.flush()
    folder = kill_after_the_commit(ring, home, monkeypatch, allow_gaps=True)
    assert rewards_in(folder) == [*range(5), *range(12, 20)]

    tidied = expstore.open(folder / "store", "a")
    assert tidied.delete(pl.col("episode") == 0) == 1
    tidied.compact()
    assert open_pool(folder, 12).save_latest(tidied) == 0


def test_a_finished_save_counts_for_any_store_and_a_doubtful_one_for_its_own(home, monkeypatch):
    ring = open_pool(home)
    add(ring, 0, 10)
    ring.flush()
    in_doubt = kill_after_the_commit(ring, home, monkeypatch)
    finished = after_a_kill(home)
    assert open_pool(finished).save_latest(finished / "other") == 0

    # Another writer has the same episode ids in a new store at the same place.
    shutil.rmtree(in_doubt / "store")
    with expstore.open(in_doubt / "store", "x").writer() as writer:
        writer.write(steps(10, 10))
    assert open_pool(in_doubt).save_latest(in_doubt / "store") == 10


def test_a_flush_after_a_failed_save_knows_that_the_rows_may_have_landed(home, monkeypatch):
    def lose_the_answer(writer, flush=Writer.flush):
        flush(writer)
        raise StorageError("no answer")

    ring = open_pool(home)
    add(ring, 0, 10)
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "flush", lose_the_answer)
        with pytest.raises(StorageError, match="no answer"):
            ring.save_latest(home / "store")
    ring.flush()
    folder = after_a_kill(home)
    assert open_pool(folder).save_latest(folder / "store") == 0


def test_a_file_of_the_first_release_gets_the_same_care(home):
    released.copy_ring_file(released.RELEASE, "between-saves", home).rename(home / "pool")
    ring = open_pool(home, 40)
    assert ring.save_latest(home / "store") == 7
    folder = after_a_kill(home)
    assert open_pool(folder, 40).save_latest(folder / "store") == 0


def test_a_save_leaves_the_rings_file_alone_and_a_flush_removes_the_record(home):
    ring = open_pool(home)
    add(ring, 0, 10)
    ring.flush()
    flushed = (home / "pool").read_bytes()
    ring.save_latest(home / "store")
    assert (home / "pool").read_bytes() == flushed
    record = (home / "pool.saves").read_bytes()
    ring.flush()
    assert sorted(os.listdir(home)) == ["pool", "store"]

    # A record of another file says nothing about this one's rows.
    other = expstore.RingBuffer(100, path=home / "other")
    add(other, 10, 10)
    del other
    (home / "other.saves").write_bytes(record)
    assert expstore.RingBuffer(100, path=home / "other").save_latest(home / "store") == 10

    (home / "pool.saves").write_bytes(record.replace(b'"first": 10', b'"first": 11'))
    with pytest.raises(DamageError, match=r"pool\.saves is damaged"):
        open_pool(after_a_kill(home))


@pytest.mark.parametrize("obstacle", ["a full disk", "a file of the user's"])
def test_rows_are_saved_with_a_warning_if_the_record_cannot_be_written(home, monkeypatch, obstacle):
    def refuse(path):
        raise OSError(28, "No space left on device")

    ring = open_pool(home)
    add(ring, 0, 10)
    ring.flush()
    with monkeypatch.context() as patch:
        if obstacle == "a full disk":
            patch.setattr(saves_file, "replacing", refuse)
        else:
            (home / "pool.saves").write_text("mine")
        with warns_once(r"pool\.saves.*may save some of them again"):
            assert ring.save_latest(home / "store") == 10
    ring.flush()
    assert obstacle == "a full disk" or (home / "pool.saves").read_text() == "mine"
