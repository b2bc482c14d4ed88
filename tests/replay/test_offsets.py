"""Windows at `offsets` from the drawn row."""

import numpy as np
import pytest

import expstore
from expstore.errors import ArgumentError, NotFoundError, NotHeldError, SchemaError, TooLargeError
from tests.support.batches import assert_same, flat, steps
from tests.support.reference import (
    Fed,
    Reference,
    check_sample,
    fed,
    nested_traffic,
    samplers,
    turns,
)
from tests.support.replay import assert_frequencies, traffic
from tests.support.tiers import slow


def numbered(count, **more):
    ring = expstore.RingBuffer(count, seed=0)
    ring.add({"obs": range(count), "action": range(10, 10 + count), **more})
    return ring


def test_the_nearest_row_repeats_past_an_episodes_ends():
    ring = numbered(5, terminated=[False, False, True, False, False])
    batch = ring.take([0, 2, 3], offsets={"obs": [-1, 0], "action": range(3)})
    assert batch["obs"].tolist() == [[0, 0], [1, 2], [3, 3]]
    assert batch["action"].tolist() == [[10, 11, 12], [12, 12, 12], [13, 14, 14]]
    assert batch["offset_padding"]["obs"].tolist() == [[1, 0], [0, 0], [1, 0]]
    assert batch["offset_padding"]["action"].tolist() == [[0, 0, 0], [0, 1, 1], [0, 0, 1]]
    assert batch["next_obs"].tolist() == [1, 2, 4]


def test_a_window_of_next_obs_has_the_final_and_pads_a_missing_successor():
    ended = numbered(2, next_obs=[1, 7], truncated=[False, True])
    batch = ended.take(0, offsets={"obs": range(3), "next_obs": range(3)})
    assert batch["obs"].tolist() == [0, 1, 1]
    assert batch["next_obs"].tolist() == [1, 7, 7]
    assert batch["offset_padding"]["next_obs"].tolist() == [False, False, True]
    batch = numbered(2).take(0, offsets={"next_obs": range(3)})
    assert batch["next_obs"].tolist() == [1, 1, 1]
    assert batch["offset_padding"]["next_obs"].tolist() == [False, True, True]


def test_frames_are_stacked_on_both_sides_of_n_steps():
    ring = numbered(6, reward=np.ones(6))
    batch = ring.sample(99, n_step=3, offsets={"obs": [-1, 0], "next_obs": [-1, 0]})
    stacks = np.concatenate([batch["obs"], batch["next_obs"]], axis=1)
    expected = [[0, 0, 2, 3], [0, 1, 3, 4], [1, 2, 4, 5], [2, 3, 4, 5], [3, 4, 4, 5]]
    assert np.unique(stacks, axis=0).tolist() == expected


@samplers
@pytest.mark.parametrize("with_next_obs", [False, *slow(True)])
def test_windows_are_exact_at_every_turn(wrap, with_next_obs):
    ring = Fed(expstore.RingBuffer(8, seed=0))
    sampler = wrap(ring.ring)
    wide = {"obs": [3, -9, 0, 3], "reward": range(9, -9, -4), "terminated": [1], "next_obs": [1]}
    for reference in turns(ring, count=40, chunk=3, with_next_obs=with_next_obs):
        check_sample(sampler, reference, offsets=wide)
        without_next = {"columns": ["obs", "reward"], "n_step": 3, "gamma": 0.5}
        check_sample(sampler, reference, offsets={"obs": [-1, 1]}, **without_next)


@pytest.mark.parametrize("width", [1, 5, 130])
def test_batches_of_any_size_have_cells_of_any_width(width):
    random = np.random.default_rng(0)
    sizes = 1, 2, 3, 4, 8, 12, 17, 64, 700
    cells = {f"of{size}": random.integers(256, size=(500, size), dtype="u1") for size in sizes}
    ring = expstore.RingBuffer(400, seed=0)
    ring.add(steps(500) | {"cells": cells, "truncated": np.arange(500) == 199})
    reference = Reference(ring.all())
    offsets = dict.fromkeys(["cells", "next_obs"], range(-2, width - 2))
    for batch_size in (1, 19, 97, 113):
        reference.check(ring.sample(batch_size, offsets=offsets), offsets=offsets)


def test_take_reads_windows_around_every_row_in_any_shape():
    ring = fed(12, traffic(0, 30, with_next_obs=False))
    offsets = {"obs": [-1, 0], "next_obs": range(-2, 3)}
    whole = ring.ring.take(range(18, 30), offsets=offsets)
    assert ring.reference().check(whole, offsets=offsets) == list(range(12))
    for rows in (np.array(3), np.arange(12).reshape(2, 3, 2), np.zeros((2, 0), int)):
        expected = {name: values[rows, ...] for name, values in flat(whole).items()}
        assert_same(flat(ring.ring.take(18 + rows, offsets=offsets)), expected)
    for index in (17, 30):
        with pytest.raises(NotHeldError):
            ring.ring.take([index], offsets=offsets)


def test_the_columns_that_the_ring_adds_may_have_offsets():
    ring = expstore.RingBuffer(5)
    ring.add({"obs": range(7)}, stream=[0, 1, 0, 0, 1, 0, 1])
    batch = ring.take(3, offsets=dict.fromkeys(["ring_index", "t", "has_next"], range(-2, 2)))
    assert batch["ring_index"].tolist() == [2, 2, 3, 5]
    assert batch["t"].tolist() == [1, 1, 2, 3]
    assert batch["has_next"].tolist() == [True, True, True, False]


@samplers
@pytest.mark.parametrize(
    "offsets",
    [
        {"obs": [-2, 0], "next_obs": [-2, 0, 1]},
        {"obs/pair/1": [2], "obs": [-1, 0], "obs/pair": range(3), "next_obs/picture": [0, 1]},
        {"obs/word": [-1, 1], "obs/picture": [1, -3, 1]},
    ],
    ids=["whole", "longest name wins", "parts"],
)
def test_windows_keep_nesting_strings_and_pictures(wrap, offsets):
    ring = fed(10, nested_traffic(0, 35))
    sampler = wrap(ring.ring)
    check_sample(sampler, ring.reference(), offsets=offsets, n_step=2, gamma=0.5)
    batch = sampler.sample(2, offsets=offsets)
    assert list(batch["offset_padding"]) == list(offsets)
    assert isinstance(batch["obs"]["pair"], tuple)
    assert all(values.flags.c_contiguous for values in flat(batch).values())


def test_a_name_covers_no_column_that_merely_starts_with_it():
    batch = numbered(3, obs_noise=range(3)).take(1, offsets={"obs": [0, 1]})
    assert batch["obs_noise"].shape == ()


@samplers
def test_out_is_filled_and_other_batches_are_left_alone(wrap):
    ring = fed(10, nested_traffic(1, 25, with_strings=False))
    sampler = wrap(ring.ring)
    options = {"offsets": {"obs": [-1, 0], "obs/x": [1]}, "n_step": 2, "gamma": 0.5}
    kept = sampler.sample(30, **options)
    out = sampler.sample(30, **options)
    arrays = flat(out)
    before = out["ring_index"].copy()
    assert sampler.sample(30, out=out, **options) is out
    assert all(values is arrays[name] for name, values in flat(out).items())
    assert (out["ring_index"] != before).any()
    for batch in (out, kept):
        ring.reference().check(batch, **options)
    with pytest.raises(ArgumentError, match="out"):
        sampler.sample(30, out=out, **options | {"offsets": {"obs": [-1, 0, 1], "obs/x": [1]}})


def test_a_mixture_takes_each_window_from_its_own_ring():
    rings = [fed(10, traffic(seed, 25)).ring for seed in (0, 1)]
    mixture = expstore.Mixture([(rings[0], 1), (expstore.Prioritized(rings[1]), 3)])
    options = {
        "offsets": {"obs": [-1, 0], "goal": [0, 1]},
        "goals": {"goal": expstore.Goal(future=1, random=1)},
        "n_step": 2,
        "gamma": 0.5,
    }
    batch = flat(mixture.sample(200, **options))
    assert np.bincount(batch["source"]).tolist() == [50, 150]
    for source, ring in enumerate(rings):
        part = {name: values[batch["source"] == source] for name, values in batch.items()}
        Reference(ring.all()).check(part, **options)


@samplers
def test_rows_at_the_edges_are_as_likely_as_any(wrap):
    ring = fed(40, traffic(0, 100)).ring
    drawn = wrap(ring).sample(20_000, offsets={"action": range(-3, 9)})["ring_index"]
    assert_frequencies(np.bincount(drawn - 60, minlength=40), np.ones(40))


@pytest.mark.parametrize(
    "given", [(-1, 0), range(-1, 1), np.array([-1, 0], "i1"), [np.int64(-1), 0]]
)
def test_offsets_may_be_any_sequence_of_integers(given):
    assert numbered(3).take(1, offsets={"obs": given})["obs"].tolist() == [0, 1]


def test_a_list_of_offsets_may_be_changed_between_calls():
    ring = numbered(9)
    offsets = {"obs": [0]}
    ring.sample(20, offsets=offsets)
    offsets["obs"][0] = 1
    batch = ring.sample(20, offsets=offsets)
    assert (batch["obs"][:, 0] == batch["next_obs"]).all()


def test_the_farthest_offsets_give_the_ends_of_the_reach():
    assert numbered(4).take(1, offsets={"obs": [-(2**61), 2**61]})["obs"].tolist() == [0, 3]


@pytest.mark.parametrize("nothing", [None, {}])
def test_no_offsets_are_no_window(nothing):
    assert_same(numbered(4).sample(5, offsets=nothing, goals=nothing), numbered(4).sample(5))
    assert_same(numbered(4).take([1], offsets=nothing), numbered(4).take([1]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offsets": {"acton": [0]}}, NotFoundError, "no column 'acton'.*action"),
        ({"offsets": {"obs/x": [0]}}, NotFoundError, "no column 'obs/x'"),
        ({"offsets": {"obs": [0]}, "columns": "action"}, ArgumentError, "'obs'.*leaves out"),
        ({"offsets": {"obs": []}}, ArgumentError, "empty"),
        ({"offsets": {"obs": range(0, -3)}}, ArgumentError, "empty"),
        ({"offsets": [-1, 0]}, ArgumentError, "must be a dict"),
        ({"offsets": {0: [0]}}, ArgumentError, "names of columns"),
        *(
            ({"offsets": {"obs": given}}, ArgumentError, "whole steps")
            for given in (3, "01", [0.0], [True], {0, 1}, iter([0]), [[0]], np.ones(2), None)
        ),
        ({"offsets": {"obs": [2**63]}}, ArgumentError, "between"),
        ({"offsets": {"obs": range(10**14)}}, TooLargeError, "memory"),
        ({"offsets": {"obs": range(-(2**61), 2**61)}}, TooLargeError, "memory"),
        *(
            ({"offsets": {name: [0]}, "n_step": 2}, ArgumentError, f"'{name}'.*n_step")
            for name in ("reward", "terminated", "truncated")
        ),
        ({"offset": {"obs": [0]}}, ArgumentError, "no option 'offset'.*offsets"),
    ],
)
def test_bad_offsets_are_named(options, error, message):
    ring = expstore.RingBuffer(5)
    ring.add(steps(5))
    for sampler in (ring, expstore.Prioritized(ring), expstore.Mixture([(ring, 1)])):
        with pytest.raises(error, match=message):
            sampler.sample(2, **options)


def test_a_window_of_large_rows_that_memory_cannot_hold_is_refused():
    ring = expstore.RingBuffer(2)
    ring.add({"wide": np.zeros((2, 10**6))})
    with pytest.raises(TooLargeError, match="memory"):
        ring.sample(100, offsets={"wide": range(10**4)})
    with pytest.raises(TooLargeError, match="memory"):
        ring.take([0] * 100, offsets={"wide": range(10**4)})


def test_a_column_named_as_the_padding_has_to_be_left_out():
    ring = numbered(3, offset_padding=[7, 8, 9])
    with pytest.raises(SchemaError, match="adds a column 'offset_padding'"):
        ring.sample(1, offsets={"obs": [0]})
    batch = ring.sample(1, columns="obs", offsets={"obs": [0]})
    assert batch["offset_padding"]["obs"].tolist() == [[False]]


def test_an_empty_ring_says_that_it_is_empty():
    with pytest.raises(expstore.errors.UsageError, match="cannot sample"):
        expstore.RingBuffer(3).sample(1, offsets={"obs": [0]})
