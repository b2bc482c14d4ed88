"""Scores over tasks and runs, with intervals from a stratified bootstrap."""

from collections.abc import Callable, Iterable, Sequence
from itertools import permutations
from typing import SupportsIndex

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from expstore.analysis.stats.scores import Frame, Reference, Scores, grouped_scores
from expstore.errors import ArgumentError
from expstore.schema.arrays import Array
from expstore.support.arguments import fraction, naming_typos, whole_number
from expstore.support.notices import warn

_METRICS = ("mean", "median", "iqm", "optimality_gap")
_DEFAULT_THRESHOLDS = 51


@naming_typos()
def aggregate(
    frame: Frame,
    *,
    score: str,
    task: str | None,
    run: str,
    by: str | Sequence[str] | None = None,
    reps: SupportsIndex = 2000,
    seed: SupportsIndex = 0,
    reference: Reference | None = None,
    confidence: float = 0.95,
) -> pl.DataFrame:
    """Estimate the mean, median, interquartile mean and optimality gap of scores.

    Args:
        frame: A Polars frame of results, such as `store.evals()`.
        score: The column of scores. It is averaged for each task and run.
        task: The column that names tasks, or None if there is one task.
        run: The column that names runs. Tasks may have different numbers of runs.
        by: The column or columns whose groups are estimated apart.
        reps: How many times the runs are resampled within each task.
        seed: Seeds the resampling.
        reference: Each task's scores that become 0 and 1, as a dict of pairs or a frame of three
            columns.
        confidence: The share of the resampled values that an interval spans.

    Returns:
        Rows of `by`..., `metric`, `value`, `low` and `high`. `mean` and `median` are over the
        tasks' means. `iqm` is the mean of the middle half of all runs, and `optimality_gap` their
        mean shortfall from 1.

    Raises:
        ArgumentError: A score is missing, NaN or infinite, or a group lacks a task that another
            has. The message names the rows.
        NotFoundError: The frame has no such column.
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
    reps: SupportsIndex = 2000,
    seed: SupportsIndex = 0,
    reference: Reference | None = None,
    confidence: float = 0.95,
) -> pl.DataFrame:
    """Estimate the share of runs that score above each threshold.

    Args:
        frame: As in `aggregate`.
        score: As in `aggregate`.
        task: As in `aggregate`.
        run: As in `aggregate`.
        by: As in `aggregate`.
        thresholds: By default, 51 evenly spaced ones from the lowest score to the highest.
        reps: As in `aggregate`.
        seed: As in `aggregate`.
        reference: As in `aggregate`.
        confidence: As in `aggregate`.

    Returns:
        Rows of `by`..., `threshold`, `value`, `low` and `high`. The value is the share of a task's
        runs that score above the threshold, averaged over tasks.

    Raises:
        ArgumentError: As in `aggregate`, or the thresholds are not a list of numbers.
        NotFoundError: As in `aggregate`.
    """
    labels, groups = grouped_scores(frame, score, task, run, by, reference)
    bootstrap = _Bootstrap(reps, seed, confidence, groups)
    pooled = np.concatenate([scores.values for scores in groups])
    if thresholds is None:
        thresholds = np.linspace(pooled.min(), pooled.max(), _DEFAULT_THRESHOLDS)
    levels = _checked_thresholds(thresholds)

    def shares(scores: Scores, positions: Array) -> Array:
        weights = np.repeat(1 / (scores.counts * len(scores.counts)), scores.counts)
        above = (scores.values[:, None] > levels) * weights[:, None]
        return np.asarray(np.minimum(_times_drawn(positions) @ above, 1))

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
    reps: SupportsIndex = 2000,
    seed: SupportsIndex = 0,
    confidence: float = 0.95,
) -> pl.DataFrame:
    """Estimate how likely each group is to beat each of the others.

    Args:
        frame: As in `aggregate`.
        score: As in `aggregate`.
        task: As in `aggregate`.
        run: As in `aggregate`.
        by: The column whose groups are compared. It needs at least two values.
        reps: As in `aggregate`.
        seed: As in `aggregate`.
        confidence: As in `aggregate`.

    Returns:
        Rows of `by`, `over`, `value`, `low` and `high`, for each ordered pair of groups. The value
        is the chance that a run of the first scores higher than a run of the second on a random
        task. A tie counts half.

    Raises:
        ArgumentError: As in `aggregate`, or `by` is not one column with at least two values.
        NotFoundError: As in `aggregate`.
    """
    labels, groups = grouped_scores(frame, score, task, run, by, None)
    if not isinstance(by, str) or len(groups) < 2:
        raise ArgumentError(f"by must name one column with at least two values, got {by!r}")
    bootstrap = _Bootstrap(reps, seed, confidence, groups)
    estimates = {}
    for first, second in permutations(range(len(groups)), 2):
        if first < second:
            estimates[first, second] = bootstrap.compare(groups[first], groups[second])
        else:
            # This is the complement of the opposite pair, so `low` and `high` change places.
            estimates[first, second] = 1 - estimates[second, first][:, [0, 2, 1]]
    firsts, seconds = map(list, zip(*estimates, strict=True))
    over = labels[seconds].to_series().to_frame("over")
    return _side_by_side(labels[firsts], over, np.concatenate(list(estimates.values())))


class _Bootstrap:
    """Makes estimates, each of which is a row of `value`, `low` and `high`.

    Each group is resampled from the same seed, so its result does not depend on the others.
    """

    def __init__(
        self, reps: object, seed: object, confidence: float, groups: Iterable[Scores]
    ) -> None:
        self._reps = whole_number("reps", reps)
        self._seed = whole_number("seed", seed, least=0)
        tail = (1 - fraction("confidence", confidence)) / 2
        self._quantiles = tail, 1 - tail
        if any(scores.counts.max() == 1 for scores in groups):
            warn("one run of each task leaves nothing to resample, so intervals have no width")

    def estimate(self, statistic: Callable[[Scores, Array], Array], scores: Scores) -> Array:
        """Make n estimates. `statistic` takes positions as (reps, runs), and gives (reps, n)."""
        draws = scores.resampled(self._reps, np.random.default_rng(self._seed))
        value = statistic(scores, np.arange(len(scores.values))[None])
        return self._interval(value, np.concatenate([statistic(scores, drawn) for drawn in draws]))

    def compare(self, first: Scores, second: Scores) -> Array:
        """Estimate the chance that a run of the first group beats one of the second."""
        random = np.random.default_rng(self._seed)

        def weights_of(scores: Scores) -> Array:
            # Row 0 is the runs as they are, and each other row is a resampling.
            resampled = map(_times_drawn, scores.resampled(self._reps, random))
            return np.concatenate([np.ones((1, len(scores.values))), *resampled])

        ours = weights_of(first)
        theirs = weights_of(second)
        total = np.zeros(len(ours))
        for our_runs, their_runs in zip(first.tasks, second.tasks, strict=True):
            wins = (np.sign(first.values[our_runs, None] - second.values[their_runs]) + 1) / 2
            total += ((ours[:, our_runs] @ wins) * theirs[:, their_runs]).sum(1) / wins.size
        chances = total[:, None] / len(first.counts)
        return self._interval(chances[:1], chances[1:])

    def _interval(self, value: Array, resampled: Array) -> Array:
        return np.concatenate([value, np.quantile(resampled, self._quantiles, axis=0)]).T


def _metrics(scores: Scores, positions: Array) -> Array:
    samples = scores.values[positions]
    means = scores.task_means(samples)
    cut = samples.shape[1] // 4
    middle = np.sort(samples, axis=1)[:, cut : samples.shape[1] - cut]
    gap = 1 - np.minimum(samples, 1).mean(1)
    return np.stack([means.mean(1), np.median(means, axis=1), middle.mean(1), gap], axis=1)


def _times_drawn(positions: Array) -> Array:
    """How often each resampling drew each run, as (reps, runs)."""
    reps, runs = positions.shape
    cells = positions + runs * np.arange(reps)[:, None]
    return np.bincount(cells.ravel(), minlength=reps * runs).reshape(reps, runs).astype(float)


def _table(labels: pl.DataFrame, rows: pl.DataFrame, estimates: list[Array]) -> pl.DataFrame:
    """The result: `rows` once for each group, beside the group's label and its estimates."""
    repeated = labels[np.repeat(np.arange(len(labels)), len(rows))] if labels.width else labels
    return _side_by_side(repeated, pl.concat([rows] * len(estimates)), np.concatenate(estimates))


def _side_by_side(labels: pl.DataFrame, rows: pl.DataFrame, estimates: Array) -> pl.DataFrame:
    results = rows.hstack(pl.DataFrame(estimates, ["value", "low", "high"], orient="row"))
    if taken := set(labels.columns) & set(results.columns):
        raise ArgumentError(f"the result has its own column {taken.pop()!r}; rename that of by")
    return pl.DataFrame([*labels.get_columns(), *results.get_columns()])


def _checked_thresholds(thresholds: ArrayLike) -> Array:
    refusal = ArgumentError(f"thresholds must be a list of numbers, got {thresholds!r}")
    try:
        levels = np.asarray(thresholds)
    except ValueError as error:
        raise refusal from error
    is_list_of_numbers = levels.ndim == 1 and levels.size and levels.dtype.kind in "iuf"
    if not is_list_of_numbers or np.isnan(levels).any():
        raise refusal
    return levels
