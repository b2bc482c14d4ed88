"""Windows that go on from one episode to the next of its stream."""

from collections import Counter

import numpy as np
import pytest

import expstore
from expstore.errors import ArgumentError, SchemaError, TooLargeError, UsageError
from tests.support.batches import flat, steps
from tests.support.reference import Fed, check_across, fed, nested_traffic, samplers, turns
from tests.support.replay import assert_frequencies, traffic
from tests.support.tiers import slow

every_pad = pytest.mark.parametrize("pad", [None, "start", "end"])


def across(sampler, batch_size, length, **options):
    return sampler.sample_sequences(batch_size, length, across_episodes=True, **options)


def test_a_window_goes_on_after_an_end_and_a_jump_in_its_own_stream():
    ring = expstore.RingBuffer(9, seed=0)
    ring.add({"obs": [0, 1], "next_obs": [1, 2], "terminated": [False, True]}, stream="a")
    ring.add({"obs": [50], "next_obs": [51]}, stream="b")
    ring.add({"obs": [10, 11, 20], "next_obs": [11, 12, 21]}, stream="a")
    batch = across(ring, 3, 5)
    assert batch["obs"].tolist() == [[0, 1, 10, 11, 20]] * 3
    assert batch["next_obs"].tolist() == [[1, 2, 11, 12, 21]] * 3
    assert batch["is_first"].tolist() == [[True, False, True, False, True]] * 3


def test_only_the_newest_row_is_left_out_for_lack_of_a_successor():
    ring = expstore.RingBuffer(9, seed=0)
    ring.add({"obs": [0, 1, 2, 3], "truncated": [False, True, False, False]})
    batch = across(ring, 9, 3)
    assert batch["next_obs"].tolist() == [[1, 1, 3]] * 9
    assert batch["has_next"].tolist() == [[True, False, True]] * 9
    assert across(ring, 1, 4, columns="obs")["obs"].tolist() == [[0, 1, 2, 3]]
    with pytest.raises(UsageError, match="cannot sample"):
        across(ring, 1, 4)


@samplers
@every_pad
@pytest.mark.parametrize(("length", "columns"), [(3, None), *slow((1, None), (5, ["obs"]))])
def test_windows_are_exact_at_every_turn(wrap, pad, length, columns):
    ring = Fed(expstore.RingBuffer(9, seed=0))
    # This sampler makes one kind of batch, so the rows that it hides must come back of themselves.
    sampler = wrap(ring.ring)
    kind = {"with_next_obs": False, "streams": 2, "end_rate": 0.4}
    for reference in turns(ring, count=45, chunk=3, **kind):
        check_across(sampler, reference, length, pad=pad, columns=columns)


@samplers
@pytest.mark.parametrize("length", [1, 4])
def test_a_datasets_windows_follow_its_episodes_as_they_grow(store, wrap, length):
    with store.writer() as writer:
        ring = None
        for number, stream in enumerate([0, 0, 1, 0, 2, 1, 0, 2, 2, 1]):
            writer.write({"obs": [number], "truncated": [number == 6]}, stream=stream)
            writer.flush()
            if ring is None:
                ring = Fed(store.ring(8, seed=0))
                sampler = wrap(ring.ring)
            ring.ring.refresh()
            ring.note_stored_rows()
            check_across(sampler, ring.reference(), length)


@samplers
def test_windows_keep_nesting_strings_and_pictures(wrap):
    ring = fed(10, nested_traffic(0, 35))
    check_across(wrap(ring.ring), ring.reference(), 4, pad="end")


@samplers
@every_pad
def test_every_window_is_equally_likely(wrap, pad):
    ring = fed(30, traffic(2, 70, with_next_obs=False, end_rate=0.3))
    reference = ring.reference()
    expected = reference.windows_across(5, pad)
    batch = across(wrap(ring.ring), 4000, 5, pad=pad)
    counts = Counter(reference.check_sequences(batch, has_is_first=True))
    assert_frequencies([counts[window] for window in expected], [1] * len(expected))


@pytest.mark.parametrize(("pad", "anchor"), [(None, 0), ("end", 0), ("start", -1)])
def test_windows_are_drawn_by_the_priority_of_their_anchor(pad, anchor):
    ring = fed(30, traffic(2, 30, end_rate=0.3))
    sampler = expstore.Prioritized(ring.ring, alpha=1)
    priorities = np.arange(30) % 4
    sampler.update(range(30), priorities)
    anchors = [window[anchor] for window in ring.reference().windows_across(4, pad)]
    batch = across(sampler, 10_000, 4, pad=pad, beta=1)
    drawn = batch["ring_index"][:, anchor]
    assert_frequencies(np.bincount(drawn, minlength=30), priorities * np.isin(range(30), anchors))
    np.testing.assert_allclose(batch["importance_weight"], 1 / priorities[drawn], rtol=1e-6)


def test_a_mixture_takes_each_window_from_its_own_ring():
    rings = [fed(10, traffic(seed, 25, end_rate=0.4)) for seed in (0, 1)]
    mixture = expstore.Mixture([(rings[0].ring, 1), (expstore.Prioritized(rings[1].ring), 1)])
    batch = flat(across(mixture, 400, 3, pad="end"))
    for source, ring in enumerate(rings):
        part = {name: values[batch["source"] == source] for name, values in batch.items()}
        reference = ring.reference()
        windows = reference.check_sequences(part, has_is_first=True)
        assert set(windows) == reference.windows_across(3, "end")


@pytest.mark.parametrize("columns", [None, "reward"])
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_a_stored_is_first_is_kept_and_added_to(columns, dtype):
    ring = expstore.RingBuffer(5, seed=0)
    stored = np.array([0, 0, 1, 0, 0], dtype)
    ring.add(steps(5) | {"is_first": stored, "truncated": np.arange(5) == 3})
    assert across(ring, 1, 5, columns=columns)["is_first"].tolist() == [[1, 0, 1, 0, 1]]
    assert (ring.all()["is_first"] == stored).all()


@pytest.mark.parametrize("stored", [["yes", "no"], [[1, 0], [0, 1]], {"part": [1, 0]}])
def test_a_stored_is_first_that_is_no_flag_has_to_be_left_out(stored):
    ring = expstore.RingBuffer(2, seed=0)
    ring.add(steps(2) | {"is_first": stored})
    with pytest.raises(SchemaError, match="adds a column 'is_first'"):
        across(ring, 1, 2)
    assert across(ring, 1, 2, columns="obs")["is_first"].tolist() == [[True, False]]


def test_without_the_option_a_window_stays_in_its_episode():
    ring = expstore.RingBuffer(4, seed=0)
    ring.add(steps(4) | {"truncated": [False, True] * 2})
    assert set(across(ring, 50, 2)["reward"][:, 0]) == {0, 1, 2}
    batch = ring.sample_sequences(50, 2, across_episodes=False)
    assert set(batch["reward"][:, 0]) == {0, 2}
    assert "is_first" not in batch


def test_bad_requests_are_named():
    ring = expstore.RingBuffer(4)
    ring.add(steps(4))
    with pytest.raises(ArgumentError, match="True or False"):
        ring.sample_sequences(1, 2, across_episodes="yes")
    with pytest.raises(ArgumentError, match="no option 'across_episodes'"):
        ring.sample(1, across_episodes=True)
    with pytest.raises(ArgumentError, match="no option 'offsets'"):
        across(ring, 1, 2, offsets={"obs": [0]})
    with pytest.raises(TooLargeError, match="memory"):
        across(ring, 1, 10**14, pad="end")
