"""Whatever a ring leaves out, or cannot draw, it says once. Any other warning fails a test."""

import numpy as np
import pytest

import expstore
from tests.support.batches import steps, warns_once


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


@pytest.mark.parametrize("wrap", [lambda ring: ring, expstore.Prioritized], ids=["ring", "per"])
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
