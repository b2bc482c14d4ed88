import os
import sys
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

from expstore.storage.folders.local import LocalFolder
from tests.support.batches import assert_holds, eventually, steps, warns_once


def test_shards_rotate_at_exactly_max_rows_with_no_flush(store):
    with store.writer(max_rows=10) as writer:
        for start in range(0, 35, 7):
            writer.write(steps(7, start))
        eventually(lambda: len(store) == 30)
    assert [pq.read_metadata(file).num_rows for file in store.files()] == [10, 10, 10, 5]


@pytest.mark.slow
@pytest.mark.parametrize("batch_rows", [50, 20_000])
@pytest.mark.parametrize(("values", "rows"), [(2, 14_000), (256, 4000)])
def test_shards_rotate_at_about_max_bytes_once_encoded(store, format, batch_rows, values, rows):
    noise = np.random.default_rng(0).integers(values, size=(rows, 8, 8), dtype=np.uint8)
    with store.writer(format=format, max_bytes=50_000) as writer:
        for start in range(0, len(noise), batch_rows):
            writer.write({"obs": noise[start : start + batch_rows]})
    sizes = [os.path.getsize(file) for file in store.files()]
    assert len(sizes) > 2
    assert all(40_000 < size < 65_000 for size in sizes[:-1]), sizes


def test_an_idle_writer_rotates_at_max_seconds(local_place):
    with local_place.open("a").writer(max_seconds=0.05) as writer:
        writer.write(steps(7))
        eventually(lambda: len(local_place.open()) == 7)
        version = local_place.open().version
        threading.Event().wait(0.3)
    assert local_place.open().version == version


def test_each_observation_is_stored_once(store):
    written = steps(10, ends="terminated")
    written["next_obs"][1] = 99
    with store.writer(max_rows=6) as writer:
        for row in range(10):
            writer.write({name: values[row : row + 1] for name, values in written.items()})
    table = pq.read_table(store.files())
    assert "next_obs" not in table.column_names
    kept = {row: obs for row, obs in enumerate(table["final_obs"].to_pylist()) if obs}
    assert kept == {1: [99, 99], 5: [6, -6], 9: [10, -10]}


def test_a_shard_cut_from_a_bulk_write_has_its_last_next_obs(store):
    with store.writer(max_rows=3) as writer:
        writer.write(steps(6))
    finals = pq.read_table(store.files()[0])["final_obs"].to_pylist()
    assert finals == [None, None, [3, -3]]


@pytest.mark.slow
def test_frame_stacks_shrink_to_a_small_part_of_one_frame(store):
    frames = np.tile(
        np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8), (1004, 1, 1)
    )
    frames[np.arange(1004), np.arange(1004) % 84, np.arange(1004) // 84] = 0
    stacks = np.stack([frames[shift : shift + 1001] for shift in range(4)], axis=1)
    with store.writer() as writer:
        writer.write_episode({"obs": stacks, "reward": np.zeros(1000)})
    assert store.info()["bytes"] / 1000 < 100
    assert_holds(store.read(), {"obs": stacks[:-1], "next_obs": stacks[1:]})


@pytest.mark.parametrize(
    "late", [np.float32(1.5), np.ones(3, "i2"), np.ones((2, 2), "u1"), np.array("text")]
)
@pytest.mark.parametrize("max_bytes", [1, 2**26])
@pytest.mark.slow
def test_a_column_may_come_late_and_go_again(store, format, late, max_bytes):
    with store.writer(format=format, max_bytes=max_bytes) as writer:
        for row in range(5):
            writer.write(steps(1, row) | ({"late": np.array([late])} if row % 2 else {}))
    assert store.steps().collect()["late"].is_null().to_list() == [True, False, True, False, True]
    with warns_once("left out 'late'"):
        assert "late" not in store.read()
    with pytest.raises(ValueError, match="'late' has nulls"):
        store.read(["late"])
    blank = np.zeros_like(late)
    expected = np.array([blank, late, blank, late, blank])
    assert_holds(store.read(fill={"late": blank.flat[0].item()}), {"late": expected})
    assert_holds(store.ring(columns="late", fill={"late": blank}).all(), {"late": expected})


@pytest.mark.parametrize("streams", [0, "episodes"])
@pytest.mark.slow
def test_bulk_input_runs_no_python_per_row_or_episode(memory_place, format, streams):
    def lines_run(rows):
        batch = steps(rows) | {"terminated": np.arange(rows) % 2 == 1, "info/x": np.arange(rows)}
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        store = memory_place.open("a")
        threading.settrace(trace)
        sys.settrace(trace)
        try:
            with store.writer(format=format, tags={"a": 1}) as writer:
                writer.write(batch, stream=streams and np.arange(rows) // 3)
        finally:
            threading.settrace(None)
            sys.settrace(None)
        return count

    # Both shards are large enough to get an index. Each piece of rows takes some lines, but 20,000
    # more rows are 6,666 more streams and 10,000 more episodes.
    lines_run(10)
    assert lines_run(50_000) < lines_run(30_000) + 6000


@pytest.mark.slow
def test_writes_wait_when_the_background_is_behind(store, monkeypatch):
    gate = threading.Event()
    write = LocalFolder._write
    accepted = []
    monkeypatch.setattr(
        LocalFolder, "_write", lambda *arguments: gate.wait(60) and write(*arguments)
    )
    with store.writer(max_rows=5) as writer:

        def produce():
            for start in range(0, 100, 5):
                writer.write(steps(5, start))
                accepted.append(start)

        producer = threading.Thread(target=produce)
        producer.start()
        eventually(lambda: len(accepted) == 2)
        producer.join(0.3)
        assert len(accepted) == 2
        gate.set()
        producer.join()
    assert_holds(store.read(), steps(100))
