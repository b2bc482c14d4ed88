"""Importing and exporting variable-length columns and bytes."""

import base64

import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import expstore
from expstore.convert.containers import chunks
from expstore.convert.export import steps as export_steps
from expstore.errors import SchemaError
from tests.support.batches import assert_same
from tests.support.sources import imported, says, write_lines

TOKENS = [[1, 2], [3, 4], [], [5, 6, 7], [8]]
BLOBS = [b"text", b"more", b"", b"\xff\0", b"\0"]
ENTITIES = [np.full((length, 2), length, np.float32) for length in (2, 2, 0, 1, 3, 1)]
DTYPES = {"tokens": "int32[*]", "blob": "bytes", "obs/entities": "float32[*,2]"}
COLUMNS = ["obs", "next_obs", "tokens", "terminated"]


def uneven(path, *, entities=True):
    store = expstore.open(path, "a")
    batch = {"obs/x": np.arange(5.0), "next_obs/x": np.arange(1.0, 6), "action": np.arange(5)}
    batch |= {"tokens": TOKENS, "blob": BLOBS, "reward": np.ones(5), "terminated": [0] * 4 + [1]}
    if entities:
        batch |= {"obs/entities": ENTITIES[:-1], "next_obs/entities": ENTITIES[1:]}
    with store.writer(dtypes={name: DTYPES[name] for name in DTYPES if name in batch}) as writer:
        writer.write(batch)
    return store


def cells(store, name):
    return store.steps().collect()[name].to_list()


@pytest.fixture
def small_pieces(monkeypatch):
    """The first chunk then has lists of one length, and bytes that are text."""
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 2)
    # JSON lines are cut by their bytes, and two of these are the first to reach this many.
    monkeypatch.setattr(chunks, "_TEXT_BYTES", 60)
    monkeypatch.setattr(export_steps, "_PIECE_BYTES", 200)


@pytest.mark.parametrize("format", ["parquet", "d4rl", "expstore", "rllib"])
def test_an_export_comes_back_the_same(tmp_path, small_pieces, format):
    source = uneven(tmp_path / "a")
    expstore.export_data(source, tmp_path / "x", format=format)
    store, _ = imported(tmp_path / "x", dtypes=DTYPES if format == "rllib" else None)
    assert dict(store.schema) == dict(source.schema)
    assert_same(store.read(COLUMNS), source.read(COLUMNS))
    assert cells(store, "blob") == BLOBS


@pytest.mark.slow
def test_other_programs_read_the_exports(tmp_path):
    import duckdb

    source = uneven(tmp_path / "a")
    expstore.export_data(source, tmp_path / "x", format="parquet")
    expected = list(zip(TOKENS, BLOBS, (each.tolist() for each in ENTITIES[1:]), strict=True))
    query = f"""SELECT tokens, blob, "next_obs/entities" FROM '{tmp_path}/x/*.parquet'"""
    assert duckdb.sql(query).fetchall() == expected
    assert pl.read_parquet(tmp_path / "x")["tokens", "blob", "next_obs/entities"].rows() == expected
    expstore.export_data(source, tmp_path / "x.hdf5", format="d4rl")
    with h5py.File(tmp_path / "x.hdf5") as file:
        assert [row.tolist() for row in file["tokens"]] == TOKENS


@pytest.mark.parametrize("dtype", ["bool", "float16", "uint64"])
def test_hdf5_holds_lists_that_are_equally_long(tmp_path, dtype):
    source = expstore.open(tmp_path / "a", "a")
    with source.writer(dtypes={"obs": f"{dtype}[*]"}) as writer:
        writer.write({"obs": np.eye(3, dtype=dtype)})
    expstore.export_data(source, tmp_path / "x.hdf5", format="d4rl")
    assert_same(imported(tmp_path / "x.hdf5")[0].read("obs"), source.read("obs"))


def test_nulls_stay_apart_from_empty_rows(tmp_path):
    table = pa.table({"tokens": [[1], None, []], "blob": [None, b"", b"a"], "obs": [1, 2, 3]})
    pq.write_table(table, tmp_path / "x.parquet")
    first, _ = imported(tmp_path / "x.parquet", dtypes={"tokens": "int32[*]", "blob": "bytes"})
    expstore.export_data(first, tmp_path / "y", format="parquet")
    second, _ = imported(tmp_path / "y")
    for name in ("tokens", "blob"):
        assert cells(first, name) == cells(second, name) == table[name].to_pylist()


@pytest.mark.parametrize(("format", "target"), [("npz", "x.npz"), ("minari", "x-v0")])
def test_a_format_of_regular_arrays_leaves_them_out_or_refuses(tmp_path, format, target):
    with pytest.raises(
        SchemaError, match=r"'obs/entities' is float32\[\*, 2\], and .* cannot hold"
    ):
        expstore.export_data(uneven(tmp_path / "a"), tmp_path / target, format=format)
    source = uneven(tmp_path / "b", entities=False)
    assert says(expstore.export_data(source, tmp_path / target, format=format), "out: tokens, blob")
    assert_same(imported(tmp_path / target)[0].read("obs"), source.read("obs"))


def foreign(folder, container, name="tokens", tokens=TOKENS):
    path = folder / f"{name}.{container}"
    if container == "parquet":
        pl.DataFrame({name: tokens, "blob": BLOBS, "action": range(5)}).write_parquet(path)
    else:
        texts = [base64.b64encode(blob).decode() for blob in BLOBS]
        pairs = zip(tokens, texts, strict=True)
        write_lines(path, *({name: row, "blob": text, "action": 0} for row, text in pairs))
    return path


@pytest.mark.parametrize("container", ["parquet", "jsonl"])
def test_declared_columns_come_in_and_need_no_second_declaration(tmp_path, small_pieces, container):
    path = foreign(tmp_path, container)
    store, _ = imported(path, dtypes={"tokens": "int32[*]", "blob": "bytes"})
    expstore.import_data(path, store, again=True)
    assert str(store.schema["tokens"]) == "int32[*]"
    assert (cells(store, "tokens"), cells(store, "blob")) == (TOKENS * 2, BLOBS * 2)


@pytest.mark.parametrize("container", ["parquet", "jsonl"])
def test_numbers_are_rounded_only_where_that_is_declared(tmp_path, container):
    path = foreign(tmp_path, container, tokens=[[0.1], [], [0.5], [1.0], [2.0, 3.0]])
    store, _ = imported(path, dtypes={"tokens": "float32[*]"})
    with pytest.raises(SchemaError, match=r"--dtype 'tokens=float32\[\*\]' to permit rounding"):
        expstore.import_data(path, store, again=True)


@pytest.mark.parametrize(
    ("tokens", "dtype", "message"),
    [
        ([[300]] * 5, "int8[*]", "outside the range"),
        ([[0.5]] * 5, "int32[*]", "received float64"),
        ([1] * 5, "int32[*]", "an array for each row"),
        ([[[1, 2, 3]]] * 5, "int32[*,2]", "entries have the shape"),
        (TOKENS, "bytes", "expected bytes"),
        (["not base64!"] * 5, "bytes", "base64"),
    ],
)
@pytest.mark.parametrize("container", ["parquet", "jsonl"])
def test_values_that_belie_the_declaration_are_refused(tmp_path, container, tokens, dtype, message):
    with pytest.raises(SchemaError, match=message):
        imported(foreign(tmp_path, container, tokens=tokens), dtypes={"tokens": dtype})


@pytest.mark.parametrize("rows", [2, 100])
def test_undeclared_columns_are_told_their_declaration(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", rows)
    store, result = imported(foreign(tmp_path, "parquet"))
    assert cells(store, "tokens")[0] == "[1, 2]"
    assert says(result, "--dtype 'tokens=int64[*]'")
    assert says(result, "--dtype blob=bytes")
    with pytest.raises(SchemaError, match=r"--dtype 'obs=int64\[\*\]'"):
        imported(foreign(tmp_path, "parquet", "obs", [[1], [2], [3, 4], [5, 6], [7, 8]]))


def test_rllibs_repeats_are_found_among_variable_lengths(tmp_path):
    batch = {"type": "SampleBatch", "eps_id": [7] * 4, "t": [0, 1, 2, 3], "rewards": [1.0] * 4}
    batch |= {"obs": TOKENS[:-1], "new_obs": TOKENS[1:]}
    write_lines(tmp_path / "x.json", batch, batch)
    store, _ = imported(tmp_path / "x.json", dtypes={"obs": "int32[*]"})
    assert store.steps(next_obs=True).collect()["next_obs"].to_list() == TOKENS[1:]
