"""Which episodes of a collection a store has already, and sharing out the rest.

A collection numbers its episodes from 0, and resets episode n with its first seed plus n. So the
store needs no record of the job: an episode's `reset_seed` says which one it is.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from expstore.dataset.filters import finished
from expstore.rollout.jobs.job import SEED_RANGE
from expstore.schema.arrays import Array
from expstore.schema.episodes import WIDENING, Scalar
from expstore.storage.log.state import State
from expstore.storage.tables.episode_table import WIDENESS
from expstore.storage.tables.labels import Labels
from expstore.support.notices import listed, warn


@dataclass(frozen=True)
class Present:
    """The sorted numbers of the episodes that a store has, and an id for each.

    `repeats` counts the further episodes that have one of these numbers.
    """

    numbers: Array = field(default_factory=lambda: np.empty(0, np.int64))
    ids: Array = field(default_factory=lambda: np.empty(0, np.int64))
    repeats: int = 0

    def shares_of_rest(self, total: int, workers: int) -> list[range]:
        """Cut the numbers below `total` into ranges that lack about equally many episodes."""
        missing = total - len(self.numbers)
        workers = min(workers, missing)
        if not workers:
            return []
        # Each share starts at a missing number, with this many other missing ones below it.
        ranks = np.array([missing * worker // workers for worker in range(workers + 1)])
        missing_below_present = self.numbers - np.arange(len(self.numbers))
        edges = ranks + np.searchsorted(missing_below_present, ranks, side="right")
        return [range(start, stop) for start, stop in pairwise(edges.tolist())]

    def within(self, share: range) -> Array:
        """Those of the numbers that are in a range."""
        start, stop = np.searchsorted(self.numbers, [share.start, share.stop])
        return self.numbers[start:stop]


@dataclass(frozen=True)
class Wanted:
    """What tells a collection's episodes from the others in a store."""

    env_id: str | None
    tags: Mapping[str, Scalar | None]
    first_seed: int
    total: int
    needs_steps: bool

    def among(self, episodes: pa.Table, ignored: Labels | None = None) -> Present:
        """Find the finished ones in an episodes table. Of two alike, the first counts.

        A tag that has one of the `ignored` labels matches whatever its value.
        """
        rows = finished(episodes)
        values = {**self.tags, "env_id": self.env_id}
        if self.needs_steps:
            values["_has_steps"] = True
        for name, value in values.items():
            matches = _has_value(episodes, name, value)
            if ignored and name in ignored.by_tag:
                for is_labelled, _ in ignored.values_of(name, episodes["episode"].to_numpy()):
                    matches = matches | is_labelled
            rows = rows[matches[rows]]

        # No collection uses a seed outside the range, so such a one stands in for a null.
        seeds = episodes["reset_seed"].fill_null(SEED_RANGE).to_numpy()[rows]
        numbers = (seeds.astype(np.int64) - self.first_seed) % SEED_RANGE
        is_ours = (seeds < SEED_RANGE) & (numbers < self.total)
        ids = episodes["episode"].to_numpy()[rows[is_ours]]
        distinct, firsts = np.unique(numbers[is_ours], return_index=True)
        return Present(distinct, ids[firsts], repeats=len(ids) - len(distinct))

    def warn_of_relabelled(self, state: State, present: Present) -> None:
        """A label may judge one of these episodes, or say that it is another job's after all."""
        labels = state.episode_table.labels
        names = [name for name in self.tags if name in labels.by_tag]
        if names and (count := len(self.among(state.episodes, labels).ids) - len(present.ids)):
            warn(
                f"resume runs {count:,} of these episodes again, although the store has them under "
                f"another label for {listed(names)}; if they are this job's, leave that out of tags"
            )


def _has_value(episodes: pa.Table, name: str, value: Scalar | None) -> Array:
    """Whether each row reads as one with this value would, once that is in the table too."""
    import pyarrow.compute as pc

    if name not in episodes.column_names:
        return np.full(len(episodes), value is None)
    column = episodes[name]
    if value is None:
        return np.asarray(column.is_null().to_numpy())
    widest = max(column.type, WIDENING[type(value)], key=WIDENESS.__getitem__)
    wanted = pa.array([value]).cast(widest, safe=False)
    # Unlike a comparison, this finds a NaN and is false for a null.
    return np.asarray(pc.is_in(column.cast(widest, safe=False), wanted).to_numpy())
