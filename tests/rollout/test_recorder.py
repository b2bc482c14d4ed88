import datetime
import gc
import json
import os
import signal
import warnings
import weakref

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

import expstore
from tests.support.batches import eventually, flat
from tests.support.envs import Counting, Sampling, stored_transitions

SPACES = {
    "box": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar box": spaces.Box(-1, 1, (), np.float32),
    "image": spaces.Box(0, 255, (8, 8, 3), np.uint8),
    "bool box": spaces.Box(0, 1, (2,), np.bool_),
    "discrete": spaces.Discrete(5, start=-2),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "multi-binary": spaces.MultiBinary(4),
    "text": spaces.Text(8, min_length=0, charset='ab é"\n'),
    "nested": spaces.Dict(
        pixels=spaces.Box(0, 255, (4, 4), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(2), spaces.Dict(name=spaces.Text(3))]),
    ),
}


def play(env, episodes, seed=None):
    for _ in range(episodes):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass


@pytest.mark.parametrize("max_rows", [1, 4, 1000])
@pytest.mark.parametrize("reuse", [False, True])
def test_the_store_holds_the_transitions_that_the_env_made(store, reuse, max_rows):
    env = Counting(lengths=(1, 3, 9, 1), reuse=reuse)
    with expstore.record(env, store, max_rows=max_rows) as recorder:
        play(recorder, 5)
    assert stored_transitions(store) == env.transitions
    assert store.episodes().collect()["episode_return"].to_list() == [1, 6, 45, 1, 1]


def test_a_reset_in_mid_episode_leaves_it_unfinished(store):
    env = Counting(lengths=(3,))
    with expstore.record(env, store) as recorder:
        for seed, count in enumerate((2, 0, 3, 1)):
            recorder.reset(seed=seed)
            for _ in range(count):
                recorder.step(0)
    assert stored_transitions(store) == env.transitions
    episodes = store.episodes().select("episode_length", "outcome", "reset_seed").collect()
    assert episodes.rows() == [(2, "unfinished", 0), (3, "terminated", 2), (1, "unfinished", 3)]


@pytest.mark.slow
def test_a_40000_step_episode(store):
    env = Counting(lengths=(40_000,))
    with expstore.record(env, store) as recorder:
        play(recorder, 1)
    assert stored_transitions(store) == env.transitions
    assert store.episodes().collect()["episode_length"].to_list() == [40_000]


@pytest.mark.parametrize(
    "id",
    [
        "CartPole-v1",
        "Pendulum-v1",
        "Blackjack-v1",
        "FrozenLake-v1",
        pytest.param("ale_py:ALE/Pong-v5", marks=pytest.mark.slow),
    ],
)
def test_a_real_env_replays_from_its_seed_and_actions(local_place, id):
    with expstore.record(gym.make(id, max_episode_steps=30), local_place.uri) as recorder:
        play(recorder, 1, seed=2**64 - 1)
    store = local_place.open()
    episode = store.episodes().collect().row(0, named=True)
    batch = store.read()
    assert episode["env_id"] == id.rpartition(":")[2]
    again = gym.make(recorder.spec)
    again.reset(seed=episode["reset_seed"])
    for t, action in enumerate(batch["action"]):
        obs, reward, *_ = again.step(action)
        assert reward == batch["reward"][t]
        for name, values in flat({"obs": batch["next_obs"]}).items():
            np.testing.assert_array_equal(values[t], flat({"obs": obs})[name])


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("format", ["parquet", pytest.param("jsonl", marks=pytest.mark.slow)])
def test_every_fixed_shape_space_and_text(store, format, name):
    space = SPACES[name]
    space.seed(0)
    env = Sampling(space)
    actions = [space.sample() for _ in range(3)]
    with expstore.record(env, store, format=format) as recorder:
        recorder.reset()
        for action in actions:
            recorder.step(action)
    batch = store.read()
    for column, values in (("obs", env.seen[:-1]), ("next_obs", env.seen[1:]), ("action", actions)):
        for leaf, stored in flat({column: batch[column]}).items():
            expected = [flat({column: value})[leaf] for value in values]
            assert stored.tolist() == np.array(expected).tolist()
            assert stored.dtype.kind == "T" or stored.dtype == np.array(expected).dtype
    if name == "nested":
        assert type(batch["obs"]["pair"]) is type(
            concatenate(space, actions, create_empty_array(space, 3))["pair"]
        )


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Sequence(spaces.Discrete(2))),
        spaces.Sequence(spaces.Dict(word=spaces.Text(3))),
        spaces.Dict(a=spaces.OneOf([spaces.Discrete(2)])),
    ],
)
def test_a_space_with_no_fixed_shape_is_refused_before_a_store_is_made(local_place, space):
    with pytest.raises(NotImplementedError, match="no fixed shape"):
        expstore.record(Sampling(space), local_place.uri)
    assert local_place.paths() == []
    with expstore.record(Sampling(space), local_place.uri, keep_steps=False) as recorder:
        play(recorder, 1)
    assert local_place.open().episodes().collect()["episode_return"].to_list() == [3]


def test_times_spec_and_spaces_are_kept(store):
    before = datetime.datetime.now(datetime.UTC)
    with expstore.record(gym.make("CartPole-v1", sutton_barto_reward=True), store) as recorder:
        play(recorder, 2)
    times = [
        time
        for row in store.episodes().select("started_at", "ended_at").collect().rows()
        for time in row
    ]
    assert [before, *times] == sorted([before, *times])
    assert times[-1] <= datetime.datetime.now(datetime.UTC)
    [env] = store.envs()
    assert (env["spec"]["id"], env["spec"]["max_episode_steps"]) == ("CartPole-v1", 500)
    assert env["spec"]["kwargs"] == {"sutton_barto_reward": True}
    assert env["action_space"] == {
        "type": "Discrete",
        "dtype": "int64",
        "shape": [],
        "n": 2,
        "start": 0,
    }
    assert env["observation_space"]["high"][1] == "Infinity"
    json.dumps(env, allow_nan=False)
    env["spec"].clear()
    assert store.envs()[0]["spec"]["id"] == "CartPole-v1"


def test_actions_of_mixed_dtypes_take_their_spaces(store):
    with expstore.record(gym.make("Pendulum-v1"), store) as recorder:
        recorder.reset(seed=0)
        for action in (np.array([0.1]), np.float32([0.2]), [0.3]):
            recorder.step(action)
    assert store.read()["action"].tobytes() == np.float32([0.1, 0.2, 0.3]).tobytes()


def test_observations_keep_a_dtype_wider_than_their_spaces(store):
    env = gym.wrappers.TransformObservation(Counting(), lambda obs: obs.astype("f8") + 1e-12, None)
    with expstore.record(env, store) as recorder:
        play(recorder, 1)
    assert store.read()["obs"][0].tolist() == [1e-12] * 3


def test_misuse_is_a_clear_error_and_loses_nothing(store):
    env = Counting(lengths=(2,))
    recorder = expstore.record(env, store)
    with pytest.raises(RuntimeError, match="call reset"):
        recorder.step(0)
    recorder.reset()
    for action in (0.5, [1, 2], 2**70):
        with pytest.raises(ValueError, match="'action'"):
            recorder.step(action)
    recorder.step(0)
    recorder.step(1)
    with pytest.raises(RuntimeError, match="has ended"):
        recorder.step(0)
    recorder.close()
    recorder.close()
    for call in (recorder.reset, lambda: recorder.step(0), recorder.annotate, recorder.flush):
        with pytest.raises(expstore.ExpstoreError, match="closed"):
            call()
    assert stored_transitions(store) == env.transitions
    assert len(store) == 2


def test_a_step_that_fails_ends_the_episode_where_it_was(store):
    env = gym.wrappers.TransformObservation(
        Counting(), lambda obs: obs[:2] if obs[2] == 2 else obs, None
    )
    with expstore.record(env, store) as recorder:
        recorder.reset()
        recorder.step(0)
        with pytest.raises(ValueError, match=r"expected float32\[3\], received float32\[2\]"):
            recorder.step(0)
        with pytest.raises(RuntimeError, match="call reset"):
            recorder.step(0)
        recorder.reset()
        recorder.step(0)
    assert store.read()["t"].tolist() == [0, 0]


@pytest.mark.parametrize("other", ["Acrobot-v1", "Pendulum-v1"])
def test_an_env_of_other_shapes_is_refused_at_its_first_reset(store, other):
    with expstore.record(gym.make("CartPole-v1"), store) as recorder:
        recorder.reset()
    with (
        expstore.record(gym.make(other), store) as recorder,
        pytest.raises(ValueError, match=r"column '(obs|action)'"),
    ):
        recorder.reset()


def test_annotations_and_tags(store):
    with expstore.record(
        Counting(lengths=(2,)), store, tags={"stage": 1, "fixed": "x"}
    ) as recorder:
        recorder.reset()
        recorder.set_tags(stage=2)
        recorder.annotate(logp=-1.0)
        recorder.annotate(model={"value": np.float32([1, 2])})
        with pytest.raises(ValueError, match="reserved"):
            recorder.annotate(reward=1.0)
        recorder.step(0)
        recorder.step(0)
        play(recorder, 1)
    table = store.steps().collect()
    assert table["logp"].to_list() == [-1, None, None, None]
    assert table["model/value"].to_list() == [[1, 2], None, None, None]
    assert store.episodes().select("stage", "fixed").collect().rows() == [(1, "x"), (2, "x")]


def awkward_info(env):
    info = {
        "x": np.nan if env.t == 1 else env.t / 2,
        "deep": {"at": np.full(2, env.t), 3: "three"},
        "none": None,
    }
    info |= {"object": object(), "growing": list(range(env.t))}
    return info | ({"success": True} if env.is_over else {})


def test_infos_are_stored_and_what_cannot_be_is_warned_of_once(store, format):
    with (
        expstore.record(
            Counting(lengths=(2,), info=awkward_info), store, infos=True, format=format
        ) as recorder,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        play(recorder, 3)
    assert [str(warning.message).split("'")[1] for warning in caught] == [
        "info/object",
        "info/growing",
    ]
    table = store.steps().head(2).collect()
    np.testing.assert_equal(table["info/x"].to_list(), [np.nan, 1.0])
    assert table.select("info/deep/at", "info/deep/3", "info/growing", "info/success").rows() == [
        ([1, 1], "three", [0], None),
        ([2, 2], "three", None, True),
    ]


@pytest.mark.parametrize("keep_steps", [0, 1])
def test_a_number_for_keep_steps_leaves_a_sound_store(store, keep_steps):
    with expstore.record(Counting(), store, keep_steps=keep_steps) as recorder:
        play(recorder, 1)
    expstore.collect(Counting, store, episodes=1, keep_steps=keep_steps)
    assert store.episodes().collect()["episode_length"].to_list() == [3, 3]
    assert len(store) == 6 * keep_steps
    with pytest.raises(ValueError, match="keep_steps must be True or False"):
        expstore.record(Counting(), store, keep_steps="no")


def test_a_monitor_keeps_episodes_of_any_envs_and_no_steps(local_place, store):
    with expstore.record(Counting(info=awkward_info), store, keep_steps=False) as recorder:
        play(recorder, 2)
    with expstore.record(gym.make("Pendulum-v1"), store, keep_steps=False) as recorder:
        play(recorder, 1)
    episodes = (
        store.episodes().select("episode_length", "env_id", "info/success", "info/x").collect()
    )
    assert episodes.rows() == [
        (3, None, True, 1.5),
        (3, None, True, 1.5),
        (200, "Pendulum-v1", None, None),
    ]
    assert (len(store), local_place.paths("steps"), "obs" in store.schema) == (0, [], False)
    with pytest.raises(KeyError, match="without its steps"):
        store.episode(0)


def test_an_idle_recorder_commits_on_time(store):
    with expstore.record(Counting(), store, max_seconds=0.05) as recorder:
        recorder.reset()
        recorder.step(0)
        eventually(lambda: len(store) == 1)


@pytest.mark.slow
def test_the_timer_takes_steps_while_the_loop_adds_more(store):
    env = Counting(lengths=(5, 17))
    with expstore.record(env, store, max_seconds=0.001) as recorder:
        while store.version < 12:
            play(recorder, 20)
    assert stored_transitions(store) == env.transitions


@pytest.fixture
def no_garbage_collection():
    """Python drops a KeyboardInterrupt that lands in a collector's callback, such as JAX's."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_ctrl_c_at_any_moment_loses_and_repeats_no_returned_step(memory_place, seed):
    store = memory_place.open("a")
    env = Counting(lengths=(5, 17))
    recorder = expstore.record(env, store, max_rows=50)
    play(recorder, 1)

    def run():
        signal.setitimer(signal.ITIMER_REAL, np.random.default_rng(seed).uniform(0.001, 0.03))
        play(recorder, 10**4)

    previous = signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run()
    signal.signal(signal.SIGALRM, previous)
    recorder.close()
    assert stored_transitions(store) in (env.transitions, env.transitions[:-1])


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [("CartPole-v1", {}, "gym.make"), (Counting(), {"max_row": 1}, "unknown option 'max_row'")],
)
def test_bad_arguments_are_named(store, env, options, message):
    with pytest.raises(expstore.ExpstoreError, match=message):
        expstore.record(env, store, **options)


@pytest.mark.slow
def test_a_signal_handler_may_flush_at_any_moment(memory_place):
    store = memory_place.open("a")
    env = Counting(lengths=(5, 17))
    flushes = []

    def flush(*_):
        recorder.flush()
        flushes.append(True)
        if len(flushes) < 150:
            signal.setitimer(signal.ITIMER_REAL, 0.0005)

    previous = signal.signal(signal.SIGALRM, flush)
    with expstore.record(env, store, max_rows=20) as recorder:
        play(recorder, 1)
        signal.setitimer(signal.ITIMER_REAL, 0.0005)
        while len(flushes) < 150:
            play(recorder, 1)
    signal.signal(signal.SIGALRM, previous)
    assert stored_transitions(store) == env.transitions


def test_an_env_may_reset_to_integers_and_go_on_in_floats(store):
    for _ in range(2):
        env = gym.wrappers.TransformObservation(
            Counting(), lambda obs: obs / 2 if obs[2] else obs.astype(int), None
        )
        with expstore.record(env, store) as recorder:
            play(recorder, 1)
    assert store.read()["obs"][:, 2].tolist() == [0, 0.5, 1] * 2


def test_a_seed_too_large_to_keep_is_warned_of(store):
    with (
        expstore.record(Counting(), store) as recorder,
        pytest.warns(expstore.ExpstoreWarning, match="reset_seed"),
    ):
        play(recorder, 1, seed=2**100)
    assert store.episodes().collect()["reset_seed"].to_list() == [None]


@pytest.mark.slow
def test_a_closed_recorder_lets_go_of_its_env(store):
    with expstore.record(Counting(), store) as recorder:
        play(recorder, 1)
    env = weakref.ref(recorder.env)
    writer = recorder._pipeline
    del recorder
    gc.collect()
    assert writer.is_closed
    assert env() is None
