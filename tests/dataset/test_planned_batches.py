"""`Dataset.batches` with n steps, offsets and goals sees whole episodes, however they are cut."""

import json
from itertools import islice

import numpy as np
import polars as pl
import pytest

import expstore
from expstore import Goal
from expstore.errors import ArgumentError, NotFoundError, SchemaError, TooLargeError, UsageError
from expstore.replay.shuffled import Shuffled
from tests.support.batches import assert_same, flat, steps
from tests.support.reference import GOALS, OFFSETS, Reference, as_batch, nested_traffic, write
from tests.support.replay import assert_frequencies, traffic
from tests.support.tiers import slow

EVERYTHING = {"n_step": 3, "gamma": 0.5, "offsets": OFFSETS, "goals": GOALS}
# Each of these needs other rows around those that are drawn, so none can hide another's lack.
PLANS = {
    "n steps": {"n_step": 4, "gamma": 0.5},
    "n steps without next_obs": {"n_step": 3, "gamma": 0.5, "columns": ["reward", "truncated"]},
    "the past": {"offsets": {"obs": [-4, -2]}},
    "the future": {"offsets": {"reward": [5]}, "columns": ["reward"]},
    "later next_obs": {"offsets": {"next_obs": [2]}, "n_step": 2, "gamma": 0.5},
    "earlier next_obs": {"offsets": {"next_obs": [-3]}, "n_step": 2, "gamma": 0.5},
    "goals": {"goals": GOALS, "columns": ["action"]},
    "before goals": {"goals": {"goal": GOALS["goal"]}, "offsets": {"goal": [-3]}},
    "after goals": {"goals": {"goal": Goal(future=1, random=1)}, "offsets": {"goal": [2]}},
    "goals of next_obs": {
        "goals": {"goal": Goal(future=1, random=1, column="next_obs")},
        "offsets": {"goal": [0, 1]},
        "columns": ["reward"],
    },
}


def written(store, pairs, **options):
    with store.writer(**options) as writer:
        write(writer, pairs)
    return store


def joined(batches):
    parts = list(map(flat, batches))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def check_epoch(dataset, plan, *, capacity, world_size=1, reference=None, **more):
    """Among all ranks each row is drawn once, with the right values around it."""
    reference = reference or Reference(dataset.read())
    options = {"capacity": capacity, "world_size": world_size, **plan, **more}
    ranks = [dataset.batches(5, rank=rank, **options) for rank in range(world_size)]
    epoch = joined(batch for rank in ranks for batch in rank)
    needs_next = "goals" in plan or any(name.startswith("next_obs") for name in epoch)
    assert sorted(reference.check(epoch, **plan)) == reference.drawable(needs_next)


@pytest.mark.parametrize("with_next_obs", [False, *slow(True)])
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_no_shard_load_or_rank_shortens_a_reach(memory_place, plan, with_next_obs):
    pairs = traffic(1, 36, with_next_obs=with_next_obs, streams=2)
    store = written(memory_place.open("a"), pairs, max_rows=13)
    check_epoch(store, plan, capacity=12, world_size=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "max_rows", "with_next_obs"),
    [
        ("parquet", 1, False),
        ("jsonl", 1, True),
        ("parquet", 7, True),
        ("jsonl", 7, False),
        ("parquet", 1000, False),
        ("jsonl", 1000, True),
    ],
)
def test_any_format_shards_and_capacity_give_the_same(
    memory_place, format, max_rows, with_next_obs
):
    pairs = traffic(max_rows, 14 if max_rows == 1 else 30, with_next_obs=with_next_obs, streams=2)
    store = written(memory_place.open("a"), pairs, max_rows=max_rows, format=format)
    for capacity, world_size in [(1, 1), (9, 3), (100, 1)]:
        check_epoch(store, EVERYTHING, capacity=capacity, world_size=world_size)


@pytest.mark.usefixtures("tiny_row_groups")
@pytest.mark.parametrize("with_next_obs", [True, *slow(False)])
@pytest.mark.parametrize("name", ["goals", *slow("n steps", "the future", "before goals")])
def test_no_row_group_shortens_a_reach(memory_place, name, with_next_obs):
    pairs = traffic(2, 40, with_next_obs=with_next_obs, streams=2, end_rate=0.1)
    check_epoch(written(memory_place.open("a"), pairs, max_rows=25), PLANS[name], capacity=14)


@pytest.mark.slow
def test_filtered_and_compacted_stores_give_the_same(store):
    written(store, traffic(3, 60, end_rate=0.2), max_rows=9)
    check_epoch(store.where(pl.col("episode") % 3 > 0), EVERYTHING, capacity=10, world_size=2)
    store.compact()
    check_epoch(store, EVERYTHING, capacity=10)
    check_epoch(store, EVERYTHING, capacity=3, world_size=61)


@pytest.mark.parametrize("has_row_groups", [False, *slow(True)])
@pytest.mark.parametrize("columns", [["obs/still", "next_obs/still"], *slow(["reward"])])
def test_a_jump_in_a_part_of_obs_that_is_left_out_ends_the_reach(
    request, memory_place, columns, has_row_groups
):
    if has_row_groups:
        request.getfixturevalue("tiny_row_groups")
    batch, streams = as_batch(traffic(4, 40, streams=2, end_rate=0.05))
    for name in ("obs", "next_obs"):
        batch[name] = {"still": np.zeros(40), "moving": batch[name]}
    store = memory_place.open("a")
    with store.writer(max_rows=15) as writer:
        writer.write(batch, stream=streams)
    plan = {
        "columns": [*columns, "action"],
        "offsets": {"action": [-3, 2], "goal": [0, 1]},
        "goals": {"goal": Goal(final=1, column="obs/still"), "last": Goal(final=1, column="t")},
    }
    check_epoch(store, plan, capacity=16)


def test_such_a_jump_ends_the_reach_between_two_shards_too(memory_place):
    store = memory_place.open("a")
    with store.writer() as writer:
        for moving in (np.array([0, 1]), np.array([7, 8])):
            obs = {"still": [0, 0], "moving": moving}
            writer.write({"obs": obs, "next_obs": obs | {"moving": moving + 1}})
            writer.flush()
    check_epoch(store, {"columns": ["obs/still"], "offsets": {"obs": [-1, 1]}}, capacity=4)


@pytest.mark.slow
def test_nesting_strings_and_pictures_are_kept(memory_place):
    store = written(memory_place.open("a"), nested_traffic(0, 30), max_rows=11)
    plan = {
        "columns": ["obs", "next_obs"],
        "offsets": {"obs": [-1, 0], "obs/word": [1], "goal/picture": [-1, 0]},
        "goals": {"goal": Goal(future=1, random=1)},
    }
    check_epoch(store, plan, capacity=10)
    assert isinstance(next(store.batches(2, capacity=10, **plan))["goal"]["pair"], tuple)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left out the unfinished:expstore.ExpstoreWarning")
def test_derived_columns_are_those_of_whole_episodes(memory_place):
    store = written(memory_place.open("a"), traffic(5, 30, streams=2), max_rows=11)
    dataset = store.with_columns(
        expstore.return_to_go(0.5).alias("left"), reward=pl.col("reward") + 7
    )
    plan = EVERYTHING | {
        "offsets": {"left": [-2, 2]},
        "goals": {"goal": Goal(future=1, column="left"), "last": Goal(final=1)},
    }
    check_epoch(dataset, plan, capacity=10, world_size=2)


def test_a_dataset_without_obs_has_windows_and_goals(memory_place):
    store = memory_place.open("a")
    with store.writer(max_rows=4) as writer:
        writer.write({"reward": np.arange(9.0), "truncated": np.arange(9) == 5})
    plan = {"offsets": {"reward": [-1, 1]}, "goals": {"last": Goal(final=1, column="reward")}}
    epoch = joined(store.batches(2, capacity=4, **plan))
    ring = store.ring(seed=0).sample(200, **plan)

    def distinct(batch):
        return np.unique(np.column_stack([batch["reward"], batch["last"]]), axis=0).tolist()

    assert distinct(epoch) == distinct(ring)
    assert len(epoch["t"]) == len(distinct(ring))


def test_declared_dtypes_apply_to_windows_and_to_goals_that_are_left_out(memory_place):
    store = written(memory_place.open("a"), traffic(6, 20), max_rows=11)
    dtypes = {"obs": "float64", "reward": "float32"}
    plan = {"columns": ["action"], "goals": GOALS, "offsets": {"goal": [-1, 0]}}
    reference = Reference(store.ring(dtypes=dtypes).all())
    check_epoch(store, plan, capacity=10, reference=reference, dtypes=dtypes)


def one_episode(store, count, **options):
    with store.writer(**options) as writer:
        writer.write(steps(count, ends="truncated"))
    return store


def test_goals_are_as_frequent_as_in_a_ring_and_new_in_each_epoch(memory_place):
    store = one_episode(memory_place.open("a"), 3000, max_rows=1000)
    goals = {
        "uniform": Goal(future=1),
        "near": Goal(current=1, future=2, random=1, discount=0.5),
    }
    epochs = [
        joined([batch]) for batch in store.batches(3000, capacity=2000, epochs=2, goals=goals)
    ]
    first, second = (epoch["goal_distance/uniform"][np.argsort(epoch["t"])] for epoch in epochs)
    assert (first == second).mean() < 0.02
    tenths = 10 * (first - 1) // np.arange(3000, 0, -1)
    assert_frequencies(np.bincount(tenths[:2500]), np.ones(10))
    near = np.minimum(joined(epochs)["goal_distance/near"], 4)
    assert_frequencies(np.bincount(near + 1), [4, 4, 4, 2, 1, 1])


def test_random_goals_are_spread_over_the_rows_that_a_load_draws(memory_place):
    store = one_episode(memory_place.open("a"), 800, max_rows=100)
    plan = {"goals": {"goal": Goal(random=1, column="t")}, "offsets": {"action": range(-50, 50)}}
    for load in store.batches(400, capacity=400, rank=1, world_size=2, **plan):
        assert set(load["goal"]) <= set(load["t"])
        ranks = np.searchsorted(np.sort(load["t"]), load["goal"])
        assert_frequencies(np.bincount(ranks // 40), np.ones(10))


def test_the_rows_held_do_not_grow_with_an_episodes_length(memory_place, monkeypatch):
    store = one_episode(memory_place.open("a"), 6000, max_rows=2000)
    held = []
    fill = Shuffled.__init__

    def count_and_fill(self, delivery, recipe):
        held.append(delivery.rows)
        fill(self, delivery, recipe)

    monkeypatch.setattr(Shuffled, "__init__", count_and_fill)
    plan = {
        "n_step": 3,
        "offsets": {"obs": [-2, 0]},
        "goals": {"goal": Goal(future=1), "last": Goal(final=1)},
    }
    for batch in islice(store.batches(20, capacity=40, **plan), 3):
        assert (batch["last"][:, 0] == 6000).all()
    # Each of a load's 20 rows has a goal, and each goal brings a row or two beside it.
    assert 20 < max(held) <= 100


@pytest.mark.parametrize("capacity", [200, *slow(10)])
@pytest.mark.parametrize("drop_last", [False, *slow(True)])
def test_a_state_resumes_after_any_batch_with_the_same_goals(memory_place, capacity, drop_last):
    store = written(memory_place.open("a"), traffic(0, 50, with_next_obs=False), max_rows=20)
    options = {"capacity": capacity, "epochs": 2, "rank": 1, "world_size": 2, **EVERYTHING}
    batches = store.batches(7, drop_last=drop_last, **options)
    states = [batches.state_dict()]
    expected = []
    for batch in batches:
        states.append(batches.state_dict())
        expected.append(batch)
    assert len(expected) >= 4
    for done, state in enumerate(states):
        resumed = store.batches(7, drop_last=drop_last, **options) if done % 2 else batches
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert_same(tuple(islice(resumed, 2)), tuple(expected[done : done + 2]))


def test_the_batch_size_changes_neither_the_order_nor_the_goals(memory_place):
    store = written(memory_place.open("a"), traffic(0, 20))
    small, large = (joined(store.batches(n, capacity=16, **EVERYTHING)) for n in (3, 64))
    assert_same(small, large)
    assert sorted(small["ring_index"]) == list(range(20))


def test_a_state_is_refused_by_batches_that_draw_other_rows(memory_place):
    store = written(memory_place.open("a"), traffic(0, 20, with_next_obs=False))
    plans = [{}, {"n_step": 2}, {"goals": GOALS}]
    made = [store.batches(4, capacity=10, columns="reward", **plan) for plan in plans]
    for batches, other in zip(made, made[1:] + made[:1], strict=True):
        with pytest.raises(ArgumentError, match="this state is from other"):
            batches.load_state_dict(other.state_dict())


@pytest.mark.parametrize("plan", [{}, PLANS["n steps"]], ids=["single steps", "n steps"])
@pytest.mark.parametrize(("count", "sizes"), [(11, [4, 4]), (8, [4, 4]), (3, [])])
def test_drop_last_leaves_out_only_a_short_last_batch(memory_place, plan, count, sizes):
    store = one_episode(memory_place.open("a"), count)
    options = {"capacity": 6, "epochs": 2, **plan}
    kept = list(store.batches(4, drop_last=True, **options))
    assert [len(batch["t"]) for batch in kept] == 2 * sizes
    full = [batch for batch in store.batches(4, **options) if len(batch["t"]) == 4]
    assert_same(tuple(kept), tuple(full))


@pytest.mark.parametrize("plan", [{}, EVERYTHING], ids=["single steps", "everything"])
def test_endless_batches_go_on_as_further_epochs_would(memory_place, plan):
    store = one_episode(memory_place.open("a"), 5)
    finite = store.batches(3, capacity=9, epochs=3, **plan)
    endless = store.batches(3, capacity=9, epochs=None, **plan)
    assert_same(tuple(islice(endless, 6)), tuple(finite))
    assert endless.state_dict() == finite.state_dict()
    endless.load_state_dict(endless.state_dict() | {"epoch": 10**9})
    assert sorted(joined(islice(endless, 2))["t"]) == list(range(5))


def test_endless_batches_with_nothing_to_give_raise_and_do_not_hang(memory_place):
    store = memory_place.open("a")
    assert list(store.batches(4, capacity=4, **EVERYTHING)) == []
    cases = [store.batches(4, capacity=4, epochs=None)]
    with store.writer() as writer:
        writer.write({"obs": [1, 2, 3], "truncated": [True] * 3})
    cases += [
        store.batches(4, capacity=2, epochs=None),
        store.batches(4, capacity=2, epochs=None, columns="obs", goals={"goal": Goal(final=1)}),
        store.batches(4, capacity=2, epochs=None, columns="obs", drop_last=True),
        store.batches(4, capacity=2, epochs=None, columns="obs", rank=0, world_size=9),
    ]
    for batches in cases:
        with pytest.raises(UsageError, match="for ever"):
            next(batches)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offsets": {"acton": [0]}}, NotFoundError, "no column 'acton'"),
        ({"offsets": {"obs": []}}, ArgumentError, "empty"),
        ({"offsets": {"obs": range(10**14)}}, TooLargeError, "memory"),
        ({"offsets": {"reward": [0]}, "n_step": 2}, ArgumentError, "n_step"),
        ({"offsets": {"ring_index": [0]}}, ArgumentError, "ring_index"),
        ({"goals": {"goal": Goal(final=1, column="ob")}}, NotFoundError, "no column 'ob'"),
        ({"goals": {"action": Goal(final=1)}}, SchemaError, "adds a column 'action'"),
        ({"n_step": 0}, ArgumentError, "n_step"),
        ({"n_step": 10**14}, TooLargeError, "memory"),
        ({"gamma": 2}, ArgumentError, "gamma"),
        ({"drop_last": "yes"}, ArgumentError, "drop_last"),
    ],
)
def test_bad_options_are_named_before_the_first_batch(memory_place, options, error, message):
    with pytest.raises(error, match=message):
        one_episode(memory_place.open("a"), 3).batches(2, capacity=2, **options)


def test_a_goal_has_the_parts_of_obs_that_a_ring_of_the_dataset_has(store):
    early = {"a": np.arange(3.0), "word": np.array(["x", "y", "z"])}
    with store.writer() as writer:
        for obs in (early, early | {"late": np.arange(3)}):
            writer.write_episode({"obs": obs, "next_obs": obs, "action": np.arange(3)})

    def goals_of(column):
        goals = {"goal": Goal(final=1, column=column)}
        return next(store.batches(6, capacity=10, columns="action", goals=goals))["goal"]

    assert list(goals_of("obs")) == ["a"]
    assert sorted(goals_of("obs/word")) == ["x", "x", "y", "y", "z", "z"]


def test_offsets_for_a_column_that_is_left_out_say_so(store):
    written(store, traffic(0, 5))
    with pytest.raises(ArgumentError, match="offsets has 'obs', which columns= leaves out"):
        store.batches(5, capacity=10, columns="action", offsets={"obs": [0]})
