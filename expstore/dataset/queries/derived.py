"""Step columns that Polars expressions work out, an episode at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from expstore.dataset.filters import finished
from expstore.dataset.queries.expressions import columns_named, part_across_episodes
from expstore.dataset.queries.operands import operands_across_rows
from expstore.dataset.queries.tables import episodes_frame, query_errors, to_frame
from expstore.dataset.reading import scratch
from expstore.dataset.reading.selection import Selection
from expstore.dataset.reading.transitions import whole_episodes
from expstore.errors import ArgumentError, QueryError, SchemaError
from expstore.schema.agents import agents_among
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import DERIVED, FLAGS, Column, Schema
from expstore.schema.kinds.kind import STRING
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import root_of, split_key
from expstore.support.arguments import fraction
from expstore.support.notices import warn

_NEVER_REPLACED = {*DERIVED, *FLAGS, "obs"}


def return_to_go(gamma: float = 1.0, *, agent: str | None = None) -> pl.Expr:
    """The discounted return of each step: `reward[t] + gamma * reward[t + 1] + ...` to the end.

    Args:
        gamma: The discount, from 0 to 1.
        agent: Sum `reward/<agent>`, into `return_to_go/<agent>`. Without it, `Dataset.with_columns`
            does so for every agent that has a reward of its own.

    Returns:
        An expression for the float64 column `return_to_go`. It suits `Dataset.with_columns`, or
        any frame with `episode`, `t` and `reward`. A reward must be one number for each step.
        `Dataset.with_columns` also takes one of shape (1,).

    Raises:
        ArgumentError: `gamma` is not a number from 0 to 1.
    """
    gamma = fraction("gamma", gamma)
    suffix = "" if agent is None else f"/{agent}"
    return _discounted(f"reward{suffix}", gamma).alias(f"return_to_go{suffix}")


def _discounted(column: str, gamma: float) -> pl.Expr:
    reward = pl.col(column).cast(pl.Float64).fill_null(0)
    if gamma == 1:
        total = reward.cum_sum()
    elif gamma == 0:
        total = reward
    else:
        # Polars has a running mean with these weights, but no running sum.
        weights = (1 - gamma ** reward.cum_count().cast(pl.Float64)) / (1 - gamma)
        total = reward.ewm_mean(alpha=1 - gamma) * weights
    return total.over("episode", order_by="t", descending=True)


def _discount_of(expr: pl.Expr) -> float | None:
    """The discount if the expression is a `return_to_go` under any name, and else None."""
    columns = {name for name in expr.meta.root_names() if root_of(name) == "reward"}
    # Only the printed form tells which discount to try.
    printed = re.search(r"float: (0\.\d+)\.pow\(", str(expr))
    for gamma in [float(printed[1])] if printed else [0.0, 1.0]:
        candidates = (_discounted(name, gamma) for name in columns)
        if any(map(expr.meta.undo_aliases().meta.eq, candidates)):
            return gamma
    return None


def _rewards_to_flatten(expr: pl.Expr, steps: pl.Schema) -> list[str]:
    """The rewards with an axis that a `return_to_go` in the expression sums.

    Raises `QueryError` unless each has only one element.
    """
    arrays = {name: dtype for name, dtype in steps.items() if isinstance(dtype, pl.Array)}
    rewards = {name for name in arrays if root_of(name) == "reward"}
    summed: set[str] = set()
    waiting = [expr] if rewards else []
    while waiting:
        part = waiting.pop()
        if _discount_of(part) is None:
            waiting += part.meta.pop()
        else:
            summed |= rewards.intersection(part.meta.root_names())
    for name in summed:
        if math.prod(shape := arrays[name].shape) != 1:
            raise QueryError(
                f"return_to_go needs one number for each step, but {name!r} has the shape "
                f"{list(shape)}; reduce it first, as in with_columns(pl.col({name!r}).arr.sum())"
            )
    return list(summed)


def for_each_agent(layer: Sequence[pl.Expr], schema: Schema) -> Iterator[pl.Expr]:
    """The expressions, with one for each agent in place of a `return_to_go` that names none."""
    agents = agents_among(schema)
    for expr in layer:
        gamma = _discount_of(expr) if agents and "reward" in expr.meta.root_names() else None
        if gamma is None:
            yield expr
            continue
        for agent in agents:
            yield return_to_go(gamma, agent=agent).alias(f"{expr.meta.output_name()}/{agent}")


def layer_of(exprs: Sequence[Any], named: Mapping[str, Any]) -> tuple[pl.Expr, ...]:
    """The arguments of `with_columns` as plain expressions."""
    given = [e for item in exprs for e in (item if isinstance(item, list | tuple) else [item])]
    for expr in (*given, *named.values()):
        if not isinstance(expr, pl.Expr | str):
            raise ArgumentError(f"expected Polars expressions or column names, got {expr!r}")

    def parsed(expr: pl.Expr | str) -> pl.Expr:
        return pl.col(expr) if isinstance(expr, str) else expr

    return (*map(parsed, given), *(parsed(expr).alias(name) for name, expr in named.items()))


def warn_of_unfinished(episodes: pa.Table) -> None:
    """Warn if `with_columns` drops steps, because some of these episodes have no end."""
    is_dropped = episodes["_has_steps"].to_numpy().copy()
    is_dropped[finished(episodes)] = False
    lengths = episodes["episode_length"].to_numpy()[is_dropped]
    if len(lengths):
        warn(
            f"with_columns left out the unfinished episodes, {len(lengths):,} of "
            f"{len(episodes):,}, with {lengths.sum():,} steps. If they are complete, as "
            "demonstrations often are, write them with 'truncated' or 'terminated' true in each "
            "last step. If they are meant to go, select first with "
            ".where(pl.col('outcome') != 'unfinished')"
        )


def warn_of_comparisons(layer: Sequence[pl.Expr], episode_columns: Collection[str]) -> None:
    """Warn if an expression compares episodes, since it will see only one at a time."""
    for expr in layer:
        part = part_across_episodes(expr, episode_columns)
        if part is not None:
            warn(
                f"with_columns evaluates {part} within each episode, not across episodes. To "
                "compare episodes, work the values out in episodes() or steps(), and bring them in "
                "with pl.col('episode').replace_strict(ids, values). If one episode at a time is "
                "what you mean, say so with .over('episode', ...)"
            )
            return


class Derivation:
    """The columns that calls of `with_columns` derive. Their types are checked before any is read.

    Args:
        layers: The expressions of each call. They can use the columns of earlier calls.
        stored: The store's own step columns.
        episodes: The episodes table, whose columns the expressions may name.
    """

    def __init__(
        self, layers: Sequence[Sequence[pl.Expr]], stored: Schema, episodes: pa.Table
    ) -> None:
        exprs = [expr for layer in layers for expr in layer]
        used = {"episode", "t", *(name for expr in exprs for name in expr.meta.root_names())}
        # Selectors and patterns do not say which columns they will take.
        takes_any = any(expr.meta.has_multiple_outputs() for expr in exprs)
        self._inputs = [
            column
            for name, column in stored.readable.items()
            if name in used or (takes_any and name in stored and not column.kind.is_packed)
        ]
        table = episodes_frame(episodes).collect()
        self._ids = table["episode"].to_numpy()

        self._layers: list[list[_Term]] = []
        self.columns: dict[str, Column] = {}
        types = to_frame(Block(0, {"episode": self._ids[:0]}), self._inputs).schema
        with query_errors():
            for layer in layers:
                # A step column hides an episode column of the same name.
                visible = table.drop(*stored, *types, strict=False)
                terms = [_Term(expr, visible, types) for expr in layer]
                made = [pl.Series(n, dtype=t) for term in terms for n, t in term.types.items()]
                types = pl.DataFrame(schema=types).with_columns(made).schema
                self.columns |= {s.name: _column(s.name, s.dtype, stored) for s in made}
                self._layers.append(terms)
        kept = Schema(column for name, column in stored.items() if name not in self.columns)
        self.schema = kept.extended(self.columns.values())

    def compute(self, selection: Selection) -> dict[str, tuple[Array, Array]]:
        """Each derived column's values for all selected steps, and which of them are not null."""
        rows = selection.rows
        results = {
            name: (scratch.zeros((rows, *c.shape), c.dtype), scratch.zeros((rows,), DTYPES["bool"]))
            for name, c in self.columns.items()
        }
        for block in whole_episodes(selection, self._inputs):
            places = selection.places(block)
            frame = to_frame(block, self._inputs)
            owners = np.searchsorted(self._ids, block["episode"])
            with query_errors():
                for layer in self._layers:
                    frame = frame.with_columns(s for term in layer for s in term(frame, owners))
            for name, (values, present) in results.items():
                filled = places[frame[name].is_not_null().to_numpy()]
                if len(filled):
                    values[filled] = _to_numpy(frame[name].drop_nulls())
                    present[filled] = True
        return results


class _Term:
    """One expression. Of the episodes' columns it sees only those that it names."""

    def __init__(self, expr: pl.Expr, episodes: pl.DataFrame, steps: pl.Schema) -> None:
        names = columns_named(expr, episodes.schema, steps)
        # Polars would otherwise join a column's chunks again for every block that gathers from it.
        self._named = [episodes[name].rechunk() for name in names]
        self._flattened = _rewards_to_flatten(expr, steps)
        seen = steps | {column.name: column.dtype for column in self._named}
        seen |= dict.fromkeys(self._flattened, pl.Float64())
        try:
            self.types = pl.LazyFrame(schema=seen).select(expr.over("episode")).collect_schema()
        except pl.exceptions.ColumnNotFoundError as error:
            # Polars would list as valid only the few columns that are read for the expressions.
            cause = str(error).partition("; valid columns")[0]
            raise QueryError(f"{cause}; name one of steps() or of episodes()") from error
        self._expr = expr
        operands = operands_across_rows(expr, pl.Schema(seen))
        # A window costs time for each episode, and one inside another costs ten times as much.
        self._needs_window = None in map(_discount_of, operands)

    def __call__(self, steps: pl.DataFrame, owners: Array) -> pl.DataFrame:
        """Evaluate it. For each step, `owners` has its episode's row in the episodes table."""
        frame = steps.hstack([column.gather(owners) for column in self._named])
        for name in self._flattened:
            frame = frame.with_columns(frame[name].reshape((-1,)).cast(pl.Float64))
        if self._needs_window:
            # With the sorted flag Polars would round a sum differently, and change fingerprints.
            return frame.select(self._expr.over("episode"))
        # The streaming engine cuts the rows by the number of cores, which changes last bits too.
        return frame.lazy().set_sorted("episode").select(self._expr).collect(engine="in-memory")


def _column(name: str, dtype: Any, stored: Schema) -> Column:
    if root_of(name) in _NEVER_REPLACED:
        raise SchemaError(f"column {name!r} cannot be replaced; name the result with .alias(...)")
    shape: tuple[int, ...] = ()
    while isinstance(dtype, pl.Array):
        shape += (dtype.size,)
        dtype = dtype.inner
    our_name = "bool" if dtype == pl.Boolean else str(dtype).lower()
    if our_name not in DTYPES:
        raise SchemaError(
            f"column {name!r} would be {dtype}; cast it to numbers, bool or text, or a list to an "
            "array with .list.to_array(size)"
        )
    path = stored[name].path if name in stored else split_key(name)
    return Column(path, DTYPES[our_name], shape)


def _to_numpy(series: pl.Series) -> Array:
    cells = series
    while isinstance(cells.dtype, pl.Array):
        cells = cells.explode()
    if cells.null_count():
        raise SchemaError(
            f"column {series.name!r} has nulls inside its arrays; use .fill_null(...)"
        )
    values = series.to_numpy()
    return values.astype(STRING) if values.dtype.kind in "OU" else values
