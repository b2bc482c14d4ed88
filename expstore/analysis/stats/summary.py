"""`expstore.summarize`."""

import polars as pl
import polars.selectors as cs

from expstore.errors import ArgumentError


def summarize(evals: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame:
    """A row for each `name` in rows of `store.evals()`.

    It has the number of `episodes`, the mean and the sample deviation of their returns, their mean
    length, and the mean of each numeric or Boolean info over the episodes that have it.
    """
    needed = {"name", "episode_return", "episode_length"}
    if not isinstance(evals, pl.DataFrame | pl.LazyFrame) or needed - {*evals.collect_schema()}:
        raise ArgumentError(f"expected rows of store.evals(), with the columns {sorted(needed)}")
    infos = cs.starts_with("info/") & (cs.numeric() | cs.boolean())
    summary = (
        evals.lazy()
        .group_by("name", maintain_order=True)
        .agg(
            pl.len().alias("episodes"),
            pl.col("episode_return").mean().alias("mean_return"),
            pl.col("episode_return").std().alias("std_return"),
            pl.col("episode_length").mean().alias("mean_length"),
            infos.mean(),
        )
    )
    return summary.collect()
