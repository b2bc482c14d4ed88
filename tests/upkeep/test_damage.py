"""Damaged files are named by `verify` and given up by `repair`."""

import itertools
import re
from contextlib import suppress

import polars as pl
import pytest

import expstore
from expstore.errors import DamageError
from expstore.storage.log import checkpoints
from expstore.upkeep import vacuuming
from tests.support.batches import assert_holds, assert_same, steps
from tests.support.forgery import APPEND, edit


def flip(place, path, at=0.5):
    data = bytearray(place.read(path))
    data[int(at * len(data))] ^= 1
    place.write(path, bytes(data))


HARM = {
    "flipped": flip,
    "cut": lambda place, path: place.write(path, place.read(path)[:-1]),
    "emptied": lambda place, path: place.write(path, b""),
    "grown": lambda place, path: place.write(path, place.read(path) + b"\n"),
    "missing": lambda place, path: place.remove(path),
}
# Each place and each format occurs. Shards this small are fetched whole, in either format.
anywhere_in_either_format = pytest.mark.parametrize(
    ("place", "format"),
    [("local", "parquet"), ("local", "jsonl"), ("memory", "jsonl"), ("s3", "parquet")],
    indirect=["place"],
)


def fill(place, **options):
    """Episodes of three steps in commits of four, so version 3 has parts of episodes 1 and 2."""
    store = place.open("a")
    batch = steps(12) | {"terminated": [False, False, True] * 4}
    with store.writer(tags={"tag": 1}, **options) as writer:
        for start in (0, 4, 8):
            writer.write({name: values[start : start + 4] for name, values in batch.items()})
            writer.flush()
    return store


def files_of(place, version, folder):
    return re.findall(rf'"({folder}/[^"]+)"', place.read(f"_log/{version:012}.json").decode())


@anywhere_in_either_format
def test_a_damaged_shard_is_named_and_never_reaches_a_batch(place, format):
    fill(place, format=format)
    following = place.open(version=2).ring()
    [path] = files_of(place, 3, "steps")
    sound = place.read(path)
    store = place.open("a")
    for harm in HARM.values():
        place.write(path, sound)
        harm(place, path)
        for read in (
            store.read,
            store.ring,
            store.verify,
            store.compact,
            following.refresh,
            lambda: store.episode(2),
        ):
            with pytest.raises(DamageError, match=path):
                read()
    assert_holds(following.all(), steps(4))
    assert_holds(store.episode(3), steps(3, 9))


@pytest.mark.slow
def test_every_single_bit_flip_in_a_shard_is_caught(memory_place, format):
    fill(memory_place, format=format)
    store = memory_place.open()
    [path] = files_of(memory_place, 2, "steps")
    sound = memory_place.read(path)
    for at in range(len(sound)):
        memory_place.write(path, sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        with pytest.raises(DamageError):
            store.episode(0)


def test_verify_names_every_damaged_file(local_place, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    store = fill(local_place)
    store.verify()
    [checkpoint] = [path for path in local_place.paths("_checkpoints") if "-" in path]
    paths = [*files_of(local_place, 2, "steps"), *files_of(local_place, 4, "episodes"), checkpoint]
    for path in paths:
        flip(local_place, path)
    local_place.write("_log/000000000001.json", b"{")
    with pytest.raises(DamageError) as raised:
        store.verify()
    assert all(path in str(raised.value) for path in [*paths, "000000000001.json"])


@anywhere_in_either_format
def test_repair_drops_the_episodes_of_a_damaged_shard_in_a_new_commit(place, format):
    store = fill(place, format=format)
    [path] = files_of(place, 3, "steps")
    flip(place, path)
    planned = place.open().repair(dry_run=True)
    assert (planned.episodes, planned.steps, planned.rebuilt) == ([1, 2], 6, [])
    assert [path in problem for problem in planned.damaged] == [True]
    assert store.repair(confirm=lambda repair: False) == planned
    assert place.open().version == 4

    assert store.repair() == planned
    store = place.open("a")
    store.verify()
    assert (store.version, store.log()["operation"][-1]) == (5, "repair")
    assert (
        store.read()["reward"].tolist()
        == store.ring().all()["reward"].tolist()
        == [0, 1, 2, 9, 10, 11]
    )
    assert not store.repair()
    store.compact()
    store.vacuum(0)
    store.verify()
    assert len(place.paths("steps")) == 1


def test_repair_rebuilds_lost_episode_rows_from_their_steps(local_place):
    columns = ["episode", "episode_length", "episode_return", "outcome"]
    expected = fill(local_place).episodes().select(columns).collect()
    [path] = files_of(local_place, 3, "episodes")
    flip(local_place, path)
    with pytest.raises(DamageError, match=path):
        local_place.open().episodes()
    assert local_place.open("a").repair().rebuilt == [1]
    store = local_place.open()
    store.verify()
    assert store.episodes().select(columns).collect().equals(expected)
    assert store.episodes().collect()["tag"].to_list() == [1] * 4
    assert_holds(store.read(), steps(12))


def test_repair_takes_lost_episode_rows_from_a_checkpoint(local_place, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    expected = fill(local_place).episodes().collect()
    local_place.remove(*files_of(local_place, 3, "episodes"))
    assert local_place.open("a").repair().rebuilt == []
    for path in local_place.paths("_checkpoints"):
        local_place.remove(path)
    assert local_place.open().episodes().collect().equals(expected)


@pytest.mark.parametrize("part", ["-", ".parquet"])
@pytest.mark.filterwarnings("ignore:.*reading the log instead")
def test_repair_writes_a_damaged_checkpoint_again(local_place, monkeypatch, part):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    fill(local_place)
    flip(local_place, next(path for path in local_place.paths("_checkpoints") if part in path))
    store = local_place.open("a")
    assert store.repair().episodes == []
    store.verify()
    assert sum("-" in path for path in local_place.paths("_checkpoints")) == 1
    assert store.where(pl.col("tag") == 1).info()["steps"] == 12


def test_a_lost_entry_is_an_error_and_not_a_shorter_log(place):
    fill(place)
    for version, harm, mode in itertools.product([0, 3], ["cut", "missing"], ["r", "a"]):
        path = f"_log/{version:012}.json"
        sound = place.read(path)
        place.remove(path) if harm == "missing" else place.write(path, sound[:50])
        with pytest.raises(DamageError, match=path):
            place.open(mode)
        place.write(path, sound)


def test_a_damaged_entry_stops_vacuum_and_repair(local_place, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    fill(local_place)
    local_place.write("_log/000000000002.json", b"{")
    store = local_place.open("a")
    assert len(store) == 12
    for call in (lambda: store.vacuum(0), store.repair):
        with pytest.raises(expstore.ExpstoreError, match="000000000002"):
            call()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow
def test_no_single_bit_flip_in_an_entry_changes_an_answer(memory_place, version):
    expected = fill(memory_place).read()
    path = f"_log/{version:012}.json"
    sound = memory_place.read(path)
    harmless = 0
    for at in range(len(sound)):
        memory_place.write(path, sound[:at] + bytes([sound[at] ^ 1 << at % 7]) + sound[at + 1 :])
        with suppress(DamageError):
            assert_same(memory_place.open().read(), expected)
            harmless += 1
    assert harmless <= len("sha256")


def test_vacuum_removes_nothing_when_the_log_and_a_checkpoint_disagree(local_place, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    monkeypatch.setattr(vacuuming, "ORPHAN_SECONDS", 0)
    fill(local_place)
    edit(local_place, APPEND, lambda entry: entry["steps"][0].update(path="steps/other.parquet"))
    with pytest.raises(DamageError, match="disagree"):
        local_place.open("a").vacuum(0)
    assert_holds(local_place.open().read(), steps(12))


@pytest.mark.filterwarnings("ignore:.*reading the log instead")
def test_a_snapshot_from_before_a_repair_raises_and_is_not_silently_shorter(
    local_place, monkeypatch
):
    store = fill(local_place)
    store.snapshot("before")
    local_place.remove(*files_of(local_place, 3, "episodes"))
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    local_place.open("a").repair()
    assert local_place.paths("_checkpoints")
    assert len(local_place.open()) == 12
    with pytest.raises(DamageError, match="is missing"):
        local_place.open(version="before").read()


def test_repair_after_a_whole_commit_is_lost_leaves_a_live_writer_no_gap(store, local_place):
    with store.writer() as writer:
        writer.write(steps(2, ends="terminated"))
        writer.write(steps(2, 50))
        writer.flush()
        writer.write(steps(4, 52), stream=[0, 0, 1, 1])
        writer.flush()
        for folder in ("steps", "episodes"):
            local_place.remove(*files_of(local_place, 3, folder))
        repair = local_place.open("a").repair()
        assert (repair.episodes, repair.steps) == ([1, 2], 6)
        writer.write(steps(2, 56), stream=[0, 1])
    local_place.open().verify()
    assert_holds(local_place.open().read(), steps(2))


def test_verify_checks_what_only_a_snapshot_needs(local_place):
    store = fill(local_place)
    store.snapshot("paper")
    store.compact()
    flip(local_place, *files_of(local_place, 2, "steps"))
    with pytest.raises(DamageError, match="drop the snapshot 'paper'"):
        store.verify()
    store.drop_snapshot("paper")
    store.verify()


def test_a_ring_with_a_capacity_notices_a_shard_that_the_log_hides(local_place):
    fill(local_place)
    edit(local_place, "_log/000000000004.json", lambda entry: entry["steps"][0].update(episodes=[]))
    with pytest.raises(DamageError, match="its shards hold 8"):
        local_place.open().ring(3)
