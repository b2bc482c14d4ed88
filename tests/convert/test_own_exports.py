"""What we exported comes back as it was, whatever its names would mean in other people's files."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import expstore
from tests.support.batches import assert_holds, steps
from tests.support.sources import episode_rows, imported

SUGGESTIVE = {
    "done": np.array([False, True, False, True]),
    "agent": np.int8([0, 1, 0, 1]),
    "is_last": np.ones(4, bool),
    "stream": np.arange(4),
    "policy_id": np.array(list("abab")),
    "step": np.arange(4) * 10,
    "state": np.float32([1, 2, 3, 4]),
    "Reward": np.float32([5, 6, 7, 8]),
    "joint_0": np.zeros(4),
    "joint_1": np.ones(4),
    "type": np.array(list("wxyz")),
}
NESTED = {"done": {"left": np.ones(4, bool)}, "agent": {"position": np.ones((4, 2))}}


def store_of(batch, path):
    store = expstore.open(path, "x")
    with store.writer() as writer:
        writer.write(batch)
    return store


def everything(store):
    return store.steps(next_obs=True).collect().drop("episode")


@pytest.fixture(scope="module", params=[SUGGESTIVE, NESTED], ids=["flat", "nested"])
def suggestive(request, tmp_path_factory):
    # With both flags beside it, `done` is an ordinary column of which no writer warns.
    batch = {"terminated": np.zeros(4, bool)} | steps(4, ends="truncated") | request.param
    return store_of(batch, tmp_path_factory.mktemp("store"))


@pytest.mark.parametrize("format", ["parquet", "d4rl", "npz", "rllib"])
def test_step_columns_keep_their_names_and_split_no_episode(suggestive, tmp_path, format):
    expstore.export_data(suggestive, tmp_path / "out", format=format)
    back, _ = imported(tmp_path / "out")
    assert episode_rows(back) == [(4, "truncated")]
    assert_frame_equal(everything(back), everything(suggestive), check_column_order=False)


@pytest.mark.parametrize("format", ["parquet", "npz"])
def test_a_synonym_does_not_stand_in_for_a_column_that_the_store_lacks(tmp_path, format):
    batch = {"state": np.arange(2.0), "act": np.arange(2), "truncated": np.array([False, True])}
    expstore.export_data(store_of(batch, tmp_path / "store"), tmp_path / "out", format=format)
    assert_holds(imported(tmp_path / "out")[0].read(), batch)
    renamed, _ = imported(tmp_path / "out", rename={"state": "obs"})
    assert renamed.read()["obs"].tolist() == [0, 1]


def test_tuples_and_images_come_back_from_parquet(tmp_path):
    batch = {"obs": (np.arange(2), np.arange(24, dtype=np.uint8).reshape(2, 3, 4))}
    expstore.export_data(store_of(batch, tmp_path / "store"), tmp_path / "out", format="parquet")
    assert_holds(imported(tmp_path / "out")[0].read(), batch)


def test_a_column_that_was_added_to_an_export_comes_too(suggestive, tmp_path):
    expstore.export_data(suggestive, tmp_path / "out", format="parquet")
    table = pq.read_table(tmp_path / "out").append_column("rewards", pa.array([9.0] * 4))
    pq.write_table(table, tmp_path / "edited")
    back = imported(tmp_path / "edited")[0].read()
    assert (back["reward"].tolist(), back["rewards"].tolist()) == ([0, 1, 2, 3], [9] * 4)


@pytest.mark.parametrize("format", ["csv", "parquet"])
@pytest.mark.parametrize("table", ["episodes", "evals"])
def test_tags_keep_their_names(store, tmp_path, format, table):
    tags = {"score": 7, "action": "left", "Learning Rate": 0.5, "task": "a", "terminated": True}
    tags |= {"training_iteration": 3, "obs_0": 1, "obs_2": 2}
    with store.writer(tags=tags) as writer:
        writer.write(steps(2, ends="truncated"))
    row = {"episode_return": 1.0, "episode_length": 2, "outcome": "truncated"} | tags
    store.add_evals(pl.DataFrame([row]), name="final")
    expstore.export_data(store, tmp_path / "out", format=format, table=table)
    back = getattr(imported(tmp_path / "out")[0], table)().collect()
    assert back.select(*row).to_dicts() == [row]
