"""Whatever a reader leaves out, it says once, and the way out that it names works.

Warnings are errors in these tests, so each call outside `warns_once` is checked to say nothing.
"""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import expstore
from tests.support.batches import steps, warns_once
from tests.support.envs import Counting

RETURN = pl.col("episode_return")
READERS = {
    "read": lambda dataset, **options: dataset.read(**options),
    "ring": lambda dataset, **options: dataset.ring(**options).all(),
    "batches": lambda dataset, **options: next(dataset.batches(8, capacity=64, **options)),
}


@pytest.fixture
def late_camera(store):
    with store.writer() as writer:
        writer.write_episode(steps(4, ends="terminated"), tags={"rig": 1})
        camera = {"camera": np.ones((4, 2, 2), np.uint8)}
        writer.write_episode(steps(4, ends="terminated") | camera, tags={"rig": 2})
    return store


@pytest.fixture
def groups(store):
    """Two groups of two episodes, whose returns are 1, 3, 5 and 9."""
    with store.writer() as writer:
        for number, start in enumerate([0, 1, 2, 4]):
            writer.write_episode(steps(2, start, ends="terminated"), tags={"group": number // 2})
    return store


@pytest.fixture
def demonstrations(store):
    with store.writer() as writer:
        for _ in range(3):
            writer.write_episode(steps(5))
    return store


@pytest.mark.parametrize("reader", READERS)
def test_a_column_that_only_later_episodes_have_is_named(late_camera, reader):
    read = READERS[reader]
    with warns_once(r"left out 'camera'.*fill=\{'camera': 0\}.*where\(\).*columns="):
        assert "camera" not in read(late_camera)
    assert read(late_camera, fill={"camera": 0})["camera"].sum() == 16
    assert read(late_camera.where(pl.col("rig") == 2))["camera"].sum() == 16
    assert "camera" not in read(late_camera, columns=["obs", "action"])


def test_nothing_is_said_of_a_column_that_the_selected_episodes_lack(late_camera):
    early = late_camera.where(pl.col("rig") == 1)
    assert "camera" not in early.read()
    assert "camera" not in early.stats()
    assert "camera" not in late_camera.episode(early.episodes().collect()["episode"][0])


def test_one_episode_names_a_column_that_begins_part_way(store):
    with store.writer() as writer:
        writer.write(steps(2))
        writer.write(steps(2, 2) | {"note": ["a", "b"]})
    with warns_once(r"left out 'note'.*fill=\{'note': ''\}"):
        assert "note" not in store.episode(store.episodes().collect()["episode"][0])


def test_a_ring_names_the_text_that_it_leaves_out(store):
    with store.writer() as writer:
        writer.write(steps(2, ends="terminated") | {"mission": ["go", "stop"]})
    with warns_once("left out 'mission'.*text.*columns="):
        assert "mission" not in store.ring().all()
    assert store.ring(columns=["obs", "mission"]).all()["mission"].tolist() == ["go", "stop"]


def test_statistics_name_the_images_that_they_leave_out(late_camera):
    with warns_once(r"left out 'camera'.*stats\(columns=\['camera'\]\)"):
        assert "camera" not in late_camera.stats()
    assert late_camera.stats(columns=["camera"])["camera"]["count"] == 4


def test_statistics_name_the_text_that_they_leave_out(store):
    with store.writer() as writer:
        writer.write({"obs": {"speed": [1.0, 3.0], "mission": ["go", "stop"]}})
    with warns_once("left out 'obs/mission'"):
        assert list(store.stats("obs")) == ["obs/speed"]
    with warns_once("left out 'obs/mission'"):
        assert list(store.stats()) == ["obs/speed", "terminated", "truncated"]
    assert list(store.stats("obs/speed")) == ["obs/speed"]


def test_a_store_of_episodes_alone_says_why_it_has_no_steps(store):
    expstore.collect(Counting, store, episodes=2, keep_steps=False)
    with warns_once("all 2 episodes were stored without theirs"):
        assert len(store.read()["t"]) == 0
    with warns_once("all 2 episodes were stored without theirs"):
        assert store.stats()["terminated"]["count"] == 0


def test_with_columns_counts_the_unfinished_episodes_that_it_drops(demonstrations):
    with warns_once("unfinished episodes, 3 of 3, with 15 steps.*'truncated'"):
        assert len(demonstrations.with_columns(double=pl.col("reward") * 2)) == 0
    with demonstrations.writer() as writer:
        writer.write_episode(steps(5, ends="truncated"))
    with warns_once("unfinished episodes, 3 of 4, with 15 steps"):
        assert len(demonstrations.with_columns(double=pl.col("reward") * 2)) == 5
    finished = demonstrations.where(pl.col("outcome") != "unfinished")
    assert len(finished.with_columns(double=pl.col("reward") * 2)) == 5


def test_selecting_by_return_says_that_no_episode_has_one(demonstrations):
    with warns_once("episode_return is null; partial_return"):
        assert len(demonstrations.where(RETURN > 0)) == 0
    assert len(demonstrations.where(pl.col("partial_return") > 0)) == 15
    assert len(demonstrations.where(pl.col("partial_return") < 0)) == 0


@pytest.mark.parametrize(
    "expr",
    [
        RETURN - RETURN.mean().over("group"),
        RETURN - RETURN.mean(),
        RETURN - RETURN.sum() / 2,
        RETURN - (RETURN * 1).quantile(0.5),
        pl.when(RETURN.rank() > 2).then(1).otherwise(0),
        pl.col("reward") - pl.col("reward").mean().over("t"),
    ],
    ids=str,
)
def test_an_expression_that_compares_episodes_is_warned_of(groups, expr):
    with warns_once("within each episode, not across episodes.*replace_strict"):
        labelled = groups.with_columns(advantage=expr, again=expr)
    assert labelled.read("advantage")["advantage"].tolist() == [0] * 8


def test_values_that_compare_episodes_can_be_brought_in(groups):
    table = groups.episodes().with_columns(value=RETURN - RETURN.mean().over("group")).collect()
    advantage = pl.col("episode").replace_strict(table["episode"], table["value"])
    batch = groups.with_columns(advantage=advantage).read("advantage")
    assert batch["advantage"].tolist() == [-1, -1, 1, 1, -2, -2, 2, 2]


@pytest.mark.parametrize(
    "expr",
    [
        pl.col("reward") - pl.col("reward").mean(),
        (pl.col("reward") / RETURN).max(),
        RETURN / pl.len(),
        RETURN.max().over("episode"),
        pl.col("reward").mean().over("episode", "action"),
        pl.col("reward").cum_sum().over(order_by="t"),
        pl.col("obs").arr.mean(),
    ],
    ids=str,
)
def test_an_expression_within_an_episode_is_not_warned_of(groups, expr):
    assert len(groups.with_columns(value=expr).read("value")["value"]) == 8


@pytest.mark.parametrize(
    "query",
    [
        lambda table: table.with_row_index().select("index"),
        lambda table: table.head(3).with_row_index().select("index"),
        lambda table: table.with_row_index(offset=5).tail(3).select("index"),
        lambda table: table.with_row_index().filter(pl.col("index") > 5).select("index"),
        lambda table: table.filter(pl.col("t") > 0).with_row_index().select("index"),
        lambda table: table.with_columns(one=1).select("one"),
        lambda table: table.drop(pl.all()),
    ],
)
def test_a_query_that_uses_no_column_gets_none(groups, query):
    for dataset in (groups, groups.where(pl.col("group") == 1), groups.where(pl.col("group") < 0)):
        table = dataset.steps(next_obs=True)
        assert_frame_equal(query(table).collect(), query(table.collect()))
