"""A dataset's ring: uniform batches, reading by position, and following a store."""

import os
import threading

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.storage.records.files import File
from tests.support.batches import assert_holds, assert_same, run_python, steps, warns_once
from tests.support.tiers import slow


def rows_of(batch, rows):
    return {name: values[rows] for name, values in batch.items()}


@pytest.fixture
def hundred(store):
    with store.writer(max_rows=40) as writer:
        writer.write(steps(3, ends="terminated"))
        writer.flush()
        writer.write(steps(97, 3, ends="truncated"))
    return store


@pytest.mark.parametrize("batch_size", [1, 63, 64, 65, 5000])
def test_the_kernel_agrees_with_numpy_indexing(store, batch_size):
    rng = np.random.default_rng(0)
    # A field of each size for which the kernel has its own way to copy.
    written = {
        f"bytes{n}": rng.integers(256, size=(200, n), dtype=np.uint8)
        for n in (1, 2, 4, 8, 15, 16, 24, 32, 33, 700)
    }
    written |= {"obs": rng.random((200, 3)), "next_obs": rng.random((200, 3))}
    written["next_obs"][:150] = written["obs"][1:151]
    with store.writer(max_rows=70) as writer:
        writer.write(written)
    batch = store.ring(seed=0).sample(batch_size)
    assert_holds(batch, rows_of(written, batch["ring_index"]))
    assert set(batch) == {*written, "terminated", "truncated", "episode", "t", "ring_index"}
    assert all(values.flags.c_contiguous and values.flags.writeable for values in batch.values())


@pytest.mark.parametrize("capacity", [None, 60])
def test_sampling_is_uniform_across_unequal_shards(hundred, capacity):
    ring = hundred.ring(capacity, seed=0)
    counts = np.bincount(ring.sample(200_000)["reward"].astype(int), minlength=100)
    held = counts[100 - len(ring) :]
    expected = 200_000 / len(ring)
    assert held.sum() == 200_000
    chi_square = ((held - expected) ** 2 / expected).sum()
    assert abs(chi_square - len(ring)) < 4 * np.sqrt(2 * len(ring))


def test_a_row_with_no_successor_is_never_a_transition(store):
    with store.writer() as writer:
        writer.write(
            {"obs": [0, 1, 2, 3, 4], "terminated": [0, 1, 0, 0, 0], "truncated": [0, 0, 0, 1, 0]}
        )
        writer.flush()
        ring = store.ring(seed=0)
        batch = ring.sample(3000)
        assert set(zip(batch["obs"], batch["next_obs"], strict=True)) == {(0, 1), (1, 1), (2, 3)}
        assert np.bincount(batch["obs"]).min() > 900
        assert set(ring.sample(500, columns="obs")["obs"]) == {0, 1, 2, 3, 4}
        writer.write({"obs": [5]})
    ring.refresh()
    batch = ring.sample(500)
    assert (4, 5) in set(zip(batch["obs"], batch["next_obs"], strict=True))


def test_sampling_with_nothing_to_draw_is_an_error(store):
    ring = store.ring()
    with pytest.raises(expstore.ExpstoreError, match="empty ring"):
        ring.sample(1)
    assert ring.all()["ring_index"].tolist() == []
    with store.writer() as writer:
        writer.write({"obs": [1]})
    assert ring.refresh() == 1
    with pytest.raises(ValueError, match="no step in the ring has a next_obs"):
        ring.sample(1)


def test_a_seed_fixes_the_batches(hundred):
    first, same, other = (hundred.ring(seed=seed) for seed in (1, 1, 2))
    batches = [first.sample(32) for _ in range(3)]
    for batch in batches:
        assert_same(same.sample(32), batch)
    draws = [batch["ring_index"].tolist() for batch in (*batches, other.sample(32))]
    assert len(set(map(tuple, draws))) == 4


def test_no_later_call_changes_a_batch_that_is_still_referenced(hundred):
    ring = hundred.ring(seed=0)
    kept = [ring.sample(5000)["obs"][10:20] for _ in range(8)]
    copies = [view.copy() for view in kept]
    addresses = {ring.sample(5000)["obs"].ctypes.data for _ in range(20)}
    assert_same(tuple(kept), tuple(copies))
    assert len(addresses) == 1


def test_out_is_filled_in_place(hundred):
    ring = hundred.ring(seed=0)
    twin = hundred.ring(seed=0)
    out = {name: np.zeros_like(values) for name, values in ring.sample(100).items()}
    twin.sample(100)
    assert ring.sample(100, out=out) is out
    assert_same(out, twin.sample(100))
    for wrong in (
        {"obs": out["obs"]},
        out | {"obs": out["obs"][:50]},
        out | {"t": np.zeros(100, "i4")},
    ):
        with pytest.raises(ValueError, match="out"):
            ring.sample(100, out=wrong)


def test_last_and_all_are_oldest_first(hundred):
    ring = hundred.ring(30)
    assert (len(ring), ring.capacity) == (30, 30)
    assert_holds(ring.all(), steps(30, 70))
    assert_holds(ring.last(5), steps(5, 95))
    assert_same(ring.last(1000), ring.all())
    assert_holds(ring.last(0), steps(0))


def test_a_capacity_skips_the_shards_it_would_evict(hundred):
    for file in hundred.files()[:2]:
        os.remove(file)
    assert_holds(hundred.ring(20).all(), steps(20, 80))


def test_columns_dtypes_and_strings(store):
    with store.writer() as writer:
        writer.write(steps(4) | {"note": ["a", "b", "a", ""], "wide": np.full(4, 0.1)})
    with warns_once("left out 'note'"):
        assert "note" not in store.ring().all()
    ring = store.ring(
        columns=["next_obs", "note", "wide"], dtypes={"wide": "float32", "obs": "float16"}
    )
    expected = {
        "next_obs": steps(4)["next_obs"].astype("f2"),
        "note": np.array(["a", "b", "a", ""]),
        "wide": np.full(4, 0.1, "f4"),
    }
    assert_holds(ring.all(), expected)
    assert set(ring.sample(2, columns="note")) == {"note", "episode", "t", "ring_index"}
    with pytest.raises(KeyError, match="no column 'reward'"):
        ring.sample(2, columns=["reward"])


@pytest.mark.parametrize("batch_size", [0, -1, 2.0, True, "3"])
def test_a_bad_batch_size_is_named(hundred, batch_size):
    ring = hundred.ring()
    # True equals 1 and 2.0 equals 2, so what these leave in a cache must not let those pass.
    ring.sample(1)
    ring.sample(2)
    with pytest.raises(ValueError, match="batch_size"):
        ring.sample(batch_size)


@pytest.mark.parametrize("capacity", [3, *slow(None, 1, 2, 7)])
@pytest.mark.parametrize("with_next_obs", [True, False])
def test_refresh_follows_interleaved_writes_through_eviction(memory_place, capacity, with_next_obs):
    rng = np.random.default_rng(capacity or 0)
    store = memory_place.open("a")
    ring = store.ring(capacity)
    counters = [0, 1000, 2000]
    total = 0
    with store.writer(max_rows=4) as writer:
        for _ in range(8):
            count = int(rng.integers(1, 6))
            for stream in rng.integers(3, size=count):
                row = steps(
                    1, counters[stream], ends=rng.choice(["", "", "", "terminated", "truncated"])
                )
                counters[stream] += rng.choice([1, 1, 1, 5])
                writer.write(
                    {k: v for k, v in row.items() if with_next_obs or k != "next_obs"},
                    stream=stream,
                )
            writer.flush()
            total += count
            assert ring.refresh() == min(count, capacity or count)
            assert ring.refresh() == 0

            held = ring.all()
            whole = store.read()
            assert len(ring) == min(total, capacity or total)
            assert (
                held["reward"].tolist() == store.steps().collect()["reward"].to_list()[-len(ring) :]
            )
            rows = [whole["reward"].tolist().index(reward) for reward in held["reward"]]
            assert_holds(held, rows_of(whole, rows))
            if held["has_next"].any():
                assert set(ring.sample(3000)["reward"]) == set(held["reward"][held["has_next"]])


def test_a_shards_end_costs_no_room_once_the_episode_goes_on(store, memory_place):
    whole = memory_place.open("a")
    for target, max_rows in ((store, 1), (whole, 1000)):
        with target.writer(max_rows=max_rows) as writer:
            writer.write(steps(50))
    assert store.ring().nbytes == whole.ring().nbytes


def test_refresh_adds_the_earlier_steps_of_an_episode_that_only_now_qualifies(store):
    ring = store.where(pl.col("episode_return") == pl.col("episode_return").max()).ring()
    with store.writer() as writer:
        writer.write(steps(3))
        writer.flush()
        assert ring.refresh() == 0
        writer.write(steps(2, 3, ends="terminated"))
        writer.flush()
        assert ring.refresh() == 5
        writer.write_episode(steps(1, 0, ends="terminated"))
        writer.write_episode(steps(1, 50, ends="terminated"))
    assert ring.refresh() == 1
    assert ring.all()["reward"].tolist() == [0, 1, 2, 3, 4, 50]


def test_a_refresh_that_fails_midway_adds_nothing_twice(store, monkeypatch):
    ring = store.ring()
    with store.writer(max_rows=5) as writer:
        writer.write(steps(20))
    third = store.files()[2]
    read = File.read

    def fail_on_third(file, folder):
        if third.endswith(file.path):
            raise expstore.errors.StorageError("gone for now")
        return read(file, folder)

    with monkeypatch.context() as patch:
        patch.setattr(File, "read", fail_on_third)
        with pytest.raises(OSError, match="gone for now"):
            ring.refresh()
    assert (len(ring), ring.refresh()) == (10, 10)
    assert_holds(ring.all(), steps(20))


@pytest.mark.slow
def test_one_thread_samples_while_another_refreshes(store):
    with store.writer(max_rows=7) as writer:
        writer.write(steps(10))
        writer.flush()
        ring = store.ring(16)

        def follow():
            for start in range(10, 150, 10):
                writer.write(steps(10, start))
                writer.flush()
                ring.refresh()

        follower = threading.Thread(target=follow)
        follower.start()
        while follower.is_alive():
            batch = ring.sample(4096)
            assert (batch["obs"][:, 0] == batch["reward"]).all()
            assert (batch["next_obs"][:, 0] == batch["reward"] + 1).all()
    assert_holds(ring.all(), steps(16, 134))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")
def test_the_ring_is_a_mapped_file_that_cannot_outlive_its_process(hundred, tmp_path, monkeypatch):
    def mapped():
        with open("/proc/self/maps") as maps:
            return [line for line in maps if str(tmp_path / "rings") in line]

    (tmp_path / "rings").mkdir()
    monkeypatch.setenv("EXPSTORE_RING_DIR", str(tmp_path / "rings"))
    ring = hundred.ring()
    assert mapped()
    assert all("(deleted)" in line for line in mapped())
    assert os.listdir(tmp_path / "rings") == []
    del ring
    assert not mapped()


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs /proc")
def test_writing_and_filling_take_bounded_memory(tmp_path):
    """1.25 GiB of pixels, in one write and one shard."""
    result = run_python(
        """
        import re, sys, threading, time, numpy as np, expstore
        from expstore.replay import ring
        def anonymous():
            with open("/proc/self/status") as status:
                return int(re.search(r"RssAnon:\\s*(\\d+)", status.read())[1]) // 1024
        peak = before = anonymous()
        def watch():
            global peak
            while True:
                peak = max(peak, anonymous())
                time.sleep(0.005)
        threading.Thread(target=watch, daemon=True).start()
        store = expstore.open(sys.argv[1], "a")
        with store.writer() as writer:
            writer.write({"obs": np.broadcast_to(np.uint8(7), (20_000, 256, 256))})
        print(len(store.ring()), peak - before)
        """,
        tmp_path / "store",
    )
    rows, mebibytes = map(int, result.stdout.split())
    assert rows == 20_000
    assert mebibytes < 700


def test_flags_may_be_converted_but_episode_and_t_may_not(hundred):
    batch = hundred.ring(dtypes={"terminated": "float32", "truncated": "uint8"}).all()
    assert_holds(batch, steps(100) | {"terminated": (np.arange(100) == 2).astype("f4")})
    with pytest.raises(ValueError, match="always int64"):
        hundred.ring(dtypes={"t": "float32"})


def test_a_learner_may_select_by_a_tag_before_any_actor_has_started(store):
    ring = store.where(pl.col("policy") == "a").ring()
    for policy in "ab":
        with store.writer(tags={"policy": policy}) as writer:
            writer.write(steps(3))
    assert ring.refresh() == 3
