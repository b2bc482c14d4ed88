"""Whatever a ring leaves out, or cannot draw, it says once. Any other warning fails a test."""

import pickle
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest

import expstore
from tests.support.batches import steps, warns_once
from tests.support.reference import samplers


def ring_of(batch, capacity=None):
    ring = expstore.RingBuffer(capacity, seed=0)
    ring.add(batch)
    return ring


@pytest.mark.parametrize("position", [0, 1])
def test_a_mixture_names_the_columns_that_only_some_parts_have(position):
    one = np.ones(3)
    parts = [ring_of({"state": {"x": one}, "pair": (one,)})]
    parts.insert(position, ring_of({"state": {"x": one, "y": one}, "pair": (one, one), "z": one}))
    mixture = expstore.Mixture([(part, 1) for part in parts])
    assert set(mixture.sample(2, columns="state/x")["state"]) == {"x"}
    with warns_once("leaves out 'pair/1', 'state/y', 'z',.*add_field"):
        batches = [mixture.sample(4), mixture.sample(4), mixture.sample_sequences(4, 2)]
    assert not any("z" in batch for batch in batches)


def test_an_inner_mixture_warns_once_though_it_has_no_row_in_most_batches():
    inner = expstore.Mixture([(ring_of(steps(3)), 1), (ring_of(steps(3) | {"z": [1, 2, 3]}), 1)])
    mixture = expstore.Mixture([(ring_of(steps(3)), 9), (inner, 1)])
    with warns_once("leaves out 'z'"):
        assert sum(mixture.sample(1)["source"][0] for _ in range(10)) == 1


def episodes(*lengths):
    ends = np.cumsum(lengths) - 1
    return steps(sum(lengths)) | {"terminated": np.isin(np.arange(sum(lengths)), ends)}


@samplers
@pytest.mark.parametrize(("copies", "share"), [(1, "75%"), (100, "7[2-8]%")])
def test_windows_that_miss_most_rows_warn_once(wrap, copies, share):
    sampler = wrap(ring_of(episodes(*[64, 63, 63, 63, 3] * copies)))
    sampler.sample_sequences(4, 63)
    sampler.sample_sequences(4, 64, pad="end")
    with warns_once(f"about {share} of the ring's .* never be drawn.* 64 consecutive.*pad='end'"):
        batches = [sampler.sample_sequences(size, 64) for size in (4, 4, 5)]
    assert all((batch["episode"] % 5 == 0).all() for batch in batches)


def test_rows_count_as_drawn_wherever_in_a_window_they_lie():
    ring = expstore.RingBuffer(None)
    ring.add({"n": np.arange(40)}, stream=np.arange(40) % 4)
    ring.add({"n": np.arange(40), "terminated": np.ones(40, bool)}, stream="short")
    assert ring.sample_sequences(4, 10)["t"].tolist() == [list(range(10))] * 4


def test_a_ring_whose_episodes_get_shorter_warns_then():
    ring = ring_of(episodes(50, 50), 100)
    ring.sample_sequences(4, 10)
    ring.add(episodes(*[5] * 12))
    with warns_once("about 60% of the ring's 100 steps"):
        ring.sample_sequences(4, 10)


def write_episode(store, *cameras, **more):
    with store.writer() as writer:
        obs = {name: np.ones((3, 2)) for name in ("x", *cameras)}
        writer.write_episode({"obs": obs, "reward": [1, 2, 3], "terminated": [0, 0, 1], **more})


@pytest.mark.parametrize("reader", ["ring", "ring at a path", "batches", "load"])
def test_a_camera_that_only_later_episodes_have_is_named(store, tmp_path, reader):
    def load(**options):
        ring = expstore.RingBuffer(9)
        ring.load(store, **options)
        return ring.all()

    read = {
        "ring": lambda **options: store.ring(**options).all(),
        "ring at a path": lambda **options: store.ring(path=tmp_path / "ring", **options).all(),
        "batches": lambda **options: list(store.batches(6, capacity=2, epochs=2, **options))[1],
        "load": load,
    }[reader]
    write_episode(store)
    write_episode(store, "camera")
    for _ in range(2):
        with warns_once("left out 'obs/camera'.*fill="):
            assert set(read()["obs"]) == {"x"}
    assert read(fill={"obs/camera": 0})["obs"]["camera"].sum() == 6


@pytest.mark.parametrize(
    ("columns", "named"), [(None, "'obs/camera', 'z'"), ("obs", "'obs/camera'"), ("reward", None)]
)
def test_a_refresh_names_the_new_columns_that_the_ring_would_have_taken(store, columns, named):
    write_episode(store)
    ring = store.ring(columns=columns)
    with warns_once(f"left out {named}, which only newer.*fill=") if named else nullcontext():
        for _ in range(2):
            write_episode(store, "camera", z=[1, 2, 3])
            assert ring.refresh() == 3
            ring = pickle.loads(pickle.dumps(ring))


def test_a_refresh_is_silent_about_what_was_left_out_on_purpose_or_is_not_selected(store):
    write_episode(store, "camera")
    chosen = store.ring(columns="obs/x")
    first = store.where(pl.col("episode_return") == 6).ring()
    write_episode(store, "camera", z=[1, 2, 3], reward=[0, 0, 0])
    write_episode(store, "camera")
    assert (chosen.refresh(), first.refresh()) == (6, 3)


def test_loading_into_a_ring_with_rows_names_the_columns_that_it_lacks(store):
    write_episode(store, "camera")
    ring = ring_of({"obs": {"x": np.ones((1, 2))}, "reward": [0.0]})
    with warns_once("left out 'obs/camera'.*add_field"):
        assert ring.load(store) == 3
    ring.add_field("obs/camera", 2, "float64")
    assert ring.load(store) == 3


def test_a_column_named_done_is_said_to_end_no_episode():
    ring = expstore.RingBuffer(9)
    with warns_once("'done' is kept as an ordinary column"):
        for _ in range(3):
            ring.add_step({"reward": 1.0, "done": True})
    assert ring.all()["t"].tolist() == [0, 1, 2]
