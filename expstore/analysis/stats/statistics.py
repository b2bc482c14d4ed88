"""Scores over tasks and runs, with intervals from a stratified bootstrap."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import permutations

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from expstore.analysis.stats.scores import Frame, Reference, Scores, grouped_scores
from expstore.errors import ArgumentError
from expstore.schema.arrays import Array
from expstore.support.arguments import fraction, naming_typos, whole_number
from expstore.support.notices import warn

_METRICS = ("mean", "median", "iqm", "optimality_gap")
_THRESHOLDS = 51


@naming_typos()
def aggregate(
    frame: Frame,
    *,
    score: str,
    task: str | None,
    run: str,
    by: str | Sequence[str] | None = None,
    reps: int = 2000,
    seed: int = 0,
    reference: Reference | None = None,
    confidence: float = 0.95,
) -> pl.DataFrame:
    """Rows of `by`..., `metric`, `value`, `low` and `high`.

    The `score` column is averaged for each `task` and `run`; a `task` of None means there is one.
    `reference` maps each task to the scores that become 0 and 1, as a dict of pairs or a frame of
    three columns. `mean` and `median` are over the tasks' means. `iqm` is the mean of the middle
    half of all runs, and `optimality_gap` their mean shortfall from 1.

    Intervals are percentiles over `reps` resamplings of the runs within each task. Tasks may have
    different numbers of runs. Raises `ArgumentError`, naming the rows, if a score is missing, NaN
    or infinite, or a group lacks a task that another has.
    """
    labels, groups = grouped_scores(frame, score, task, run, by, reference)
    bootstrap = _Bootstrap(reps, seed, confidence, groups)
    metrics = pl.DataFrame({"metric": _METRICS})
    return _table(labels, metrics, [bootstrap.estimate(_metrics, scores) for scores in groups])


@naming_typos()
def performance_profile(
    frame: Frame,
    *,
    score: str,
    task: str | None,
    run: str,
    by: str | Sequence[str] | None = None,
    thresholds: ArrayLike | None = None,
    reps: int = 2000,
    seed: int = 0,
    reference: Reference | None = None,
    confidence: float = 0.95,
) -> pl.DataFrame:
    """Rows of `by`..., `threshold`, `value`, `low` and `high`, otherwise as in `aggregate`.

    The value is the share of a task's runs that score above the threshold, averaged over tasks.
    By default the thresholds are evenly spaced from the lowest score to the highest.
    """
    labels, groups = grouped_scores(frame, score, task, run, by, reference)
    bootstrap = _Bootstrap(reps, seed, confidence, groups)
    pooled = np.concatenate([scores.values for scores in groups])
    levels = np.asarray(
        np.linspace(pooled.min(), pooled.max(), _THRESHOLDS) if thresholds is None else thresholds
    )
    if (
        levels.ndim != 1
        or not levels.size
        or levels.dtype.kind not in "iuf"
        or np.isnan(levels).any()
    ):
        raise ArgumentError(f"thresholds must be a list of numbers, got {thresholds!r}")

    def shares(scores: Scores, positions: Array) -> Array:
        weights = np.repeat(1 / (scores.counts * len(scores.counts)), scores.counts)
        above = (scores.values[:, None] > levels) * weights[:, None]
        found: Array = np.minimum(_times_drawn(positions) @ above, 1)
        return found

    rows = pl.DataFrame({"threshold": levels.astype(float)})
    return _table(labels, rows, [bootstrap.estimate(shares, scores) for scores in groups])


@naming_typos()
def probability_of_improvement(
    frame: Frame,
    *,
    score: str,
    task: str | None,
    run: str,
    by: str,
    reps: int = 2000,
    seed: int = 0,
    confidence: float = 0.95,
) -> pl.DataFrame:
    """Rows of `by`, `over`, `value`, `low` and `high`, otherwise as in `aggregate`.

    For each ordered pair of values of `by`, the value is the chance that a run of the first scores
    higher than a run of the second on a random task. A tie counts half.
    """
    labels, groups = grouped_scores(frame, score, task, run, by, None)
    if not isinstance(by, str) or len(groups) < 2:
        raise ArgumentError(f"by must name one column with at least two values, got {by!r}")
    bootstrap, pairs = (
        _Bootstrap(reps, seed, confidence, groups),
        list(permutations(range(len(groups)), 2)),
    )
    estimates = {}
    for first, second in pairs:
        if first < second:
            estimates[first, second] = bootstrap.compare(groups[first], groups[second])
        else:
            estimates[first, second] = 1 - estimates[second, first][:, [0, 2, 1]]
    firsts, seconds = map(list, zip(*pairs, strict=True))
    over = labels[seconds].to_series()
    return _joined(labels[firsts], over.to_frame("over"), np.concatenate(list(estimates.values())))


class _Bootstrap:
    """Each group is resampled from the same seed, so its result does not depend on the others."""

    def __init__(self, reps: int, seed: int, confidence: float, groups: Iterable[Scores]) -> None:
        self._reps, self._seed = whole_number("reps", reps), whole_number("seed", seed, least=0)
        tail = (1 - fraction("confidence", confidence)) / 2
        self._quantiles = tail, 1 - tail
        if any(scores.counts.max() == 1 for scores in groups):
            warn("one run of each task leaves nothing to resample, so intervals have no width")

    def estimate(self, statistic: Callable[[Scores, Array], Array], scores: Scores) -> Array:
        """(statistics, 3), from a function of positions (reps, runs) to (reps, statistics)."""
        draws = scores.resampled(self._reps, np.random.default_rng(self._seed))
        value = statistic(scores, np.arange(len(scores.values))[None])
        return self._interval(value, np.concatenate([statistic(scores, drawn) for drawn in draws]))

    def compare(self, first: Scores, second: Scores) -> Array:
        random = np.random.default_rng(self._seed)
        # Row 0 is the runs as they are.
        ours, theirs = (
            np.concatenate(
                [np.ones((1, len(s.values))), *map(_times_drawn, s.resampled(self._reps, random))]
            )
            for s in (first, second)
        )
        total = np.zeros(len(ours))
        for own, other in zip(first.tasks, second.tasks, strict=True):
            wins = (np.sign(first.values[own, None] - second.values[other]) + 1) / 2
            total += ((ours[:, own] @ wins) * theirs[:, other]).sum(1) / wins.size
        chances = total[:, None] / len(first.counts)
        return self._interval(chances[:1], chances[1:])

    def _interval(self, value: Array, resampled: Array) -> Array:
        return np.concatenate([value, np.quantile(resampled, self._quantiles, axis=0)]).T


def _metrics(scores: Scores, positions: Array) -> Array:
    samples = scores.values[positions]
    means, cut = scores.task_means(samples), samples.shape[1] // 4
    middle = np.sort(samples, axis=1)[:, cut : samples.shape[1] - cut]
    gap = 1 - np.minimum(samples, 1).mean(1)
    return np.stack([means.mean(1), np.median(means, axis=1), middle.mean(1), gap], axis=1)


def _times_drawn(positions: Array) -> Array:
    reps, runs = positions.shape
    cells = positions + runs * np.arange(reps)[:, None]
    return np.bincount(cells.ravel(), minlength=reps * runs).reshape(reps, runs).astype(float)


def _table(labels: pl.DataFrame, rows: pl.DataFrame, estimates: list[Array]) -> pl.DataFrame:
    repeated = labels[np.repeat(np.arange(len(labels)), len(rows))] if labels.width else labels
    return _joined(repeated, pl.concat([rows] * len(estimates)), np.concatenate(estimates))


def _joined(labels: pl.DataFrame, rows: pl.DataFrame, estimates: Array) -> pl.DataFrame:
    results = rows.hstack(pl.DataFrame(estimates, ["value", "low", "high"], orient="row"))
    if taken := set(labels.columns) & set(results.columns):
        raise ArgumentError(f"the result has its own column {taken.pop()!r}; rename that of by")
    return pl.DataFrame([*labels.get_columns(), *results.get_columns()])
