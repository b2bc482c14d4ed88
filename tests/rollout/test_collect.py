import os

import gymnasium as gym
import numpy as np
import pytest

import expstore
from tests.support.batches import assert_same, run_python
from tests.support.envs import Counting


@pytest.mark.slow
def test_episodes_are_the_same_for_any_number_of_workers_or_envs(tmp_path):
    batches = [
        expstore.collect(
            "CartPole-v1", tmp_path / str(number), episodes=11, seed=3, **options
        ).read()
        for number, options in enumerate([{}, {"num_envs": 4}, {"workers": 2, "num_envs": 8}])
    ]
    assert batches[0]["terminated"].sum() == 11
    for batch in batches[1:]:
        assert_same(batch, batches[0])


@pytest.mark.slow
def test_steps_are_exact_and_reproducible(store, tmp_path):
    done = []
    other = expstore.open(tmp_path / "other", "a")
    first, same = (
        expstore.collect(
            "Pendulum-v1", target, steps=1001, workers=2, num_envs=2, seed=0, progress=done.append
        )
        for target in (store, other)
    )
    assert (len(first), len(other), sum(done)) == (1001, 1001, 2002)
    assert_same(first.read(), same.read())
    assert first.episodes().collect()["reset_seed"].n_unique() == 8


def test_the_result_is_only_this_collection_and_the_store_shows_it(store):
    first = expstore.collect("CartPole-v1", store, steps=10, seed=0, tags={"round": 1})
    second = expstore.collect(
        "CartPole-v1", store, steps=20, seed=1, tags={"round": 2}, format="jsonl"
    )
    assert (len(store), len(second)) == (30, 20)
    assert set(second.episodes().collect()["round"]) == {2}
    assert not np.array_equal(first.read()["obs"][0], second.read()["obs"][0])


@pytest.mark.parametrize("num_envs", [None, 3])
def test_a_policy_may_add_columns(store, num_envs):
    def policy(obs):
        return expstore.Act((obs[..., 2] > 0).astype(int), angle=obs[..., 2])

    batch = expstore.collect(
        "CartPole-v1", store, policy=policy, episodes=4, num_envs=num_envs
    ).read()
    assert_same(batch["angle"], batch["obs"][:, 2])
    assert (batch["action"] == (batch["angle"] > 0)).all()


def test_a_policy_with_state_is_told_of_resets_and_rewards(store):
    class Summing:
        total = np.zeros(2)

        def __call__(self, obs):
            return expstore.Act(np.zeros(2, int), so_far=self.total.copy())

        def reset(self, mask):
            self.total[mask] = 0

        def observe(self, reward, terminated, truncated):
            self.total += reward

    batch = expstore.collect("CartPole-v1", store, policy=Summing(), episodes=7, num_envs=2).read()
    assert batch["so_far"].tolist() == batch["t"].tolist()


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_hears_once_of_what_its_workers_warn_of(tmp_path):
    code = """
        import sys, warnings, gymnasium as gym, polars as pl, expstore
        from tests.support.envs import Counting
        class Mine(Counting): pass
        awkward = {"info": lambda env: {"x": object()}}
        gym.register("Mine-v0", Mine, disable_env_checker=True, kwargs=awkward)
        pl.DataFrame({"a": [1]}).sum()
        warnings.simplefilter("always", expstore.ExpstoreWarning)
        made = expstore.collect(
            "Mine-v0", sys.argv[1], policy=lambda obs: 4, episodes=2, workers=2,
            infos=True, dtypes={"acton": "int8"},
        )
        print(made.read()["action"])
    """
    result = run_python(code, tmp_path / "store")
    assert result.stdout == "[4 4 4 4 4 4]\n"
    assert result.stderr.count("ExpstoreWarning") == 2
    assert "info/x" in result.stderr
    assert "'acton'" in result.stderr


@pytest.mark.slow
def test_a_workers_exception_reaches_the_caller_and_its_steps_are_kept(local_place):
    def policy(obs):
        return 1 // int(obs[2] != 2)

    with pytest.raises(expstore.errors.WorkerError, match="ZeroDivisionError") as raised:
        expstore.collect(Counting, local_place.uri, policy=policy, episodes=2, workers=2)
    assert "in policy" in raised.value.__notes__[0]
    assert local_place.open().read()["t"].max() == 1


@pytest.mark.slow
def test_a_worker_that_dies_is_an_error_not_a_hang(store):
    with pytest.raises(expstore.errors.WorkerError, match="exit code 7"):
        expstore.collect(
            "CartPole-v1", store, policy=lambda obs: os._exit(7), episodes=2, workers=2
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": None}, "either steps or episodes"),
        ({"steps": 5}, "either steps or episodes"),
        ({"episodes": 0}, "episodes must be"),
        ({"workers": 0}, "workers must be"),
        ({"env": "CartPol-v1"}, "Did you mean"),
        ({"env": Counting()}, "function that makes an env"),
        ({"env": lambda: gym.make_vec("CartPole-v1")}, "use num_envs"),
        ({"engine": "spark"}, "unknown engine"),
        ({"policy": "random"}, "policy must be"),
        ({"format": "csv"}, "unknown format"),
    ],
)
def test_bad_arguments_are_named_before_a_store_is_made(local_place, arguments, message):
    with pytest.raises(expstore.ExpstoreError, match=message):
        expstore.collect(
            **{"env": "CartPole-v1", "store": local_place.uri, "episodes": 1} | arguments
        )
    assert local_place.paths() == []


def test_other_processes_cannot_reach_a_store_in_memory(memory_place):
    with pytest.raises(ValueError, match="workers=1"):
        expstore.collect("CartPole-v1", memory_place.uri, episodes=2, workers=2)
