"""Deleting, compacting, snapshots and vacuum, also beside other processes."""

import datetime
import os
import re
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import VacuumedError
from expstore.storage.log import checkpoints
from expstore.storage.records.files import File
from expstore.upkeep import compaction
from tests.support.batches import assert_holds, assert_same, run_python, steps
from tests.support.calls import before_the_next_commit, count_calls


def fill(store):
    """Two writers of either format take turns, with open episodes, a jump and a late column."""
    with store.writer(tags={"who": "a"}) as a, store.writer(format="jsonl", tags={"who": "b"}) as b:
        for turn in range(4):
            a.write(steps(3, 3 * turn, ends="terminated" if turn == 1 else None))
            b.write(
                steps(4, 100 * turn) | ({"late": np.ones((4, 2))} if turn == 2 else {}),
                stream=[0, 1, 0, 1],
            )
            a.flush()
            b.flush()
    return store


def answers(store):
    columns = list(steps(1))
    return {
        "read": store.read(fill={"late": -1}),
        "ring": store.ring(seed=0, columns=columns).sample(64),
        "newest": store.ring(7, columns=columns).all(),
        "selected": store.where(pl.col("who") == "b").ring(9, seed=0, columns=columns).sample(64),
        "tables": np.array(
            repr([store.steps(next_obs=True).collect().rows(), store.episodes().collect().rows()])
        ),
    }


@pytest.mark.slow
def test_upkeep_changes_no_answer_and_no_seeded_batch(place):
    store = fill(place.open("a"))
    expected = answers(store)
    done = store.compact()
    assert (done.shards_removed, done.shards_added) == (8, 1)
    assert [file.rpartition(".")[2] for file in store.files()] == ["parquet"]
    assert len(store.vacuum(0).files) == 8
    assert len(place.paths("steps")) == 1
    place.open().verify()
    assert_same(answers(place.open()), expected)
    version = store.version
    assert (store.compact().shards_removed, store.vacuum(0).files, store.version) == (
        0,
        [],
        version,
    )


def test_compaction_leaves_large_shards_alone_and_keeps_the_order_around_them(store):
    with store.writer() as writer:
        start = 0
        for rows in (1, 1, 8, 2, 2, 2, 2, 2, 2, 9, 1):
            writer.write(steps(rows, start))
            writer.flush()
            start += rows
    before = store.files()
    store.compact(max_rows=10)
    assert [pl.read_parquet(file, glob=False).height for file in store.files()] == [
        2,
        8,
        10,
        2,
        9,
        1,
    ]
    assert store.files()[1] == before[2]
    assert_holds(store.ring().all(), steps(32))


def test_a_tailing_ring_skips_what_compaction_rewrites(store, monkeypatch):
    with store.writer(max_rows=2) as writer:
        writer.write(steps(6))
        writer.flush()
        ring = store.ring()
        store.compact()
        [merged] = store.files()
        writer.write(steps(2, 6))
        writer.flush()
        reads = count_calls(monkeypatch, File, "read")
        assert ring.refresh() == 2
        assert reads
        assert not any(merged.endswith(file.path) for file, _ in reads)
        writer.write(steps(2, 8))
    store.compact()
    store.vacuum(0)
    assert ring.refresh() == 2
    assert_holds(ring.all(), steps(10))


@pytest.mark.parametrize("rival", ["compacts", "compacts and vacuums", "writes", "deletes"])
@pytest.mark.parametrize("moment", ["before the merge", "after the merge"])
@pytest.mark.slow
def test_a_compaction_is_checked_against_what_it_skipped(local_place, monkeypatch, rival, moment):
    store = fill(local_place.open("a"))
    other = local_place.open("a")
    merge = compaction._merge
    expected = []

    def interfere():
        if rival.startswith("compacts"):
            other.compact()
        if rival.endswith("vacuums"):
            other.vacuum(0)
        if rival == "writes":
            fill(other)
        if rival == "deletes":
            other.delete(pl.col("episode") == 0)
        expected.append(answers(other))

    def racing(*arguments):
        monkeypatch.setattr(compaction, "_merge", merge)
        if moment == "before the merge":
            interfere()
            return merge(*arguments)
        return (merge(*arguments), interfere())[0]

    monkeypatch.setattr(compaction, "_merge", racing)
    assert store.compact().shards_removed == (0 if rival.startswith("compacts") else 8)
    local_place.open().verify()
    assert_same(answers(local_place.open()), expected[0])


def test_compaction_writes_the_checkpoints_that_are_missing(local_place, monkeypatch):
    store = fill(local_place.open("a"))
    monkeypatch.setattr(checkpoints, "LENGTHS", (2, 8))
    store.compact()
    assert any(
        path.startswith("_checkpoints/000000000000-000000000007") for path in local_place.paths()
    )


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs /proc")
def test_compaction_takes_bounded_memory(store):
    with store.writer(max_rows=500) as writer:
        writer.write({"obs": np.broadcast_to(np.uint8(7), (30_000, 256, 256))})
    code = """
        import re, sys, expstore
        print(expstore.open(sys.argv[1], "a").compact().shards_added)
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    added, kibibytes = map(int, run_python(code, store.uri).stdout.split())
    assert added == 1
    assert kibibytes < 900 * 1024  # The rows are 1,875 MiB.


def test_delete_hides_episodes_at_once_and_frees_them_after_compact_and_vacuum(place):
    store = fill(place.open("a"))
    before = store.version
    assert store.delete(pl.col("who") == "b") == 2
    assert store.delete(pl.col("who") == "b") == 0
    assert store.version == before + 1
    assert_holds(store.read(), steps(12))
    assert len(place.open(version=before)) == 28
    store.compact(max_rows=1)
    store.vacuum(0)
    assert sum(pl.read_parquet(place.read(path)).height for path in place.paths("steps")) == 12
    assert_holds(place.open().ring().all(), steps(12))


def test_a_deleted_episode_stays_deleted_while_its_writer_goes_on(store):
    with store.writer() as writer:
        writer.write(steps(2, 50))
        writer.flush()
        store.delete(pl.col("outcome") == "unfinished")
        writer.write(steps(2, 52, ends="terminated"))
        writer.write(steps(3))
    store.verify()
    assert_holds(store.read(), steps(3))


@pytest.mark.slow
def test_vacuum_spares_snapshots_and_a_vacuumed_version_says_so(local_place):
    store = fill(local_place.open("a"))
    kept = store.snapshot("paper")
    expected = answers(store)
    fill(store)
    stale = local_place.open()
    store.compact()
    assert store.vacuum().files == store.vacuum(datetime.timedelta(minutes=1)).files == []
    assert len(store.vacuum(0).files) == 8
    for version in ("paper", kept):
        assert_same(answers(local_place.open(version=version)), expected)
    for read in (
        lambda: local_place.open(version=stale.version),
        lambda: stale.read("obs"),
        stale.steps().collect,
        stale.verify,
    ):
        with pytest.raises(VacuumedError, match=f"version {stale.version} of .* was vacuumed"):
            read()
    store.drop_snapshot("paper")
    assert len(store.vacuum(0).files) == 8
    with pytest.raises(VacuumedError):
        local_place.open(version=kept)


def test_a_version_that_has_just_been_vacuumed_cannot_be_named(local_place):
    store = fill(local_place.open("a"))
    other = local_place.open("a")
    other.compact()
    other.vacuum(0)
    with pytest.raises(VacuumedError):
        store.snapshot("too late")


def test_a_snapshot_made_during_a_vacuum_is_spared(local_place, monkeypatch):
    old = fill(local_place.open("a"))
    store = local_place.open("a")
    store.compact()
    before_the_next_commit(monkeypatch, lambda: old.snapshot("just in time"))
    assert store.vacuum(0).files == []
    local_place.open(version="just in time").verify()


def test_vacuum_removes_only_old_files_that_expstore_wrote(store, local_place):
    fill(store)
    ours = [f"steps/{'a' * 32}.parquet", f"episodes/{'b' * 32}.parquet", f"_log/.{'c' * 32}.tmp"]
    for path in [
        *ours,
        "steps/mine.parquet",
        "notes.txt",
        "_log/README",
        f"steps/sub/{'d' * 32}.parquet",
    ]:
        local_place.write(path, b"12345")
    for path in local_place.paths():
        os.utime(Path(store.uri, path), (0, time.time() - 8 * 86_400))
    local_place.write(f"steps/{'e' * 32}.parquet", b"a live writer is about to commit this")
    before = local_place.paths()

    planned = local_place.open().vacuum(0, dry_run=True)
    assert (planned.files, planned.bytes) == (sorted(f"{store.uri}/{path}" for path in ours), 15)
    assert local_place.paths() == before
    assert store.vacuum() == planned
    assert set(before) - set(local_place.paths()) == set(ours)


@pytest.mark.parametrize(
    ("call", "label"), [("compact", "compacting"), ("verify", "verifying"), ("repair", "examining")]
)
def test_progress_is_a_bar_or_a_function(local_place, memory_place, capsys, call, label):
    getattr(fill(local_place.open("a")), call)(progress=True)
    assert re.search(f"{label} .* 8", capsys.readouterr().err)
    store = fill(memory_place.open("a"))
    with pytest.raises(expstore.errors.ArgumentError, match="progress must be"):
        getattr(store, call)(progress="yes")
    shards = []
    getattr(store, call)(progress=shards.append)
    assert sum(shards) == 8


def test_the_log_lists_each_commit(store):
    with store.writer() as writer:
        writer.write(steps(3))
    store.snapshot("first")
    store.snapshot("second")
    assert store.log().select("version", "operation", "steps", "detail").rows() == [
        (0, "create", 0, ""),
        (1, "define", 0, "obs, action, reward"),
        (2, "append", 3, ""),
        (3, "snapshot", 0, "first = 2"),
        (4, "snapshot", 0, "second = 3"),
    ]
    assert store.log(2)["version"].to_list() == [3, 4]
    assert store.snapshots() == {"first": 2, "second": 3}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.snapshot("taken"), "already version 0"),
        (lambda store: store.snapshot("12"), "not a number"),
        (lambda store: store.drop_snapshot("nope"), r"no snapshot 'nope'; there are \['taken'\]"),
        (lambda store: store.vacuum(-1), "older_than"),
        (lambda store: store.vacuum("7d"), "older_than"),
        (lambda store: store.delete(1), "Polars expression"),
        (lambda store: expstore.open(store.uri).compact(), "read-only"),
        (lambda store: expstore.open(store.uri).vacuum(), "read-only"),
        (lambda store: expstore.open(store.uri).delete(pl.lit(True)), "read-only"),
    ],
)
def test_bad_upkeep_is_refused(store, call, message):
    store.snapshot("taken")
    with pytest.raises(expstore.ExpstoreError, match=message):
        call(store)
    assert expstore.open(store.uri).version == 1


def test_a_delete_spares_an_episode_that_stops_matching_before_it_commits(local_place, monkeypatch):
    def finish():
        writer.write(steps(1, 2, ends="terminated"))
        writer.flush()

    store = local_place.open("a")
    with local_place.open("a").writer() as writer:
        writer.write(steps(2))
        writer.write_episode(steps(1, 50))
        writer.flush()
        before_the_next_commit(monkeypatch, finish)
        assert store.delete(pl.col("outcome") == "unfinished") == 1
    assert_holds(store.read(), steps(3))


def test_a_compaction_whose_shards_go_while_it_plans_gives_way(local_place, monkeypatch):
    store = fill(local_place.open("a"))
    outdated = compaction._outdated
    store.delete(pl.col("episode") == 0)

    def late(*arguments):
        monkeypatch.setattr(compaction, "_outdated", outdated)
        other = local_place.open("a")
        other.compact()
        other.vacuum(0)
        return outdated(*arguments)

    monkeypatch.setattr(compaction, "_outdated", late)
    assert store.compact().shards_removed == 0
