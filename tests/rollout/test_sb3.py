"""Recording Stable-Baselines3's VecEnvs."""

import copy
import multiprocessing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common import env_util, vec_env

import expstore
from expstore.errors import SchemaError, UnsupportedError, UsageError
from tests.support.envs import Counting, Sampling, stored_transitions
from tests.support.exports import check_that_tools_take

pytestmark = pytest.mark.slow

LENGTHS = [(1,), (2, 5), (4, 1, 1)]
MAKERS = [partial(Counting, lane, lengths) for lane, lengths in enumerate(LENGTHS)]


@pytest.fixture(scope="module", autouse=True)
def workers_share_their_imports():
    """Each worker of a SubprocVecEnv would otherwise take seconds to import PyTorch."""
    multiprocessing.set_forkserver_preload(["stable_baselines3"])


def make_vec_env(env_id):
    return env_util.make_vec_env(env_id, n_envs=2, seed=7)


def plain_loop(env, steps):
    """Each transition that a loop sees, with a reset in the middle of some episodes."""
    random = np.random.default_rng(0)
    transitions = []
    for step in range(steps):
        if step in (0, steps // 2):
            obs = env.reset().copy()
        actions = random.integers(5, size=env.num_envs)
        next_obs, rewards, dones, infos = env.step(actions)
        for lane, info in enumerate(infos):
            truncated = bool(dones[lane] and info["TimeLimit.truncated"])
            final = info["terminal_observation"] if dones[lane] else next_obs[lane]
            arrays = obs[lane], actions[lane], rewards[lane], final
            flags = bool(dones[lane]) and not truncated, truncated
            transitions.append((*(array.tolist() for array in arrays), *flags))
        obs = next_obs.copy()
    return transitions


@pytest.mark.parametrize(
    "make",
    [
        lambda: vec_env.DummyVecEnv(MAKERS),
        lambda: vec_env.SubprocVecEnv(MAKERS),
        lambda: vec_env.VecMonitor(vec_env.DummyVecEnv(MAKERS)),
        lambda: vec_env.VecNormalize(vec_env.DummyVecEnv(MAKERS)),
        # This one returns the same array from every step.
        lambda: vec_env.VecFrameStack(vec_env.DummyVecEnv(MAKERS), 3),
    ],
    ids=["dummy", "subproc", "monitor", "normalize", "stack"],
)
def test_the_store_holds_what_a_plain_loop_sees(store, make):
    plain = make()
    expected = plain_loop(plain, 20)
    plain.close()
    with expstore.record(make(), store, max_rows=7) as env:
        assert plain_loop(env, 20) == expected
    assert sorted(stored_transitions(store)) == sorted(expected)
    outcomes = set(store.episodes().collect()["outcome"])
    assert outcomes == {"terminated", "truncated", "unfinished"}


def test_dict_observations_keep_their_final_ones(store):
    space = gym.spaces.Dict(at=gym.spaces.Box(0, 1, (2,)), held=gym.spaces.Discrete(99), seed=0)
    inner = Sampling(space)
    inner.action_space = gym.spaces.Discrete(2)
    with expstore.record(vec_env.DummyVecEnv([lambda: inner]), store) as env:
        env.reset()
        for _ in range(4):
            env.step(np.array([1]))
    batch = store.read()
    for root, positions in (("obs", [0, 1, 2, 4]), ("next_obs", [1, 2, 3, 5])):
        for key in space:
            assert np.array_equal(batch[root][key], [inner.seen[n][key] for n in positions])


def test_infos_belong_to_their_step_and_hold_no_flag_or_observation(store):
    makers = [partial(make, info=lambda env: {"t": env.t}) for make in MAKERS]
    with expstore.record(vec_env.VecMonitor(vec_env.DummyVecEnv(makers)), store, infos=True) as env:
        plain_loop(env, 10)
    steps = store.steps().collect()
    assert (steps["info/t"] == steps["t"] + 1).all()
    names = {name for name in steps.columns if name.startswith("info/")}
    assert names == {"info/t", "info/episode/r", "info/episode/l", "info/episode/t"}
    ended = store.episodes().collect().drop_nulls("ended_at")
    assert ended["info/episode/r"].to_list() == ended["episode_return"].to_list()


def test_a_seed_is_stored_for_the_reset_that_it_was_used_in(store):
    with expstore.record(make_vec_env("Pendulum-v1"), store) as env:
        for seed in (None, None, 20):
            if seed:
                env.seed(seed)
            env.reset()
            env.step(np.float32([[0.5], [1]]))
    episodes = store.episodes().collect()
    assert episodes["reset_seed"].to_list() == [7, 8, None, None, 20, 21]
    assert set(episodes["env_id"]) == {"Pendulum-v1"}
    with pytest.warns(expstore.ExpstoreWarning, match="2 episodes have no seed"):
        findings = expstore.audit(store, replay=True)
    assert "replay" not in findings["check"]


def test_the_spec_names_a_wrapper_that_changes_the_steps(store):
    with expstore.record(vec_env.VecNormalize(make_vec_env("CartPole-v1")), store) as env:
        env.reset()
        env.step(np.array([0, 1]))
    [described] = store.envs()
    assert [w["name"] for w in described["spec"]["additional_wrappers"]] == ["VecNormalize"]


@pytest.mark.parametrize("keep_steps", [True, False])
def test_ppo_learns_through_the_recorder(store, tmp_path, keep_steps):
    recorder = expstore.record(make_vec_env("CartPole-v1"), store, keep_steps=keep_steps)
    env = vec_env.VecNormalize(recorder)
    env.set_tags(algorithm="ppo")
    model = sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=3, device="cpu").learn(256)
    model.save(tmp_path / "model")
    env.save(tmp_path / "statistics")
    env.close()
    episodes = store.episodes().collect()
    assert episodes["episode_length"].sum() == 256
    assert set(episodes["algorithm"]) == {"ppo"}
    assert episodes["reset_seed"].drop_nulls().to_list() == [3, 4]
    returns = episodes["episode_return"].drop_nulls()
    assert sorted(returns) == sorted(info["r"] for info in model.ep_info_buffer)
    if keep_steps:
        check_that_tools_take(store, tmp_path)
    else:
        assert "obs" not in store.schema


def test_the_wrapped_envs_attributes_can_be_read_and_set(store):
    inner = vec_env.VecNormalize(vec_env.DummyVecEnv(MAKERS))
    with expstore.record(inner, store) as env:
        env.training = False
        assert inner.training is False
        assert env.obs_rms is inner.obs_rms
        assert vec_env.unwrap_vec_normalize(env) is inner
        assert env.get_attr("lane") == [0, 1, 2]
        with pytest.raises(UsageError, match="cannot be pickled"):
            copy.copy(env)


def test_a_step_in_two_calls_takes_the_actions_as_they_were_sent(store):
    inner = vec_env.DummyVecEnv(MAKERS)
    with expstore.record(inner, store) as env:
        with pytest.raises(UsageError, match=r"call reset\(\) first"):
            env.step(np.array([0, 0, 0]))
        env.reset()
        with pytest.raises(SchemaError, match="action"):
            env.step(np.array([0, 0]))
        with pytest.raises(UsageError, match="step_async"):
            env.step_wait()
        actions = np.array([1, 2, 3])
        env.annotate(value=[0.1, 0.2, 0.3])
        env.step_async(actions)
        actions[:] = 0
        env.step_wait()
    assert stored_transitions(store) == [lane.transitions[0] for lane in inner.envs]
    assert store.read()["action"].tolist() == [1, 2, 3]
    assert store.read()["value"].tolist() == [0.1, 0.2, 0.3]


def test_an_episode_is_judged_as_its_step_says_done(store):
    with expstore.record(vec_env.DummyVecEnv(MAKERS), store) as env:
        env.reset()
        for _ in range(2):
            env.step(np.array([0, 0, 0]))
            env.discard_episode(lane=0)
        env.tag_episode(lane=1, success=True)
    assert set(store.read()["obs"][:, 0]) == {1, 2}
    assert store.where("success").read()["obs"].tolist() == [[1, 0, 0], [1, 0, 1]]


def test_a_vec_env_that_loses_its_final_observations_is_refused(store):
    class Forgetful(vec_env.DummyVecEnv):
        def step_wait(self):
            return *super().step_wait()[:3], [{}, {}, {}]

    with expstore.record(Forgetful(MAKERS), store) as env:
        env.reset()
        with pytest.raises(UnsupportedError, match="terminal_observation"):
            env.step(np.array([0, 0, 0]))
    assert store.episodes().collect().is_empty()


def test_actions_that_a_vec_env_does_not_batch_are_refused(tmp_path):
    env = Counting()
    env.action_space = gym.spaces.Tuple([gym.spaces.Discrete(2)])
    with pytest.raises(UnsupportedError, match="each env inside"):
        expstore.record(vec_env.DummyVecEnv([lambda: env]), tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_spec_that_cannot_leave_its_process_is_named_as_the_cause(tmp_path):
    def clipped():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: min(reward, 1))

    with pytest.raises(UnsupportedError, match="in place of a lambda"):
        expstore.record(vec_env.SubprocVecEnv([clipped]), tmp_path / "store")
    assert not (tmp_path / "store").exists()
