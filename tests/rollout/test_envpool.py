"""Recording EnvPool's pools."""

import dm_env
import gymnasium as gym
import numpy as np
import pytest

import expstore
from expstore.errors import ArgumentError, ExpstoreWarning, SchemaError, UnsupportedError
from tests.support.envs import stored_transitions
from tests.support.exports import check_that_tools_take

# EnvPool gives float64 bounds to its float32 spaces.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*precision lowered")]
either_interface = pytest.mark.parametrize("interface", ["gymnasium", "dm"])

ACTIONS = np.random.default_rng(0).integers(2, size=(80, 3))
RESETS = (0, 30)


def make_pool(*arguments, **options):
    # This import takes seconds, which the processes that only collect these tests are spared.
    import envpool

    return envpool.make(*arguments, **options)


def cartpoles(interface="gymnasium", **options):
    """Some of these fall, and others reach the time limit."""
    return make_pool("CartPole-v1", interface, num_envs=3, max_episode_steps=15, **options)


def play(pool, actions=ACTIONS):
    results = []
    for step, action in enumerate(actions):
        if step in RESETS:
            results.append(pool.reset())
        results.append(pool.step(action))
    return results


def plain_loop(pool, actions=ACTIONS):
    """The transitions of a pool with Gymnasium's interface. The step after an end is none."""
    transitions = []
    for step, action in enumerate(actions):
        if step in RESETS:
            obs, _ = pool.reset()
            has_ended = np.zeros(len(pool), bool)
        next_obs, reward, terminated, truncated, _ = pool.step(action)
        arrays = obs, action, reward, next_obs, terminated, truncated
        transitions += zip(*(array[~has_ended].tolist() for array in arrays), strict=True)
        obs, has_ended = next_obs, terminated | truncated
    return transitions


@either_interface
def test_the_store_holds_what_a_plain_loop_sees(store, interface):
    with expstore.record(cartpoles(interface), store, infos=True, max_rows=50) as pool:
        results = play(pool)
    unwrapped = play(cartpoles(interface))
    assert list(map(type, results)) == list(map(type, unwrapped))
    np.testing.assert_equal(results, unwrapped)
    assert sorted(stored_transitions(store)) == sorted(plain_loop(cartpoles()))
    steps = store.steps().collect()
    assert (steps["info/elapsed_step"] == steps["t"] + 1).all()
    episodes = store.episodes().collect()
    assert set(episodes["outcome"]) == {"terminated", "truncated", "unfinished"}
    assert set(episodes["info/env_id"].drop_nulls()) == {0, 1, 2}
    assert episodes["reset_seed"].count() == 0


@either_interface
def test_dict_observations_hold_no_infos(store, tmp_path, interface):
    def make(interface):
        return make_pool("CheetahRun-v1", interface, num_envs=1, max_episode_steps=3)

    actions = np.random.default_rng(0).uniform(-1, 1, (5, 1, 6))
    with expstore.record(make(interface), store) as pool:
        play(pool, actions)
    seen = [result[0] for result in play(make("gymnasium"), actions)]
    batch = store.read()
    assert set(batch["obs"]) == {"position", "velocity"}
    for root, positions in (("obs", [0, 1, 2, 4]), ("next_obs", [1, 2, 3, 5])):
        for key, values in batch[root].items():
            assert np.array_equal(values, [seen[n][key][0] for n in positions])
    assert batch["truncated"].tolist() == [False, False, True, False]
    check_that_tools_take(store, tmp_path)


@either_interface
def test_without_steps_the_episodes_are_the_same(store, tmp_path, interface):
    bare = expstore.open(tmp_path / "bare", "a")
    for target, keep_steps in ((store, True), (bare, False)):
        with expstore.record(cartpoles(interface), target, keep_steps=keep_steps) as pool:
            play(pool)
    names = "episode_length", "episode_return", "outcome"
    assert bare.episodes().select(names).collect().equals(store.episodes().select(names).collect())
    assert "obs" not in bare.schema


def test_the_recorder_is_the_kind_of_env_that_the_pool_is(store):
    inner = cartpoles("dm")
    with expstore.record(inner, store) as pool:
        assert isinstance(pool, dm_env.Environment)
        assert (len(pool), pool.config) == (3, inner.config)
        assert pool.action_spec() == inner.action_spec()
    with expstore.record(cartpoles(render_mode="rgb_array"), store) as pool:
        assert isinstance(pool, gym.vector.VectorEnv)
        assert isinstance(pool, gym.Env)
        assert pool.spec.config.max_episode_steps == 15
        with pytest.warns(ExpstoreWarning, match="envpool.make"):
            gym.wrappers.vector.RecordEpisodeStatistics(pool).reset(seed=1)
        assert len(pool.render(env_ids=[0, 2])) == 2


def test_a_pool_inside_a_wrapper_of_gymnasiums_is_recorded(store):
    with expstore.record(gym.wrappers.vector.RecordEpisodeStatistics(cartpoles()), store) as pool:
        play(pool)
    assert sorted(stored_transitions(store)) == sorted(plain_loop(cartpoles()))


@either_interface
def test_a_refused_call_moves_no_env(store, interface):
    with expstore.record(cartpoles(interface), store) as pool:
        pool.reset()
        for refused in (
            lambda: pool.step(np.array([0]), np.array([1])),
            lambda: pool.step(ACTIONS[0], np.array([2, 1, 0])),
            lambda: pool.reset(np.array([1])),
            lambda: pool.reset(options={"reset_mask": np.array([True, False, False])}),
            lambda: pool.send(ACTIONS[0]),
            pool.recv,
            pool.async_reset,
            pool.xla,
        ):
            with pytest.raises(UnsupportedError, match="for all envs together"):
                refused()
        with pytest.raises(SchemaError, match="action"):
            pool.step(np.array([0, 1]))
        pool.step(ACTIONS[0], pool.all_env_ids)
    assert stored_transitions(store) == plain_loop(cartpoles(), ACTIONS[:1])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [("CartPole-v1", {"batch_size": 2}, "without batch_size"), ("Go9x9-v1", {}, "several players")],
)
def test_a_pool_whose_rows_are_not_its_envs_is_refused(tmp_path, task, options, message):
    with pytest.raises(UnsupportedError, match=message):
        expstore.record(make_pool(task, "dm", num_envs=4, **options), tmp_path / "store")
    assert not (tmp_path / "store").exists()


@either_interface
def test_collect_refuses_a_pool(store, interface):
    with pytest.raises(ArgumentError, match="use num_envs"):
        expstore.collect(lambda: cartpoles(interface), store, steps=3)
