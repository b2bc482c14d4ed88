"""A dataset's tables as Polars frames, and Polars' errors as ours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from expstore.dataset.reading.selection import Selection
from expstore.dataset.reading.transitions import nullify_missing_next_obs, transitions
from expstore.errors import ExpstoreError, QueryError
from expstore.schema.block import Block
from expstore.schema.columns import Column
from expstore.schema.episodes import HIDDEN
from expstore.storage.log.state import State
from expstore.storage.runs import metrics as run_metrics
from expstore.storage.shards.arrow import to_arrow
from expstore.storage.tables import metric_files


def episodes_frame(episodes: pa.Table) -> pl.LazyFrame:
    """An episodes table without its hidden columns."""
    return pl.DataFrame(episodes.drop_columns(HIDDEN)).lazy()


def evals_frame(state: State) -> pl.LazyFrame:
    return pl.DataFrame(state.evals).lazy()


def imported_metrics_frame(state: State) -> pl.LazyFrame:
    """The metrics that the log lists. Unlike those of live runs, they need no listing to find."""
    return pl.DataFrame(metric_files.read(state.log.folder, state.imported_metrics)).lazy()


def metrics_frame(state: State) -> pl.LazyFrame:
    """The imported metrics, and all that runs have published."""
    return pl.DataFrame(run_metrics.read_all(state)).lazy()


def steps_frame(selection: Selection, next_obs: bool) -> pl.LazyFrame:
    """The selected steps, decoded as a query asks for them.

    Polars does not open the shards itself. We feed it blocks, so that one source serves every file
    system and both formats, with the store's own credentials.
    """
    schema = selection.schema
    following = schema.observations("next_obs") if next_obs else []
    columns = {column.name: column for column in [*schema.values(), *following]}

    def scan(
        names: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        wanted = [columns[name] for name in (columns if names is None else names)]
        # A query may use no column at all, and then needs only the number of rows.
        blocks = transitions(selection, wanted, verify=False) if wanted else [Block(selection.rows)]
        for block in blocks:
            frame = to_frame(block, wanted)
            if limit is not None:
                frame = frame.head(limit)
                limit -= min(limit, block.rows)
            yield frame if predicate is None else frame.filter(predicate)
            if limit == 0:
                return

    return register_io_source(scan, schema=to_frame(Block(0), list(columns.values())).schema)


def sql_condition(text: str) -> pl.Expr:
    """The expression for the text of a WHERE clause. Raises `QueryError`."""
    with query_errors():
        return pl.sql_expr(text)


def to_frame(block: Block, columns: Sequence[Column]) -> pl.DataFrame:
    """These columns of a block. The block itself loses its stand-ins for `next_obs`."""
    nullify_missing_next_obs(block)
    series = [pl.Series(column.name, to_arrow(block, column)) for column in columns]
    return pl.DataFrame(series) if series else pl.DataFrame(height=block.rows)


@contextmanager
def query_errors() -> Iterator[None]:
    """Raise what Polars raises as a `QueryError`."""
    try:
        yield
    except ExpstoreError:
        raise
    except (pl.exceptions.PolarsError, OSError) as error:
        # Polars follows its message with the whole query plan.
        message = str(error).partition("\n\nResolved plan")[0].strip()
        if message.startswith("relation"):
            message += "; the tables are steps, episodes, evals and metrics"
        raise QueryError(message) from error
