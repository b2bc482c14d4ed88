"""`Prioritized` and `Mixture` draw with the frequencies that they promise."""

import pickle

import numpy as np
import pytest

import expstore
from tests.support.batches import assert_holds, assert_same, steps, warns_once
from tests.support.replay import assert_frequencies


def ring_of(count, capacity=None, start=0, **extra):
    ring = expstore.RingBuffer(capacity, seed=0)
    ring.add(steps(count, start) | extra)
    return ring


def counts_of(indices, held):
    return np.bincount(indices - held[0], minlength=len(held))


@pytest.mark.parametrize(("count", "capacity"), [(1, 1), (9, 9), (64, None), (65, 65), (900, 600)])
@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_draws_and_weights_follow_the_formula(count, capacity, alpha):
    ring = ring_of(count, capacity)
    sampler = expstore.Prioritized(ring, alpha=alpha)
    held = ring.all()["ring_index"]
    priorities = np.random.default_rng(0).uniform(0.1, 5, len(held))
    sampler.update(held, priorities)
    batch = sampler.sample(max(20_000, 200 * len(held)), beta=0.7)
    assert_frequencies(counts_of(batch["ring_index"], held), priorities**alpha)
    weights = (len(held) * priorities**alpha / (priorities**alpha).sum()) ** -0.7
    expected = (weights / weights.max())[batch["ring_index"] - held[0]]
    np.testing.assert_allclose(batch["importance_weight"], expected, rtol=1e-6)
    assert (batch["reward"] == batch["ring_index"]).all()


@pytest.mark.parametrize("capacity", [100, None])
def test_new_rows_get_the_highest_priority_and_old_ones_keep_theirs(capacity):
    ring = ring_of(60, capacity)
    sampler = expstore.Prioritized(ring, alpha=1)
    sampler.update(np.arange(60), np.arange(60) % 7)
    ring.add(steps(70, 60))
    held = ring.all()["ring_index"]
    drawn = sampler.sample(100_000)["ring_index"]
    assert_frequencies(counts_of(drawn, held), np.where(held < 60, held % 7, 6))


def test_an_update_of_an_evicted_row_does_not_reach_the_row_in_its_slot():
    ring = ring_of(4, 4)
    sampler = expstore.Prioritized(ring, alpha=1)
    ring.add(steps(2, 4))
    sampler.update([0, 1, 2, 2], [1000, 1000, 9, 3])
    assert_frequencies(counts_of(sampler.sample(30_000)["ring_index"], [2, 3, 4, 5]), [3, 1, 1, 1])


def test_weights_far_apart_never_draw_a_row_of_priority_zero():
    sampler = expstore.Prioritized(ring_of(1000), alpha=1)
    sampler.update(np.arange(1000), 0)
    with pytest.raises(ValueError, match="priority above 0"):
        sampler.sample(1)
    sampler.update([3, 700], [1e-200, 1e200])
    assert set(sampler.sample(1000)["ring_index"]) == {700}
    sampler.update([700], [0])
    assert set(sampler.sample(1000)["ring_index"]) == {3}


@pytest.mark.parametrize("pad", [None, "start", "end"])
def test_a_window_has_the_priority_of_its_anchor(pad):
    sampler = expstore.Prioritized(ring_of(20, truncated=np.arange(20) % 10 == 9), alpha=1)
    priorities = np.arange(1.0, 21)
    sampler.update(np.arange(20), priorities)
    batch = sampler.sample_sequences(50_000, 4, pad=pad, beta=1)
    anchors = batch["ring_index"][:, -1 if pad == "start" else 0]
    is_valid = True if pad else np.arange(20) % 10 < 7
    assert_frequencies(np.bincount(anchors, minlength=20), priorities * is_valid)
    np.testing.assert_allclose(batch["importance_weight"], 1 / priorities[anchors], rtol=1e-6)
    assert_frequencies(np.bincount(sampler.sample(50_000)["ring_index"]), priorities)


@pytest.mark.parametrize(
    ("indices", "priorities", "message"),
    [
        ([0, 1], [5, float("nan")], "finite and not negative"),
        ([0, 1], [5, -1], "finite and not negative"),
        ([0, 1], [5, float("inf")], "finite and not negative"),
        ([0, 1], [5, 1e300], "at most"),
        ([0, 1], [5], "a priority for each"),
        ([0, 1], ["a", "b"], "a priority for each"),
        ([0, 4], [5, 5], "4 was never filled"),
        ([0, -1], [5, 5], "-1 was never filled"),
        ([0.0, 1.0], [5, 5], "integers"),
    ],
)
def test_a_bad_update_is_refused_whole(indices, priorities, message):
    sampler = expstore.Prioritized(ring_of(4), alpha=1)
    with pytest.raises(expstore.ExpstoreError, match=message):
        sampler.update(indices, priorities)
    assert (sampler.sample(100)["importance_weight"] == 1).all()


def test_priorities_pickle_with_their_ring():
    sampler = expstore.Prioritized(ring_of(50))
    sampler.update(np.arange(50), np.arange(50))
    assert_same(pickle.loads(pickle.dumps(sampler)).sample(20), sampler.sample(20))


def test_a_mixture_has_exact_shares_of_the_shared_columns():
    offline = ring_of(50, note=np.ones(50))
    online = ring_of(5, start=100)
    with warns_once("leaves out 'note'"):
        batch = expstore.Mixture([(offline, 0.5), (online, 0.5)]).sample(256, n_step=2)
    assert batch["source"].tolist() == [0] * 128 + [1] * 128
    assert set(batch) == {*online.sample(1, n_step=2), "source"}
    for source, ring in enumerate((offline, online)):
        rows = batch["source"] == source
        assert_holds(ring.take(batch["ring_index"][rows]), {"obs": batch["obs"][rows]})


@pytest.mark.parametrize("weights", [(1, 1, 1), (0.7, 0.29, 0.01), (3, 0, 2)])
def test_shares_that_are_no_whole_rows_are_exact_over_time(weights):
    rings = [ring_of(3) if weight else expstore.RingBuffer(3) for weight in weights]
    mixture = expstore.Mixture(zip(rings, weights, strict=True))
    exact = np.divide(weights, sum(weights))
    counts = np.array([np.bincount(mixture.sample(8)["source"], minlength=3) for _ in range(300)])
    assert (abs(counts - 8 * exact) < 1).all()
    assert counts.sum(0).tolist() == np.round(2400 * exact).tolist()


def test_a_mixture_keeps_importance_weights_and_takes_sequences():
    prioritized = expstore.Prioritized(ring_of(4), alpha=1)
    prioritized.update([0, 1, 2, 3], [0, 4, 0, 1])
    inner = expstore.Mixture([(ring_of(9), 1)])
    batch = expstore.Mixture([(prioritized, 1), (inner, 3)]).sample_sequences(4, 2, beta=1)
    assert batch["obs"].shape == (4, 2, 2)
    assert batch["source"].tolist() == [0, 1, 1, 1]
    assert batch["importance_weight"].tolist() == [0.25, 1, 1, 1]


def test_a_small_inner_mixture_keeps_its_shares():
    inner = expstore.Mixture([(ring_of(1), 1e308), (ring_of(1, start=1), 1e308)])
    mixture = expstore.Mixture([(inner, 1), (ring_of(1, start=2), 63)])
    drawn = np.concatenate([mixture.sample(32)["reward"] for _ in range(40)])
    assert np.bincount(drawn.astype(int)).tolist() == [10, 10, 1260]


def test_a_mixture_casts_nothing():
    mixture = expstore.Mixture([(ring_of(3), 1), (ring_of(3, reward=np.ones(3, "f4")), 1)])
    with pytest.raises(ValueError, match="'reward' differs"):
        mixture.sample(4)
    assert mixture.sample(4, columns="obs")["obs"].shape == (4, 2)


@pytest.mark.parametrize("weights", [[], [0, 0], [1, -1], [1, float("nan")], ["1"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        expstore.Mixture([(ring_of(1), weight) for weight in weights])
