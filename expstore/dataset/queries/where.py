"""Choosing episodes by a Polars expression."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from expstore.dataset.filters import Filter, Keep
from expstore.dataset.queries.episode_frames import frame_of
from expstore.dataset.queries.expressions import calls_python, shuffles
from expstore.dataset.queries.tables import query_errors, sql_condition
from expstore.errors import ArgumentError, QueryError
from expstore.schema.arrays import Array
from expstore.support.notices import warn


@dataclass(frozen=True, eq=False)
class Where:
    """Keeps the episodes for which an expression is true. Released pickles name it."""

    expression: pl.Expr

    def __post_init__(self) -> None:
        if not isinstance(self.expression, pl.Expr):
            raise ArgumentError(
                "expected a Polars expression, such as pl.col('episode_return') > 0, or SQL text, "
                f"such as 'episode_return > 0'; got {self.expression!r}"
            )

    def __call__(self, episodes: pa.Table) -> Array:
        if not len(episodes):
            # An empty store has no tags yet, and a learner may start before its actors.
            return np.empty(0, np.int64)
        with query_errors():
            frame = (
                self._in_one_chunk(frame_of(episodes)).lazy().with_columns(_keep=self.expression)
            )
            keep = frame.select("_keep").collect().to_series()
        if keep.dtype != pl.Boolean:
            raise QueryError(f"the condition must be Boolean, but it is {keep.dtype}")
        return keep.arg_true().to_numpy()

    def _in_one_chunk(self, episodes: pl.DataFrame) -> pl.DataFrame:
        """The last bits of a mean depend on a column's chunks, and those on how it was loaded."""
        meta = self.expression.meta
        if meta.has_multiple_outputs():
            return episodes.rechunk()
        named = set(meta.root_names())
        return episodes.with_columns(
            column.rechunk() for column in episodes if column.name in named
        )

    def is_row_by_row(self, schema: pa.Schema) -> bool:
        """Whether a row's result is known to depend on that row alone."""
        if calls_python(self.expression):
            return False
        meta = self.expression.meta
        types = pl.Schema(schema)
        try:
            return meta.is_row_separable(schema=types) and meta.is_length_preserving(schema=types)
        except pl.exceptions.PolarsError:
            # The expression may name a tag that is still to come. Applying it reports any fault.
            return False

    def repeatable(self, episodes: pa.Table) -> Filter:
        """This filter or, if it draws at random, one that keeps what it draws from `episodes` now.

        A worker or a ring's refresh applies the filter again, and must not get another draw.
        """
        rows = self(episodes)
        if not len(rows):
            self._warn_if_no_returns(episodes)
        if shuffles(self.expression) or not np.array_equal(rows, self(episodes)):
            return Keep(episodes["episode"].to_numpy()[rows])
        return self

    def _warn_if_no_returns(self, episodes: pa.Table) -> None:
        has_none_ended = set(episodes["outcome"].unique().to_pylist()) == {"unfinished"}
        if has_none_ended and "episode_return" in self.expression.meta.root_names():
            warn(
                "no episode matches, because none has a terminated or truncated step, and until "
                "then episode_return is null; partial_return has the sum so far"
            )


def where_of(condition: pl.Expr | str) -> Where:
    """The filter for a user's condition: an expression, or the text of a WHERE clause."""
    return Where(sql_condition(condition) if isinstance(condition, str) else condition)
