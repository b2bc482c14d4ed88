"""`MixedBatches` takes a fixed share of each batch from each of several datasets."""

import json
import pickle
from itertools import islice

import numpy as np
import polars as pl
import pytest

import expstore
from expstore import MixedBatches
from expstore.errors import ArgumentError, SchemaError, UnreachableError, UsageError
from expstore.storage.records.files import File
from tests.support.batches import assert_same, flat, steps, warns_once
from tests.support.reference import GOALS, OFFSETS, Reference
from tests.support.tiers import slow

LENGTHS = 7, 12, 3


@pytest.fixture
def datasets(memory_place):
    """One episode each, whose rewards count from 0, 100 and 200."""
    store = memory_place.open("a")
    with store.writer() as writer:
        for number, length in enumerate(LENGTHS):
            writer.write_episode(steps(length, 100 * number), tags={"part": number})
    return [store.where(pl.col("part") == number) for number in range(len(LENGTHS))]


def parts_of(datasets, size=4, **options):
    options = {"capacity": 20, "epochs": None} | options
    return [dataset.batches(size, **options) for dataset in datasets]


def mix(datasets, weights, size=4, **options):
    return MixedBatches(zip(parts_of(datasets, size, **options), weights, strict=False))


def rewards_in(batches):
    return [reward for batch in batches for reward in batch["reward"].tolist()]


@pytest.mark.parametrize("weights", [(0.5, 0.3, 0.2), *slow([1, 2, 1], [30, 0, 1])])
def test_shares_are_exact_over_many_batches_and_parts_keep_their_order(datasets, weights):
    batches = list(islice(mix(datasets, weights), 16))
    counts = np.array([np.bincount(batch["source"], minlength=3) for batch in batches])
    assert (counts.sum(axis=1) == 4).all()
    due = np.outer(range(4, 68, 4), weights) / sum(weights)
    assert np.abs(counts.cumsum(axis=0) - due).max() < 1
    sources = np.concatenate([batch["source"] for batch in batches])
    for source, alone in enumerate(parts_of(datasets, size=1)):
        given = np.array(rewards_in(batches))[sources == source].tolist()
        assert given == rewards_in(islice(alone, len(given)))


def test_it_ends_when_a_part_cannot_give_its_share(datasets):
    mixed = mix(datasets, [1, 1], epochs=1)
    assert [len(batch["t"]) for batch in mixed] == [4, 4, 4]
    assert list(mixed) == []
    assert len(list(mix(datasets, [1, 1], epochs=2))) == 7
    assert len(list(mix(datasets, [0, 1, 0], epochs=1))) == 3


def test_windows_and_goals_come_from_each_rows_own_dataset(datasets):
    plan = {"n_step": 2, "gamma": 0.5, "offsets": OFFSETS, "goals": GOALS}
    batch = flat(next(mix(datasets, [1, 2, 1], size=24, **plan)))
    for source, dataset in enumerate(datasets):
        part = {name: values[batch["source"] == source] for name, values in batch.items()}
        Reference(dataset.read()).check(part, **plan)


@pytest.mark.parametrize("options", [{}, *slow({"capacity": 4, "goals": GOALS}, {"epochs": 2})])
def test_a_state_resumes_after_any_batch(datasets, options):
    weights = 0.6, 0.3, 0.1
    mixed = mix(datasets, weights, **options)
    states = [mixed.state_dict()]
    expected = []
    for batch in islice(mixed, 8):
        states.append(mixed.state_dict())
        expected.append(batch)
    for done, state in enumerate(states[:-2]):
        resumed = mix(datasets, weights, **options) if done % 2 else mixed
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert_same(tuple(islice(resumed, 2)), tuple(expected[done : done + 2]))


def test_the_weights_may_change_on_resuming(datasets):
    first = mix(datasets, [1, 2])
    before = rewards_in([next(first)])
    resumed = mix(datasets, [0, 1])
    resumed.load_state_dict(first.state_dict())
    rewards = [reward for reward in before + rewards_in(islice(resumed, 3)) if reward >= 100]
    assert sorted(rewards[:12]) == list(range(100, 112))


def test_a_refused_state_changes_nothing(datasets):
    other = mix([datasets[0], datasets[2]], [1, 1])
    next(other)
    mixed = mix(datasets, [1, 1])
    before = mixed.state_dict()
    for state in (other.state_dict(), mix(datasets, [1, 1, 1]).state_dict(), {}, None):
        with pytest.raises(ArgumentError, match="state"):
            mixed.load_state_dict(state)
        assert mixed.state_dict() == before


def test_an_error_in_one_part_loses_no_row_of_another(datasets, monkeypatch):
    expected = tuple(islice(mix(datasets, [1, 2]), 2))
    parts = parts_of(datasets[:2])
    # With its only load in memory, the first part gives its share before the second fails.
    start = parts[0].state_dict()
    next(parts[0])
    parts[0].load_state_dict(start)
    mixed = MixedBatches(zip(parts, [1, 2], strict=True))

    def fail(file, folder):
        raise UnreachableError("gone for now")

    with monkeypatch.context() as patch:
        patch.setattr(File, "read", fail)
        with pytest.raises(UnreachableError):
            next(mixed)
    assert_same(tuple(islice(mixed, 2)), expected)


def test_batches_have_the_columns_that_all_parts_share_even_one_with_no_row(datasets):
    wide, narrow = (parts_of(datasets, columns=names)[0] for names in (["obs", "reward"], "reward"))
    with warns_once("'obs'"):
        batches = list(islice(MixedBatches([(wide, 99), (narrow, 1)]), 2))
    assert all(
        set(batch) == {"episode", "t", "ring_index", "reward", "source"} for batch in batches
    )


def test_parts_that_do_not_fit_together_are_named(datasets):
    plain = datasets[0].batches(4, capacity=9, offsets={"obs": [0]})
    for options in (
        {"offsets": {"obs": [0, 1]}},
        {"offsets": {"obs": [0]}, "dtypes": {"obs": "f8"}},
    ):
        other = datasets[1].batches(4, capacity=9, **options)
        with pytest.raises(SchemaError, match="obs'"):
            next(MixedBatches([(plain, 1), (other, 1)]))


def test_bad_parts_are_named(datasets):
    first, second, _ = parts_of(datasets)
    for parts, message in [
        ([], "expected a list"),
        (first.state_dict, "expected a list"),
        ([first, second], "expected a list"),
        ([(datasets[0], 1)], "expected a list"),
        ([(first, 0), (second, 0)], "weight"),
        ([(first, 1), (second, -1)], "weight"),
        ([(first, 1), (first, 2)], "twice"),
        ([(first, 1), (datasets[1].batches(5, capacity=9), 1)], "batch_size"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            expstore.MixedBatches(parts)
    with pytest.raises(UsageError, match="state_dict"):
        pickle.dumps(MixedBatches([(first, 1)]))


@pytest.mark.slow
def test_a_spent_part_with_no_share_of_a_batch_does_not_end_a_resumed_mixture(datasets):
    def fresh():
        return mix(datasets[1:], [3, 1], size=1, epochs=1)

    whole = rewards_in(fresh())
    assert len(whole) == 14
    for done in range(len(whole)):
        first, resumed = fresh(), fresh()
        list(islice(first, done))
        resumed.load_state_dict(first.state_dict())
        assert rewards_in(resumed) == whole[done:]
