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
