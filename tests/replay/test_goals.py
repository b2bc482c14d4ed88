"""Goals: where they may lie, and how often they lie there."""

import pickle

import numpy as np
import pytest

import expstore
from expstore import Goal
from expstore.errors import ArgumentError, NotFoundError, SchemaError
from tests.support.batches import flat, steps
from tests.support.reference import Fed, check_sample, fed, nested_traffic, samplers, turns
from tests.support.replay import assert_frequencies, traffic
from tests.support.tiers import slow


def episode(count, **options):
    ring = expstore.RingBuffer(count, seed=0)
    ring.add(steps(count, **options))
    return ring


def goals_by_step(ring, goal):
    batch = ring.sample(200, goals={"goal": goal})
    found = np.stack([batch["t"], batch["goal"], batch["goal_distance"]["goal"]], axis=1)
    return np.unique(found, axis=0).tolist()


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({"next_obs": [11, 12, 13]}, [[0, 13, 3], [1, 13, 2], [2, 13, 1]]),
        ({"next_obs": [77, 12, 13]}, [[0, 77, 1], [1, 13, 2], [2, 13, 1]]),
        ({"terminated": [False, False, True]}, [[0, 12, 2], [1, 12, 1], [2, 12, 0]]),
        ({"truncated": [False, False, True]}, [[0, 12, 2], [1, 12, 1]]),
        ({}, [[0, 12, 2], [1, 12, 1]]),
    ],
    ids=["a final", "a jump", "terminated with no final", "truncated with no final", "under way"],
)
def test_the_final_goal_is_the_last_observation_in_reach(ending, expected):
    ring = expstore.RingBuffer(3, seed=0)
    ring.add({"obs": [10, 11, 12], **ending})
    assert goals_by_step(ring, Goal(final=1)) == expected
    assert goals_by_step(ring, Goal(steps=2**70)) == expected


def test_a_goal_outside_obs_stops_at_the_last_row():
    goal = Goal(steps=2, column="reward")
    assert goals_by_step(episode(4), goal) == [[0, 2, 2], [1, 3, 2], [2, 3, 1], [3, 3, 0]]


@samplers
@pytest.mark.parametrize("with_next_obs", [False, *slow(True)])
def test_goals_are_exact_at_every_turn(wrap, with_next_obs):
    ring = Fed(expstore.RingBuffer(8, seed=0))
    sampler = wrap(ring.ring)
    goals = {
        "value": Goal(current=2, future=5, random=3, discount=0.7),
        "own": Goal(steps=0),
        "subgoal": Goal(steps=2),
        "then": Goal(future=1, random=1, column="reward"),
        "after": Goal(final=1, random=1, column="next_obs"),
    }
    offsets = {"subgoal": [-3, 0, 1], "then": [0, 1], "after": [-1, 0]}
    for reference in turns(ring, count=40, chunk=3, with_next_obs=with_next_obs):
        check_sample(sampler, reference, goals=goals, offsets=offsets, columns=["action"])


@samplers
def test_goals_keep_nesting_strings_and_pictures(wrap):
    ring = fed(10, nested_traffic(0, 35))
    sampler = wrap(ring.ring)
    options = {
        "goals": {
            "goal": Goal(future=2, final=1, random=1),
            "pair": Goal(future=1, column="obs/pair"),
            "view": Goal(final=1, random=1, column="obs/picture"),
        },
        "offsets": {"obs": [-1, 0], "goal/picture": [-1, 0], "goal/pair/0": [1]},
    }
    check_sample(sampler, ring.reference(), **options)
    batch = sampler.sample(1, **options)
    assert isinstance(batch["pair"], tuple)
    assert isinstance(batch["goal"]["pair"], tuple)


@samplers
def test_out_is_filled_with_goals_and_distances(wrap):
    ring = fed(10, nested_traffic(0, 35, with_strings=False))
    sampler = wrap(ring.ring)
    options = {"goals": {"goal": Goal(future=2, random=1)}, "offsets": {"goal/x": [-1, 0]}}
    out = sampler.sample(40, **options)
    arrays = flat(out)
    assert sampler.sample(40, out=out, **options) is out
    assert all(values is arrays[name] for name, values in flat(out).items())
    ring.reference().check(out, **options)


def chances(goal, farthest, rows):
    """The probability of each distance from -1 to `farthest`, in a ring of so many rows."""
    future = dict.fromkeys(range(1, farthest + 1), 1 / max(farthest, 1)) or {0: 1}
    if goal.discount is not None and farthest:
        future = {k: (1 - goal.discount) * goal.discount ** (k - 1) for k in range(1, farthest)}
        future[farthest] = 1 - sum(future.values())
    ways = [
        (goal.current, {0: 1}),
        (goal.future, future),
        (goal.final, {farthest: 1}),
        (goal.random, {-1: 1 - 1 / rows, 0: 1 / rows}),
    ]
    return [sum(share * way.get(k, 0) for share, way in ways) for k in range(-1, farthest + 1)]


@pytest.mark.parametrize(
    "goal",
    [
        Goal(future=1),
        Goal(future=1, column="reward"),
        Goal(future=1, discount=0.7),
        Goal(future=1, discount=0),
        Goal(current=1, future=2, final=3, random=4),
        Goal(current=0.2, future=0.5, random=0.3, discount=0.5),
        Goal(current=1, final=3),
        Goal(random=1),
    ],
    ids=repr,
)
def test_distances_are_as_frequent_as_the_shares_say(goal):
    ring = fed(24, traffic(3, 70, streams=2))
    reference = ring.reference()
    batch = ring.ring.sample(60_000, columns="t", goals={"goal": goal})
    rows = batch["ring_index"] - 46
    counts = []
    weights = []
    for row in range(24):
        farthest = reference.farthest(row, goal.column)
        distances = batch["goal_distance"]["goal"][rows == row]
        counts += np.bincount(distances + 1, minlength=farthest + 2).tolist()
        weights += chances(goal, farthest, rows=24)
    assert_frequencies(counts, weights)


def test_huge_and_tiny_shares_count_in_proportion():
    for share in (1e308, 1e-320):
        batch = episode(3).sample(2000, goals={"goal": Goal(current=share, final=share)})
        assert_frequencies(np.bincount(batch["goal_distance"]["goal"] > 0), [1, 1])


def test_a_random_goal_is_any_rows_whatever_its_priority_or_successor():
    ring = expstore.RingBuffer(6, seed=0)
    ring.add({"obs": range(10)}, stream=[0, 1] * 5)
    sampler = expstore.Prioritized(ring)
    sampler.update([4, 5], [0, 50])
    batch = sampler.sample(6000, goals={"goal": Goal(random=1)})
    assert set(batch["obs"]) == {5, 6, 7}
    assert_frequencies(np.bincount(batch["goal"] - 4), np.ones(6))
    assert ((batch["goal_distance"]["goal"] == 0) == (batch["goal"] == batch["obs"])).all()


def test_a_goal_of_the_same_name_may_change_its_column_between_calls():
    ring = episode(3)
    for column, last in [("obs", [3, -3]), ("reward", 2)]:
        batch = ring.sample(1, goals={"goal": Goal(final=1, column=column)})
        assert batch["goal"].tolist() == [last]


def test_two_goals_are_drawn_independently():
    coin = Goal(current=1, final=1)
    distances = episode(5).sample(4000, goals={"a": coin, "b": coin})["goal_distance"]
    assert_frequencies(np.bincount(2 * (distances["a"] > 0) + (distances["b"] > 0)), np.ones(4))


def test_a_goal_is_a_value():
    goal = Goal(future=np.float32(1), random=2, discount=0.5)
    episode(3).sample(1, goals={"goal": goal})
    assert {goal, pickle.loads(pickle.dumps(goal))} == {Goal(future=1, random=2.0, discount=0.5)}
    assert repr(goal) == "Goal(future=1.0, random=2.0, discount=0.5)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "all zero"),
        ({"future": 0, "random": 0.0}, "all zero"),
        ({"future": 1, "random": -1}, "random"),
        ({"final": float("nan")}, "final"),
        ({"current": float("inf")}, "current"),
        ({"future": "1"}, "future"),
        ({"future": 1, "steps": 2}, "either steps or shares"),
        ({"steps": -1}, "steps"),
        ({"steps": 1.5}, "steps"),
        ({"future": 1, "discount": 1}, "below 1"),
        ({"future": 1, "discount": -0.5}, "discount"),
        ({"final": 1, "discount": 0.5}, "only the future"),
        ({"final": 1, "column": ["obs"]}, "one name"),
    ],
)
def test_a_bad_goal_is_named(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        Goal(**arguments)


FINAL = Goal(final=1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"goals": FINAL}, ArgumentError, "must be a dict"),
        ({"goals": {"goal": {"final": 1}}}, ArgumentError, "must be an expstore.Goal"),
        ({"goals": {"goal": Goal(final=1, column="ob")}}, NotFoundError, "no column 'ob'"),
        ({"goals": {"goal": FINAL}, "offsets": {"gaol": [0]}}, NotFoundError, "'gaol'"),
        *(
            ({"goals": {name: FINAL}}, ArgumentError, "cannot name a goal")
            for name in ("", "a/b", 3, "goal_distance", "offset_padding", "importance_weight")
        ),
        *(
            ({"goals": {name: FINAL}}, SchemaError, f"adds a column '{name}'")
            for name in ("obs", "next_obs", "reward", "t", "ring_index")
        ),
    ],
)
def test_bad_goals_are_named(options, error, message):
    with pytest.raises(error, match=message):
        episode(3).sample(2, **options)


def test_a_goal_may_not_take_the_name_that_a_mixture_adds():
    with pytest.raises(expstore.ExpstoreError, match="'source'"):
        expstore.Mixture([(episode(3), 1)]).sample(2, goals={"source": FINAL})


@pytest.mark.parametrize("name", ["reward", "next_obs", "terminated", "action"])
def test_a_goal_may_take_the_name_of_a_column_that_is_left_out(name):
    options = {"columns": "obs", "n_step": 2, "offsets": {name: [-1, 0]}}
    batch = episode(4).sample(9, goals={name: FINAL}, **options)
    assert batch[name].tolist() == [[[3, -3], [4, -4]]] * 9


def test_a_column_named_as_the_distances_has_to_be_left_out():
    ring = episode(3)
    ring.add_field("goal_distance", (), "int64")
    with pytest.raises(SchemaError, match="adds a column 'goal_distance'"):
        ring.sample(1, goals={"goal": FINAL})
