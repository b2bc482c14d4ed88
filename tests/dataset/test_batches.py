"""`Dataset.batches` gives each transition once an epoch, in an order that can be resumed."""

import json
import os
import threading
from itertools import islice

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.storage.records.files import File
from tests.support.batches import assert_same, eventually, run_python, steps
from tests.support.reference import write
from tests.support.replay import traffic
from tests.support.tiers import slow


def write_traffic(store, count=120, max_rows=7, with_next_obs=True, format="parquet"):
    with store.writer(max_rows=max_rows, format=format) as writer:
        write(writer, traffic(0, count, with_next_obs=with_next_obs))
    return store


def joined(batches):
    """One batch, in the order of `read`."""
    whole = {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
    del whole["ring_index"]
    order = np.lexsort((whole["t"], whole["episode"]))
    return {name: values[order] for name, values in whole.items()}


def transitions_of(dataset):
    whole = dataset.read()
    has_next = whole.pop("has_next")
    return {name: values[has_next] for name, values in whole.items()}


def test_each_transition_comes_once_an_epoch_from_any_store(place, format):
    store = write_traffic(place.open("a"), 70, with_next_obs=False, format=format, max_rows=25)
    expected = transitions_of(store)
    full, rest = divmod(len(expected["t"]), 16)
    batches = list(store.batches(16, capacity=20, epochs=2))
    assert [len(batch["t"]) for batch in batches] == ([16] * full + [rest]) * 2
    for epoch in (batches[: full + 1], batches[full + 1 :]):
        assert_same(joined(epoch), expected)
    assert batches[0]["reward"].tolist() != batches[full + 1]["reward"].tolist()


@pytest.mark.parametrize("with_next_obs", [False, True])
@pytest.mark.parametrize("max_rows", [7, 1, 1000])
@pytest.mark.slow
def test_ranks_are_disjoint_and_complete(memory_place, with_next_obs, max_rows):
    store = write_traffic(
        memory_place.open("a"), 12 if max_rows == 1 else 24, max_rows, with_next_obs
    )
    for dataset in (store, store.where(pl.col("episode") % 3 > 0)):
        for capacity, world_size in [(1, 1), (2, 2), (9, 3), (100, 2), (5, len(dataset) + 1)]:
            ranks = [
                list(dataset.batches(4, capacity=capacity, rank=rank, world_size=world_size))
                for rank in range(world_size)
            ]
            assert_same(joined([b for rank in ranks for b in rank]), transitions_of(dataset))
            sizes = [sum(len(batch["t"]) for batch in rank) for rank in ranks]
            assert not with_next_obs or max(sizes) - min(sizes) <= 1


@pytest.mark.slow
def test_batches_mix_shards_and_depend_on_the_seed_alone(store):
    with store.writer(max_rows=500) as writer:
        writer.write(steps(10_000))
    first, same, other = (
        np.stack([batch["reward"] for batch in store.batches(100, capacity=1000, seed=seed)])
        for seed in (1, 1, 2)
    )
    assert (first == same).all()
    assert (first != other).mean() > 0.99
    assert min(len(set(batch // 500)) for batch in first) >= 12
    assert abs(np.corrcoef(first[:, :-1].ravel(), first[:, 1:].ravel())[0, 1]) < 0.1


def test_changing_a_batch_changes_no_other(store):
    batches = write_traffic(store).batches(4, capacity=200)
    start = batches.state_dict()
    first, second = next(batches), next(batches)
    expected = first["reward"].copy(), second["reward"].copy()
    first["reward"][...] = -1
    assert_same(second["reward"], expected[1])
    batches.load_state_dict(start)
    assert_same((next(batches)["reward"], next(batches)["reward"]), expected)


@pytest.mark.parametrize("capacity", [200, *slow(10)])
def test_a_state_resumes_after_any_batch(memory_place, capacity):
    store = write_traffic(memory_place.open("a"), 70, with_next_obs=False)
    options = {"capacity": capacity, "epochs": 2, "rank": 1, "world_size": 2}
    batches = store.batches(7, **options)
    states = [batches.state_dict()]
    expected = []
    for batch in batches:
        states.append(batches.state_dict())
        expected.append(batch)
    for done, state in enumerate(states):
        resumed = memory_place.open().batches(7, **options) if done % 2 else batches
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert_same(tuple(islice(resumed, 3)), tuple(expected[done : done + 3]))


def test_a_state_from_other_data_or_arguments_is_refused(store):
    state = write_traffic(store).batches(4, capacity=10).state_dict()
    with pytest.raises(ValueError, match="from capacity=10, not 12"):
        store.batches(4, capacity=12).load_state_dict(state)
    with pytest.raises(ValueError, match="what state_dict"):
        store.batches(4, capacity=10).load_state_dict({})
    version = store.version
    with pytest.raises(ValueError, match=f"version={version}"):
        write_traffic(store).batches(4, capacity=10).load_state_dict(state)
    expstore.open(store.uri, version=version).batches(4, capacity=10).load_state_dict(state)


def test_columns_dtypes_nesting_and_emptiness(store):
    assert list(store.batches(4, capacity=4, epochs=3)) == []
    with store.writer() as writer:
        writer.write({"obs": {"a": [1, 2, 3]}, "reward": [1, 2, 3]})
    (batch,) = store.batches(9, capacity=2, columns=["obs", "reward"], dtypes={"reward": "f4"})
    assert sorted(batch["obs"]["a"]) == [1, 2, 3]
    assert batch["reward"].dtype == np.float32
    for options, message in [
        ({"rank": 1}, "rank"),
        ({"columns": "x"}, "no column"),
        ({"seed": -1}, "seed"),
    ]:
        with pytest.raises(ValueError, match=message):
            store.batches(1, capacity=1, **options)


@pytest.mark.slow
def test_the_next_load_is_read_in_the_background_and_its_error_loses_nothing(store, monkeypatch):
    with store.writer(max_rows=4) as writer:
        writer.write(steps(80))
    expected = list(store.batches(8, capacity=40))
    eventually(lambda: all(thread.name != "expstore-batches" for thread in threading.enumerate()))
    failures = []
    read = File.read

    def fail_in_the_background(file, folder):
        is_ahead = any(thread.name == "expstore-batches" for thread in threading.enumerate())
        if is_ahead and not failures:
            failures.append(file)
            raise expstore.errors.UnreachableError("gone for now")
        return read(file, folder)

    monkeypatch.setattr(File, "read", fail_in_the_background)
    batches = store.batches(8, capacity=40)
    received = [next(batches)]
    eventually(lambda: failures)
    received.append(next(batches))
    with pytest.raises(ConnectionError, match="gone for now"):
        next(batches)
    assert_same((*received, *batches), tuple(expected))


def test_a_damaged_shard_never_reaches_a_batch(store):
    damaged = write_traffic(store).files()[5]
    with open(damaged, "r+b") as file:
        file.write(b"X")
    with pytest.raises(OSError, match=os.path.basename(damaged)):
        list(store.batches(4, capacity=10))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs /proc")
def test_ten_times_the_capacity_passes_under_a_memory_cap(store):
    """500 MB of rows pass through 50 MB of rings, and take under 400 MB with the mapped files."""
    rows = 50_000
    with store.writer(max_rows=250) as writer:
        writer.write({"obs": np.broadcast_to(np.uint8(7), (rows, 10_000)), "n": np.arange(rows)})
    code = """
        import re, sys, numpy as np, expstore
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        store = expstore.open(sys.argv[1])
        next(store.batches(1, capacity=1, columns="n"))  # This loads the libraries and kernels.
        before = peak()
        batches = store.batches(256, capacity=5000)
        seen = np.sort(np.concatenate([batch["n"].copy() for batch in batches]))
        print((seen == np.arange(49_999)).all(), peak() - before)
    """
    is_complete, growth = run_python(code, store.uri).stdout.split()
    assert is_complete == "True"
    assert int(growth) < 400e6
