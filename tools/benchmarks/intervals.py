"""Four aggregates with bootstrap intervals, for 26 tasks of 5 runs, against rliable."""

from functools import partial

import numpy as np
import polars as pl
from rliable import library, metrics

import expstore
from benchmarks.measure import alternate, report, report_times

AGGREGATES = (
    metrics.aggregate_mean,
    metrics.aggregate_median,
    metrics.aggregate_iqm,
    metrics.aggregate_optimality_gap,
)


def run(scale: float) -> None:
    rng = np.random.default_rng(0)
    scores = rng.lognormal(rng.normal(-0.5, 1, 26), 0.4, (5, 26))
    runs, tasks = np.indices(scores.shape).reshape(2, -1)
    frame = pl.DataFrame({"score": scores.ravel(), "task": tasks, "run": runs})
    contenders = {"expstore": partial(_ours, frame), "rliable": partial(_theirs, scores)}
    times = alternate({name: partial(work, 2000) for name, work in contenders.items()}, rounds=7)
    report_times("Aggregating with 2,000 resamplings", times, against="expstore", unit="ms")

    reps = int(50_000 * scale)
    ours, theirs = (work(reps) for work in contenders.values())
    np.testing.assert_allclose(ours[:, 0], theirs[:, 0])
    gap = (abs(ours - theirs).max(1) / (theirs[:, 2] - theirs[:, 1])).max()
    report(
        f"The largest difference between their intervals' ends, with {reps:,} resamplings",
        ("of the interval's width",),
        [(f"{gap:.1%}",)],
    )


def _ours(frame: pl.DataFrame, reps: int) -> np.ndarray:
    result = expstore.aggregate(frame, score="score", task="task", run="run", reps=reps)
    return result.drop("metric").to_numpy()


def _theirs(scores: np.ndarray, reps: int) -> np.ndarray:
    np.random.seed(0)  # It ignores its own `random_state`.
    values, intervals = library.get_interval_estimates(
        {"": scores}, lambda sample: np.array([each(sample) for each in AGGREGATES]), reps=reps
    )
    return np.column_stack([values[""], *intervals[""]])
