"""A ring's files after kills, and on file systems that lack some operations."""

import errno
import fcntl
import os
import time

import numpy as np
import pytest

import expstore
from expstore.dataset.reading import scratch
from expstore.errors import StorageError
from expstore.support import replacing
from tests.support.batches import assert_holds, steps


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def leave_partial_file(path, data=b"half a ring", age=0):
    """Leave what a kill inside `replacing` would: the partial file, with no lock on it."""
    with replacing.replacing(str(path)) as (file, _):
        pass
    with open(file.name, "wb") as again:
        again.write(data)
    os.utime(file.name, (time.time() - age,) * 2)
    return file.name


def test_mapping_a_datasets_ring_clears_up_too(store, tmp_path):
    store.ring(path=tmp_path / "ring")
    leftover = leave_partial_file(tmp_path / "ring")
    store.ring(path=tmp_path / "ring")
    assert not os.path.exists(leftover)


def test_a_file_that_is_being_written_or_is_not_ours_is_left_alone(tmp_path):
    path = tmp_path / "pool[1]"
    others = ["pool[1].partial", "pool[1].notes.partial", "pool1.0123abcd.partial"]
    for name in others:
        (tmp_path / name).write_text("mine")
        os.utime(tmp_path / name, (0, 0))
    with replacing.replacing(str(path)) as (file, _):
        file.write(b"half a ring")
        file.flush()
        os.utime(file.name, (0, 0))
        expstore.RingBuffer(9, path=path)
        assert os.path.exists(file.name)
    assert sorted(os.listdir(tmp_path)) == sorted([path.name, *others])


@pytest.mark.parametrize("doubt", ["another machine", "first release", "no locks", "empty"])
@pytest.mark.parametrize(("age", "stays"), [(3000, True), (4000, False)])
def test_where_a_lock_proves_nothing_a_leftover_goes_after_an_hour(
    tmp_path, monkeypatch, doubt, age, stays
):
    leftover = leave_partial_file(tmp_path / "pool", b"" if doubt == "empty" else b"half", age)
    if doubt == "another machine":
        monkeypatch.setattr(replacing, "_this_machine", lambda: "0123abcd")
    elif doubt == "first release":
        os.rename(leftover, leftover := tmp_path / "pool.0123abcd.partial")
    elif doubt == "no locks":
        monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    expstore.RingBuffer(9, path=tmp_path / "pool")
    assert os.path.exists(leftover) == stays


def test_a_ring_opens_beside_a_leftover_that_cannot_be_removed(tmp_path, monkeypatch):
    expstore.RingBuffer(9, path=tmp_path / "pool").add(steps(3))
    leave_partial_file(tmp_path / "pool")
    monkeypatch.setattr(os, "remove", failing(errno.EROFS))
    assert_holds(expstore.RingBuffer(9, path=tmp_path / "pool").all(), steps(3))


@pytest.mark.parametrize("number", [errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS])
def test_a_ring_works_on_a_file_system_with_only_the_basics(tmp_path, monkeypatch, number):
    def sync_files_only(descriptor):
        if os.path.isdir(descriptor):
            failing(number)()

    for name in ("posix_fallocate", "fstatvfs", "link"):
        monkeypatch.setattr(os, name, failing(number), raising=False)
    monkeypatch.setattr(fcntl, "flock", failing(number))
    monkeypatch.setattr(os, "fsync", sync_files_only)
    ring = expstore.RingBuffer(None, path=tmp_path / "pool")
    for start in range(0, 90_000, 30_000):
        ring.add(steps(30_000, start))
    ring.flush()
    assert_holds(expstore.RingBuffer(None, path=tmp_path / "pool").all(), steps(90_000))


def test_without_fallocate_a_full_disk_is_still_an_error_and_no_crash(monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    monkeypatch.setattr(os, "pwrite", failing(errno.ENOSPC))
    with pytest.raises(StorageError, match="No space left"):
        expstore.RingBuffer(9).add(steps(3))


def test_a_large_scratch_array_claims_its_space_before_it_is_mapped(monkeypatch):
    monkeypatch.setattr(scratch, "_IN_MEMORY_BYTES", 0)
    assert scratch.zeros((3, 2), np.dtype("f4")).tolist() == [[0, 0]] * 3
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.ENOSPC), raising=False)
    with pytest.raises(StorageError, match=r"No space left.*TMPDIR"):
        scratch.zeros((3, 2), np.dtype("f4"))


def test_on_macos_a_flush_reaches_the_drive_before_the_file_is_replaced(tmp_path, monkeypatch):
    ring = expstore.RingBuffer(9, path=tmp_path / "pool")
    ring.add(steps(3))
    old_size = (tmp_path / "pool").stat().st_size
    calls = []

    def full_sync(descriptor, command):
        is_replaced = (tmp_path / "pool").stat().st_size != old_size
        calls.append((command, os.path.isdir(descriptor), is_replaced))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    ring.flush()
    assert calls == [(51, False, False), (51, True, True)]


def test_a_failed_sync_is_an_error_and_keeps_the_old_file(tmp_path, monkeypatch):
    ring = expstore.RingBuffer(9, path=tmp_path / "pool")
    before = (tmp_path / "pool").read_bytes()
    ring.add(steps(3))
    monkeypatch.setattr(replacing, "sync_file", failing(errno.EIO))
    with pytest.raises(StorageError, match="Input/output error"):
        ring.flush()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    monkeypatch.undo()
