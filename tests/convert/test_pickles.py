"""Steps in pickles and in PyTorch's files, against the steps that were put into them."""

import collections
import dataclasses
import gzip
import pickle
import random
import re
from contextlib import suppress

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import ExpstoreError, SourceError
from tests.support.sources import FIELD, episode_rows, imported, needs_field, says

Transition = collections.namedtuple("Transition", "state action next_state reward done")
LENGTHS = (3, 5, 4)


@dataclasses.dataclass
class Step:
    state: object
    action: object
    reward: object
    next_state: object
    done: object


class ReplayBuffer:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def foreign(name, **attributes):
    """The pickle of an object of a library that is not installed."""
    module, _, name = name.rpartition(".")
    return f"c{module}\n{name}\n)\x81".encode("latin1") + pickle.dumps(attributes, 2)[2:-1] + b"b."


def make_episodes():
    rng = np.random.default_rng(0)
    episodes = []
    for length in LENGTHS:
        obs = rng.normal(size=(length + 1, 2)).astype(np.float32)
        actions = rng.integers(3, size=length).tolist()
        rewards = rng.normal(size=length).tolist()
        dones = [t == length - 1 for t in range(length)]
        episodes.append(list(zip(obs[:-1], actions, rewards, obs[1:], dones, strict=True)))
    return episodes


EPISODES = make_episodes()
STEPS = [step for episode in EPISODES for step in episode]
NAMES = ("obs", "action", "reward", "next_obs", "done")


def as_dict(step):
    return dict(zip(NAMES, step, strict=True))


def as_arrays(steps):
    return as_dict(map(np.array, zip(*steps, strict=True)))


def dumped(tmp_path, value):
    path = tmp_path / "a.pkl"
    path.write_bytes(value if isinstance(value, bytes) else pickle.dumps(value))
    return path


def assert_steps(store, steps=STEPS, lengths=LENGTHS):
    got = store.read()
    for name, expected in as_arrays(steps).items():
        ours = got["terminated"] | got["truncated"] if name == "done" else got[name]
        np.testing.assert_allclose(ours.reshape(expected.shape), expected, 1e-6, err_msg=name)
    assert [length for length, _ in episode_rows(store)] == list(lengths)


SHAPES = {
    "deque": collections.deque(STEPS, maxlen=100),
    "lists": [list(step) for step in STEPS],
    "floats as flags": [(*step[:4], float(step[4])) for step in STEPS],
    "named tuples": [Transition(s, a, following, r, d) for s, a, r, following, d in STEPS],
    "reward first": [(r, d, following, s, a) for s, a, r, following, d in STEPS],
    "with infos": [(*step, {"lives": 1}) for step in STEPS],
    "dicts": list(map(as_dict, STEPS)),
    "batches of one": [as_arrays([step]) for step in STEPS],
    "dataclasses": [Step(*step) for step in STEPS],
    "ring of tuples": ReplayBuffer(capacity=20, memory=STEPS + [None] * 8),
    "appended": b"".join(pickle.dumps(as_dict(step)) for step in STEPS),
    "episodes of tuples": EPISODES,
    "episodes of dicts": [list(map(as_dict, episode)) for episode in EPISODES],
    "episodes of arrays": list(map(as_arrays, EPISODES)),
    "wrapped episodes": {"seed": 1, "runs": [{"steps": list(map(as_dict, e))} for e in EPISODES]},
    "episodes by number": dict(enumerate(map(as_arrays, EPISODES))),
    "arrays": as_arrays(STEPS),
    "dict of lists": as_dict(map(list, zip(*STEPS, strict=True))),
    "dict of episodes": {name: [as_arrays(e)[name] for e in EPISODES] for name in NAMES},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_steps_in_any_shape(tmp_path, shape):
    assert_steps(imported(dumped(tmp_path, SHAPES[shape]))[0])


@pytest.mark.parametrize("shape", ["dicts", "arrays", "episodes of arrays"])
def test_objects_that_numpy_saved(tmp_path, shape):
    np.save(tmp_path / "a.npy", np.array(SHAPES[shape], object))
    assert_steps(imported(tmp_path / "a.npy")[0])


def test_objects_in_an_npz(tmp_path):
    infos = np.array([{"lives": t} for t in range(len(STEPS))])
    np.savez(tmp_path / "a.npz", **as_arrays(STEPS), infos=infos)
    store, _ = imported(tmp_path / "a.npz")
    assert_steps(store)
    assert store.read()["info"]["lives"].tolist() == list(range(len(STEPS)))


@pytest.mark.parametrize(
    "change",
    [
        lambda s, a, r, following, d: (s, float(a), r, following, d),
        lambda s, a, r, following, d: (s, a, r, following, d, False),
        lambda s, a, r, following, d: (s, a, r, following, not d),
        lambda s, a, r, following, d: (s, a, r, following + 1, d),
    ],
    ids=["two floats", "two flags", "a mask", "no chain"],
)
def test_an_order_that_the_values_do_not_show_is_asked_for(tmp_path, change):
    episodes = [[change(*step) for step in episode] for episode in EPISODES]
    for value in (episodes, [step for episode in episodes for step in episode]):
        with pytest.raises(SourceError, match="--map 0=obs --map 1=action") as refusal:
            imported(dumped(tmp_path, value))
        rename = dict(re.findall(r"--map (\d)=(\w+)", str(refusal.value)))
        got = imported(tmp_path / "a.pkl", rename=rename)[0].read()
        np.testing.assert_allclose(got["reward"], as_arrays(STEPS)["reward"], 1e-6)


def test_a_tuple_of_arrays_needs_its_names(tmp_path):
    path = dumped(tmp_path, tuple(as_arrays(STEPS).values()))
    with pytest.raises(SourceError, match="--map"):
        imported(path)
    assert_steps(imported(path, rename=dict(zip("01234", NAMES, strict=True)))[0])


def test_vectors_alone_are_steps_and_matrices_are_episodes(tmp_path):
    for shape, steps in (((2,), 5), ((3, 2), 15)):
        value = [{"obs": np.full(shape, t), "action": np.ones(shape)} for t in range(5)]
        assert imported(dumped(tmp_path, value))[1].steps == steps


def test_steps_of_a_vector_env_are_lanes(tmp_path):
    lanes = [EPISODES[0] + EPISODES[2], EPISODES[2] + EPISODES[0]]
    value = [as_arrays(steps) for steps in zip(*lanes, strict=True)]
    store, _ = imported(dumped(tmp_path, value))
    assert sorted(episode_rows(store, "agent")) == [
        (length, "done", lane) for length in (3, 4) for lane in (0, 1)
    ]


def test_lanes_show_without_next_obs_or_are_declared(tmp_path):
    lanes = np.array([0, 100, 200])
    steps = [
        {"obs": lanes[:, None] + t, "reward": np.ones(3), "done": lanes == t} for t in range(8)
    ]
    assert sorted(episode_rows(imported(dumped(tmp_path, steps))[0]))[0] == (1, "done")
    assert imported(tmp_path / "a.pkl")[1].episodes == 4
    assert imported(dumped(tmp_path, steps[1:]))[1].episodes == 7
    assert imported(tmp_path / "a.pkl", boundaries="lane-axis")[1].episodes == 3


def test_a_folder_has_other_pickles_too(tmp_path):
    for number, episode in enumerate(EPISODES):
        (tmp_path / f"{number}.pkl").write_bytes(pickle.dumps(episode))
    others = {"rewards": {"rewards": [1.0]}, "losses": [(1, 0.5), (2, 0.4)], "args": {"lr": 1}}
    others["stats"] = {"obs": {"mean": np.ones(9)}, "action": {"mean": np.ones(2)}}
    for name, value in others.items():
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps(value))
    (tmp_path / "cut.pkl").write_bytes(pickle.dumps(STEPS)[:-20])
    with pytest.warns(expstore.ExpstoreWarning, match="cut.pkl.*cut short"):
        store, result = imported(tmp_path)
    assert_steps(store)
    assert says(result, "args.pkl, losses.pkl, rewards.pkl, stats.pkl")


def test_softlearnings_paths_without_a_flag_stay_unfinished(tmp_path):
    paths = [{"observations": np.ones((n, 2)), "rewards": np.ones((n, 1))} for n in LENGTHS]
    for pack in (bytes, gzip.compress):
        store, _ = imported(dumped(tmp_path, pack(pickle.dumps(paths))), format="softlearning")
        assert episode_rows(store) == [(length, "unfinished") for length in LENGTHS]


def ring(steps, capacity):
    arrays = {n: np.zeros((capacity, *a.shape[1:]), a.dtype) for n, a in as_arrays(steps).items()}
    for number, step in enumerate(steps):
        for name, cell in as_dict(step).items():
            arrays[name][number % capacity] = cell
    return arrays


@pytest.mark.parametrize(("capacity", "lengths"), [(20, LENGTHS), (12, LENGTHS), (7, (3, 4))])
def test_a_buffer_gives_only_the_rows_that_were_written(tmp_path, capacity, lengths):
    cursor = len(STEPS) % capacity
    size = min(len(STEPS), capacity)
    for counts in (
        {"ptr": cursor, "size": size},
        {"idx": cursor, "full": size == capacity},
        {"_top": cursor, "size": capacity},
        {"mem_cntr": len(STEPS)},
    ):
        store, _ = imported(dumped(tmp_path, ReplayBuffer(**ring(STEPS, capacity), **counts)))
        assert_steps(store, STEPS[-size:], lengths)


def test_tianshous_vector_buffer(tmp_path):
    halves = ring(STEPS[:8], 7), ring(STEPS[8:], 7)
    theirs = zip(NAMES, ("obs", "act", "rew", "obs_next", "done"), strict=True)
    meta = {key: np.concatenate([half[name] for half in halves]) for name, key in theirs}
    rings = [{"maxsize": 7, "_size": size, "_index": at} for size, at in ((7, 1), (4, 4))]
    buffer = ReplayBuffer(_meta=meta | {"info": {}}, maxsize=14, last_index=0, buffers=rings)
    assert_steps(imported(dumped(tmp_path, buffer))[0], STEPS[1:], (2, 5, 4))


def test_imitations_trajectories(tmp_path):
    for number, arrays in enumerate(map(as_arrays, EPISODES)):
        obs = np.concatenate([arrays["obs"], arrays["next_obs"][-1:]])
        fields = {"obs": obs, "acts": arrays["action"], "rews": arrays["reward"], "infos": None}
        data = foreign("imitation.data.types.TrajectoryWithRew", **fields, terminal=True)
        (tmp_path / f"{number}.pkl").write_bytes(data)
    assert_steps(imported(tmp_path)[0])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (foreign("pandas.core.frame.DataFrame", _typ="dataframe"), "pandas.*to_parquet"),
        (foreign("joblib.numpy_pickle.NumpyArrayWrapper"), "joblib"),
        ({"fc.weight": np.ones((2, 2)), "state": {0: {"step": np.ones(2)}}}, "model's checkpoint"),
        ({"obs": [len, len], "reward": [1, 2]}, "'obs' is <builtins.len>"),
        (ReplayBuffer(**ring(STEPS, 20)), "no attribute says how many"),
        ({"x": np.ones(3)}, "'x' include no observations"),
        ([{"reward": 1.0, f"x{n}": 1} for n in range(5000)], "5,001 keys"),
        ({"x" * 2000: {"reward": [1.0]}}, "more than 1,000 characters"),
        ([*STEPS[:2], None, *STEPS], "item 2 of its list is unlike"),
        ({"reward": [1, 2], "done": [True, [1, 2]]}, "'done' has rows of different shapes"),
    ],
    ids=range(10),
)
def test_a_pickle_without_steps_says_what_it_is(tmp_path, value, message):
    with pytest.raises(SourceError, match=message):
        imported(dumped(tmp_path, value))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "dict", "shared rows"])
@pytest.mark.parametrize(("rows", "lanes"), [(40, 1), (12, 2), (7, 3)])
def test_stable_baselines_buffers(tmp_path, kind, rows, lanes):
    from gymnasium import spaces
    from stable_baselines3.common import buffers

    box = spaces.Box(-9, 9, (2,))
    make = buffers.DictReplayBuffer if kind == "dict" else buffers.ReplayBuffer
    shares = kind == "shared rows"
    options = {"optimize_memory_usage": shares, "handle_timeout_termination": not shares}
    space = spaces.Dict(x=box) if kind == "dict" else box
    buffer = make(rows * lanes, space, spaces.Discrete(3), n_envs=lanes, **options)
    for step in STEPS:
        obs, action, reward, following, done = (np.stack([cell] * lanes) for cell in step)
        pair = ({"x": obs}, {"x": following}) if kind == "dict" else (obs, following)
        infos = [{"TimeLimit.truncated": lane == 1 and step[4]} for lane in range(lanes)]
        buffer.add(*pair, action, reward + np.arange(lanes), done, infos)
    store, _ = imported(dumped(tmp_path, buffer))

    kept = as_arrays(STEPS[-(rows - shares) :])
    assert len(store) == lanes * len(kept["done"])
    for lane in range(lanes):
        got = (store.where(pl.col("agent") == lane) if lanes > 1 else store).read()
        obs, following = (got[n]["x"] if kind == "dict" else got[n] for n in ("obs", "next_obs"))
        has_next = ~kept["done"] | (not shares)
        has_next[-1] = True
        np.testing.assert_array_equal(obs, kept["obs"])
        np.testing.assert_array_equal(following, np.where(has_next[:, None], kept["next_obs"], obs))
        np.testing.assert_array_equal(got["action"], kept["action"], strict=True)
        np.testing.assert_allclose(got["reward"], kept["reward"] + lane, 1e-6)
        flag = "truncated" if lane == 1 and not shares else "terminated"
        np.testing.assert_array_equal(got[flag], kept["done"])


@pytest.mark.slow
def test_the_memory_of_pytorchs_tutorial(tmp_path):
    import torch

    def row(cell):
        return torch.tensor(cell)[None]

    memory = [(row(s), row([a]), None if d else row(s2), row(r)) for s, a, r, s2, d in STEPS]
    torch.save(collections.deque(memory), tmp_path / "a.pt")
    for path in (tmp_path / "a.pt", dumped(tmp_path, memory)):
        store, _ = imported(path)
        assert episode_rows(store) == [(length, "terminated") for length in LENGTHS]
        np.testing.assert_array_equal(store.read()["obs"], as_arrays(STEPS)["obs"])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["pkl", "pt"])
def test_large_arrays_stay_in_the_file(tmp_path, suffix):
    import torch

    arrays = {"obs": np.zeros((3000, 10**4), np.float32), "reward": np.ones(3000)}
    arrays["obs"][:, 0] = np.arange(3000)
    path = tmp_path / f"a.{suffix}"
    if suffix == "pt":
        torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)
    else:
        dumped(tmp_path, arrays)
    store, _ = imported(path, max_unpacked=2 * 10**7)
    np.testing.assert_array_equal(store.read()["obs"], arrays["obs"])


def scrambled(value, rng):
    """The value with one part of it, at any depth, replaced by something that does not belong."""
    strays = [None, -1, 10**30, "a", b"\xff", [], {}, (), [[1], [1, 2]], np.ones((0, 2)), len]
    strays += [np.ones((2, 2, 2)), np.array(1.5), {"reward": [1, 2]}, np.array(["a"]), [None]]
    if isinstance(value, ReplayBuffer):
        name = rng.choice(list(vars(value)))
        return ReplayBuffer(**vars(value) | {name: scrambled(vars(value)[name], rng)})
    if not (type(value) in (dict, list, tuple) and value) or rng.random() < 0.1:
        return rng.choice(strays)
    members = dict(value if type(value) is dict else enumerate(value))
    key = rng.choice([next(iter(members)), rng.choice(list(members))])
    members[key] = scrambled(members[key], rng)
    return members if type(value) is dict else type(value)(members.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::expstore.errors.ExpstoreWarning")
def test_scrambled_steps_are_imported_or_refused(tmp_path):
    rng = random.Random(0)
    values = [*SHAPES.values(), ReplayBuffer(**ring(STEPS, 20), ptr=12)]
    for value in values * 15:
        with suppress(ExpstoreError):
            imported(dumped(tmp_path, scrambled(value, rng)))


@needs_field
def test_real_files():
    store, result = imported(FIELD / "sb3-buffer")
    assert (result.steps, result.episodes) == (200, 10)
    assert [outcome == "unfinished" for _, outcome in episode_rows(store)] == [False] * 9 + [True]
    store, result = imported(FIELD / "torch")
    assert (result.steps, result.episodes) == (1000, 1)
    assert store.read()["reward"].sum() == pytest.approx(8892.49, abs=0.01)


def test_text_in_numpys_string_dtype_is_a_column(tmp_path):
    words = ["left", "", "right"]
    arrays = {"obs": np.eye(3), "action": np.array(words, "T"), "reward": np.ones(3)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays))
    assert imported(tmp_path / "a.pkl")[0].read()["action"].tolist() == words
