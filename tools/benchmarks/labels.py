"""Tagging a million episodes, against copying the store, and what the labels cost its readers."""

import itertools

import numpy as np
import polars as pl

import expstore
from benchmarks.episodes import from_writers
from benchmarks.measure import alternate, report_times, scratch

_COPY = "copying the store with a tag"


def run(scale: float) -> None:
    count = int(1_000_000 * scale)
    with scratch() as folder:
        plain = expstore.open(from_writers(f"{folder}/plain", count, 1))
        store = expstore.open(from_writers(f"{folder}/labelled", count, 1), "a")
        shards = store.files()
        ids = store.episodes().collect()["episode"]
        scores = np.random.default_rng(0).random(count)
        table = pl.DataFrame({"episode": ids, "score": scores}).sample(fraction=1, shuffle=True)
        copies = (f"{folder}/copy-{number}" for number in itertools.count())

        def tag(*which: object, **tags: object) -> None:
            # A store is opened afresh, as by a command, and so reads the labels so far.
            expstore.open(store.uri, "a").tag(*which, **tags)

        times = alternate(
            {
                "by a condition": lambda: tag("episode_length > 0", seen=True),
                "by ids": lambda: tag(ids, seen=False),
                "by a shuffled table": lambda: tag(table),
                _COPY: lambda: expstore.import_data(plain, next(copies), tags={"seen": True}),
            },
            rounds=3,
        )
        report_times(f"Opening and tagging {count:,} episodes", times, against=_COPY, unit="ms")
        store.refresh()
        np.testing.assert_array_equal(store.episodes().collect()["score"], scores)
        np.testing.assert_equal(store.files(), shards)

        times = alternate(
            {
                "no labels": lambda: expstore.open(plain.uri).episodes().collect(),
                "those labels": lambda: expstore.open(store.uri).episodes().collect(),
            },
            rounds=3,
        )
        report_times("Opening and collecting episodes()", times, against="no labels", unit="ms")
