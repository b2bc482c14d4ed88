"""Sequence and Graph spaces, and MiniGrid's missions, against a plain loop's lists."""

import json
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import expstore
from expstore.errors import SchemaError
from tests.support.batches import assert_same, flat
from tests.support.envs import step_vector
from tests.support.plain_lists import listed

POINT = spaces.Box(-1, 1, (3,))
UNIT = spaces.Dict(at=POINT, pair=spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(2)]))
SPACES = {
    "numbers": spaces.Sequence(spaces.Discrete(9)),
    "points": spaces.Sequence(POINT),
    "stacked points": spaces.Sequence(POINT, stack=True),
    "units": spaces.Sequence(UNIT),
    "stacked units": spaces.Sequence(UNIT, stack=True),
    "graph": spaces.Graph(POINT, spaces.Discrete(3)),
    "graph of nodes": spaces.Graph(spaces.Discrete(3), None),
    "nested": spaces.Dict(
        own=POINT,
        # Gymnasium 1.2 orders its default characters differently in each process.
        name=spaces.Text(4, charset="abcdef"),
        both=spaces.Tuple([spaces.Sequence(UNIT), spaces.Graph(POINT, POINT)]),
    ),
}


def sample(space):
    """A value of the space, in which sequences are often empty, and graphs often have no edges."""
    if isinstance(space, spaces.Dict):
        return {key: sample(child) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(sample, space))
    count = int(space.np_random.integers(3))
    if isinstance(space, spaces.Sequence):
        items = [space.feature_space.sample() for _ in range(count)]
        return stacked(space.feature_space, items) if space.stack else tuple(items)
    if isinstance(space, spaces.Graph):
        graph = space.sample(num_nodes=count + 2)
        return graph if count else GraphInstance(graph.nodes, None, None)
    return space.sample()


def stacked(space, items):
    empty = gym.vector.utils.create_empty_array(space, len(items))
    return gym.vector.utils.concatenate(space, items, empty) if items else empty


def as_lists(space, value, name):
    """What each column should hold for this value."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        parts = [as_lists(child, value[key], f"{name}/{key}") for key, child in children]
        return {column: row for part in parts for column, row in part.items()}
    if isinstance(space, spaces.Sequence):
        whole = value if space.stack else stacked(space.feature_space, value)
        return {column: rows.tolist() for column, rows in flat({name: whole}).items()}
    if isinstance(space, spaces.Graph):
        parts = value._asdict()
        if space.edge_space is None:
            del parts["edges"]
        return {f"{name}/{key}": [] if p is None else p.tolist() for key, p in parts.items()}
    return {name: np.asarray(value).tolist()}


class Noting(gym.Wrapper):
    """Keeps each transition in a plain list."""

    def __init__(self, env):
        super().__init__(env)
        self.rows = []

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        row = as_lists(self.observation_space, self.obs, "obs")
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        row |= as_lists(self.action_space, action, "action")
        row |= as_lists(self.observation_space, self.obs, "next_obs")
        self.rows.append(row | {"reward": reward, "terminated": terminated})
        return self.obs, reward, terminated, truncated, info


class Drawing(gym.Env):
    """Observes samples of a space, for two to four steps."""

    def __init__(self, name):
        self.observation_space = deepcopy(SPACES[name])
        self.action_space = deepcopy(SPACES[name])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.steps_left = self.np_random.integers(2, 5)
        return sample(self.observation_space), {}

    def step(self, action):
        self.steps_left -= 1
        return (
            sample(self.observation_space),
            self.np_random.random(),
            not self.steps_left,
            False,
            {},
        )


def stored_rows(store, names):
    batch = store.read()
    columns = [listed(batch, name) for name in names]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def assert_stores(store, rows):
    assert len(rows) > 9
    assert sorted(map(repr, stored_rows(store, list(rows[0])))) == sorted(map(repr, rows))


@pytest.mark.parametrize("name", SPACES)
def test_a_space_records_with_no_declaration(store, name, format):
    env = Noting(Drawing(name))
    env.action_space.seed(0)
    with expstore.record(env, store, format=format, max_rows=7) as recorder:
        for seed in range(6):
            recorder.reset(seed=seed)
            while not recorder.step(sample(env.action_space))[2]:
                pass
    assert stored_rows(store, list(env.rows[0])) == env.rows
    assert {*store.schema} == {n for n in env.rows[0] if "next" not in n} | {
        "episode",
        "t",
        "truncated",
    }


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", SPACES)
def test_a_vector_env_records_them_in_every_autoreset_mode(store, name, mode):
    vector = SyncVectorEnv([lambda: Noting(Drawing(name))] * 3, autoreset_mode=mode)
    space = vector.single_action_space
    space.seed(0)
    with expstore.record(vector, store) as recorder:
        step_vector(recorder, 9, lambda: stacked(space, [sample(space) for _ in range(3)]))
    assert_stores(store, [row for env in vector.envs for row in env.rows])


def test_columns_have_their_spaces_dtypes_unless_declared_and_the_spaces_are_described(store):
    dtypes = {"obs/both/0/at": "float64", "action/both/1/edge_links": "int16[*,2]"}
    expstore.collect(partial(Drawing, "nested"), store, episodes=1, dtypes=dtypes)
    columns = {name: str(column) for name, column in store.schema.items()}
    assert (
        columns.items()
        >= {
            "obs/both/0/at": "float64[*, 3]",
            "obs/both/0/pair/1": "int8[*, 2]",
            "obs/both/1/nodes": "float32[*, 3]",
            "obs/both/1/edge_links": "int64[*, 2]",
            "action/both/0/at": "float32[*, 3]",
            "action/both/1/edge_links": "int16[*, 2]",
        }.items()
    )
    [env] = store.envs()
    sequence, graph = env["observation_space"]["spaces"]["both"]["spaces"]
    point = {"type": "Box", "dtype": "float32", "shape": [3], "low": -1, "high": 1}
    assert graph == {"type": "Graph", "node_space": point, "edge_space": point}
    assert (sequence["stack"], sequence["feature_space"]["spaces"]["at"]) == (False, point)


def test_edges_without_features_keep_their_links(store):
    env = Drawing("graph of nodes")
    with expstore.record(env, store) as recorder:
        recorder.reset(seed=0)
        recorder.step(GraphInstance(np.array([0, 1]), None, np.array([[1, 0]])))
    assert listed(store.read(), "action/edge_links") == [[[1, 0]]]


@pytest.mark.parametrize(
    ("name", "action", "message"),
    [
        ("numbers", 3, "an array for each row"),
        ("numbers", (0.5,), "received float64"),
        ("points", (np.zeros(2),), r"entries have the shape \(2,\)"),
        ("units", {"at": 1}, "expected a tuple of items"),
        ("units", ({"at": np.zeros(3)},), "expected the parts"),
        ("graph", {"nodes": 1}, "expected a GraphInstance"),
        ("graph of nodes", GraphInstance([0], [0], [[0, 0]]), "no edge_space"),
    ],
)
def test_an_action_that_does_not_fit_is_refused_before_the_env_moves(store, name, action, message):
    env = Noting(Drawing(name))
    with expstore.record(env, store) as recorder:
        recorder.reset(seed=0)
        with pytest.raises(SchemaError, match=f"'action.*{message}"):
            recorder.step(action)
        recorder.step(sample(env.action_space))
    assert len(store) == len(env.rows) == 1


def test_an_array_that_the_env_reuses_is_copied(store):
    env = Drawing("stacked points")
    points = np.zeros((2, 3), np.float32)
    with expstore.record(env, store) as recorder:
        recorder.reset(seed=0)
        recorder.step(points)
        points += 1
    assert not store.read()["action"].any()


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_batched_policy_collects_what_a_single_one_does(tmp_path, workers):
    options = {"policy": lambda obs: obs, "episodes": 7, "seed": 0}
    make = partial(Drawing, "nested")
    single = expstore.collect(make, tmp_path / "a", **options).read()
    batched = expstore.collect(make, tmp_path / "b", num_envs=3, workers=workers, **options)
    assert_same(batched.read(), single)
    assert_same(single["action"], single["obs"])


def minigrid(name="MiniGrid-Fetch-5x5-N2-v0"):
    return Noting(gym.make(f"minigrid:{name}", max_episode_steps=4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToLocal-v0"])
def test_minigrids_missions_are_text_in_a_store_of_format_1(local_place, store, name):
    env = minigrid(name)
    expstore.collect(lambda: env, store, episodes=5, seed=0)
    assert stored_rows(store, list(env.rows[0])) == env.rows
    assert len({row["obs/mission"] for row in env.rows}) > 1
    [described] = store.envs()
    assert described["observation_space"]["spaces"]["mission"]["dtype"] == "string"
    entries = [json.loads(local_place.read(path)) for path in local_place.paths("_log")]
    assert {entry["min_reader"] for entry in entries} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(AsyncVectorEnv, shared_memory=False)])
def test_minigrid_records_in_vector_envs(store, kind, mode):
    vector = kind([minigrid] * 2, autoreset_mode=mode)
    vector.action_space.seed(0)
    with expstore.record(vector, store) as recorder:
        step_vector(recorder, 11, vector.action_space.sample)
        rows = [row for lane in vector.get_attr("rows") for row in lane]
    assert_stores(store, [row | {"reward": float(row["reward"])} for row in rows])
