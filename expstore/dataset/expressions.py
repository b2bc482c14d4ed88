"""What can be told of a Polars expression without running it on any rows."""

from __future__ import annotations

import re
from collections.abc import Iterator

import polars as pl


def columns_named(expr: pl.Expr, candidates: pl.Schema, others: pl.Schema) -> list[str]:
    """The candidates that it picks by name or pattern, and not by type or as one of all columns."""
    named = set(expr.meta.root_names())
    # Selectors have no root names. One that goes by name passes over a column's nameless twin.
    twins = {name: f"\0{chr(0xE000 + number)}" for number, name in enumerate(candidates)}
    probe = pl.LazyFrame(schema=others | candidates | {twins[n]: t for n, t in candidates.items()})
    for selector in _selectors(expr):
        picked = probe.select(selector).collect_schema()
        named |= {name for name, twin in twins.items() if name in picked and twin not in picked}
    return [name for name in candidates if name in named]


def shuffles(expr: pl.Expr) -> bool:
    """Whether it calls `shuffle` or `sample`. Polars tells of that only in print."""
    return bool(re.search(r"\.(shuffle|sample)\(", re.sub(r'"[^"]*"', "", str(expr))))


def _selectors(expr: pl.Expr) -> Iterator[pl.Expr]:
    if not expr.meta.has_multiple_outputs():
        return
    if expr.meta.is_column_selection():
        yield expr
    else:
        for part in expr.meta.pop():
            yield from _selectors(part)
