"""Selecting episodes, and reading them as tables and arrays."""

import os

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import expstore
from expstore.errors import DamageError
from tests.support.batches import assert_holds, assert_same, run_python, steps, warns_once


@pytest.fixture
def five(store, format):
    """Episode n has n + 1 steps, with rewards that count from 10 n."""
    with store.writer(format=format, max_rows=4) as writer:
        for number in range(5):
            writer.write_episode(
                steps(number + 1, 10 * number, ends="terminated"), tags={"odd": number % 2 == 1}
            )
    return store


def test_where_selects_whole_episodes_for_every_reader(five):
    odd = five.where(pl.col("odd"))
    rewards = [10, 11, 30, 31, 32, 33]
    assert len(odd) == 6
    assert odd.read()["reward"].tolist() == odd.ring().all()["reward"].tolist() == rewards
    assert odd.steps().collect()["reward"].to_list() == rewards
    assert odd.sql("SELECT episode FROM episodes")["episode"].to_list() == [1, 3]
    assert odd.sql("SELECT count(*) FROM steps").item() == 6


def test_where_composes_in_order(five):
    best_odd = five.where(pl.col("odd")).where(
        pl.col("episode_return") == pl.col("episode_return").max()
    )
    assert_holds(best_odd.read(), steps(4, 30))


def test_an_empty_selection_keeps_its_columns(five):
    nothing = five.where(pl.col("episode_return") < 0)
    assert nothing.steps().collect().schema == five.steps().collect().schema
    assert_same(nothing.read(), {name: values[:0] for name, values in five.read().items()})
    assert nothing.files() == []


def test_a_selection_reads_only_its_shards(five):
    last = five.where(pl.col("episode") == 4)
    assert last.files() == five.files()[2:]
    for file in five.files()[:2]:
        os.remove(file)
    assert_holds(last.read(), steps(5, 40))
    assert_holds(five.episode(4), steps(5, 40))


@pytest.mark.parametrize("format", ["parquet", pytest.param("jsonl", marks=pytest.mark.slow)])
def test_polars_pushdown_gives_what_the_whole_table_does(five):
    whole = five.steps(next_obs=True).collect().lazy()
    for query in (
        lambda steps: steps.head(6),
        lambda steps: steps.head(0),
        lambda steps: steps.slice(5, 4).select("next_obs"),
        lambda steps: steps.filter(pl.col("t") > 1).head(2),
        lambda steps: steps.head(7).filter(pl.col("t") > 0).select("reward"),
        lambda steps: steps.filter(pl.col("reward") > pl.col("reward").mean()),
        lambda steps: steps.select(pl.len()),
        lambda steps: steps.join(steps, on="t").select(pl.col("reward_right").sum()),
    ):
        for engine in ("in-memory", "streaming"):
            assert (
                query(five.steps(next_obs=True))
                .collect(engine=engine)
                .equals(query(whole).collect())
            )


def test_an_episodes_query_opens_no_step_shard(five, local_place):
    for file in five.files():
        os.remove(file)
    store = local_place.open()
    assert store.sql("SELECT max(episode_length) FROM episodes").item() == 5
    assert store.info()["steps"] == len(store.where(pl.col("episode") >= 0)) == 15
    frame = store.steps()
    with pytest.raises(DamageError, match=r"steps/.* is missing"):
        frame.collect()


def test_a_query_on_reward_decodes_no_pixels(store):
    pixels = np.random.default_rng(0).integers(256, size=(20, 64, 64), dtype=np.uint8)
    with store.writer() as writer:
        writer.write({"obs": pixels, "reward": np.ones(20)})
    [path] = store.files()
    column = pq.read_metadata(path).row_group(0).column(2)
    assert column.path_in_schema == "obs"
    with open(path, "r+b") as file:
        file.seek(column.data_page_offset + column.total_compressed_size // 2)
        file.write(b"ruined")

    assert store.steps(next_obs=True).select(pl.col("reward").sum()).collect().item() == 20
    assert store.sql("SELECT sum(reward) FROM steps").item() == 20
    with pytest.raises(DamageError, match="checksum"):
        store.steps().select("obs").collect()


def test_nulls_are_judged_on_the_selection_alone(store, format):
    with store.writer(format=format) as writer:
        writer.write_episode(steps(2))
        with_logp = writer.write_episode(steps(2) | {"logp": [-1.0, -2.0]})
    with warns_once("left out 'logp'"):
        assert "logp" not in store.read()
    assert store.episode(with_logp)["logp"].tolist() == [-1, -2]
    assert store.where(pl.col("episode") == with_logp).ring().all()["logp"].tolist() == [-1, -2]


@pytest.mark.parametrize("max_rows", [1, 100])
def test_a_part_of_the_observation_may_come_late(store, max_rows):
    with store.writer(max_rows=max_rows) as writer:
        writer.write({"obs": {"a": [1]}, "next_obs": {"a": [2]}})
        writer.write({"obs": {"a": [2], "b": [20]}, "next_obs": {"a": [3], "b": [30]}})
    for read in (store.read, lambda: store.ring().all()):
        with warns_once("left out 'obs/b'"):
            assert_same(read()["next_obs"], {"a": np.array([2, 3])})
    assert store.steps(next_obs=True).collect()["next_obs/b"].to_list() == [None, 30]
    assert store.read(fill={"obs/b": -1})["next_obs"]["b"].tolist() == [-1, 30]


def test_the_last_info_of_written_steps_reaches_the_episodes_table(store):
    with store.writer() as writer:
        writer.write({"info": {"lives": [3, 2, 1], "at": np.zeros((3, 2))}, "truncated": [0, 1, 0]})
    episodes = store.episodes().collect()
    assert episodes["info/lives"].to_list() == [2, None]
    assert "info/at" not in episodes.columns


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.where(True), "Polars expression"),
        (lambda store: store.where(pl.col("reward") > 0), "reward"),
        (lambda store: store.where(pl.col("episode_return")), "Boolean"),
        (lambda store: store.where("1 > (SELECT avg(t) FROM steps)"), "has no subquery"),
        (lambda store: store.sql("SELEC 1"), "SELEC"),
        (
            lambda store: store.sql("SELECT * FROM step"),
            "the tables are steps, episodes, evals and metrics",
        ),
        (lambda store: store.read(["rewards"]), "no column 'rewards'; there are .*'reward'"),
        (lambda store: store.read(fill={"nope": 0}), "no column 'nope'"),
        (lambda store: store.read(fill={"action": 0.5}), "expected int64"),
        (lambda store: store.episode(99), "episode 99 is not in this dataset"),
    ],
)
@pytest.mark.parametrize("format", ["parquet"])
def test_bad_reads_are_named(five, call, message):
    with pytest.raises(expstore.ExpstoreError, match=message):
        call(five)


@pytest.mark.slow
def test_writing_imports_neither_polars_nor_numba(tmp_path):
    result = run_python(
        """
        import sys, expstore
        from tests.support.batches import steps
        for format in ("parquet", "jsonl"):
            with expstore.open(sys.argv[1] + format, "a").writer(format=format) as writer:
                writer.write(steps(3))
        expstore.collect("CartPole-v1", sys.argv[1], episodes=2).read()
        print(sorted({"polars", "numba"} & set(sys.modules)))
        """,
        tmp_path / "store",
    )
    assert result.stdout == "[]\n"


@pytest.mark.slow
@pytest.mark.usefixtures("usual_exit")
def test_a_process_ends_cleanly_right_after_a_query_with_a_limit(store):
    """Polars' threads are then still winding the scan down, which often made Python abort."""
    with store.writer(max_rows=2000) as writer:
        writer.write(steps(100_000))
    code = """
        import atexit, sys, expstore
        atexit.register(lambda: print(len(steps._scans)))
        from expstore.dataset.queries import steps
        store = expstore.open(sys.argv[1])
        store.sql("SELECT count(*) FROM steps")
        store.sql("SELECT * FROM steps WHERE reward > 5 LIMIT 3")
    """
    assert [run_python(code, store.uri).stdout for _ in range(2)] == ["0\n"] * 2
