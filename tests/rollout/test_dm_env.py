"""Recording and running envs that have the `dm_env` interface."""

import copy
import sys
import unittest
from functools import partial

import dm_env
import gymnasium as gym
import numpy as np
import pytest
from dm_env import specs, test_utils

import expstore
from expstore.errors import (
    ArgumentError,
    ExpstoreWarning,
    SchemaError,
    UnsupportedError,
    UsageError,
)
from tests.support.batches import run_python
from tests.support.commands import run
from tests.support.envs import stored_transitions
from tests.support.exports import check_that_tools_take


class Walk(dm_env.Environment):
    """obs is (start, t), in one array that it reuses. Episodes end with each discount in turn."""

    def __init__(self, seed=None, discounts=(0.0, 1.0, 0.5), length=3):
        self.random = np.random.default_rng(seed)
        self.discounts, self.length = discounts, length
        self.array = np.zeros(2)
        self.episode, self.is_over, self.is_closed = -1, True, False

    def observation_spec(self):
        return specs.Array((2,), np.float64)

    def action_spec(self):
        return specs.DiscreteArray(5)

    def reset(self):
        self.episode, self.is_over = self.episode + 1, False
        self.array[:] = self.random.integers(10**9), 0
        return dm_env.restart(self.array)

    def step(self, action):
        if self.is_over:
            return self.reset()
        self.array[1] += 1
        self.is_over = self.array[1] == self.length
        reward = float(self.array[0] + action)
        if self.is_over:
            discount = self.discounts[self.episode % len(self.discounts)]
            return dm_env.truncation(reward, self.array, discount)
        return dm_env.transition(reward, self.array, 0.75)

    def close(self):
        self.is_closed = True


def walk(seed):
    return Walk(seed)


def plain_loop(env, actions):
    """The transitions that a loop sees if it never calls `reset`, as dm_env allows."""
    transitions = []
    before = None
    for action in actions:
        step = copy.deepcopy(env.step(action))
        if not step.first():
            terminated = step.last() and step.discount == 0
            flags = terminated, step.last() and not terminated
            transitions.append((before.observation, action, step.reward, step.observation, *flags))
        before = step
    return transitions


def as_lists(transitions):
    return [tuple(np.asarray(part).tolist() for part in parts) for parts in transitions]


def test_the_store_holds_what_a_plain_loop_sees(store):
    actions = [n % 5 for n in range(14)]
    expected = as_lists(plain_loop(Walk(0), actions))
    with expstore.record(Walk(0), store, infos=True) as env:
        assert isinstance(env, dm_env.Environment)
        assert as_lists(plain_loop(env, actions)) == expected
    assert env.is_closed
    assert stored_transitions(store) == expected
    episodes = store.episodes().collect()
    assert episodes["outcome"].to_list() == ["terminated", "truncated", "truncated", "unfinished"]
    assert episodes["info/discount"].to_list() == [0, 1, 0.5, None]
    assert episodes["reset_seed"].null_count() == 4
    assert store.steps().collect()["info/discount"].to_list()[:3] == [0.75, 0.75, 0]


def test_the_recorder_passes_dm_envs_own_tests(store):
    class Contract(test_utils.EnvironmentTestMixin, unittest.TestCase):
        def make_object_under_test(self):
            return expstore.record(Walk(0), store)

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Contract).run(result)
    assert result.testsRun
    assert result.errors + result.failures == []


def test_the_recorders_methods_and_the_envs_attributes_are_both_there(store):
    inner = Walk(0)
    with expstore.record(inner, store) as env:
        env.length = 2
        env.set_tags(task="walk")
        env.reset()
        env.annotate(value=0.5)
        env.step(1)
        env.flush()
        assert store.read()["value"].tolist() == [0.5]
        env.reset()
        with pytest.raises(SchemaError, match="action"):
            env.step([1, 2])
        assert env.step(1).mid()
        assert env.step(1).last()
        assert env.random is inner.random
        with pytest.raises(UsageError, match="cannot be pickled"):
            copy.deepcopy(env)
    assert store.episodes().collect().select("task", "episode_length", "outcome").rows() == [
        ("walk", 1, "unfinished"),
        ("walk", 2, "truncated"),
    ]
    with pytest.raises(UsageError, match="closed"):
        env.step(1)


def test_nested_specs_become_spaces_and_columns(store):
    class Nested(Walk):
        def observation_spec(self):
            pair = [specs.Array((), bool), specs.BoundedArray((2,), np.int16, 0, [3, 4])]
            return {"pair": pair, "goal": specs.StringArray(())}

        def observed(self, step):
            observation = {"pair": [self.is_over, np.int16([1, 2])], "goal": "go"}
            return step._replace(observation=observation)

        def reset(self):
            return self.observed(super().reset())

        def step(self, action):
            return self.observed(super().step(action))

    with expstore.record(Nested(), store) as env:
        plain_loop(env, [0] * 4)
    batch = store.read()
    assert batch["next_obs"]["pair"][0].tolist() == [False, False, True]
    assert batch["obs"]["goal"].tolist() == ["go"] * 3
    [described] = store.envs()
    assert described["observation_space"]["spaces"]["pair"]["spaces"][1]["high"] == [3, 4]
    assert described["action_space"]["n"] == 5


@pytest.mark.parametrize(
    ("method", "spec", "message"),
    [
        ("reward_spec", {"a": specs.Array((), float)}, "a dict of rewards"),
        ("observation_spec", specs.StringArray((2,)), "neither an array of numbers"),
    ],
)
def test_specs_that_no_column_holds_are_refused_before_a_store_is_made(
    tmp_path, method, spec, message
):
    env = Walk()
    setattr(env, method, lambda: spec)
    with pytest.raises(UnsupportedError, match=message):
        expstore.record(env, tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_function_of_a_seed_makes_each_episode_follow_from_its_reset_seed(store):
    one = expstore.collect(walk, store, episodes=5, seed=3)
    three = expstore.collect(walk, store, episodes=5, seed=3, num_envs=3)
    assert stored_transitions(one) == stored_transitions(three)
    seeds = one.episodes().collect()["reset_seed"]
    starts = [Walk(seed).reset().observation[0] for seed in seeds]
    assert one.read()["obs"][::3, 0].tolist() == starts
    assert len(set(starts)) == 5

    rows = expstore.evaluate(lambda obs: 0, walk, store, name="zero", episodes=3)
    assert rows["reset_seed"].to_list() == [0, 1, 2]
    assert rows["episode_return"].to_list() == [
        3 * Walk(n).reset().observation[0] for n in range(3)
    ]


@pytest.mark.parametrize("make", [Walk, partial(Walk, seed=1)])
def test_a_seed_that_decided_nothing_is_not_stored(store, make):
    expstore.collect(make, store, episodes=2)
    with pytest.warns(ExpstoreWarning, match="takes no seed.*lambda seed"):
        expstore.collect(make, store, episodes=2, seed=0)
    assert store.episodes().collect()["reset_seed"].to_list() == [None] * 4
    with pytest.warns(ExpstoreWarning, match="takes no seed.*lambda seed"):
        rows = expstore.evaluate(None, make, store, name="random", episodes=2)
    assert rows["reset_seed"].to_list() == [None] * 2


def test_a_collection_resumes_only_with_a_function_of_a_seed(store):
    expstore.collect(walk, store, episodes=2, seed=0)
    assert len(expstore.collect(walk, store, episodes=3, seed=0, resume=True)) == 9
    with pytest.raises(ArgumentError, match="takes no seed, so resume"):
        expstore.collect(Walk, store, episodes=4, seed=0, resume=True)
    assert store.episodes().collect()["reset_seed"].n_unique() == len(store) / 3 == 3


def test_what_is_no_env_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="dm_env or PettingZoo"):
        expstore.record(Walk, tmp_path / "store")


@pytest.mark.slow
def test_recording_gymnasium_imports_no_other_library(tmp_path):
    run_python(f"""
import sys, gymnasium, expstore
expstore.record(gymnasium.make("CartPole-v1"), {str(tmp_path)!r}).close()
assert not {{"dm_env", "envpool", "stable_baselines3", "pettingzoo"}} & set(sys.modules)
""")


def test_the_commands_take_a_function_that_makes_an_env(tmp_path):
    function = "tests.rollout.test_dm_env:walk"
    run("collect", function, tmp_path, "--episodes", 2, "--seed", 0)
    run("eval", function, tmp_path, "--episodes", 2, "--name", "random")
    store = expstore.open(tmp_path)
    assert store.episodes().collect()["reset_seed"].count() == 2
    assert store.evals().collect()["reset_seed"].to_list() == [0, 1]
    assert (
        "cannot load the env"
        in run("collect", f"{function}s", tmp_path, "--steps", 1, code=1).stderr
    )


def test_a_modules_id_with_no_version_is_still_an_id(tmp_path):
    run("collect", "gymnasium.envs:CartPole", tmp_path, "--steps", 1)
    assert expstore.open(tmp_path).episodes().collect()["env_id"].to_list() == ["CartPole-v1"]


def cartpole(seed):
    from dm_control import suite

    return suite.load("cartpole", "swingup", task_kwargs={"random": seed, "time_limit": 0.05})


@pytest.fixture
def dm_control(monkeypatch):
    if sys.version_info >= (3, 13):
        pytest.skip("dm_control does not install on this Python")
    monkeypatch.setenv("MUJOCO_GL", "disable")


@pytest.mark.slow
def test_dm_control_is_stored_as_a_plain_loop_sees_it(store, tmp_path, dm_control):
    actions = np.random.default_rng(0).uniform(-1, 1, (12, 1))
    with expstore.record(cartpole(0), store) as env:
        plain_loop(env, actions)
        assert env.physics.time() == pytest.approx(0.05)
    obs, action, reward, next_obs, terminated, truncated = zip(
        *plain_loop(cartpole(0), actions), strict=True
    )
    batch = store.read()
    for key in ("position", "velocity"):
        assert np.array_equal(batch["obs"][key], [each[key] for each in obs])
        assert np.array_equal(batch["next_obs"][key], [each[key] for each in next_obs])
    np.testing.assert_equal([batch["action"], batch["reward"]], [action, reward])
    np.testing.assert_equal([batch["terminated"], batch["truncated"]], [terminated, truncated])
    assert store.episodes().collect()["outcome"].to_list() == ["truncated"] * 2
    loaded = check_that_tools_take(store, tmp_path)
    assert loaded.action_space == gym.spaces.Box(-1, 1, (1,), np.float64)


@pytest.mark.slow
def test_dm_control_collects_the_same_in_workers_and_replays(store, dm_control):
    # A worker cannot import this module, so it gets a function that is pickled whole.
    def make(seed):
        from dm_control import suite

        return suite.load("cartpole", "swingup", task_kwargs={"random": seed, "time_limit": 0.05})

    here = expstore.collect(make, store, episodes=4, seed=0)
    apart = expstore.collect(make, store, episodes=4, seed=0, workers=2)
    np.testing.assert_equal(apart.read()["next_obs"], here.read()["next_obs"])
    assert expstore.audit(here, replay=True, env=cartpole).rows() == []
    with pytest.raises(ArgumentError, match="takes no seed"):
        expstore.audit(here, replay=True, env=lambda: cartpole(0))
