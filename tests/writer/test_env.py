"""A writer that is told which env its steps are from."""

import gymnasium as gym
import numpy as np
import pytest

import expstore
from expstore.errors import ArgumentError
from tests.support.exports import check_that_tools_take


def pendulum_episode(width=3):
    return {
        "obs": np.linspace(0, 1, 3 * width, dtype=np.float32).reshape(3, width),
        "action": np.float32([[0.5], [1.5]]),
        "reward": [-1.0, -2.0],
        "truncated": [False, True],
    }


@pytest.mark.parametrize("is_vector", [False, True])
def test_episodes_get_the_env_that_a_recorder_would_give_them(store, tmp_path, is_vector):
    env = gym.make_vec("Pendulum-v1", 2) if is_vector else gym.make("Pendulum-v1")
    with store.writer(env=env, tags={"by": "hand"}) as writer:
        writer.write_episode(pendulum_episode(), tags={"take": 1})
        for _ in range(2):
            writer.write({"obs": np.zeros((1, 3), np.float32), "truncated": [True]})
    recorded = expstore.open(tmp_path / "recorded", "a")
    with expstore.record(env, recorded) as recorder:
        recorder.reset()
        recorder.step(recorder.action_space.sample())
    assert store.envs() == recorded.envs()
    rows = store.episodes().collect().select("env_id", "by").rows()
    assert rows == [("Pendulum-v1", "hand")] * 3


@pytest.mark.parametrize("env", ["Pendulum-v1", object()])
def test_what_has_no_spaces_is_refused(store, env):
    version = store.version
    with pytest.raises(ArgumentError, match=r"observation_space and action_space.* For a dm_env"):
        store.writer(env=env)
    assert expstore.open(store.uri).version == version


@pytest.mark.slow
def test_a_minari_export_has_the_spaces_and_the_spec(store, tmp_path):
    env = gym.make("Pendulum-v1")
    with store.writer(env=env) as writer:
        writer.write_episode(pendulum_episode())
    made = check_that_tools_take(store, tmp_path).recover_environment()
    assert (made.spec.id, made.action_space) == ("Pendulum-v1", env.action_space)


@pytest.mark.slow
def test_a_minari_export_leaves_out_a_space_that_the_steps_do_not_fit(store, tmp_path):
    import minari

    env = gym.make("Pendulum-v1")
    with store.writer(env=env) as writer:
        writer.write_episode(pendulum_episode(width=5))
    expstore.export_data(store, tmp_path / "wide-v0", format="minari")
    loaded = minari.MinariDataset(tmp_path / "wide-v0" / "data")
    assert (loaded.observation_space.shape, loaded.action_space) == ((5,), env.action_space)
