"""A ring's refresh looks only at what has changed, and adds what a look at everything would."""

import copy
import tracemalloc
from contextlib import ExitStack

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import expstore
from expstore.dataset.dataset import narrowed, view_of
from expstore.dataset.filters import IdRange, Keep, is_row_by_row
from expstore.dataset.queries.episode_frames import frame_of
from expstore.dataset.queries.where import Where
from expstore.dataset.rings.delivered import Delivered
from expstore.errors import DamageError
from expstore.replay.memory.rows import Rows
from expstore.schema.episodes import EPISODE_SCHEMA
from expstore.storage.log import checkpoints, state
from expstore.storage.log.shard_list import ShardList
from expstore.storage.tables import episode_files, episode_table
from expstore.upkeep import vacuuming
from tests.support.batches import steps

LENGTH = pl.col("episode_length")
RETURN = pl.col("episode_return")
SCHEMA = EPISODE_SCHEMA.append(pa.field("policy", pa.string()))
SELECTIONS = {
    "all": lambda store: store,
    "once ended": lambda store: store.where(RETURN > 1),
    "in and out": lambda store: store.where(LENGTH % 3 == 1),
    "quantile": lambda store: store.where(LENGTH.quantile(0.5) >= LENGTH),
    "widening tag": lambda store: store.where(pl.col("level").cast(pl.String) != "true"),
    "split": lambda store: store.split([0.5, 0.5])[0].where(LENGTH > 1),
    "split by value": lambda store: store.split([0.5, 0.5], by="level")[0],
    "ids": lambda store: narrowed(narrowed(store, IdRange(range(2, 99))), Keep(np.arange(9)[::-1])),
    "derived": lambda store: store.with_columns(reward=expstore.return_to_go()),
}
# A fault in one of these strikes while selecting, before the first block, or between two.
FAULTS = [(Delivered, "include"), (ShardList, "holding"), (Rows, "append"), (Delivered, "steps_of")]


def steps_in(batch):
    columns = (batch[name].tolist() for name in ("episode", "t", "reward"))
    return list(zip(*columns, strict=True))


def held_by(ring):
    return steps_in(ring.last(len(ring))) if len(ring) else []


def selected_anew(store, select):
    dataset = select(expstore.open(store.uri))
    return set(steps_in(dataset.read(["episode", "t", "reward"]))) if len(dataset) else set()


def write_some(writer, random, tags):
    count = random.integers(1, 6)
    batch = {
        "reward": random.integers(3, size=count) * 1.0,
        "terminated": random.random(count) < 0.3,
    }
    writer.write(batch, stream=random.integers(3, size=count))
    if tags:
        writer.write_episode({"reward": [2.0], "terminated": [True]}, tags=tags)
    writer.flush()


def refresh_with_a_fault(ring, random):
    owner, name = FAULTS[random.integers(len(FAULTS))]
    original = getattr(owner, name)
    calls = iter(range(random.integers(2)))

    def failing(*arguments, **keywords):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return original(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, failing)
        try:
            ring.refresh()
        except KeyboardInterrupt:
            return True
    return False


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::expstore.ExpstoreWarning")
@pytest.mark.parametrize(("seed", "name"), list(enumerate(SELECTIONS)))
def test_refreshes_add_what_a_newly_opened_store_selects(store, monkeypatch, name, seed):
    monkeypatch.setattr(episode_table, "PIECE_ROWS", 4)
    monkeypatch.setattr(episode_files, "PIECE_ROWS", 4)
    monkeypatch.setattr(checkpoints, "LENGTHS", (4, 16))
    monkeypatch.setattr(state, "_LONGEST_TAIL", 3)
    monkeypatch.setattr(vacuuming, "ORPHAN_SECONDS", 0)
    random = np.random.default_rng(seed)
    select = SELECTIONS[name]
    later_tags = {8: {"level": 2}, 14: {"new": "a"}, 20: {"level": "b"}}
    with ExitStack() as stack:
        writers = [stack.enter_context(store.writer(tags={"level": up})) for up in (True, False)]
        for writer in writers:
            write_some(writer, random, {"level": False})
        ring = select(expstore.open(store.uri)).ring()
        for turn in range(28):
            write_some(writers[random.integers(2)], random, later_tags.get(turn))
            chance = random.random()
            if turn in (6, 17):
                ring = copy.deepcopy(ring)
            elif chance < 0.1:
                store.delete(pl.col("episode") % 7 == int(random.integers(7)))
            elif chance < 0.2:
                store.compact()
                store.vacuum(older_than=0)
            elif chance < 0.4:
                continue

            before = held_by(ring)
            is_cut_short = random.random() < 0.3 and refresh_with_a_fault(ring, random)
            if not is_cut_short:
                ring.refresh()
            after = held_by(ring)
            expected = set(before) | selected_anew(store, select)
            assert len(set(after)) == len(after)
            assert set(after) <= expected if is_cut_short else set(after) == expected


@pytest.mark.slow
def test_a_refresh_goes_on_after_a_repair(local_place):
    store = local_place.open("a")
    with store.writer() as writer:
        writer.write(steps(2))
        writer.flush()
        ring = store.where(LENGTH > 2).ring()
        earlier = set(local_place.paths("episodes"))
        writer.write(steps(2, 2, ends="terminated"))
    (lost,) = set(local_place.paths("episodes")) - earlier
    local_place.remove(lost)
    with pytest.raises(DamageError):
        ring.refresh()
    local_place.open("a").repair()
    assert ring.refresh() == 4


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ((RETURN > 0) & pl.col("policy").is_in(["a", "b"]), True),
        (pl.sql_expr("episode_length > 1 AND policy IN ('a', 'b')"), True),
        (pl.when(LENGTH > 1).then(pl.col("policy").str.contains("a")).otherwise(False), True),
        (RETURN.quantile(0.9) < RETURN, False),
        (pl.col("no_such_tag") > 0, False),
        (RETURN.rank() > 3, False),
        (RETURN.sum() > 3, False),
        ((RETURN.max() > 1).over("policy"), False),
        (pl.col("episode").is_in(LENGTH.implode()), False),
        (pl.int_range(pl.len()) < 3, False),
        (pl.lit(pl.Series([True, False])), False),
        (RETURN.map_batches(lambda r: r > r.mean(), pl.Boolean, is_elementwise=True), False),
    ],
)
def test_only_an_expression_that_sees_one_row_is_applied_to_new_rows_alone(expression, expected):
    assert is_row_by_row(Where(expression), SCHEMA) is expected


def test_an_unknown_filter_is_applied_to_all_rows():
    assert not is_row_by_row(lambda episodes: np.arange(len(episodes)), SCHEMA)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all", "once ended", "split", "derived"])
def test_a_refresh_allocates_nothing_for_each_earlier_episode(store, monkeypatch, name):
    monkeypatch.setattr(episode_table, "PIECE_ROWS", 2**10)
    episodes = 100_000
    with store.writer() as writer:
        writer.write({"reward": np.ones(2 * episodes), "terminated": [False, True] * episodes})
        writer.flush()
        ring = SELECTIONS[name](expstore.open(store.uri)).ring(100)
        peaks = []
        added = 0
        for _ in range(6):
            writer.write_episode({"reward": np.ones(2), "terminated": [False, True]})
            writer.flush()
            tracemalloc.start()
            try:
                added += ring.refresh()
                peaks.append(tracemalloc.get_traced_memory()[1])
            finally:
                tracemalloc.stop()
    assert added
    # One array with a number for each episode would take eight bytes for each.
    assert max(peaks) < 2 * episodes


def test_episodes_are_converted_for_polars_once(store):
    with store.writer() as writer:
        writer.write_episode(steps(2))
    assert frame_of(view_of(store).episodes) is frame_of(view_of(store).episodes)
    store.episodes().collect().drop_in_place("outcome")
    assert "outcome" in store.episodes().collect()


@pytest.mark.parametrize("reward", [0.1, 0.3, 0.9, 1.1])
def test_a_mean_selects_the_same_however_the_table_was_loaded(memory_place, reward):
    store = memory_place.open("a")
    with store.writer() as writer:
        for _ in range(5):
            writer.write({"reward": np.full(9001, reward), "terminated": np.ones(9001, bool)})
            writer.flush()
            len(store)
    is_good = pl.col("episode_return") >= pl.col("episode_return").mean()
    plain = pl.LazyFrame({"episode_return": np.full(len(store), reward)})
    expected = plain.select(is_good.sum()).collect().item()
    assert len(store.where(is_good)) == len(memory_place.open().where(is_good)) == expected
