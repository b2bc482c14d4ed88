"""Variable-length arrays and bytes."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import expstore
from expstore.errors import ArgumentError, SchemaError
from expstore.schema.limits import MAX_CELL_BYTES
from tests.support.batches import assert_same

TOKENS = [[1, 2, 3], [], [4]]
PAIRS = [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]]
DTYPES = {"tokens": "int32[*]", "pairs": "float32[*, 2]", "blob": "bytes"}


def written(store, *batches, dtypes=None, **options):
    declared = dtypes or {name: DTYPES[name] for name in batches[0] if name in DTYPES}
    with store.writer(dtypes=declared, **options) as writer:
        for batch in batches:
            writer.write(batch)
    store.refresh()
    return store


@pytest.mark.parametrize(
    "spell",
    [
        list,
        lambda rows: list(map(np.array, rows)),
        lambda rows: [tuple(row) for row in rows],
        pa.array,
        lambda rows: pa.chunked_array([rows[:1], rows[1:]], pa.array(rows).type),
        lambda rows: pa.array([rows[0], *rows]).slice(1),
    ],
    ids=["lists", "arrays", "tuples", "arrow", "chunks", "slice"],
)
def test_cells_are_lists_in_tables_and_padded_in_batches(store, format, spell):
    written(store, {"tokens": spell(TOKENS), "pairs": spell(PAIRS)}, format=format)
    table = store.steps().collect()
    assert table["tokens"].dtype == pl.List(pl.Int32)
    assert table["pairs"].dtype == pl.List(pl.Array(pl.Float32, 2))
    assert (table["tokens"].to_list(), table["pairs"].to_list()) == (TOKENS, PAIRS)
    batch = store.read()
    assert_same(batch["tokens"], np.array([[1, 2, 3], [0, 0, 0], [4, 0, 0]], np.int32))
    assert_same(batch["lengths"], {"tokens": np.array([3, 0, 1]), "pairs": np.array([1, 0, 2])})
    assert str(store.schema["pairs"]) == "float32[*, 2]"


@pytest.mark.parametrize("compress", [(), ["cell"]])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint64", "float16", "float64"])
def test_every_bit_comes_back(store, format, dtype, compress):
    bits = np.random.default_rng(0).integers(2 if dtype == "bool" else 256, size=4800, dtype="u1")
    entries = bits.view(dtype).reshape(-1, 2, 3)
    cells = [entries[:0], entries[:-1], entries[-1:]]
    dtypes = {"cell": f"{dtype}[*,2,3]"}
    written(store, {"cell": cells}, dtypes=dtypes, format=format, compress=compress)
    for batch in (store.read(), store.ring().all()):
        lengths = batch["lengths"]["cell"]
        for row, length, cell in zip(batch["cell"], lengths, cells, strict=True):
            assert_same(row[:length], cell)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cells_may_lie_in_memory_in_any_order(store, format, dtype):
    pairs = np.arange(12, dtype=dtype).reshape(2, 6).T
    cells = [pairs[:2], pairs[::-2], pairs]
    written(store, {"pairs": cells}, format=format)
    assert store.steps().collect()["pairs"].to_list() == [cell.tolist() for cell in cells]


def test_rows_of_one_length_empty_rows_and_nulls(store, format):
    rows = np.arange(4).reshape(2, 2)
    batches = [{"tokens": [[]], "blob": [b""]}, {"tokens": rows}, {"blob": [b"\0a\0"]}]
    written(store, *batches, format=format)
    rows[:] = 9
    table = store.steps().collect()
    assert table["tokens"].to_list() == [[], [0, 1], [2, 3], None]
    assert table["blob"].to_list() == [b"", None, None, b"\0a\0"]
    fill = {"tokens": [7], "blob": b"?"}
    for batch in (store.read(fill=fill), store.ring(fill=fill).all()):
        assert batch["tokens"].tolist() == [[0, 0], [0, 1], [2, 3], [7, 0]]
        assert batch["blob"].tolist() == [b"", b"?", b"?", b"\0a\0"]
    assert store.where(pl.lit(False)).read(fill=fill)["tokens"].shape == (0, 0)


def test_what_was_read_can_be_written_without_its_padding(store, tmp_path):
    dtypes = {"obs": "int32[*]"}
    written(store, {"obs": TOKENS, "next_obs": [*TOKENS[1:], [5, 6]]}, dtypes=dtypes)
    copy = written(expstore.open(tmp_path / "copy", "a"), store.read(), dtypes=dtypes)
    assert copy.fingerprint() == store.fingerprint()
    with store.writer() as writer, pytest.raises(SchemaError, match="the lengths of 'obs' must"):
        writer.write({"obs": [[1]], "lengths": {"obs": [2]}})


def test_queries_and_derived_columns_look_into_cells(store):
    written(store, {"tokens": TOKENS, "terminated": [True] * 3})
    derived = store.with_columns(count=pl.col("tokens").list.len())
    assert derived.read(columns="count")["count"].tolist() == [3, 0, 1]
    assert store.sql("select sum(array_length(tokens)) from steps").item() == 4
    with pytest.raises(SchemaError, match="'tokens' is a variable-length column, which has no"):
        store.stats(columns="tokens")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"new": TOKENS}, r"declare it with dtypes=\{'new': 'int64\[\*\]'\}"),
        ({"new": pa.array(PAIRS)}, r"dtypes=\{'new': 'float64\[\*,2\]'\}"),
        ({"new": [b"a"]}, r"dtypes=\{'new': 'bytes'\}"),
        ({"new": [["a"], []]}, "only numbers may vary in length"),
        ({"tokens": [1, 2]}, "an array for each row, received int64"),
        ({"tokens": [[1], None]}, "an array for each row, received NoneType"),
        ({"tokens": [[1], [0.5, 1]]}, "expected int32, received float64"),
        ({"tokens": [np.array([2**31]), np.array([1, 2])]}, "outside the range of int32"),
        ({"tokens": [np.zeros(MAX_CELL_BYTES // 4 + 1, np.int32)]}, "a cell of more than 16,"),
        ({"tokens": pa.array([[1, None]])}, "has nulls"),
        ({"tokens": [[1, None], [2]]}, "has a null among the numbers"),
        ({"tokens": [b"ab"]}, "an array for each row, received bytes"),
        ({"pairs": [np.zeros((1, 3))]}, r"entries have the shape \(3,\)"),
        ({"pairs": pa.array([[[1.0], [1.0, 2.0]]])}, "only the first axis"),
        ({"blob": ["text"]}, "expected bytes, received str"),
        ({"blob": [bytes(MAX_CELL_BYTES + 1)]}, "a cell of more than 16,"),
    ],
)
def test_a_bad_cell_is_refused_and_nothing_is_lost(store, batch, message):
    good = {"tokens": TOKENS, "pairs": PAIRS, "blob": [b"a"] * 3}
    ring = expstore.RingBuffer(9, dtypes=DTYPES)
    with store.writer(dtypes=DTYPES) as writer:
        for add in (writer.write, ring.add):
            add(good)
            with pytest.raises(SchemaError, match=message):
                add(batch)
            add(good)
    assert expstore.open(store.uri).steps().collect()["tokens"].to_list() == TOKENS * 2
    assert ring.all()["lengths"]["tokens"].tolist() == [3, 0, 1] * 2


@pytest.mark.parametrize("text", ["int32[2,*]", "int32[*,*]", "int32[*,0]", "string[*]", object])
def test_a_declaration_that_is_not_understood_shows_one_that_is(store, text):
    with pytest.raises(ArgumentError, match=r"'float32\[\*,6\]'"):
        store.writer(dtypes={"tokens": text})


def test_a_later_writer_is_told_the_declaration_that_permits_rounding(store):
    written(store, {"pairs": PAIRS})
    with (
        store.writer() as writer,
        pytest.raises(SchemaError, match=r"'float32\[\*, 2\]'\} to permit"),
    ):
        writer.write({"pairs": [np.ones((1, 2))]})


def test_a_column_named_lengths_is_in_the_way_only_of_variable_ones(store):
    written(store, {"tokens": TOKENS, "lengths": [7, 8, 9]})
    for read in (store.read, store.ring().all):
        with pytest.raises(SchemaError, match="adds a column 'lengths'"):
            read()
        assert read(columns="lengths")["lengths"].tolist() == [7, 8, 9]


def test_a_ring_counts_cells_and_frees_them_with_their_rows():
    ring = expstore.RingBuffer(50, dtypes={"tokens": "int32[*]"})
    sizes = []
    for length in (1000, 1000, 1000, 10):
        for number in range(50):
            ring.add_step({"tokens": np.full(length, number)})
        sizes.append(ring.nbytes)
        assert ring.all()["tokens"][:, -1].tolist() == list(range(50))
    assert all(200_000 < size < 215_000 for size in sizes[:3])
    assert sizes[3] < 10_000
    assert ring._contents.rows.cells["tokens"].log.pages.array.nbytes < 270_000


def test_what_needs_a_fixed_shape_says_so():
    ring = expstore.RingBuffer(9, dtypes={"tokens": "int32[*]"})
    ring.add({"tokens": TOKENS})
    with pytest.raises(SchemaError, match=r"'tokens' is int32\[\*\], which cannot be set"):
        ring.set([0], {"tokens": [[1]]})
    with pytest.raises(ArgumentError, match="out cannot take bytes or variable-length"):
        ring.sample(2, out=ring.sample(2))
    with pytest.raises(ArgumentError, match="add_field takes a fixed shape"):
        ring.add_field("more", (), "int32[*]")
    ring.add_field("weight", (), "float32", default=2)
    assert ring.all()["tokens"].tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]


@pytest.mark.parametrize("lengths", [[1, 2], [1.5, np.nan], ["a", "b"]])
def test_a_mixture_leaves_a_column_whole_that_its_user_padded(lengths):
    ring = expstore.RingBuffer(9)
    ring.add({"tokens": np.ones((2, 5)), "lengths": {"tokens": lengths}})
    batch = expstore.Mixture([(ring, 1), (ring, 1)]).sample(4)
    assert_same(batch["tokens"], np.ones((4, 5)))


def test_n_step_refuses_to_sum_rewards_of_varying_lengths():
    ring = expstore.RingBuffer(9, dtypes={"reward": "float32[*]"})
    ring.add({"reward": TOKENS})
    with pytest.raises(SchemaError, match="'reward' is a variable-length column"):
        ring.sample(1, n_step=2)


@pytest.mark.parametrize("declaration", ["bool[*]", "bytes"])
def test_a_ring_refuses_a_flag_of_no_fixed_size(declaration):
    with pytest.raises(ArgumentError, match="'terminated' is one value for each step"):
        expstore.RingBuffer(9, dtypes={"terminated": declaration})


@pytest.mark.parametrize(("lengths", "dtype"), [([7, 8, 9], "int32"), (TOKENS, "int32[*]")])
def test_a_ring_with_a_column_named_lengths_takes_its_rows_and_saves_them(store, lengths, dtype):
    ring = expstore.RingBuffer(9, dtypes={"tokens": "int32[*]", "lengths": dtype})
    ring.add({"tokens": TOKENS, "lengths": lengths})
    assert ring.save_latest(store) == 3
    steps = expstore.open(store.uri).steps().collect()
    assert (steps["tokens"].to_list(), steps["lengths"].to_list()) == (TOKENS, lengths)


def test_the_columns_of_a_table_of_steps_can_be_written(store, tmp_path):
    cells = {"tokens": TOKENS, "pairs": PAIRS, "blob": [b"a", b"", b"b\0"]}
    steps = written(store, cells).steps().select(*cells).collect()
    copy = written(expstore.open(tmp_path / "copy", "a"), steps.to_dict())
    assert copy.steps().select(*cells).collect().to_dict(as_series=False) == cells


def test_an_observation_that_never_changes_keeps_no_evicted_cells():
    ring = expstore.RingBuffer(40, dtypes={"obs": "int32[*]"})
    for t in range(300):
        obs, next_obs = ([np.full(1000, n, np.int32), []] for n in (t, t + 1))
        ring.add({"obs": obs, "next_obs": next_obs}, stream=[0, 1])
    assert ring.nbytes < 30 * 4000
    assert not ring.take(ring.all()["ring_index"][:-4], offsets={"obs": [2]})["offset_padding"][
        "obs"
    ].any()


def test_cells_that_are_too_large_together_are_refused(store):
    large = bytes(MAX_CELL_BYTES)
    with store.writer(dtypes={"parts": "bytes"}) as writer:
        with pytest.raises(SchemaError, match="a step holds at most 134,217,728 bytes"):
            writer.write({"parts": ([b"", large],) * 9})
        writer.write({"parts": ([b"a"],) * 9})
    assert len(expstore.open(store.uri)) == 1


def test_an_undeclared_buffer_among_lists_is_still_a_row_of_numbers(store):
    assert written(store, {"x": [bytearray(b"ab"), [1, 2]]}).read()["x"].tolist() == [
        [97, 98],
        [1, 2],
    ]
