"""Reading priorities, and which one new rows get."""

import pickle

import numpy as np
import pytest

import expstore
from expstore.errors import ArgumentError, NotHeldError
from tests.support import released
from tests.support.batches import assert_same, steps
from tests.support.replay import assert_frequencies
from tests.support.tiers import slow


def prioritized(count, capacity=None, **options):
    ring = expstore.RingBuffer(capacity or count, seed=0)
    ring.add(steps(count))
    return ring, expstore.Prioritized(ring, **options)


@pytest.mark.parametrize("alpha", [0, 0.6, 2])
def test_priorities_are_read_as_they_were_given_in_any_shape(alpha):
    _, sampler = prioritized(6, alpha=alpha)
    given = np.array([0.1, 0, 3, 1e-200, 7.25, 1])
    sampler.update(range(5), given[:5])
    for rows in (np.array(4), np.array([[0, 1, 2], [3, 5, 0]]), np.zeros((0, 2), int)):
        assert_same(sampler.priorities(rows), given[rows, ...])
    sampler.priorities(range(6))[:] = 9
    assert_same(sampler.priorities(range(6)), given)


@pytest.mark.slow
def test_a_row_that_cannot_be_drawn_yet_has_its_priority():
    ring = expstore.RingBuffer(3, seed=0)
    ring.add({"obs": [0, 1, 2]})
    sampler = expstore.Prioritized(ring, new_rows="held")
    sampler.update([2], 50)
    assert set(sampler.sample(99)["obs"]) == {0, 1}
    ring.add({"obs": [3]})
    assert sampler.priorities([1, 2, 3]).tolist() == [1, 50, 50]


@pytest.mark.parametrize("new_rows", ["held", "ever"])
@pytest.mark.parametrize("capacity", [1, 5, 70, None, *slow(600)])
def test_new_rows_get_what_plain_python_gives_them_as_the_ring_turns(capacity, new_rows):
    ring = expstore.RingBuffer(capacity, seed=0)
    sampler = expstore.Prioritized(ring, alpha=0.5, new_rows=new_rows)
    random = np.random.default_rng(0)
    expected = {}
    highest_ever = 1
    stop = 0
    for turn in range(60):
        start = stop
        stop += random.integers(1, (capacity or 20) // 3 + 3)
        ring.add(steps(stop - start, start))
        expected = {row: value for row, value in expected.items() if row >= stop - len(ring)}
        highest_held = max(expected.values(), default=0) or 1
        for row in range(max(start, stop - len(ring)), stop):
            expected[row] = highest_held if new_rows == "held" else highest_ever
        assert sampler.priorities(list(expected)).tolist() == list(expected.values())

        # At times every priority falls, so that the highest that is held does too.
        rows = list(expected) if turn % 3 == 0 else random.choice(list(expected), 1).tolist()
        given = random.integers(4 + 200 // (turn + 1), size=len(rows)) / 8
        sampler.update(rows, given)
        expected |= dict(zip(rows, given.tolist(), strict=True))
        highest_ever = max(highest_ever, *given)
        if turn % 7 == 0:
            ring, sampler = pickle.loads(pickle.dumps((ring, sampler)))


def test_new_rows_are_drawn_by_the_highest_priority_that_is_still_held():
    ring, sampler = prioritized(3, alpha=2, new_rows="held")
    sampler.update([0, 1, 2], [100, 1, 3])
    ring.add(steps(1, 3))
    assert_frequencies(np.bincount(sampler.sample(5000)["ring_index"]), [0, 1, 9, 9])


@pytest.mark.parametrize("new_rows", ["held", "ever"])
def test_a_refused_or_ignored_update_changes_no_priority(new_rows):
    ring, sampler = prioritized(5, capacity=3, new_rows=new_rows)
    sampler.update([0, 3], [99, 2])
    for rows, given in [([4, 5], [50, 50]), ([4, 3], [50, -1])]:
        with pytest.raises(expstore.ExpstoreError):
            sampler.update(rows, given)
    ring.add(steps(1, 5))
    assert sampler.priorities([3, 4, 5]).tolist() == [2, 1, 2]


def test_the_last_of_a_repeated_index_is_the_priority_that_is_held():
    ring, sampler = prioritized(2, capacity=3, new_rows="held")
    sampler.update([1, 1], [50, 2])
    ring.add(steps(1, 2))
    assert sampler.priorities([0, 1, 2]).tolist() == [1, 2, 2]


def test_a_sampler_of_the_first_release_has_the_priorities_that_it_draws_by():
    data = (released.RELEASE / "pickles/local/prioritized.pickle").read_bytes()
    sampler = released.thaw_pickle(data, {})
    batch = sampler.sample(500, beta=1, columns="reward")
    weights = sampler.priorities(batch["ring_index"]) ** sampler._weighted.alpha
    assert len(set(weights)) > 1
    np.testing.assert_allclose(batch["importance_weight"], weights.min() / weights, rtol=1e-5)


def test_bad_requests_are_named():
    ring, sampler = prioritized(5, capacity=3)
    for index in (1, 5, -1):
        with pytest.raises(NotHeldError):
            sampler.priorities([3, index])
    with pytest.raises(ArgumentError, match="integers"):
        sampler.priorities([3.0])
    with pytest.raises(ArgumentError, match="'ever' or 'held'"):
        expstore.Prioritized(ring, new_rows="max")
