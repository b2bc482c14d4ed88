"""Importing RLlib's offline data."""

import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import expstore
from expstore.convert.formats.rllib import reading as rllib
from expstore.convert.ingest.layouts.repeats import row_hashes
from expstore.errors import SchemaError, SourceError
from tests.support.sources import episode_rows, imported, pack, rllib_batch, says, write_lines


@pytest.fixture(params=["together", pytest.param("apart", marks=pytest.mark.slow)], autouse=True)
def chunking(request, monkeypatch):
    """Whether neighbouring records are converted together must change nothing."""
    if request.param == "apart":
        monkeypatch.setattr(rllib, "CHUNK_ROWS", 1)


@pytest.fixture
def lines(tmp_path):
    return lambda *records, name="data.json": write_lines(tmp_path / name, *records)


@pytest.mark.parametrize("numbered", [True, False])
def test_episodes_interleave_and_continue_in_the_workers_next_file(lines, tmp_path, numbered):
    def batch(*arguments, **options):
        return rllib_batch(*arguments, numbered=numbered, **options)

    name = "output-2024-01-01_00-00-{:02}_worker-{}_{}.json".format
    lines(batch(7, 0, 2), batch(8, 0, 3), name=name(0, 1, 0))
    lines(batch(9, 0, 1, ends="truncateds"), name=name(1, 2, 0))
    lines(batch(7, 2, 3), name=name(2, 1, 9))
    lines(batch(7, 3, 4, ends="terminateds"), name=name(2, 1, 10))
    store, _ = imported(tmp_path)
    expected = [(4, "terminated", 7), (3, "unfinished", 8), (1, "truncated", 9)]
    assert episode_rows(store, "source_episode") == expected
    steps = store.read()
    assert steps["obs"][:, 1].tolist() == steps["t"].tolist()
    assert (steps["next_obs"][:, 1] == steps["t"] + 1).all()


def test_another_run_with_the_same_seed_is_not_a_repeat(lines, tmp_path):
    for second in (0, 1):
        name = f"output-2024-01-01_00-00-0{second}_worker-0_0.json"
        lines(rllib_batch(1, 0, 3, ends="terminateds"), name=name)
    assert len(imported(tmp_path)[0]) == 6


@pytest.mark.parametrize(
    ("options", "infos", "outcomes"),
    [
        ({}, {}, ["done", "done", "unfinished"]),
        ({}, {"TimeLimit.truncated": True}, ["done", "truncated", "unfinished"]),
        ({"done_as": "truncated"}, {}, ["truncated", "truncated", "unfinished"]),
        ({"done_as": "terminated"}, {}, ["terminated", "terminated", "unfinished"]),
        ({"time_limit": 3}, {}, ["terminated", "truncated", "truncated"]),
    ],
)
def test_what_done_means(lines, options, infos, outcomes):
    source = lines(
        rllib_batch(1, 0, 2, ends="dones", infos=[{}, {}]),
        rllib_batch(2, 0, 3, ends="dones", infos=[{}, {}, infos]),
        rllib_batch(3, 0, 3, infos=[{}] * 3),
    )
    store, result = imported(source, **options)
    assert [outcome for _, outcome in episode_rows(store)] == outcomes
    last = store.steps().collect()[[1, 4, 7]]
    assert last["terminated"].to_list() == [o in ("done", "terminated") for o in outcomes]
    assert last["truncated"].to_list() == [o == "truncated" for o in outcomes]
    assert says(result, "only 'done'") == ("done" in outcomes)


def test_a_time_limit_that_the_ids_contradict_is_refused(lines):
    with pytest.raises(SourceError, match="episode 1 is longer than the time limit of 2"):
        imported(lines(rllib_batch(1, 0, 3)), time_limit=2)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_torn_line_is_named_and_no_episode_bridges_it(lines, numbered):
    first, lost, last = (rllib_batch(1, t, t + 2, numbered=numbered) for t in (0, 2, 4))
    other = [rllib_batch(2, t, t + 1, numbered=numbered) for t in (0, 1)]
    source = lines(first, other[0], json.dumps(lost)[:99], last, other[1])
    with pytest.warns(expstore.ExpstoreWarning, match=r"data.json, line 3: skipped"):
        store, result = imported(source)
    assert result.skipped == 1
    assert episode_rows(store, "source_episode", "is_fragment") == [
        (2, "unfinished", 1, None),
        (2, "unfinished", 2, None),
        (2, "unfinished", 1, True),
    ]
    with pytest.raises(SourceError, match=r"data.json, line 3"):
        imported(source, strict=True)


def test_only_identical_rows_are_repeats(lines):
    whole = rllib_batch(1, 0, 4, ends="terminateds")
    again = [rllib_batch(1, 0, 2), rllib_batch(1, 2, 4, ends="terminateds")]
    store, result = imported(lines(whole, *again, whole | {"rewards": [9.0] * 4}))
    assert episode_rows(store, "episode_return") == [(4, "terminated", 6), (4, "terminated", 36)]
    assert says(result, "4 rows that RLlib wrote twice")


def test_the_new_recorder_starts_over_without_numbering_its_rows(lines):
    def row(t):
        obs = {"obs": pack(np.float32([t])), "new_obs": pack(np.float32([t + 1]))}
        return obs | {"eps_id": "ab", "actions": 0, "rewards": 1.0, "terminateds": t == 3}

    store, _ = imported(lines(*map(row, [0, 1, 0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3])))
    assert store.read()["obs"].ravel().tolist() == [0, 1, 2, 3]


def test_agents_that_take_turns_keep_their_episodes(lines):
    def turns(agent):
        batch = rllib_batch(5, 0, 3, ends="terminateds", agent_index=[agent] * 3)
        return batch | {"t": [agent, agent + 2, agent + 4]}

    record = {"type": "MultiAgentBatch", "policy_batches": {"a": turns(0), "b": turns(1)}}
    source = lines({"value": record})
    rows = [(3, "terminated", 0, "a"), (3, "terminated", 1, "b")]
    assert episode_rows(imported(source)[0], "agent", "policy") == rows
    assert episode_rows(imported(source, policy="b")[0], "agent", "policy") == rows[1:]
    with pytest.raises(SourceError, match=r"no policy 'c'; there are \['a', 'b'\]"):
        imported(source, policy="c")


def test_large_ids_and_nested_observations_survive(lines):
    obs = {"a": np.uint8([[1], [2]]), "b": (np.float16([1, 2]), np.array([True, False]))}
    ids = [2**62 + 1, 2**62 + 2]
    batch = rllib_batch(0, 0, 2, numbered=False, obs=pack(obs, 2), new_obs=pack(obs, 4), eps_id=ids)
    store, _ = imported(lines(batch))
    assert store.episodes().collect()["source_episode"].to_list() == ids
    assert store.read()["obs"]["b"][0].dtype == np.float16


def test_tuples_that_json_made_lists_of(lines):
    def batch(start, stop):
        t = list(range(start, stop))
        return rllib_batch(1, start, stop, actions={"a": [t, [10 * n for n in t]]})

    first, second = imported(lines(batch(0, 3), batch(3, 5)))[0].read()["action"]["a"]
    assert (first.tolist(), second.tolist()) == ([0, 1, 2, 3, 4], [0, 10, 20, 30, 40])
    rows = imported(lines(*({"eps_id": 1, "obs": [[1.5, 2], t], "rewards": 1} for t in (0, 1))))
    assert rows[0].read()["obs"][1].tolist() == [0, 1]


def test_columns_widen_and_irregular_infos_are_kept_as_json(lines):
    source = lines(
        rllib_batch(1, 0, 2, weights=[1, 2], infos=[{"a": [1], "n": {"3": 1}}, {"a": [2]}]),
        rllib_batch(1, 2, 3, weights=[0.5], infos=[{"a": [1, 2], "": "<object>"}]),
    )
    store, result = imported(source)
    steps = store.steps().collect()
    assert steps["weights"].to_list() == [1, 2, 0.5]
    assert steps["info/a"].to_list() == ["[1]", "[2]", "[1, 2]"]
    assert steps["info/n/3"].to_list() == [1, None, None]
    assert says(result, "'info/a' varies")


def test_text_fits_a_narrower_column_only_if_no_number_changes(lines, store):
    with store.writer() as writer:
        writer.write({"reward": np.float32([1])})
    expstore.import_data(lines(rllib_batch(1, 0, 1, rewards=[float(np.float32(0.1))])), store)
    rounded = lines(rllib_batch(1, 0, 1, rewards=[0.1]), name="other.json")
    with pytest.raises(SchemaError, match="--dtype reward=float32"):
        expstore.import_data(rounded, store)
    expstore.import_data(rounded, store, dtypes={"reward": "float32"})
    assert store.read("reward")["reward"].tolist() == np.float32([1, 0.1, 0.1]).tolist()


def test_batches_in_parquet_with_a_policy_missing_from_some(tmp_path):
    records = [
        {"type": "MultiAgentBatch", "policy_batches": {name: rllib_batch(id, 0, 2)}}
        for id, name in enumerate("ab")
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "x")
    store, _ = imported(tmp_path / "x")
    assert store.where(pl.col("policy") == "b").read()["obs"].tolist() == [[1, 0], [1, 1]]


def test_rows_that_differ_only_in_high_bits_are_not_taken_for_repeats():
    rows = np.zeros((256, 1024), np.uint8)
    rows[np.arange(1, 256), np.arange(1, 256) * 4 - 1] = rows[1:, -1] = 128
    assert len(set(row_hashes([rows], len(rows)).tolist())) == len(rows)
