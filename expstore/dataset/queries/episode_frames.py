"""Episodes tables as Polars frames, each converted only once.

Polars shares a table's numbers, but needs 16 bytes of its own for each string.
"""

import weakref
from typing import cast

import polars as pl
import pyarrow as pa

from expstore.schema.agents import RETURN, STORED_RETURN, stored_returns
from expstore.schema.episodes import HIDDEN

# A table cannot be hashed, so its frame is kept under its `id` for as long as the table lives.
_frames: dict[int, pl.DataFrame] = {}


def frame_of(episodes: pa.Table) -> pl.DataFrame:
    """The table without its hidden columns. Callers share the frame, and must not change it."""
    frame = _frames.get(id(episodes))
    if frame is None:
        frame = _with_returns_shown(_converted(episodes.drop_columns(HIDDEN)))
        weakref.finalize(episodes, _frames.pop, id(episodes), None)
        _frames[id(episodes)] = frame
    return frame


def _with_returns_shown(frame: pl.DataFrame) -> pl.DataFrame:
    """Name each agent's return as users know it. Where a tag has that name and a value, it wins."""
    for stored in stored_returns(frame.columns):
        shown = RETURN + stored.removeprefix(STORED_RETURN)
        if shown in frame.columns:
            frame = frame.with_columns(pl.coalesce(shown, stored)).drop(stored)
        else:
            frame = frame.rename({stored: shown})
    return frame


def _converted(table: pa.Table) -> pl.DataFrame:
    if table["episode"].num_chunks < 2:
        return pl.DataFrame(table)
    # Given the table, Polars would copy the chunks of each column into one.
    return pl.DataFrame([_series(name, table[name]) for name in table.column_names])


def _series(name: str, column: pa.ChunkedArray) -> pl.Series:
    if column.null_count < len(column):
        return cast(pl.Series, pl.from_arrow(column, rechunk=False)).alias(name)
    # A null string takes its 16 bytes too, so the chunks share the same few.
    nulls = pl.Series(name, max(column.chunks, key=len))
    return pl.concat([nulls[: len(chunk)] for chunk in column.chunks], rechunk=False)
