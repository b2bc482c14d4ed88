"""`write_rollout` stores what a loop over each lane finds, and a ring takes the same rollouts."""

import collections
import dataclasses

import numpy as np
import pyarrow.parquet as pq
import pytest

import expstore
from expstore.errors import ArgumentError, SchemaError
from tests.support.batches import assert_same, warns_once
from tests.support.lanes import assert_has_episodes, episodes_in, simulated
from tests.support.scenes import filmed

NAMES = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
Transition = collections.namedtuple("Transition", [*NAMES, "info"], defaults=[None])
Record = dataclasses.make_dataclass("Record", [*NAMES, ("info", object, None)])
Joints = dataclasses.make_dataclass("Joints", ["angle", "speed"])


@pytest.fixture(params=["store", "ring"])
def through(request, store):
    """A function that adds rollouts to a store or to a ring, and reads them back."""

    def through_store(rollouts, **options):
        with store.writer(**options) as writer:
            for rollout in rollouts:
                writer.write_rollout(rollout)
        return store.read()

    def through_ring(rollouts, **options):
        ring = expstore.RingBuffer(10_000, **options)
        for rollout in rollouts:
            ring.add_rollout(rollout)
        return ring.all()

    return through_store if request.param == "store" else through_ring


def without(rollouts, *names):
    return [{n: v for n, v in rollout.items() if n not in names} for rollout in rollouts]


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 7])
@pytest.mark.parametrize("options", [{}, {"max_rows": 23}, {"max_bytes": 200}, {"format": "jsonl"}])
def test_episodes_and_their_tags_go_on_from_one_rollout_to_the_next(store, lanes, options):
    rollouts = simulated(lanes, [5, 1, 0, 12, 1, 3], lanes)
    with store.writer(tags={"run": "a", "round": -1}, **options) as writer:
        for number, rollout in enumerate(rollouts):
            writer.write_rollout(rollout, tags={"round": number, "lane": np.arange(lanes)})
            if number == 3:
                writer.flush()
    assert_has_episodes(store.read(), rollouts)
    table = store.episodes().sort("episode").collect()
    assert table.select("run", "round", "lane", "episode_length", "partial_return").rows() == [
        ("a", number, lane, len(steps), sum(step["reward"] for step in steps))
        for number, lane, steps in episodes_in(rollouts)
    ]


@pytest.mark.slow
def test_many_lanes_fill_several_row_groups(store):
    rollouts = simulated(0, [80, 40], 2500)
    with store.writer() as writer:
        for rollout in rollouts:
            writer.write_rollout(rollout)
    [shard] = store.files()
    assert pq.read_metadata(shard).num_row_groups > 1
    with expstore.open(f"{store.uri} by write", "x").writer() as writer:
        for rollout in rollouts:
            for row in range(len(rollout["obs"])):
                writer.write({n: v[row] for n, v in rollout.items()}, stream=range(2500))
    assert store.fingerprint() == expstore.open(f"{store.uri} by write").fingerprint()


def test_lanes_are_the_streams_of_write_and_end(store):
    with store.writer() as writer:
        writer.write({"x": [0]}, stream=1)
        writer.write_rollout({"x": [[1, 2], [3, 4]]})
        writer.end(0)
        writer.write_rollout({"x": [[5, 6, 7]]})
        writer.write({"x": [8]}, stream=2)
    episodes = store.steps().group_by("episode").agg("x").sort("episode").collect()
    assert episodes["x"].to_list() == [[0, 2, 4, 6], [1, 3], [5], [7, 8]]


def test_the_callers_arrays_are_copied(store):
    rollouts = simulated(0, [6], 1)
    reused = {name: values.copy() for name, values in rollouts[0].items()}
    with store.writer() as writer:
        writer.write_rollout(reused)
        for values in reused.values():
            values[...] = 0
    assert_has_episodes(store.read(), rollouts)


def test_without_next_obs_a_step_leads_to_the_first_of_the_next_rollout(store):
    obs = np.float32([[0, 10], [1, 11], [2, 12]])
    with store.writer() as writer:
        writer.write_rollout({"obs": obs[:2], "truncated": [[0, 0], [0, 1]]})
        writer.flush()
        writer.write_rollout({"obs": obs[2:]})
    batch = store.read()
    known = batch["has_next"]
    pairs = zip(batch["obs"][known], batch["next_obs"][known], strict=True)
    assert sorted(pairs) == [(0, 1), (1, 2), (10, 11)]


@pytest.mark.parametrize("container", [Transition, Record])
def test_a_named_tuple_or_a_dataclass_is_a_batch_in_every_call(through, container, tmp_path):
    rollouts = simulated(0, [4, 4], 1)
    assert_has_episodes(through([container(**rollout) for rollout in rollouts]), rollouts)

    by_add = expstore.RingBuffer(10)
    by_step = expstore.RingBuffer(10)
    with expstore.open(tmp_path / "other", "x").writer() as writer:
        for rollout in rollouts:
            for row in range(4):
                rows = container(**{name: values[row] for name, values in rollout.items()})
                writer.write(rows)
                by_add.add(rows)
                by_step.add_step(container(**{n: v[row, 0] for n, v in rollout.items()}))
    for batch in (by_add.all(), by_step.all(), expstore.open(tmp_path / "other").read()):
        assert_has_episodes(batch, rollouts)


def test_inside_a_batch_a_dataclass_is_a_dict_and_a_named_tuple_a_tuple(store):
    pair = collections.namedtuple("Pair", "left right")
    ring = expstore.RingBuffer(10)
    batch = {"x": np.zeros(1), "obs": Joints([1.0], [2.0]), "action": pair([3], [4])}
    with store.writer() as writer:
        writer.write(batch)
        writer.write(batch)
        writer.write_episode(Record(**dict.fromkeys(NAMES) | {"obs": batch["obs"]}))
    ring.add(batch)
    ring.add(batch)
    ring.add_step({"x": 0.0, "obs": Joints(1.0, 2.0), "action": pair(3, 4)})
    assert_same(ring.all()["obs"], {"angle": np.ones(3), "speed": np.full(3, 2.0)})
    assert_same(ring.all()["action"], (np.full(3, 3), np.full(3, 4)))
    assert store.steps().collect()["obs/speed"].to_list() == [2.0] * 3


@pytest.mark.parametrize("dtype", [bool, np.float32, np.int64])
def test_flags_may_be_numbers_and_have_an_axis_of_their_own(through, dtype):
    rollouts = simulated(0, [6, 6], 3)
    flags = ("terminated", "truncated")
    given = [r | {flag: r[flag].astype(dtype)[..., None] for flag in flags} for r in rollouts]
    # The reward loses such an axis along with the flags.
    given[0]["reward"] = given[0]["reward"][..., None]
    assert_has_episodes(through(given), rollouts)


def test_beside_plain_flags_a_reward_keeps_its_axis(store):
    [rollout] = simulated(0, [9], 3)
    with store.writer() as writer:
        writer.write_rollout(rollout | {"reward": rollout["reward"][..., None]})
    assert store.read()["reward"].shape == (27, 1)
    returns = [sum(step["reward"] for step in steps) for _, _, steps in episodes_in([rollout])]
    assert store.episodes().sort("episode").collect()["partial_return"].to_list() == returns


@pytest.mark.parametrize("form", ["padded", "lists", "objects"])
def test_variable_length_arrays_and_bytes(through, form):
    lengths = np.array([[1, 3], [0, 2], [2, 2]])
    padded = (np.arange(3) < lengths[..., None]) * np.arange(1, 7, dtype="i4").reshape(3, 2, 1)
    rollout = {"row": np.arange(6).reshape(3, 2), "blob": [[b"a", b""], [b"bc", b"d"], [b"", b"e"]]}
    cells = [[padded[t, n, : lengths[t, n]] for n in range(2)] for t in range(3)]
    if form == "padded":
        rollout |= {"tokens": padded, "lengths": {"tokens": lengths}}
    else:
        rollout["tokens"] = cells if form == "lists" else np.array(cells, object)
    batch = through([rollout], dtypes={"tokens": "int32[*]", "blob": "bytes"})
    order = np.argsort(batch["row"])
    assert_same(batch["tokens"][order], padded.reshape(6, 3))
    assert_same(batch["lengths"]["tokens"][order], lengths.ravel())
    assert batch["blob"][order].tolist() == [b"a", b"", b"bc", b"d", b"", b"e"]


@pytest.mark.parametrize(("codec", "error"), [("png", 0), ("h264", 6)])
def test_each_lane_is_a_film_of_its_own(store, codec, error):
    films = np.stack([filmed(11, seed=lane) for lane in range(3)], axis=1)
    with store.writer(codecs={"obs": codec}) as writer:
        for part in (films[:6], films[5:]):
            writer.write_rollout({"obs": part[:-1], "next_obs": part[1:]})
    for lane, episode in enumerate(store.episodes().sort("episode").collect()["episode"]):
        read = store.episode(episode)
        assert np.abs(read["obs"].astype(int) - films[:-1, lane]).mean() <= error
        assert np.abs(read["next_obs"].astype(int) - films[1:, lane]).mean() <= error


@pytest.mark.parametrize(
    ("tags", "error", "message"),
    [
        ({"seed": [1, 2]}, SchemaError, "'seed': expected one value, or one for each of 3 lanes"),
        ({"seed": np.zeros((3, 2))}, SchemaError, "'seed': expected a bool"),
        ({"seed": np.full(3, 2**63, np.uint64)}, SchemaError, "'seed': expected a bool, an int64"),
        ({"outcome": [1, 2, 3]}, SchemaError, "reserved"),
        ([1, 2, 3], ArgumentError, "tags must be a dict"),
    ],
)
def test_wrong_tags_are_refused_and_nothing_is_written(store, tags, error, message):
    with store.writer() as writer:
        with pytest.raises(error, match=message):
            writer.write_rollout({"x": np.zeros((2, 3))}, tags=tags)
        right = {"task": np.array(["a", None, "c"]), "name": "abc", "level": ["x", "y", "z"]}
        writer.write_rollout({"y": np.zeros((1, 3))}, tags=right)
    assert "x" not in store.schema
    tagged = store.episodes().sort("episode").select("task", "name", "level").collect()
    assert tagged.rows() == [("a", "abc", "x"), (None, "abc", "y"), ("c", "abc", "z")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((5, 2))}, r"give obs\[:-1\] as 'obs' and obs\[1:\] as 'next_obs'"),
        ({"obs": np.zeros((2, 4))}, r"same leading axes .*\(2, 4\)}$"),
        ({"terminated": np.full((4, 2), 0.5)}, "'terminated'.* other than 0 and 1"),
        ({"terminated": np.zeros((4, 2, 3), bool)}, r"'terminated': expected bool, .*bool\[3\]"),
        ({"tokens": [[[1], [1, 2]]] * 4}, "declare it with dtypes="),
    ],
)
def test_a_wrong_rollout_is_refused_with_what_to_do(through, store, change, message):
    with pytest.raises(SchemaError, match=message):
        through([{"reward": np.zeros((4, 2))} | change])
    assert len(store) == 0


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["done"], "'done' .* 'truncated' where only a time limit did"),
        (["discount"], "'discount' .* 1 - discount"),
        (["terminated", "extras/state_extras/truncation"], "'extras/state_extras/truncation'"),
        (["terminated", "time_outs"], "'time_outs'"),
        (["terminated", "truncated", "next/terminated"], "what TorchRL has under 'next'"),
    ],
)
def test_other_libraries_flags_are_warned_of(through, columns, message):
    with warns_once(message):
        through([dict.fromkeys(columns, np.zeros((2, 3), np.float32))] * 2)


def test_an_observation_may_have_a_part_that_is_named_like_a_flag(through):
    assert len(through([{"obs": {"done": np.zeros((2, 3))}}])["t"]) == 6


def test_swapped_axes_are_warned_of(through):
    rollouts = simulated(0, [9, 9], 5)
    swapped = [{name: values.swapaxes(0, 1) for name, values in r.items()} for r in rollouts]
    for rollout in swapped:
        goes_on = ~(rollout["terminated"] | rollout["truncated"])[:, :-1]
        rollout["next_obs"][:, :-1][goes_on] = rollout["obs"][:, 1:][goes_on]
    with warns_once(r"seems to be \(lanes, steps\)"):
        through(swapped)


def reset_by_the_env(rollouts):
    """The rollouts with the observations that an env gives if it resets itself."""
    obs = np.random.default_rng(0).random((1000, rollouts[0]["obs"].shape[1], 3), np.float32)
    for rollout in rollouts:
        steps = len(rollout["obs"])
        yield rollout | {"obs": obs[:steps], "next_obs": obs[1 : steps + 1]}
        obs = obs[steps:]


def test_next_obs_from_after_a_reset_is_warned_of_and_stored_as_given(through):
    rollouts = list(reset_by_the_env(simulated(0, [4] * 12, 3)))
    with warns_once("'next_obs' is the first 'obs' of the next one"):
        assert_has_episodes(through(rollouts), rollouts)


def test_has_next_keeps_the_observation_after_a_reset_from_being_a_final_one(through):
    rollouts = list(reset_by_the_env(simulated(0, [4] * 12, 3)))
    batch = through([r | {"has_next": ~(r["terminated"] | r["truncated"])} for r in rollouts])
    assert_has_episodes(batch, without(rollouts, "next_obs"))
    done = batch["terminated"] | batch["truncated"]
    assert_same(batch["has_next"], batch["terminated"] | ~done)
    assert_same(batch["next_obs"][done], batch["obs"][done])
