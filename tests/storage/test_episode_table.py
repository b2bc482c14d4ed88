"""The episodes table is extended from version to version, and is the same as if read anew."""

import gc
import weakref

import numpy as np
import pyarrow as pa
import pytest

import expstore
from expstore.dataset.dataset import view_of
from expstore.schema.episode_rows import tables_of
from expstore.storage.log import checkpoints, state
from expstore.storage.records.files import File
from expstore.storage.tables import episode_files, episode_table
from expstore.storage.tables.episode_table import EpisodeTable
from tests.support.batches import steps
from tests.support.calls import count_calls


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(episode_table, "PIECE_ROWS", 4)
    monkeypatch.setattr(episode_files, "PIECE_ROWS", 4)


@pytest.fixture
def many_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4, 16))
    monkeypatch.setattr(state, "_LONGEST_TAIL", 0)


def commit(writer, **tags):
    writer.write_episode(steps(2), tags=tags)
    writer.flush()


@pytest.mark.parametrize("seed", range(5))
def test_a_table_has_the_longest_row_of_each_episode_without_a_tombstone(small_pieces, seed):
    random = np.random.default_rng(seed)
    table = EpisodeTable.empty()
    longest = {}
    deleted = set()
    for _ in range(40):
        earlier, earlier_rows = table, dict(longest)
        ids = random.integers(80, size=random.integers(1, 12)).tolist()
        if random.random() < 0.15:
            table = table.extended([episode_files.tombstones(np.array(ids))])
            deleted |= set(ids)
        else:
            lengths = random.integers(1, 30, len(ids)).tolist()
            rows = [{"episode_length": n, "odd": str(n) if n % 2 else None} for n in lengths]
            table = table.extended(tables_of(rows, iter(ids)))
            for id, length in zip(ids, lengths, strict=True):
                longest[id] = max(length, longest.get(id, 0))
        longest = {id: n for id, n in sorted(longest.items()) if id not in deleted}

        held = [(r["episode"], r["episode_length"], r.get("odd")) for r in table.whole.to_pylist()]
        assert held == [(id, n, str(n) if n % 2 else None) for id, n in longest.items()]
        assert table.deleted.tolist() == sorted(deleted)
        assert table.lengths_of(np.arange(80)).tolist() == [longest.get(id, 0) for id in range(80)]
        grown = [id for id, length in longest.items() if length != earlier_rows.get(id)]
        assert table.changed_since(earlier)["episode"].to_pylist() == grown
        assert earlier.whole["episode_length"].to_pylist() == list(earlier_rows.values())


def test_a_tag_that_widens_step_by_step_is_converted_from_the_value_given():
    table = EpisodeTable.empty()
    shown = []
    for id, value in enumerate([True, 2**53 + 1, 0.5, "a"]):
        table = table.extended(tables_of([{"episode_length": 1, "tag": value}], iter([id])))
        shown.append(table.whole["tag"].to_pylist())
    assert shown[1:] == [[1, 2**53 + 1], [1.0, 2.0**53, 0.5], ["true", str(2**53 + 1), "0.5", "a"]]


def test_a_file_of_many_pieces_is_read_whole(small_pieces, store):
    with store.writer(tags={"policy": "random"}) as writer:
        writer.write(steps(30) | {"terminated": np.ones(30, bool)})
    episodes = store.episodes().collect()
    assert episodes["episode_return"].to_list() == list(range(30))
    assert episodes["env_id"].to_list() == [None] * 30
    assert store.episode(17)["reward"].tolist() == [17]


def test_a_refreshed_store_reads_only_the_new_commits_files(many_checkpoints, store, monkeypatch):
    reads = count_calls(monkeypatch, File, "read")
    with store.writer() as writer:
        commit(writer)
        reader = expstore.open(store.uri)
        reader.files()
        for count in range(2, 20):
            commit(writer, number=count if count < 9 else "many")
            reads.clear()
            reader.refresh()
            assert len(reader.files()) == len(reader.episodes().collect()) == count
            assert [(file.path.split("/")[0], file.rows) for file, _ in reads] == [("episodes", 1)]
    fresh = expstore.open(store.uri)
    assert reader.episodes().collect().equals(fresh.episodes().collect())
    assert reader.files() == fresh.files()
    assert len(view_of(reader).state.spans) == len(view_of(fresh).state.spans)


def test_a_checkpoint_stands_in_for_a_new_commits_lost_file(many_checkpoints, local_place):
    with local_place.open("a").writer() as writer:
        commit(writer)
        reader = local_place.open()
        assert len(reader) == 2
        commit(writer)
    for path in local_place.paths("episodes"):
        local_place.remove(path)
    reader.refresh()
    assert len(reader) == 4


@pytest.mark.slow
def test_a_state_does_not_keep_earlier_ones_or_their_tables_alive(store):
    with store.writer() as writer:
        commit(writer)
        first = view_of(store).state
        store.episodes()
        references = [weakref.ref(kept) for kept in (first, first.episode_table, first.episodes)]
        del first
        commit(writer)
        store.episodes()
    gc.collect()
    assert [reference() for reference in references] == [None, None, None]


@pytest.mark.slow
def test_a_table_takes_no_memory_for_empty_columns_or_superseded_rows(small_pieces):
    def rows(length):
        return tables_of([{"episode_length": length}] * 400, iter(range(400)))

    pool = pa.system_memory_pool()
    gc.collect()
    before = pool.bytes_allocated() + pa.total_allocated_bytes()
    table = EpisodeTable.empty().extended([*rows(1), *rows(2), *rows(3)])
    assert len(table.whole) == 400
    # Each of a hundred pieces has values in four columns, which take five buffers of 64 bytes.
    assert pool.bytes_allocated() + pa.total_allocated_bytes() - before < 100 * 8 * 64
