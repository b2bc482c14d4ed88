"""Reducing a table of results to one score for each task and run, and resampling those."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from expstore.errors import ArgumentError, NotFoundError
from expstore.schema.arrays import Array
from expstore.support.caching import cached_property
from expstore.support.notices import did_you_mean

Frame = pl.DataFrame | pl.LazyFrame
# A reference gives each task the scores that become 0 and 1, as a dict or a frame of three columns.
Reference = Mapping[Any, tuple[float, float]] | pl.DataFrame

_MOST_EXAMPLES = 5
_RESAMPLED_AT_ONCE = 2**20


@dataclass(frozen=True)
class Scores:
    """One group's scores. `values` has the runs of each task in turn, and `counts` how many."""

    values: Array
    counts: Array

    @cached_property
    def starts(self) -> Array:
        starts: Array = np.cumsum(self.counts) - self.counts
        return starts

    @property
    def tasks(self) -> list[slice]:
        return list(map(slice, self.starts, self.starts + self.counts))

    def task_means(self, samples: Array) -> Array:
        """Average samples of shape (..., runs) within each task, which gives (..., tasks)."""
        means: Array = np.add.reduceat(samples, self.starts, axis=-1, dtype=float) / self.counts
        return means

    def resampled(self, reps: int, random: np.random.Generator) -> Iterator[Array]:
        """Yield positions in `values` as (some reps, runs). Each task draws from its own runs."""
        starts = np.repeat(self.starts, self.counts)
        counts = np.repeat(self.counts, self.counts)
        step = max(1, _RESAMPLED_AT_ONCE // len(starts))
        for done in range(0, reps, step):
            draws = random.random((min(step, reps - done), len(starts)))
            yield starts + (draws * counts).astype(np.int64)


def grouped_scores(
    frame: Frame,
    score: str,
    task: str | None,
    run: str,
    by: str | Sequence[str] | None,
    reference: Reference | None,
) -> tuple[pl.DataFrame, list[Scores]]:
    """The groups' labels, which are the sorted distinct values of `by`, and each group's scores."""
    groups = [by] if isinstance(by, str) else list(by or ())
    keys = [*groups, run] if task is None else [*groups, task, run]
    rows = _checked_rows(frame, score, keys)
    # Summing in sorted order makes a mean independent of the order of the rows.
    means = rows.group_by(keys).agg(pl.col(score).cast(pl.Float64).sort().mean()).sort(keys)
    tasks = means[task].unique().sort().to_list() if task is not None else [None]
    low, high = _zero_and_one(reference, tasks, task)

    parts = means.partition_by(groups) if groups else [means]
    labels = [part.head(1).select(groups) for part in parts]
    scores = []
    for label, part in zip(labels, parts, strict=True):
        counts = dict(part.group_by(task).len().rows()) if task is not None else {None: len(part)}
        if missing := [name for name in tasks if name not in counts]:
            raise ArgumentError(
                f"{label.row(0, named=True)} has no score for {task} {missing[:_MOST_EXAMPLES]}; "
                "add them, or filter those tasks out for all"
            )
        runs = np.array([counts[name] for name in tasks])
        values = (part[score].to_numpy() - np.repeat(low, runs)) / np.repeat(high - low, runs)
        scores.append(Scores(values, runs))
    return pl.concat(labels), scores


def _checked_rows(frame: Frame, score: str, keys: list[str]) -> pl.DataFrame:
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise ArgumentError(f"expected a Polars frame, got {type(frame).__name__}")
    schema = frame.collect_schema()
    names = [*keys, score]
    for name in names:
        if not isinstance(name, str) or name not in schema:
            hint = did_you_mean(str(name), schema)
            raise NotFoundError(f"no column {name!r}; there are {schema.names()}{hint}")
    if len(set(names)) < len(names):
        raise ArgumentError(f"score, task, run and by must be different columns, got {names}")
    if not (schema[score].is_numeric() or schema[score] in (pl.Boolean, pl.Null)):
        raise ArgumentError(f"the score {score!r} must be numeric, but is {schema[score]}")
    rows = frame.lazy().select(names).collect()
    if rows.is_empty():
        raise ArgumentError("there are no scores")
    is_missing = pl.any_horizontal(pl.all().is_null()) | ~pl.col(score).cast(pl.Float64).is_finite()
    if len(bad := rows.filter(is_missing)):
        raise ArgumentError(
            f"{len(bad):,} of {len(rows):,} rows have a missing, NaN or infinite "
            f"{' or '.join(name for name in keys if bad[name].has_nulls()) or score}, such as "
            f"{bad.head(_MOST_EXAMPLES).to_dicts()}; mend them, or filter them out"
        )
    return rows


def _zero_and_one(
    reference: Reference | None, tasks: list[Any], task: str | None
) -> tuple[Array, Array]:
    """The score of each task that becomes 0, and the one that becomes 1."""
    if reference is None:
        return np.zeros(len(tasks)), np.ones(len(tasks))
    if task is None:
        raise ArgumentError("a reference has scores for each task, so name the column of tasks")
    if isinstance(reference, pl.DataFrame) and reference.width == 3:
        if reference[:, 0].is_duplicated().any():
            raise ArgumentError("the reference has a task twice")
        reference = {name: (low, high) for name, low, high in reference.rows()}
    if not isinstance(reference, Mapping):
        raise ArgumentError(
            "a reference is a dict of task to (low, high), or a frame of those three columns"
        )
    if missing := [name for name in tasks if name not in reference]:
        raise ArgumentError(f"the reference has no scores for {task} {missing[:_MOST_EXAMPLES]}")
    for name in tasks:
        pair = np.asarray(reference[name])
        if pair.shape != (2,) or pair.dtype.kind not in "iuf" or not 0 < np.ptp(pair) < np.inf:
            raise ArgumentError(
                f"the reference for {name!r} must be two different numbers, got {reference[name]!r}"
            )
    low, high = np.array([reference[name] for name in tasks], float).T
    return low, high
