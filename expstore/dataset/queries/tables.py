"""A dataset's tables as Polars frames, and Polars' errors as ours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl
import pyarrow as pa

from expstore.dataset.queries.episode_frames import frame_of
from expstore.dataset.reading.transitions import nullify_missing_next_obs
from expstore.errors import ExpstoreError, QueryError
from expstore.schema.block import Block
from expstore.schema.columns import Column
from expstore.storage.log.state import State
from expstore.storage.runs import metrics as run_metrics
from expstore.storage.shards.arrow import to_arrow
from expstore.storage.tables import metric_files

_TABLES = "the tables are steps, episodes, evals and metrics"
_NO_TABLES = "a condition has no subquery, but may aggregate, as in 'x > avg(x)'"


def episodes_frame(episodes: pa.Table) -> pl.LazyFrame:
    """An episodes table without its hidden columns."""
    return frame_of(episodes).lazy()


def evals_frame(state: State) -> pl.LazyFrame:
    return pl.DataFrame(state.evals).lazy()


def imported_metrics_frame(state: State) -> pl.LazyFrame:
    """The metrics that the log lists. Unlike those of live runs, they need no listing to find."""
    return pl.DataFrame(metric_files.read(state.log.folder, state.imported_metrics)).lazy()


def metrics_frame(state: State) -> pl.LazyFrame:
    """The imported metrics, and all that runs have published."""
    return pl.DataFrame(run_metrics.read_all(state)).lazy()


def sql_condition(text: str) -> pl.Expr:
    """The expression for the text of a WHERE clause. Raises `QueryError`."""
    with query_errors(_NO_TABLES):
        return pl.sql_expr(text)


def to_frame(block: Block, columns: Sequence[Column]) -> pl.DataFrame:
    """These columns of a block. The block itself loses its stand-ins for `next_obs`."""
    nullify_missing_next_obs(block)
    series = [pl.Series(column.name, to_arrow(block, column)) for column in columns]
    return pl.DataFrame(series) if series else pl.DataFrame(height=block.rows)


@contextmanager
def query_errors(table_advice: str = _TABLES) -> Iterator[None]:
    """Raise what Polars raises as a `QueryError`, with the advice if a table was not found."""
    try:
        yield
    except ExpstoreError:
        raise
    except (pl.exceptions.PolarsError, OSError) as error:
        # Polars follows its message with the whole query plan.
        message = str(error).partition("\n\nResolved plan")[0].strip()
        if message.startswith("relation"):
            message += f"; {table_advice}"
        raise QueryError(message) from error
