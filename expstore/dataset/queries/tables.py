"""Polars tables. They are loaded on first use, since a forked process cannot use Polars."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from expstore.dataset.reading.selection import Selection
from expstore.dataset.reading.transitions import transitions
from expstore.errors import ArgumentError, ExpstoreError, QueryError, UnsupportedError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import Column
from expstore.schema.episodes import BUILT_IN, HIDDEN
from expstore.schema.kinds.table import dtype_name
from expstore.storage.log.state import State
from expstore.storage.runs import metrics as run_metrics
from expstore.storage.runs.run_log import RunLog
from expstore.storage.shards.arrow import to_arrow
from expstore.storage.tables import metric_files
from expstore.support.notices import warn

_TABLES = "steps, episodes, evals and metrics"


@dataclass(frozen=True, eq=False)
class Where:
    """Keeps the episodes for which a Polars expression is true."""

    expression: pl.Expr

    def __post_init__(self) -> None:
        if not isinstance(self.expression, pl.Expr):
            raise ArgumentError(
                "expected a Polars expression, such as pl.col('episode_return') > 0; "
                f"got {self.expression!r}"
            )

    def __call__(self, episodes: pa.Table) -> Array:
        if not len(episodes):
            # An empty store has no tags yet, and a learner may start before its actors.
            return np.empty(0, np.int64)
        with query_errors():
            frame = episodes_frame(episodes).with_columns(_keep=self.expression)
            keep = frame.select("_keep").collect().to_series()
        if keep.dtype != pl.Boolean:
            raise QueryError(f"the condition must be Boolean, but it is {keep.dtype}")
        return keep.arg_true().to_numpy()

    def warn_if_no_returns(self, episodes: pa.Table) -> None:
        """Explain an empty selection, if it went by returns and no episode has ended."""
        has_none_ended = set(episodes["outcome"].unique().to_pylist()) == {"unfinished"}
        if has_none_ended and "episode_return" in self.expression.meta.root_names():
            warn(
                "no episode matches, because none has a terminated or truncated step, and until "
                "then episode_return is null; partial_return has the sum so far"
            )


def episodes_frame(episodes: pa.Table) -> pl.LazyFrame:
    return pl.DataFrame(episodes.drop_columns(HIDDEN)).lazy()


def evals_frame(state: State) -> pl.LazyFrame:
    return pl.DataFrame(state.evals).lazy()


def imported_metrics_frame(state: State) -> pl.LazyFrame:
    return pl.DataFrame(metric_files.read(state.log.folder, state.imported_metrics)).lazy()


def metrics_frame(state: State) -> pl.LazyFrame:
    return pl.DataFrame(run_metrics.read_all(state)).lazy()


def steps_frame(selection: Selection, next_obs: bool) -> pl.LazyFrame:
    """One source serves every file system and both formats, with the store's own credentials."""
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
                frame, limit = frame.head(limit), limit - min(limit, block.rows)
            yield frame if predicate is None else frame.filter(predicate)
            if limit == 0:
                return

    return register_io_source(scan, schema=to_frame(Block(0), list(columns.values())).schema)


def run_sql(query: str, episodes: pa.Table, selection: Selection) -> pl.DataFrame:
    if not isinstance(query, str):
        raise ArgumentError(f"an SQL query is a string, got {query!r}")
    tables = {"steps": steps_frame(selection, next_obs=False), "episodes": episodes_frame(episodes)}
    # These are read whole, so only if the query may want them.
    for name, frame in (("evals", evals_frame), ("metrics", metrics_frame)):
        if re.search(rf"\b({name}|show)\b", query, re.IGNORECASE):
            tables[name] = frame(selection.state)
    with query_errors():
        return pl.SQLContext(tables).execute(query).collect()


def sql_condition(text: str) -> pl.Expr:
    with query_errors():
        return pl.sql_expr(text)


def summary(episodes: pa.Table, selection: Selection) -> dict[str, Any]:
    state, table = selection.state, episodes_frame(episodes).collect()
    returns = table["episode_return"]
    return {
        "store": state.log.folder.uri,
        "version": state.version,
        "steps": selection.rows,
        "episodes": len(table),
        "outcomes": dict(sorted(table["outcome"].value_counts().rows())),
        "returns": {"mean": returns.mean(), "min": returns.min(), "max": returns.max()},
        "shards": len(selection.shards),
        "bytes": sum(shard.size for shard in selection.shards),
        "envs": sorted(table["env_id"].drop_nulls().unique()),
        "tags": [
            name
            for name in table.columns
            if name not in BUILT_IN.names and not name.startswith("info/")
        ],
        "evaluations": {name: e.shown.is_complete for name, e in state.evaluations.items()},
        "runs": _run_names(state),
        "columns": {
            name: {"dtype": dtype_name(c.dtype), "shape": list(c.shape)}
            for name, c in selection.schema.items()
        },
    }


def _run_names(state: State) -> list[str]:
    """The log names the imported runs. The others are found only by listing their folder."""
    names = {run for file in state.imported_metrics for run in file.runs}
    try:
        names |= {run.name for run in RunLog.all(state.log.folder, state.log.timeout)}
    except UnsupportedError as error:
        warn(f"any runs are left out, since {error}")
    return sorted(names)


def to_frame(block: Block, columns: Sequence[Column]) -> pl.DataFrame:
    for name in block.names_under("next_obs"):
        # Unlike an array, a table can say that a row has no successor.
        block.nullify(name, ~block["has_next"])
    series = [pl.Series(column.name, to_arrow(block, column)) for column in columns]
    return pl.DataFrame(series) if series else pl.DataFrame(height=block.rows)


@contextmanager
def query_errors() -> Iterator[None]:
    try:
        yield
    except ExpstoreError:
        raise
    except (pl.exceptions.PolarsError, OSError) as error:
        # Polars follows its message with the whole query plan.
        message = str(error).partition("\n\nResolved plan")[0].strip()
        hint = f"; the tables are {_TABLES}" if message.startswith("relation") else ""
        raise QueryError(message + hint) from error
