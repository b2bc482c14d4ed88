"""Which batches a writer takes. A refusal writes nothing and leaves the writer usable."""

import numpy as np
import polars as pl
import pytest

import expstore
from tests.support.batches import assert_holds, assert_same, steps

REFUSED = {
    "ragged columns": (steps(2) | {"reward": [1.0]}, r"same number of rows.*'reward': 1"),
    "ragged rows": ({"obs": [[1.0, 2.0], [3.0]]}, "'obs' is not a regular array"),
    "ragged arrays": ({"obs": [np.zeros(2), np.zeros(3)]}, "'obs' is not a regular array"),
    "changed shape": (
        {"obs": np.zeros((1, 3), "f4")},
        r"'obs': expected float32\[2\], received float32\[3\]",
    ),
    "changed dtype": (
        {"obs": np.zeros((1, 2))},
        r"expected float32\[2\], received float64\[2\].*dtypes=",
    ),
    "list of float64": ({"obs": [np.zeros(2)]}, "received float64"),
    "next_obs dtype": (steps(1) | {"next_obs": np.zeros((1, 2))}, "'next_obs': expected float32"),
    "next_obs alone": ({"next_obs": np.zeros((1, 2), "f4")}, "same parts as obs"),
    "floats for integers": ({"action": [1.0]}, "'action': expected int64, received float64"),
    "text for numbers": ({"reward": ["1"]}, "expected float64, received string"),
    "too large for the column": ({"action": [2**63]}, "outside the range of int64"),
    "overflowing float": ({"obs": [[1e300, 0.0]]}, "outside the range of float32"),
    "too large for any": ({"new": [2**64]}, "'new'"),
    "no common integer": ({"new": [-1, 2**63]}, "'new'"),
    "object array": ({"new": np.array([1, 2], object)}, "'new'.*received object"),
    "none": ({"new": [1.0, None]}, "received object"),
    "dicts": ({"new": [{"a": 1}]}, "dict of arrays"),
    "mixed text": ({"new": [1, "a"]}, "mixes strings"),
    "surrogate": ({"new": ["\ud800"]}, "'new'"),
    "complex": ({"new": np.zeros(1, complex)}, "received complex128"),
    "bytes": ({"new": [b"x"]}, "'new'"),
    "masked": ({"new": np.ma.array([1], mask=[True])}, "masked array"),
    "scalar": ({"reward": 1.0}, "leading row axis"),
    "empty rows": ({"new": np.zeros((1, 0))}, r"shape \(0,\)"),
    "flag that is not one": ({"terminated": [0.5]}, "'terminated': expected bool"),
    "array becomes dict": ({"obs": {"a": [1.0]}}, "both an array"),
    "dict and tuple": ({"new": ([1],), "new/a": [1]}, "both a dict and a tuple"),
    "twice": ({"new": {"a": [1]}, "new/a": [1]}, "given twice"),
    "reserved": ({"final_obs": [1]}, "reserved"),
    "bad name": ({"a//b": [1]}, "cannot name a column"),
    "integer key": ({"new": {0: [1]}}, "cannot name a column"),
    "good new column beside a bad one": ({"new": [1], "action": [0.5]}, "'action'"),
    "no columns": ({}, "no columns"),
    "not a dict": ([1, 2], "a batch is a dict"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_cause_and_changes_nothing(memory_place, case):
    batch, message = REFUSED[case]
    store = memory_place.open("a")
    with store.writer() as writer:
        writer.write(steps(2))
        with pytest.raises(expstore.ExpstoreError, match=message) as raised:
            writer.write(batch)
        writer.write(steps(2, 2))
    assert isinstance(raised.value, ValueError)
    assert "new" not in store.schema
    assert_holds(store.read(), steps(4) | {"t": np.arange(4)})


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (np.float64([1]), np.float32([0.1]), np.float64([1, np.float32(0.1)])),
        (np.int32([1]), np.uint8([255]), np.int32([1, 255])),
        (np.float32([1]), [0.1], np.float32([1, 0.1])),
        (np.uint8([1]), [255], np.uint8([1, 255])),
        ([1.5], [2], np.float64([1.5, 2])),
        ([1, 2**63], [3], np.uint64([1, 2**63, 3])),
        (np.array([1], ">i4"), np.int32([2]), np.int32([1, 2])),
        (["a"], np.array(["longer"]), np.array(["a", "longer"])),
        (np.arange(6).reshape(3, 2).T, [[7, 8, 9]], np.array([[0, 2, 4], [1, 3, 5], [7, 8, 9]])),
    ],
)
def test_a_column_keeps_its_first_dtype(store, first, later, expected):
    with store.writer() as writer:
        writer.write({"x": first})
        writer.write({"x": later})
    assert_same(store.read()["x"], expected)


def test_a_batch_that_contains_itself_is_refused_at_once(store):
    batch = {}
    batch.update(a=batch, b=batch, c=batch, d=batch)
    with store.writer() as writer, pytest.raises(ValueError, match="nested deeper than 16"):
        writer.write(batch)


def test_int64_does_not_pass_as_float64_except_as_a_reward(store):
    with store.writer() as writer:
        writer.write({"x": [0.5], "reward": np.array([1])})
        with pytest.raises(TypeError, match="expected float64, received int64"):
            writer.write({"x": np.array([1])})
        writer.write({"reward": [0.5]})
    assert_same(store.read("reward")["reward"], np.array([1, 0.5]))


def test_a_declared_dtype_permits_rounding_but_not_wrapping(store):
    with store.writer(dtypes={"obs": "float32", "action": np.uint8}) as writer:
        writer.write(
            {
                "obs": {"a": np.array([0.1])},
                "next_obs": {"a": np.array([0.2])},
                "action": np.array([3]),
            }
        )
        with pytest.raises(ValueError, match="outside the range of uint8"):
            writer.write({"action": np.array([256])})
    assert_holds(store.read(), {"next_obs": {"a": np.float32([0.2])}, "action": np.uint8([3])})
    with (
        store.writer(dtypes={"action": "int8"}) as writer,
        pytest.raises(ValueError, match="uint8 in the store"),
    ):
        writer.write({"action": [1]})


def test_inputs_are_copied_on_entry(store):
    batch = steps(3, ends="truncated")
    with store.writer() as writer:
        writer.write(batch)
        for values in batch.values():
            values[...] = 0
    assert_holds(store.read(), steps(3, ends="truncated"))


def test_a_slash_means_nesting(store):
    with store.writer() as writer:
        writer.write({"obs": {"a": ([1], [2])}})
        writer.write({"obs/a/0": [3], "obs/a/1": [4]})
    assert_same(store.read("obs"), {"obs": {"a": (np.array([1, 3]), np.array([2, 4]))}})
    assert_same(store.read("obs/a/1"), {"obs": {"a": {"1": np.array([2, 4])}}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "csv"}, "unknown format 'csv'"),
        ({"max_rows": 0}, "max_rows"),
        ({"max_bytes": 1.5}, "max_bytes"),
        ({"max_seconds": float("nan")}, "max_seconds"),
        ({"compress": True}, "list of column names"),
        ({"dtypes": {"obs": object}}, r"dtypes\['obs'\]"),
        ({"tags": {"outcome": 1}}, "reserved"),
        ({"tags": {"_mine": 1}}, "reserved"),
        ({"tags": {"a": [1]}}, "tag 'a'"),
        ({"tags": {"a": 2**63}}, "tag 'a'"),
    ],
)
def test_bad_options_are_named(store, options, message):
    with pytest.raises(expstore.ExpstoreError, match=message):
        store.writer(**options)


@pytest.mark.parametrize("stream", [1.5, None, [0], [[0, 1]]])
def test_bad_streams_are_refused(store, stream):
    with store.writer() as writer, pytest.raises(expstore.ExpstoreError, match="stream"):
        writer.write(steps(2), stream=stream)


@pytest.mark.parametrize("one_commit", [True, False])
@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([True, np.int8(2)], pl.Int64, [1, 2]),
        ([True, 2, np.float32(2.5), None], pl.Float64, [1, 2, 2.5, None]),
        ([True, 2**60 + 1, 2.5, "x"], pl.String, ["true", str(2**60 + 1), "2.5", "x"]),
    ],
)
def test_conflicting_tags_widen(store, one_commit, values, dtype, expected):
    with store.writer(max_rows=100 if one_commit else 1) as writer:
        for value in values:
            writer.write_episode(steps(1), tags={"tag": value})
    tags = store.episodes().collect()["tag"]
    assert (tags.dtype, tags.to_list()) == (dtype, expected)
