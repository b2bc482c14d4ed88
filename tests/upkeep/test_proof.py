"""Repair, vacuum and compaction destroy only on proof, and no error of the machine's is one."""

import errno
import itertools
import json
import os
import sys
from functools import partial

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import expstore
from expstore.errors import DamageError, StorageError, TooLargeError
from expstore.schema.kinds import json_numbers
from expstore.storage.folders.folder import Folder
from expstore.storage.log import checkpoints, state
from expstore.storage.records import files
from expstore.storage.shards import jsonl
from expstore.storage.shards.parquet import row_groups
from expstore.storage.tables import episode_files
from expstore.upkeep import vacuuming
from tests.support.batches import assert_holds, run_python, steps
from tests.support.faults import Fault, memory_files, restore_memory
from tests.support.forgery import edit

ERRORS = {
    "memory": MemoryError,
    "disk": partial(OSError, errno.EIO),
    "bug": TypeError,
}
# Each parser of ours calls at least one of these from inside.
CALLS = {
    "storage": [(MemoryFileSystem, name) for name in ("cat_file", "ls", "pipe_file", "rm_file")],
    "parser": [
        (json, "loads"),
        (files, "checksum"),
        (files.File, "check_inside"),
        (msgspec, "convert"),
        (state, "_replay"),
        (pq.ParquetFile, "__init__"),
        (pq.ParquetFile, "read"),
        (pq, "ParquetReader"),
        (row_groups, "from_arrow"),
        (episode_files, "check_names"),
        (json_numbers, "_cast"),
        (jsonl.reading, "_inflate"),
    ],
}


@pytest.fixture
def with_every_kind_of_file(memory_place, monkeypatch):
    """A store that also has a shard which was replaced, for vacuum to remove."""
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    monkeypatch.setattr(vacuuming, "ORPHAN_SECONDS", 0)
    store = memory_place.open("a")
    for start in (0, 2):
        with store.writer(format="jsonl", compress=["obs"]) as writer:
            writer.write_episode(steps(2, start))
        if start == 0:
            store.compact()
    store.add_evals([{"episode_return": 1}], name="a")
    with store.run("r") as run:
        run.log({"loss": 1})
    return memory_place


def failing_in_turn(calls, error, work):
    """Yields what `work` raised, or None, with each of its calls to these functions failing once.

    The files in memory are put back before each turn.
    """

    def failing(function):
        return lambda *args, **kwargs: fault.call(lambda: function(*args, **kwargs), writes=False)

    files_before = memory_files()
    for at in itertools.count():
        restore_memory(files_before)
        fault = Fault(at, "before")
        fault.error = ERRORS[error]
        raised = None
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in CALLS[calls]:
                patch.setattr(owner, name, failing(getattr(owner, name)))
            try:
                work()
            except (MemoryError, OSError, TypeError) as failure:
                raised = failure
        if not fault.has_struck:
            assert raised is None
            assert at > 10
            return
        yield raised


def each_fault(*, quick):
    """The `quick` one stands for the others in the quick tier."""
    faults = [
        pytest.param(*fault, marks=() if fault == quick else pytest.mark.slow)
        for fault in itertools.product(CALLS, ERRORS)
    ]
    return pytest.mark.parametrize(("calls", "error"), faults)


@pytest.mark.slow
@each_fault(quick=("parser", "memory"))
@pytest.mark.parametrize("call", ["repair", "verify"])
def test_no_failure_is_taken_for_damage(with_every_kind_of_file, call, calls, error):
    place = with_every_kind_of_file
    before = memory_files()
    # This fails on the plan itself, where the second look would hide a mistake in the first.
    arguments = {"confirm": lambda plan: pytest.fail(str(plan))} if call == "repair" else {}

    def work():
        getattr(place.open("a"), call)(**arguments)

    for raised in failing_in_turn(calls, error, work):
        assert raised is not None
        assert not isinstance(raised, DamageError)
        assert memory_files() == before


@each_fault(quick=("parser", "bug"))
@pytest.mark.filterwarnings("ignore:.*checkpoint was not written")
def test_a_failing_vacuum_removes_nothing_that_is_needed(with_every_kind_of_file, calls, error):
    place = with_every_kind_of_file
    [replaced] = place.open().vacuum(0, dry_run=True).files
    needed = {path: file for path, file in memory_files().items() if not replaced.endswith(path)}
    assert len(needed) == len(memory_files()) - 1
    for raised in failing_in_turn(calls, error, lambda: place.open("a").vacuum(0)):
        assert not isinstance(raised, DamageError)
        assert needed.items() <= memory_files().items()


@pytest.mark.slow
@pytest.mark.parametrize(("calls", "error"), [("parser", "memory"), ("storage", "disk")])
@pytest.mark.filterwarnings("ignore:.*checkpoint was not written")
def test_a_failing_repair_gives_up_only_what_is_damaged(with_every_kind_of_file, calls, error):
    place = with_every_kind_of_file
    place.fs.pipe_file(place.open().files()[1], b"damaged")
    before = memory_files()
    repaired = 0
    for _ in failing_in_turn(calls, error, lambda: place.open("a").repair()):
        assert before.items() <= memory_files().items()
        if memory_files() != before:
            store = place.open("a")
            repaired += not store.repair()
            assert_holds(store.read(), steps(2))
            assert store.evals().collect().height == store.metrics().collect().height == 1
    assert repaired


@pytest.fixture
def one_episode(store):
    with store.writer() as writer:
        writer.write_episode(steps(3))
    return store


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (pa.ArrowMemoryError("realloc of size 4194304 failed"), TooLargeError),
        (OSError("ZSTD decompression failed: Allocation error : not enough memory"), TooLargeError),
        (OSError("Couldn't deserialize thrift: std::bad_alloc"), TooLargeError),
        (pa.ArrowException("Unknown error: Failed to launch worker thread"), TooLargeError),
        (pa.ArrowNotImplementedError("Support for codec 'zstd' not built"), StorageError),
        (pa.ArrowInvalid("something that a later version says"), StorageError),
    ],
)
def test_arrows_own_troubles_are_not_damage(one_episode, monkeypatch, error, expected):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(pq, "ParquetReader", fail)
    for call in (one_episode.repair, one_episode.read, one_episode.steps().collect):
        with pytest.raises(expected, match=r"steps/\w+\.parquet") as raised:
            call()
        assert not isinstance(raised.value, DamageError)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_repair_under_a_real_memory_limit_changes_nothing(store):
    with store.writer() as writer:
        writer.write({"obs": np.zeros((4096, 1024))})
    code = """
        import re, resource, sys, pyarrow, expstore
        # The default allocator has reserved its addresses already, and would not notice the limit.
        pyarrow.set_memory_pool(pyarrow.system_memory_pool())
        store = expstore.open(sys.argv[1], "a")
        store.verify()
        pyarrow.system_memory_pool().release_unused()
        used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**23, used + 2**23))
        try:
            store.repair()
        except MemoryError as error:
            print(error)
    """
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    assert "not enough memory to decode" in run_python(code, store.uri, env=environment).stdout
    assert expstore.open(store.uri).version == store.version


def test_one_bad_read_is_no_proof(one_episode, monkeypatch):
    read = Folder.read

    def garbled_once(folder, path, start, end):
        if not path.startswith("steps/"):
            return read(folder, path, start, end)
        monkeypatch.setattr(Folder, "read", read)
        return read(folder, path, start, end)[::-1]

    monkeypatch.setattr(Folder, "read", garbled_once)
    with pytest.raises(StorageError, match="has changed since it was examined"):
        one_episode.repair()
    assert_holds(expstore.open(one_episode.uri).read(), steps(3))


def test_a_lazy_scan_that_fails_for_an_unknown_reason_asks_the_checksum(one_episode, monkeypatch):
    def fail(*_, **__):
        raise pa.ArrowInvalid("something that a later version says")

    with open(*one_episode.files(), "r+b") as shard:
        shard.seek(4)
        shard.write(b"X")
    monkeypatch.setattr(pq, "ParquetReader", fail)
    with pytest.raises(DamageError, match="its checksum differs"):
        one_episode.steps().collect()


def test_compaction_drops_no_step_without_a_tombstone(memory_place):
    with memory_place.open("a").writer() as writer:
        for start in (0, 2):
            writer.write_episode(steps(2, start))
            writer.flush()
    edit(memory_place, "_log/000000000003.json", lambda entry: entry.update(episodes=[]))
    store = memory_place.open("a")
    with pytest.raises(DamageError, match="steps of episode 1 that its episodes table lacks"):
        store.compact()
    assert store.repair().rebuilt == [1]
    store.compact()
    assert_holds(store.read(), steps(4))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_vacuum_on_a_full_disk_says_how_much_to_free(one_episode, monkeypatch, code):
    def full(*_):
        raise OSError(code, os.strerror(code))

    [shard] = one_episode.files()
    one_episode.delete(pl.lit(True))
    one_episode.compact()
    advice = f"free 1 MiB outside the store .* then free {os.path.getsize(shard):,} bytes"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(StorageError, match=advice) as raised:
            one_episode.vacuum(0)
    assert raised.value.errno == code
    assert one_episode.vacuum(0).files == [shard]
