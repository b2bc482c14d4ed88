"""Rings that threads share or that have a file, and what a damaged file or a full disk does."""

import os
import pickle
import resource
import signal
import threading

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import DamageError
from expstore.schema.nesting import map_leaves
from expstore.storage.records.files import File
from tests.support.batches import assert_holds, assert_same, steps
from tests.support.calls import count_calls
from tests.support.replay import pictured


@pytest.mark.slow
def test_no_row_is_torn_while_another_thread_adds():
    ring = expstore.RingBuffer(16)
    ring.add(pictured(4))
    prioritized = expstore.Prioritized(ring)

    def add():
        for start in range(4, 1600, 4):
            ring.add(pictured(3, start))
            ring.add_step(map_leaves(lambda values: values[0], pictured(1, start + 3)))

    adder = threading.Thread(target=add)
    adder.start()
    seen = set()
    while adder.is_alive():
        for batch in (ring.sample(64), prioritized.sample_sequences(8, 3)):
            number = batch["ring_index"]
            assert (batch["reward"] == number).all()
            assert (batch["obs"]["picture"] == number[..., None, None]).all()
            assert (batch["next_obs"]["picture"] == number[..., None, None] + 1).all()
            prioritized.update(number, 2.0)
            seen.add(number.max())
    assert len(seen) > 5
    assert_holds(ring.all(), pictured(16, 1584))


def test_a_pickled_ring_goes_on_following_its_selection(with_pictures):
    ring = with_pictures.where(pl.col("episode_length") > 5).ring(
        columns=lambda name: "obs" in name
    )
    with with_pictures.writer() as writer:
        writer.write_episode(pictured(3, 100))
        writer.write_episode(pictured(6, 200))
    copy = pickle.loads(pickle.dumps(ring))
    assert (copy.refresh(), copy.refresh(), ring.refresh()) == (6, 0, 6)
    assert_same(copy.all(), ring.all())


def test_a_path_is_reopened_without_reading_a_shard(store, tmp_path, monkeypatch):
    path = tmp_path / "rings" / "a ring"
    with store.writer(max_rows=40) as writer:
        writer.write(pictured(100))
        writer.flush()
        built = store.ring(70, path=path, seed=0)
        reads = count_calls(monkeypatch, File, "read")
        reopened = store.ring(70, path=str(path), seed=0)
        written = path.read_bytes()
        assert not any(file.path.startswith("steps") for file, _ in reads)
        assert_same(reopened.sample(50, n_step=2), built.sample(50, n_step=2))
        writer.write(pictured(20, 100))
    assert reopened.refresh() == 20
    assert_holds(reopened.all(), pictured(70, 50))
    assert reopened.sample_sequences(1, 70)["t"][0, 0] == 50
    assert_holds(built.all(), pictured(70, 30))
    assert path.read_bytes() == written
    assert os.listdir(path.parent) == ["a ring"]


@pytest.mark.parametrize(
    "options", [{"capacity": 5}, {"columns": "reward"}, {"dtypes": {"reward": "float32"}}, {}]
)
def test_a_stale_path_is_rebuilt_under_those_who_map_it(with_pictures, tmp_path, options):
    old = with_pictures.ring(path=tmp_path / "ring")
    if not options:
        with with_pictures.writer() as writer:
            writer.write(pictured(3))
    assert_same(
        with_pictures.ring(path=tmp_path / "ring", **options).all(),
        with_pictures.ring(**options).all(),
    )
    assert_holds(old.all(), pictured(100))


def test_an_empty_dataset_may_have_a_path(store, tmp_path):
    store.ring(path=tmp_path / "ring")
    ring = store.ring(path=tmp_path / "ring")
    with store.writer() as writer:
        writer.write(steps(3))
    assert ring.refresh() == 3


@pytest.mark.parametrize("damage", ["cut", "table", "description", "footer"])
def test_a_damaged_file_never_reaches_a_batch(with_pictures, tmp_path, damage):
    pool = expstore.RingBuffer(100, path=tmp_path / "pool")
    pool.load(with_pictures)
    pool.flush()
    with_pictures.ring(path=tmp_path / "cache")
    for name in ("pool", "cache"):
        data = bytearray((tmp_path / name).read_bytes())
        data[{"table": 2**16 + 9, "description": -30}.get(damage, -7)] ^= 1
        (tmp_path / name).write_bytes(data[:70_000] if damage == "cut" else data)
    assert_holds(with_pictures.ring(path=tmp_path / "cache").all(), pictured(100))
    with pytest.raises(DamageError, match="pool is damaged"):
        expstore.RingBuffer(100, path=tmp_path / "pool")


def test_a_path_that_holds_anything_else_is_refused_and_left_alone(with_pictures, tmp_path):
    (tmp_path / "notes").write_text("mine")
    expstore.RingBuffer(5, path=tmp_path / "pool").add(steps(2))
    with_pictures.ring(path=tmp_path / "cache")
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for make, name, found in [
        (with_pictures.ring, "notes", "not a ring"),
        (with_pictures.ring, "", "not a ring"),
        (with_pictures.ring, "pool", "a stand-alone ring"),
        (expstore.RingBuffer, "notes", "not a ring"),
        (expstore.RingBuffer, "cache", "a dataset's ring"),
        (expstore.RingBuffer, "pool", "a ring of capacity 5"),
    ]:
        with pytest.raises(ValueError, match=found):
            make(9, path=tmp_path / name)
    assert {path: path.read_bytes() for path in before} == before
    with pytest.raises(ValueError, match="local file"):
        with_pictures.ring(path="s3://bucket/ring")


def test_two_pools_on_one_path_do_not_overwrite_each_other(tmp_path, caplog):
    first = expstore.RingBuffer(9, path=tmp_path / "pool")
    first.add(steps(2))
    second = expstore.RingBuffer(9, path=tmp_path / "pool")
    first.add(steps(1))
    with pytest.raises(RuntimeError, match="taken over by another ring"):
        first.flush()
    del first
    assert "NOT written" in caplog.text
    second.add(steps(3, 2))
    os.remove(tmp_path / "pool")
    second.flush()
    assert_holds(expstore.RingBuffer(9, path=tmp_path / "pool").all(), steps(5))


def test_a_ring_is_not_changed_in_the_middle_of_a_call():
    ring = expstore.RingBuffer(3)
    ring.add(steps(3))
    with pytest.raises(RuntimeError, match="not change it"):
        ring.sample(1, columns=lambda name: ring.add(steps(len(ring))))


@pytest.fixture
def limit_files():
    """Past the limit the system refuses to grow a file, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.slow
@pytest.mark.parametrize("size", [500, 2000], ids=["rows", "pictures"])
def test_a_full_disk_is_an_error_that_leaves_the_ring_sound(store, limit_files, size):
    noise = np.random.default_rng(0).integers(256, size=(3000, 1, size), dtype="u1")
    with store.writer(max_rows=100) as writer:
        writer.write({"obs": noise[:100]})
        writer.flush()
        follower = store.ring(4000)
        pool = expstore.RingBuffer(None)
        writer.write({"obs": noise[100:]})
    pool.add_step({"obs": noise[0]})
    pool.add_step({"obs": noise[1]})

    limit_files(2**20)
    with pytest.raises(OSError, match="cannot make a ring file"):
        follower.refresh()
    with pytest.raises(OSError, match="cannot make a ring file"):
        list(map(pool.add_step, ({"obs": obs} for obs in noise[2:])))
    limit_files(None)

    assert_same(pool.all()["obs"], noise[: len(pool)])
    pool.add({"obs": noise[len(pool) :]})
    follower.refresh()
    for ring in (pool, follower):
        assert_same(ring.all()["obs"], noise)


def test_a_ring_too_large_for_the_disk_is_refused_before_it_is_filled():
    ring = expstore.RingBuffer(None)
    with pytest.raises(OSError, match="No space left"):
        ring.add({"obs": np.broadcast_to(np.uint8(0), (2**26, 2**24))})
    assert not len(ring)
