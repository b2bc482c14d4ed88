"""What logging to a run costs, and what a day of it costs its readers."""

import os
from functools import partial
from unittest import mock

import polars as pl

import expstore
from benchmarks.measure import alternate, report, report_times, scratch

VALUES = {"loss": 0.5, "entropy": 1.5, "return": 20.0}


def run(scale: float) -> None:
    with scratch() as folder:
        with expstore.open(f"{folder}/calls", "a").run("r") as shared:
            contenders = {
                "increment": partial(shared.increment, "steps"),
                "log of three scalars": partial(shared.log, VALUES, step=1),
            }
            times = alternate(contenders, rounds=15, calls=10_000)
        report_times("A call to a run", times, against="increment")

        paths = {
            f"{seconds:,} seconds": _logged(f"{folder}/{seconds}", seconds)
            for seconds in (60, int(86_400 * scale))
        }
        for title, work in (("Opening a run", _open), ("Querying its metrics", _query)):
            times = alternate({name: partial(work, p) for name, p in paths.items()}, rounds=21)
            report_times(
                f"{title}, published each second", times, against=next(iter(paths)), unit="ms"
            )
        files = [(name, str(len(os.listdir(f"{path}/runs/r")))) for name, path in paths.items()]
        report("Its files", ("", "files"), files)


def _logged(path: str, seconds: int) -> str:
    # Nothing timed depends on these syncs, and a day's worth of them takes a quarter of an hour.
    with mock.patch("os.fsync", int), expstore.open(path, "x").run("r") as shared:
        for second in range(seconds):
            shared.log({name: value / (second + 1) for name, value in VALUES.items()}, step=second)
            shared.increment("steps")
            shared.flush()
    return path


def _open(path: str) -> int:
    with expstore.open(path).run("r") as shared:
        return shared.counter("steps")


def _query(path: str) -> pl.DataFrame:
    return expstore.open(path).metrics().group_by("name").agg(pl.col("value").mean()).collect()
