"""`expstore.summarize`."""

import polars as pl
import polars.selectors as cs

from expstore.errors import ArgumentError
from expstore.schema.agents import RETURN


def summarize(evals: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame:
    """Summarise each evaluation in one row.

    Args:
        evals: Rows of `store.evals()`.

    Returns:
        A row for each `name`: its `episodes`, `mean_return`, `std_return` (the sample deviation),
        `mean_length`, and the mean of each numeric or Boolean info over the episodes that have it,
        and of each `return/<agent>`.

    Raises:
        ArgumentError: It is no Polars frame, or lacks a column of the evals table that is needed.
    """
    needed = {"name", "episode_return", "episode_length"}
    if not isinstance(evals, pl.DataFrame | pl.LazyFrame) or needed - {*evals.collect_schema()}:
        raise ArgumentError(f"expected rows of store.evals(), with the columns {sorted(needed)}")
    infos = cs.starts_with("info/", RETURN) & (cs.numeric() | cs.boolean())
    by_name = evals.lazy().group_by("name", maintain_order=True)
    summary = by_name.agg(
        pl.len().alias("episodes"),
        pl.col("episode_return").mean().alias("mean_return"),
        pl.col("episode_return").std().alias("std_return"),
        pl.col("episode_length").mean().alias("mean_length"),
        infos.mean(),
    )
    return summary.collect()
