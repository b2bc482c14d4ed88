"""Tables of steps in and episodes out. Every reader must agree, at every rotation size."""

import numpy as np
import pytest

from tests.support.batches import assert_holds, steps

FLAGS = {".": (False, False), "T": (True, False), "U": (False, True), "B": (True, True)}
# One character a step: goes on, terminated, truncated or both. "|" calls end().
CASES = {
    "one step": ("T", [(1, "terminated")]),
    "episodes of one step": ("TUT", [(1, "terminated"), (1, "truncated"), (1, "terminated")]),
    "both flags": ("..B.U", [(3, "terminated"), (2, "truncated")]),
    "over many shards": ("...........U", [(12, "truncated")]),
    "open at close": (".T..", [(2, "terminated"), (2, "unfinished")]),
    "ended midway": ("..|.T", [(2, "unfinished"), (2, "terminated")]),
    "end with nothing open": ("|T||.", [(1, "terminated"), (1, "unfinished")]),
}


def write_case(store, pattern, *, one_by_one, with_next_obs, **options):
    symbols = pattern.replace("|", "")
    batch = steps(len(symbols))
    batch["terminated"], batch["truncated"] = np.array([FLAGS[symbol] for symbol in symbols]).T
    # A true final observation, which no other row holds.
    batch["next_obs"][batch["terminated"] | batch["truncated"]] += 0.5
    start = 0
    with store.writer(**options) as writer:
        for run in pattern.split("|"):
            for part in run if one_by_one else [run]:
                rows = slice(start, start := start + len(part))
                writer.write(
                    {k: v[rows] for k, v in batch.items() if with_next_obs or k != "next_obs"}
                )
            writer.end()
    return batch


# Each size of shard meets each format and each way of writing, though not every pair of those.
@pytest.mark.parametrize(
    ("max_rows", "format", "one_by_one"),
    [
        pytest.param(1, "parquet", False, marks=pytest.mark.slow),
        pytest.param(1, "jsonl", True, marks=pytest.mark.slow),
        (2, "parquet", True),
        pytest.param(2, "jsonl", False, marks=pytest.mark.slow),
        pytest.param(1000, "parquet", False, marks=pytest.mark.slow),
        pytest.param(1000, "jsonl", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("with_next_obs", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_episode_boundaries(memory_place, format, case, with_next_obs, one_by_one, max_rows):
    pattern, episodes = CASES[case]
    store = memory_place.open("a")
    expected = write_case(
        store,
        pattern,
        one_by_one=one_by_one,
        with_next_obs=with_next_obs,
        format=format,
        max_rows=max_rows,
    )
    lengths = [length for length, _ in episodes]
    lasts = np.cumsum(lengths) - 1
    expected["episode"] = np.repeat(range(len(lengths)), lengths)
    expected["t"] = np.concatenate(list(map(np.arange, lengths)))
    expected["has_next"] = np.ones(sum(lengths), bool)
    if not with_next_obs:
        expected["next_obs"][lasts] = expected["obs"][lasts]
        expected["has_next"][lasts] = expected["terminated"][lasts]

    assert_holds(store.read(), expected)
    assert_holds(store.ring().all(), expected)
    table = store.steps(next_obs=True).sort("episode", "t").collect()
    assert table["next_obs"].to_list() == [
        obs if known else None
        for obs, known in zip(expected["next_obs"].tolist(), expected["has_next"], strict=True)
    ]
    sums = np.add.reduceat(expected["reward"], lasts + 1 - lengths)
    columns = ["episode_length", "outcome", "episode_return", "partial_return"]
    assert store.episodes().select(columns).collect().rows() == [
        (length, outcome, None if outcome == "unfinished" else total, total)
        for (length, outcome), total in zip(episodes, sums, strict=True)
    ]


@pytest.mark.slow
def test_a_40000_step_episode(store, format):
    written = steps(40_000, ends="truncated")
    with store.writer(format=format, max_rows=7000) as writer:
        writer.write(written)
    assert_holds(store.read(), written | {"t": np.arange(40_000)})
    assert_holds(store.ring().all(), written | {"t": np.arange(40_000)})
    assert store.episodes().select("episode_length").collect().rows() == [(40_000,)]


@pytest.mark.parametrize("names", [[7, -1], ["left", "right"]])
def test_interleaved_streams_are_separate_episodes(store, names):
    with store.writer(max_rows=3) as writer:
        for t in range(4):
            writer.write({"reward": [t, 10 + t], "terminated": [t == 1, False]}, stream=names)
        writer.write({"reward": [14], "truncated": [True]}, stream=names[1])
    batch = store.read()
    assert batch["reward"].tolist() == [0, 1, 10, 11, 12, 13, 14, 2, 3]
    assert batch["episode"].tolist() == [0, 0, 1, 1, 1, 1, 1, 2, 2]


def test_streams_are_private_to_a_writer(store):
    with store.writer() as first, store.writer() as second:
        for writer in (first, second, first, second):
            writer.write(steps(1))
    assert store.episodes().collect()["episode_length"].to_list() == [2, 2]


def test_an_episode_goes_on_after_a_flush(store):
    with store.writer() as writer:
        writer.write(steps(2))
        writer.flush()
        assert store.episodes().select(
            "outcome", "episode_return", "partial_return"
        ).collect().rows() == [("unfinished", None, 1)]
        writer.write(steps(2, 2, ends="terminated"))
    assert store.episodes().select("outcome", "episode_return").collect().rows() == [
        ("terminated", 6)
    ]


def test_a_return_has_the_same_bits_at_any_rotation(store):
    rewards = np.random.default_rng(0).normal(size=500)
    for max_rows in (7, 64, 1000):
        with store.writer(max_rows=max_rows) as writer:
            writer.write({"reward": rewards})
    assert store.episodes().collect()["partial_return"].to_list() == [np.cumsum(rewards)[-1]] * 3


def test_an_episode_with_no_reward_has_no_return(store):
    with store.writer() as writer:
        writer.write({"action": [1, 2], "terminated": [False, True]})
    assert store.episodes().select("episode_return", "partial_return").collect().rows() == [
        (None, None)
    ]


def test_write_episode_takes_one_more_observation_in_place_of_next_obs(store):
    with store.writer(tags={"a": 1, "b": 1}) as writer:
        writer.write(steps(1, 50) | {"obs": np.zeros((1, 2), np.float32)})
        episode = writer.write_episode(
            {"obs": steps(4)["obs"], "reward": [0, 1, 2], "truncated": [0, 0, 1]}, tags={"b": 2}
        )
        writer.write(steps(1, 51))
    assert store.episode(episode)["next_obs"].tolist() == steps(3)["next_obs"].tolist()
    assert store.episodes().select("episode_length", "a", "b").collect().rows() == [
        (2, 1, 1),
        (3, 1, 2),
    ]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"reward": [1, 2], "terminated": [True, False]}, "more than one episode"),
        ({"reward": [1, 2], "episode": [4, 5]}, "more than one episode"),
        ({"reward": []}, "at least one step"),
    ],
)
def test_write_episode_takes_exactly_one(store, batch, message):
    with store.writer() as writer, pytest.raises(ValueError, match=message):
        writer.write_episode(batch)
    assert store.version == 0


def test_what_was_read_can_be_written(store, memory_place):
    write_case(store, ".T..|.U.", one_by_one=False, with_next_obs=False)
    copy = memory_place.open("a")
    with copy.writer() as writer:
        writer.write(store.ring().all())
    assert_holds(copy.read(), store.read())
