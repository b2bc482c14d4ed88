"""Indexed shards are plain Parquet, cost little room, and let no flipped bit through."""

import io
import json
import zlib

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import expstore
from expstore.errors import DamageError, StorageError
from expstore.schema.kinds.kind import Kind
from expstore.schema.kinds.table import DTYPES
from expstore.storage.shards.parquet import cutting, flat, index, thrift
from tests.support.batches import ROOT, assert_holds, assert_same, run_python, steps
from tests.support.calls import count_calls
from tests.support.forgery import APPEND, edit
from tests.support.row_groups import pictures, vectors
from tests.support.tiers import slow


def recurring(values, count):
    """Steps whose observations are drawn from these few, as in a gridworld."""
    drawn = np.random.default_rng(0).integers(len(values), size=count)
    return {"obs": values[drawn], "reward": np.ones(count)}


def texts(count):
    random = np.random.default_rng(0)
    return np.array([random.bytes(150).hex() for _ in range(count)], np.dtypes.StringDType())


def written(place, batch, **arguments):
    store = place.open("a")
    with store.writer() as writer:
        writer.write(batch, **arguments)
    return store


def test_thrift_gives_back_the_bytes_of_a_footer():
    table = pa.table({f"column {n}": [[n, -(2**40)]] * 2 for n in range(20)} | {"b": [True, None]})
    pq.write_table(table, sink := io.BytesIO(), row_group_size=1)
    data = sink.getvalue()
    footer = data[-8 - int.from_bytes(data[-8:-4], "little") : -8]
    struct = thrift.decode(footer)
    assert struct[3] == (thrift.I64, 2)
    assert thrift.encode(struct) == footer
    far = {1: (thrift.I64, -(2**63)), 300: (thrift.I64, 2**63 - 1)}
    assert thrift.decode(thrift.encode(far)) == far


@pytest.mark.parametrize("library", ["pyarrow", "polars", *slow("duckdb")])
def test_other_libraries_read_an_indexed_shard(local_place, library):
    batch = vectors(60_000)
    [path] = written(local_place, batch).files()
    assert pq.read_metadata(path).num_row_groups > 2
    if library == "pyarrow":
        frame = pl.DataFrame(pq.read_table(path, page_checksum_verification=True))
    elif library == "polars":
        frame = pl.read_parquet(path, glob=False)
    else:
        import duckdb

        frame = duckdb.read_parquet(path.replace("[1]", "?1?")).pl()
    assert frame.columns[-1] == "final_obs"
    assert_same(frame["obs"].explode().to_numpy().reshape(-1, 17), batch["obs"])
    assert_same(frame["reward"].to_numpy(), batch["reward"])


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name not in ("string", "bytes")])
def test_arrays_of_every_dtype_come_back_bit_for_bit(memory_place, monkeypatch, dtype):
    """`steps` and `read` skip the levels of these arrays, where the dtype allows it."""
    shape = (6,) if np.dtype(dtype).itemsize == 1 else (2, 3)
    noise = np.random.default_rng(0).bytes(50_000 * 6 * np.dtype(dtype).itemsize)
    values = np.frombuffer(noise, dtype).reshape(-1, *shape)
    values = values.view(np.uint8) > 127 if dtype == "bool" else values
    store = written(memory_place, {"x": values})
    calls = count_calls(monkeypatch, flat, "decode_flat")
    store.verify()
    assert not calls
    assert_same(store.read("x")["x"], values)
    assert bool(calls) == (dtype not in ("bool", "float16"))


def test_nulls_inside_arrays_are_damage_even_if_an_index_vouches_for_them(local_place, monkeypatch):
    def with_a_null(kind, elements):
        return pa.array(elements, mask=np.arange(len(elements)) == 70_000)

    with monkeypatch.context() as patch:
        patch.setattr(Kind, "elements_to_arrow", with_a_null)
        store = written(local_place, vectors(5000))
    with pytest.raises(DamageError, match="nulls inside its arrays"):
        store.verify()
    with pytest.raises(StorageError, match="steps/"):
        store.read("obs")


def test_the_index_is_as_the_format_says(local_place):
    [path] = written(local_place, vectors(60_000, length=25_000)).files()
    [record] = json.loads(local_place.read(APPEND))["steps"]
    data = local_place.read(record["path"])
    assert record["footer"]["bytes"] == int.from_bytes(data[-8:-4], "little") + 8
    file = pq.ParquetFile(path)
    groups = json.loads(file.metadata.metadata[b"expstore.index"])
    assert len(groups) == file.num_row_groups > 2
    for number, group in enumerate(groups):
        table = pl.DataFrame(file.read_row_group(number))
        assert group["episodes"] == [table["episode"].min(), table["episode"].max()]
        for column, crc32 in enumerate(group["crc32"]):
            chunk = file.metadata.row_group(number).column(column)
            assert (
                zlib.crc32(data[chunk.data_page_offset :][: chunk.total_compressed_size]) == crc32
            )
        start, size, crc32, raw_size = group["seams"]
        assert zlib.crc32(data[start:][:size]) == crc32
        marks = np.frombuffer(pa.decompress(data[start:][:size], raw_size, "zstd"), np.uint8)
        assert (marks[: len(table)] & 1).tolist() == table["final_obs"].is_not_null().to_list()
        # Each row group has the next observation of its last row.
        assert table["final_obs"][-1] is not None


@pytest.mark.parametrize(
    ("batch", "streams"),
    [
        (lambda: vectors(100_000), 1),
        (lambda: vectors(420), 1),
        *slow(
            (lambda: vectors(100_000, length=3), 1),
            (lambda: vectors(100_000), 5000),
            (
                lambda: {
                    name: np.sign(v) for name, v in vectors(200_000).items() if v.dtype != bool
                },
                1,
            ),
            (lambda: pictures(2000, moving=96 * 96), 1),
            (lambda: pictures(3000, moving=1500), 1),
            (lambda: pictures(3000, moving=20), 1),
            (lambda: recurring(pictures(60, moving=96 * 96)["obs"][:, :32], 20_000), 1),
            (lambda: recurring(vectors(12_000)["obs"].reshape(3000, -1), 100_000), 1),
            (lambda: recurring(texts(200), 100_000), 1),
        ),
    ],
)
def test_a_shard_is_at_most_3_percent_larger_for_it(tmp_path, monkeypatch, batch, streams):
    batch = batch()
    rows = len(batch["reward"])

    def size(name):
        store = expstore.open(tmp_path / name, "a")
        with store.writer() as writer:
            writer.write(batch, stream=np.arange(rows) * streams // rows)
        return sum(shard.size for shard in store._state.shards), store._state.shards[0].footer

    indexed, footer = size("indexed")
    monkeypatch.setattr(cutting, "_GROUP_BYTES", 2**40)
    monkeypatch.setattr(index, "LEAST_INDEXED_BYTES", 2**40)
    plain, _ = size("plain")
    assert footer
    assert plain < indexed <= 1.03 * plain


@pytest.mark.usefixtures("tiny_row_groups")
@pytest.mark.parametrize("stride", [151, *slow(29)])
def test_no_flipped_bit_gives_a_wrong_value(memory_place, stride):
    written(memory_place, steps(9) | {"truncated": np.arange(9) == 4})
    [path] = memory_place.paths("steps")
    original = memory_place.read(path)
    readers = [
        lambda store: store.read(),
        lambda store: store.read(["reward", "has_next"]),
        lambda store: {"obs": store.steps().filter(episode=1).collect()["obs"].to_numpy()},
    ]
    expected = [read(memory_place.open()) for read in readers]
    refusals = np.zeros(len(readers))
    for at in range(0, len(original), stride):
        damaged = bytearray(original)
        damaged[at] ^= 1 << at % 8
        memory_place.write(path, bytes(damaged))
        store = memory_place.open()
        for number, read in enumerate(readers):
            try:
                assert_same(read(store), expected[number])
            except DamageError as error:
                refusals[number] += path in str(error)
        with pytest.raises(DamageError, match=path):
            store.verify()
    # Those that read less meet less of the damage.
    assert refusals[0] > refusals[1] > 0
    assert refusals[0] > refusals[2] > 0


@pytest.mark.parametrize("footer", [{"bytes": 0}, {"bytes": 9}, {"bytes": 10**9}, {"sha256": "0"}])
def test_a_wrong_record_of_the_footer_is_damage(local_place, footer):
    written(local_place, vectors(1000))
    edit(local_place, APPEND, lambda entry: entry["steps"][0]["footer"].update(footer))
    for call in (lambda: local_place.open().read("reward"), local_place.open().verify):
        with pytest.raises(DamageError, match="footer"):
            call()


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_shard_that_goes_after_its_footer_was_read_is_named(local_place, damage):
    store = written(local_place, vectors(1000))
    store.read("reward")
    [path] = local_place.paths("steps")
    local_place.remove(path) if damage == "missing" else local_place.write(path, b"PAR1")
    with pytest.raises(DamageError, match=f"{path} is (missing|damaged: it has 4 of)"):
        store.read("reward")


@pytest.mark.slow
def test_the_first_release_reads_an_indexed_store_and_keeps_its_index(release, local_place):
    store = written(local_place, vectors(60_000))
    code = """
        import sys, expstore
        from expstore.storage import checkpoints  # Only that release has this module.
        store = expstore.open(sys.argv[1], "a")
        store.verify()
        for number in range(32):
            store.snapshot(f"v{number}")
        print(store.fingerprint(), store.sql("SELECT count(reward) FROM steps").item())
    """
    assert run_python(code, store.uri, cwd=release).stdout == f"{store.fingerprint()} 60000\n"
    assert local_place.paths("_checkpoints")
    assert local_place.open()._state.shards[0].footer == store._state.shards[0].footer


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["release", "present"])
def test_the_first_releases_states_resume_and_compaction_indexes(release, local_place, writer):
    """Without `next_obs`, rows wait for their successors, which makes the order a delicate one."""
    write = """
        import sys, numpy as np, expstore
        rows = 150_000
        obs = np.random.default_rng(0).normal(size=(rows, 17)).astype("f4")
        batch = {"obs": obs, "reward": np.arange(rows), "terminated": np.arange(rows) % 997 == 0}
        store = expstore.open(sys.argv[1], "a")
        for format, part in ("parquet", slice(0, 110_000)), ("jsonl", slice(110_000, None)):
            with store.writer(max_rows=50_000, format=format) as writer:
                steps = {name: values[part] for name, values in batch.items()}
                writer.write(steps, stream=steps["reward"] % 5)
    """
    draw = """
        import json, sys, expstore
        batches = expstore.open(sys.argv[1]).batches(5000, capacity=30_000, rank=1, world_size=2)
        for _ in range(4):
            next(batches)
        state = batches.state_dict()
        print(json.dumps([state, [r for batch in batches for r in batch["reward"].tolist()]]))
    """
    run_python(write, local_place.uri, cwd=release if writer == "release" else ROOT)
    state, remaining = json.loads(run_python(draw, local_place.uri, cwd=release).stdout)
    store = local_place.open("a")
    batches = store.batches(5000, capacity=30_000, rank=1, world_size=2)
    batches.load_state_dict(state)
    assert [reward for batch in batches for reward in batch["reward"].tolist()] == remaining

    before = store.read()
    assert any(shard.footer for shard in store._state.shards) == (writer == "present")
    store.compact(max_rows=50_000)
    assert all(shard.footer for shard in store._state.shards)
    assert_holds(store.read(), before)
    assert store.compact(max_rows=50_000).shards_added == 0

    resume = """
        import json, sys, expstore
        batches = expstore.open(sys.argv[1]).batches(5000, capacity=30_000)
        batches.load_state_dict(json.loads(sys.argv[2]))
    """
    by_row_groups = json.dumps(store.batches(5000, capacity=30_000).state_dict())
    refusal = run_python(resume, store.uri, by_row_groups, cwd=release, check=False).stderr
    assert "this state is from other steps" in refusal
