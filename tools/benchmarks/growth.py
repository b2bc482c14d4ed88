"""What a long log costs its readers and writers."""

from functools import partial

import numpy as np
import polars as pl

import expstore
from benchmarks.measure import alternate, report_times, scratch

EPISODE = {
    "obs": np.zeros((21, 4), np.float32),
    "reward": np.ones(20),
    "truncated": np.arange(20) == 19,
}


def run(scale: float) -> None:
    with scratch() as folder:
        paths = {
            f"{commits:,} commits": _make(f"{folder}/{commits}", commits)
            for commits in (int(1_000 * scale), int(10_000 * scale))
        }
        small = next(iter(paths))
        times = alternate({name: partial(_query, path) for name, path in paths.items()}, rounds=21)
        report_times("Opening a store and querying its episodes", times, against=small, unit="ms")

        writers = {name: expstore.open(path, "a").writer() for name, path in paths.items()}
        # A round is as long as a checkpoint's stretch, so that each pays for one.
        times = alternate(
            {name: partial(_commit, writer) for name, writer in writers.items()},
            rounds=15,
            calls=32,
        )
        report_times("A durable commit of one episode", times, against=small, unit="ms")
        for writer in writers.values():
            writer.close()


def _make(path: str, commits: int) -> str:
    with expstore.open(path, "x").writer(tags={"policy": "random"}) as writer:
        for _ in range(commits):
            _commit(writer)
    return path


def _commit(writer: expstore.Writer) -> None:
    writer.write_episode(EPISODE)
    writer.flush()


def _query(path: str) -> pl.DataFrame:
    episodes = expstore.open(path).episodes()
    return episodes.group_by("policy").agg(pl.col("episode_return").mean()).collect()
