"""Each fault is planted in real rollouts, which are found clean without it."""

import functools
import json
import sys

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import ArgumentError
from tests.support.batches import warns_once
from tests.support.commands import run
from tests.support.envs import Sampling
from tests.support.tiers import slow


def fresh():
    return expstore.open(f"memory://{np.random.default_rng().integers(2**62)}", "x")


def atari():
    import ale_py

    gym.register_envs(ale_py)
    env = gym.wrappers.GrayscaleObservation(gym.make("ALE/Breakout-v5"))
    smaller = gym.spaces.Box(0, 255, (105, 80), np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda frame: frame[::2, ::2], smaller)
    return gym.wrappers.FrameStackObservation(env, 4)


ENVS = {
    "CartPole": ("CartPole-v1", 2000),
    "Hopper": ("Hopper-v5", 1500),
    "HalfCheetah": (functools.partial(gym.make, "HalfCheetah-v5", max_episode_steps=60), 1500),
    "Ant": ("Ant-v5", 700),
    "Atari": (atari, 400),
}


@functools.cache
def rollouts(name):
    env, steps = ENVS[name]
    store = fresh()
    expstore.collect(env, store, steps=steps, seed=0, infos=True)
    return store.read(
        ["obs", "next_obs", "action", "reward", "terminated", "truncated"]
    ), expstore.audit(store)


def written(batch, *, without=()):
    store = fresh()
    with store.writer(max_rows=500) as writer:
        writer.write({name: values for name, values in batch.items() if name not in without})
    return store


def places(store, check, **options):
    return expstore.audit(store, **options).filter(check=check).select("episode", "t").rows()


def place_of(store, row):
    return store.steps().select("episode", "t").collect().row(row)


@pytest.fixture
def cartpole():
    return {name: values.copy() for name, values in rollouts("CartPole")[0].items()}


@pytest.mark.parametrize("name", ["CartPole", *slow("Hopper", "HalfCheetah", "Ant", "Atari")])
def test_clean_data_raises_no_alarm(name):
    batch, findings = rollouts(name)
    assert findings.rows() == []
    assert places(written(batch, without=["next_obs"]), "teleport") == []


def test_values_that_are_not_finite(cartpole):
    cartpole["reward"][[30, 31]] = np.nan
    cartpole["obs"][700, 1] = cartpole["next_obs"][699, 1] = np.inf
    store = written(cartpole)
    assert expstore.audit(store).select("check", "episode", "t", "column", "steps").rows() == [
        ("not_finite", *place_of(store, 30), "reward", 2),
        ("not_finite", *place_of(store, 700), "obs", 1),
    ]


@pytest.mark.parametrize("without", [[], ["obs", "next_obs"]])
def test_a_column_that_is_only_named_like_next_obs_is_checked_in_every_row(cartpole, without):
    values = np.ones_like(cartpole["reward"])
    values[2] = np.nan
    store = written(cartpole | {"next_obs_value": values}, without=without)
    assert places(store, "not_finite") == [place_of(store, 2)]


def test_values_outside_the_recorded_spaces(store):
    space = gym.spaces.Dict(a=gym.spaces.Box(-np.inf, 1, (2,)), b=gym.spaces.Discrete(2, start=1))
    inner = Sampling(space)
    with expstore.record(inner, store) as env:
        env.reset()
        for b in (2, 0, 1):
            inner.observe = lambda b=b: {"a": np.float32([-9, 2 - b]), "b": 1}
            env.step({"a": np.float32([0, 1]), "b": b})
    found = expstore.audit(store).select("check", "t", "column").rows()
    assert found == [("out_of_space", 1, "action/b"), ("out_of_space", 2, "obs/a")]


@pytest.mark.parametrize("shift", [1, -1])
@pytest.mark.parametrize("without", [[], ["next_obs"]])
@pytest.mark.parametrize("name", ["CartPole", *slow("Hopper", "HalfCheetah", "Atari")])
def test_flags_that_are_shifted_by_a_row(name, without, shift):
    batch = {column: values[:-5] for column, values in rollouts(name)[0].items()}
    ends = np.flatnonzero(batch["terminated"] | batch["truncated"])
    store = written(
        batch | {f: np.roll(batch[f], shift) for f in ("terminated", "truncated")}, without=without
    )
    keys = store.steps().select("episode", "t").collect()
    found = set(places(store, "teleport"))
    planted = set(keys[ends].rows())
    assert found <= planted
    assert len(found) >= (0.8 if without else 0.98) * len(planted) > 0


def test_one_observation_that_leaps(cartpole):
    cartpole["obs"][100, 0] += 50
    store = written(cartpole, without=["next_obs"])
    assert places(store, "teleport") == [place_of(store, 99)]


def test_time_limits_marked_as_terminations(store):
    class Mislabelled(gym.Wrapper):
        def step(self, action):
            obs, reward, terminated, truncated, info = self.env.step(action)
            return obs, reward, terminated or truncated, False, info

    honest = fresh()
    make = functools.partial(gym.make, "CartPole-v1", max_episode_steps=15)
    expstore.collect(make, honest, episodes=30, seed=0)
    expstore.collect(lambda: Mislabelled(make()), store, episodes=30, seed=0)
    at_limit = store.episodes().filter(episode_length=15).collect()["episode"]
    assert places(honest, "time_limit") == places(written(honest.read()), "time_limit") == []
    assert places(store, "time_limit") == [(id, 14) for id in at_limit]
    # With no spec to go by, the wall in the lengths gives it away.
    assert len(places(written(store.read()), "time_limit")) == len(at_limit)


def test_duplicates_within_and_between_stores(cartpole):
    store = written(cartpole)
    other = fresh()
    with store.writer() as writer, other.writer() as second:
        copy = writer.write_episode(store.episode(3))
        second.write_episode(store.episode(5) | {"extra": store.episode(5)["t"]})
    found = expstore.audit(store, against=other)
    assert found.select("check", "episode").rows() == [("duplicate", 5), ("duplicate", copy)]
    assert found["message"].to_list() == [
        f"it has the same steps as episode 0 of {other.uri}",
        "it has the same steps as episode 3",
    ]


def test_constant_columns(cartpole):
    cartpole["obs"][:, 2] = 0
    store = written(
        cartpole | {"action": cartpole["action"] * 0, "reward": cartpole["reward"] * 0},
        without=["next_obs"],
    )
    assert expstore.audit(store).filter(check="constant").select("column", "message").rows() == [
        ("action", "it is always 0"),
        ("obs", "its elements [2] never change"),
        ("reward", "it is always 0.0"),
    ]


def test_the_same_reward_at_each_step_is_no_finding_whatever_its_shape(cartpole):
    assert places(written(cartpole | {"reward": cartpole["reward"][:, None]}), "constant") == []


def test_replay_finds_the_first_difference(store):
    with expstore.record(gym.make("CartPole-v1"), store) as env:
        for seed in (0, None, 5):
            env.reset(seed=seed)
            while not any(env.step(1)[2:4]):
                pass
    assert places(store, "replay", replay=True) == []
    is_changed = (pl.col("episode") == 1) & (pl.col("t") >= 4)
    changed = store.with_columns(action=pl.when(is_changed).then(0).otherwise("action"))
    found = expstore.audit(changed, replay=True).filter(check="replay")
    assert found.select("episode", "t", "column").rows() == [(1, 4, "next_obs")]
    with pytest.warns(expstore.ExpstoreWarning, match="1 episodes have no seed"):
        expstore.audit(store.where(pl.col("episode") > 0), replay=True)


def test_replay_imports_nothing_that_a_store_names(store, tmp_path, monkeypatch):
    (tmp_path / "named_by_store.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)

    def make():
        env = gym.make("CartPole-v1").unwrapped
        env.spec = gym.envs.registration.EnvSpec("Mine-v0", "named_by_store:Env")
        env.spec.id = "named_by_store:CartPole-v1"
        return env

    expstore.collect(make, store, episodes=2, seed=0)
    with pytest.raises(ArgumentError, match="--env"):
        expstore.audit(store, replay=True)
    assert "named_by_store" not in sys.modules
    assert places(store, "replay", replay=True, env="CartPole-v1") == []


def test_the_command(cartpole, store):
    cartpole["reward"][0] = np.nan
    with store.writer() as writer:
        writer.write(cartpole)
    [finding] = json.loads(run("audit", store.uri, "--json", code=1).stdout)["findings"]
    assert (finding["check"], finding["episode"], finding["t"]) == ("not_finite", 0, 0)
    assert "nothing found" in run("audit", store.uri, "--where", "episode > 0").stdout


def balance(obs):
    return np.float32([np.clip(obs @ [0.5, 8, 0.7, 1.2], -3, 3)])


@pytest.mark.parametrize(
    ("env", "policy", "episodes", "random"),
    [
        ("InvertedPendulum-v5", balance, 3, 0),
        ("Hopper-v5", lambda obs: np.zeros(3, np.float32), 15, 15),
        ("HalfCheetah-v5", lambda obs: np.sin(obs[:6] * 99, dtype=np.float32) / 20, 3, 1),
        ("MountainCar-v0", lambda obs: 2 * int(obs[1] >= 0), 30, 0),
        ("FrozenLake-v1", None, 100, 0),
    ],
)
@pytest.mark.slow
def test_experts_and_mixed_policies_raise_no_alarm(env, policy, episodes, random):
    store = fresh()
    expstore.collect(env, store, policy=policy, episodes=episodes, seed=0)
    if random:
        expstore.collect(env, store, episodes=random, seed=1)
    assert expstore.audit(store, skip="constant").rows() == []


@pytest.mark.parametrize(("shift", "side"), [(1, "late"), (-1, "early")])
@pytest.mark.parametrize(("env", "episodes"), [("Pendulum-v1", 10), ("Reacher-v5", 40)])
@pytest.mark.slow
def test_shifted_flags_are_said_to_be_late_or_early(env, episodes, shift, side):
    batch = expstore.collect(env, fresh(), episodes=episodes, seed=0).read(["obs", "action", "t"])
    is_last = np.roll(batch["t"] == 0, shift - 1)
    store = written(batch | {"truncated": is_last})
    messages = expstore.audit(store).filter(check="teleport")["message"]
    assert {message.split()[-1] for message in messages} == {side}
    assert episodes / 2 < len(messages) <= episodes


@pytest.mark.parametrize(
    ("action", "checks"), [(7, ["out_of_space", "replay"]), (None, ["replay"])]
)
def test_an_action_that_cannot_be_replayed_is_a_finding(store, action, checks):
    expstore.collect("CartPole-v1", store, episodes=3, seed=0)
    changed = store.with_columns(action=pl.when(episode=1, t=2).then(action).otherwise("action"))
    found = expstore.audit(changed, replay=True, skip="teleport")
    assert found.select("check", "episode", "t").rows() == [(check, 1, 2) for check in checks]


def test_a_fraction_is_outside_a_discrete_space(store):
    expstore.collect("CartPole-v1", store, episodes=1, seed=0)
    changed = store.with_columns(action=pl.when(t=2).then(0.5).otherwise("action"))
    assert places(changed, "out_of_space") == [(0, 2)]


def test_an_audit_that_would_check_nothing_says_so(store):
    with pytest.warns(expstore.ExpstoreWarning, match="no steps"):
        expstore.audit(store)
    with pytest.raises(ArgumentError, match="no check 'dupes'"):
        expstore.audit(store, skip="dupes")
    with pytest.raises(ArgumentError, match="no check None"):
        expstore.audit(store, skip=None)


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_done_in_place_of_the_flags_is_a_finding(cartpole, dtype):
    done = cartpole["terminated"].astype(dtype)
    with warns_once("'done'"):
        store = written(cartpole | {"done": done}, without=["terminated", "truncated"])
    found = expstore.audit(store).filter(check="done").select("episode", "t", "column", "steps")
    assert found.rows() == [(0, done.argmax(), "done", done.sum())]
    seconds = np.linspace(0, 1, len(done))
    assert places(written(cartpole | {"done": done, "timeout": seconds}), "done") == []
