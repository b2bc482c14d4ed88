from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import expstore
from tests.support.batches import flat, run_python
from tests.support.envs import Counting, Sampling, stored_transitions

LENGTHS = [(1,), (2, 5), (4, 1, 1)]
every_mode = pytest.mark.parametrize("mode", list(AutoresetMode))


def counting(mode, copy=True, **options):
    makers = [partial(Counting, lane, lengths, **options) for lane, lengths in enumerate(LENGTHS)]
    return SyncVectorEnv(makers, autoreset_mode=mode, copy=copy)


def play(recorder, mode, count):
    recorder.action_space.seed(0)
    for _ in range(count):
        _, _, terminated, truncated, _ = recorder.step(recorder.action_space.sample())
        if mode is AutoresetMode.DISABLED and (done := terminated | truncated).any():
            recorder.reset(options={"reset_mask": done})


def true_transitions(env):
    return sorted(transition for lane in env.envs for transition in lane.transitions)


@every_mode
@pytest.mark.parametrize(
    ("max_rows", "copy"), [pytest.param(1, True, marks=pytest.mark.slow), (7, False), (1000, False)]
)
def test_the_store_holds_the_transitions_that_the_envs_made(memory_place, mode, copy, max_rows):
    store = memory_place.open("a")
    env = counting(mode, copy, reuse=False)
    with expstore.record(env, store, max_rows=max_rows) as recorder:
        recorder.reset(seed=10)
        play(recorder, mode, 20)
    assert sorted(stored_transitions(store)) == true_transitions(env)
    batch = store.read()
    episodes = store.episodes().collect()
    assert (batch["t"] == batch["obs"][:, 2]).all()
    assert len(episodes) == len({(lane, episode) for lane, episode, _ in batch["obs"].tolist()})
    assert episodes["reset_seed"].to_list() == [10, 11, 12] + [None] * (len(episodes) - 3)
    assert episodes["started_at"].null_count() == 0
    assert episodes["ended_at"].is_null().equals(episodes["outcome"] == "unfinished")


@every_mode
def test_a_manual_reset_ends_running_episodes_and_clears_a_pending_autoreset(store, mode):
    env = counting(mode)
    with expstore.record(env, store) as recorder:
        recorder.reset()
        play(recorder, mode, 1)
        recorder.reset(options={"reset_mask": np.array([True, False, True])})
        play(recorder, mode, 2)
        recorder.reset(seed=[7, None, 9])
        play(recorder, mode, 1)
    assert sorted(stored_transitions(store)) == true_transitions(env)
    batch = store.read()
    assert (batch["t"] == batch["obs"][:, 2]).all()
    assert store.episodes().collect()["reset_seed"].to_list()[-3:] == [7, None, 9]


@every_mode
def test_infos_belong_to_their_env_and_step(store, mode):
    def info(env):
        at_end = {"end": {"lane": env.lane, "why": "over"}} if env.is_over else {}
        return {"t": env.t, "at": np.full(2, env.lane)} | at_end

    with expstore.record(counting(mode, info=info), store, infos=True) as recorder:
        recorder.reset()
        play(recorder, mode, 12)
    table = store.steps().collect()
    assert sorted(name for name in table.columns if "/" in name) == [
        "info/at",
        "info/end/lane",
        "info/end/why",
        "info/t",
    ]
    lanes = {}
    for row in table.iter_rows(named=True):
        lane = row["obs"][0]
        is_last = row["terminated"] or row["truncated"]
        assert (row["info/t"], row["info/at"]) == (row["t"] + 1, [lane, lane])
        assert (row["info/end/lane"], row["info/end/why"]) == (
            (lane, "over") if is_last else (None, None)
        )
        lanes[row["episode"]] = lane if is_last else None
    assert dict(store.episodes().select("episode", "info/end/lane").collect().rows()) == lanes


@every_mode
def test_nested_and_text_observations(store, mode):
    def make():
        return Sampling(
            spaces.Dict(a=spaces.Text(5), b=spaces.Tuple([spaces.Discrete(99)] * 2)), length=2
        )

    env = SyncVectorEnv([make, make], autoreset_mode=mode)
    with expstore.record(env, store) as recorder:
        recorder.reset()
        play(recorder, mode, 2)
    for name, values in flat(store.read()["next_obs"]).items():
        assert values.tolist() == [flat(obs)[name] for lane in env.envs for obs in lane.seen[1:3]]


def test_annotations_and_tags(store):
    with expstore.record(counting(AutoresetMode.SAME_STEP), store, tags={"stage": 1}) as recorder:
        recorder.reset()
        recorder.set_tags(stage=2)
        with pytest.raises(ValueError, match="each of 3 envs"):
            recorder.annotate(logp=1.0)
        recorder.annotate(logp=np.float32([1, 2, 3]))
        play(recorder, None, 2)
    assert store.read(fill={"logp": 0})["logp"].tolist() == [1, 2, 0, 3, 0, 0]
    assert store.episodes().collect()["stage"].to_list() == [1, 1, 1, 2]


def test_misuse_is_a_clear_error(store):
    recorder = expstore.record(counting(AutoresetMode.DISABLED), store)
    with pytest.raises(RuntimeError, match="call reset"):
        recorder.step([0, 0, 0])
    recorder.reset()
    recorder.step([0, 0, 0])
    with pytest.raises(RuntimeError, match=r"envs \[0\] have ended"):
        recorder.step([0, 0, 0])
    recorder.close()
    with pytest.raises(RuntimeError, match="closed"):
        recorder.step([0, 0, 0])
    assert len(store) == 3


def test_the_mode_is_not_confused_by_another_env_of_the_same_class(store):
    env = counting(AutoresetMode.SAME_STEP)
    counting(AutoresetMode.NEXT_STEP)
    with expstore.record(env, store) as recorder:
        recorder.reset()
        play(recorder, None, 5)
    assert sorted(stored_transitions(store)) == true_transitions(env)


@every_mode
def test_a_monitor_counts_the_same_episodes(store, memory_place, mode):
    monitored = memory_place.open("a")
    for target, keep_steps in ((store, True), (monitored, False)):
        with expstore.record(counting(mode), target, keep_steps=keep_steps) as recorder:
            recorder.reset()
            play(recorder, mode, 15)
    columns = ["episode_length", "episode_return", "outcome"]
    assert (
        monitored.episodes()
        .select(columns)
        .collect()
        .equals(store.episodes().select(columns).collect())
    )


def test_the_native_cartpole_has_no_transition_across_a_reset(store):
    with expstore.record(gym.make_vec("CartPole-v1", 8), store) as recorder:
        recorder.reset(seed=0)
        play(recorder, None, 200)
    batch = store.read()
    moved = batch["obs"][:, 0] + 0.02 * batch["obs"][:, 1]
    np.testing.assert_allclose(batch["next_obs"][:, 0], moved, atol=1e-6)
    assert batch["terminated"].sum() > 30
    assert set(batch["reward"]) == {1}
    assert set(store.episodes().collect()["env_id"]) == {"CartPole-v1"}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.slow
def test_ales_own_vector_env_keeps_its_final_frames(store, mode):
    import ale_py

    env = ale_py.AtariVectorEnv(
        "breakout", 2, max_num_frames_per_episode=60, noop_max=0, autoreset_mode=mode
    )
    with expstore.record(env, store, infos=True) as recorder:
        recorder.reset(seed=0)
        play(recorder, mode, 40)
    batch = store.read(["obs", "next_obs", "truncated"])
    assert batch["truncated"].sum() >= 4
    assert (batch["next_obs"][:, :-1] == batch["obs"][:, 1:]).all()


@pytest.mark.slow
@pytest.mark.usefixtures("usual_exit")
def test_an_async_env_may_be_recorded_from_outside_or_inside_and_exit_flushes(tmp_path):
    code = """
        import sys, gymnasium as gym, expstore
        inside = lambda: expstore.record(gym.make("CartPole-v1"), sys.argv[1] + "/inside")
        env = expstore.record(gym.vector.AsyncVectorEnv([inside] * 2), sys.argv[1] + "/outside")
        env.reset(seed=0)
        for _ in range(100):
            env.step(env.action_space.sample())
        env.close()
        left_open = expstore.record(gym.make("CartPole-v1"), sys.argv[1] + "/left-open")
        left_open.reset(), left_open.step(0)
    """
    run_python(code, tmp_path)
    inside, outside = (expstore.open(tmp_path / name) for name in ("inside", "outside"))
    assert len(inside) > 150
    assert len(expstore.open(tmp_path / "left-open")) == 1
    assert sorted(stored_transitions(inside)) == sorted(stored_transitions(outside))


def test_a_native_env_that_ignores_the_reset_mask_joins_no_episodes(store):
    with expstore.record(gym.make_vec("CartPole-v1", 2), store) as recorder:
        recorder.reset(seed=0)
        play(recorder, None, 3)
        recorder.reset(options={"reset_mask": np.array([True, False])})
        play(recorder, None, 3)
    assert store.episodes().collect()["episode_length"].to_list() == [3, 3, 3, 3]


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_last_info_is_found_under_gymnasiums_wrappers(store, mode, as_list):
    env = counting(mode, info=lambda env: {"t": env.t})
    wrapped = gym.wrappers.vector.RecordEpisodeStatistics(env)
    with expstore.record(
        gym.wrappers.vector.DictInfoToList(wrapped) if as_list else wrapped, store
    ) as recorder:
        recorder.reset()
        play(recorder, mode, 8)
    episodes = store.episodes().collect().drop_nulls("episode_return")
    assert episodes["info/t"].equals(episodes["episode_length"])
    assert episodes["info/episode/l"].null_count() == 0
    assert "info/was_reset" not in episodes.columns
    assert sorted(stored_transitions(store)) == true_transitions(env)
