"""Checking the ids and the tables that users give to `Store.tag`. Importing this loads Polars."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from expstore.errors import ArgumentError, SchemaError
from expstore.schema.arrays import Array
from expstore.schema.episodes import checked_tags, is_reserved
from expstore.schema.ids import distinct
from expstore.schema.limits import MAX_TEXT_BYTES
from expstore.support.notices import listed

_POLARS_ERRORS = (pl.exceptions.PolarsError, TypeError, ValueError, OverflowError)


def is_table(which: object) -> bool:
    """Whether this is a dict of columns, or a table of Polars, Arrow or pandas."""
    return isinstance(which, Mapping | pl.LazyFrame) or hasattr(type(which), "columns")


def checked_ids(which: Any) -> Array:
    """One id or many, sorted and each once. Raises `ArgumentError` for anything else."""
    if hasattr(which, "__array__"):
        array = np.asarray(which)
        if array.ndim == 1 and array.dtype.kind == "i":
            return distinct(array.astype(np.int64))
        which = array.tolist()
    is_many = isinstance(which, Iterable) and not isinstance(which, bytes)
    ids = list(which) if is_many else [which]
    if not all(map(_is_id, ids)):
        raise ArgumentError(
            "say which episodes to tag by a Polars expression, SQL text, episode ids, or a table "
            f"with the column 'episode'; got {reprlib.repr(which)}"
        )
    return distinct(np.array(ids, np.int64))


def _is_id(value: Any) -> bool:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return is_integer and abs(int(value)) < 2**63


def checked_labels(table: Any) -> pa.Table:
    """A user's table as one of labels, sorted by id. Raises `SchemaError` unless it can be one."""
    try:
        frame = _as_frame(table)
    except _POLARS_ERRORS as error:
        raise SchemaError(f"cannot read the table of labels: {error}") from error
    names = [name for name in frame.columns if name != "episode"]
    if "episode" not in frame.columns or not names:
        raise SchemaError(
            "a table of labels needs the column 'episode' and a column for each tag, and this one "
            f"has {listed(frame.columns) or 'none'}"
        )
    if reserved := list(filter(is_reserved, names)):
        raise SchemaError(
            f"no tag may be named {listed(reserved)}, which the store keeps for itself; select "
            "only 'episode' and the tags to set"
        )
    checked_tags(dict.fromkeys(names))
    frame = frame.with_columns(_ids_in(frame["episode"])).sort("episode")
    columns = {name: _tag_column(frame[name]) for name in names}
    is_repeat = ~frame["episode"].is_first_distinct().to_numpy()
    if is_repeat.any():
        _check_repeats_agree(frame)
    return pa.table({"episode": frame["episode"].to_arrow(), **columns}).filter(~is_repeat)


def _as_frame(table: Any) -> pl.DataFrame:
    if isinstance(table, pl.LazyFrame):
        return table.collect()
    if isinstance(table, Mapping):
        # Polars takes a list's type from its first value, and so would refuse [1, 2.5].
        table = {name: pa.array(v) if isinstance(v, list) else v for name, v in table.items()}
    return pl.DataFrame(table)


def _ids_in(column: pl.Series) -> pl.Series:
    ids = column.cast(pl.Int64, strict=False) if column.dtype.is_integer() else column.clear()
    if len(ids) < len(column) or ids.has_nulls():
        raise SchemaError(
            f"the column 'episode' must have an integer id in every row, and it has {column.dtype} "
            f"with {column.null_count():,} nulls"
        )
    return ids.cast(pl.Int64)


def _tag_column(column: pl.Series) -> pa.Array:
    """The column in the one of the tags' four types that holds all its values exactly."""
    dtype = column.dtype
    if dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.Boolean).to_arrow()
    if dtype.is_float():
        return column.cast(pl.Float64).to_arrow()
    if dtype.is_integer():
        integers = column.cast(pl.Int64, strict=False)
        if integers.null_count() == column.null_count():
            return integers.to_arrow()
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        text = column.cast(pl.String)
        if not (text.str.len_bytes() > MAX_TEXT_BYTES).any():
            return text.to_arrow().cast(pa.string())
    raise SchemaError(
        f"tag {column.name!r}: expected bools, int64s, floats or short strings, received a column "
        f"of {dtype} such as {reprlib.repr(column.drop_nulls().first())}; cast it, or leave it out"
    )


def _check_repeats_agree(frame: pl.DataFrame) -> None:
    ids = frame.unique()["episode"]
    if len(conflicting := ids.filter(ids.is_duplicated())):
        raise SchemaError(
            f"episode {conflicting.min()!r} has several rows that differ; keep one for each episode"
        )
