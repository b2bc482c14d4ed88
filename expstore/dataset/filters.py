"""Ways of choosing episodes that need no Polars. Released pickles name them and their fields."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import SupportsIndex

import numpy as np
import pyarrow as pa

from expstore.dataset.split_keys import keys_of
from expstore.errors import ArgumentError, NotFoundError
from expstore.schema.agents import RETURN, STORED_RETURN, stored_returns
from expstore.schema.arrays import Array
from expstore.schema.ids import is_among
from expstore.support.arguments import fraction, whole_number
from expstore.support.notices import did_you_mean

# A filter is given an episodes table, and returns the positions of the rows to keep.
Filter = Callable[[pa.Table], Array]


@dataclass(frozen=True)
class IdRange:
    """Keeps the episodes whose ids are in a range."""

    ids: range

    def __call__(self, episodes: pa.Table) -> Array:
        return np.arange(*self.bounds(episodes))

    def bounds(self, episodes: pa.Table) -> tuple[int, int]:
        """The position of the first row to keep, and that after the last."""
        # NumPy would first copy the column, which is in many chunks.
        search = partial(bisect_left, episodes["episode"], key=pa.Int64Scalar.as_py)
        return search(self.ids.start), search(self.ids.stop)


@dataclass(frozen=True, eq=False)
class Keep:
    """Keeps the episodes with these ids."""

    ids: Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", np.sort(self.ids))

    def __call__(self, episodes: pa.Table) -> Array:
        return np.flatnonzero(is_among(episodes["episode"].to_numpy(), self.ids))


def finished(episodes: pa.Table) -> Array:
    """Keeps the episodes that have ended."""
    # Arrow's compute kernels are slow to load, and a process that only writes does without them.
    import pyarrow.compute as pc

    return np.flatnonzero(pc.not_equal(episodes["outcome"], "unfinished").to_numpy())


@dataclass(frozen=True)
class Share:
    """One side of a split. Each id is hashed to a place in [0, 1), and this keeps [low, high)."""

    low: float
    high: float
    seed: int
    # This counts the earlier splits. If a second one hashed alike, all its places would be close.
    depth: int

    def __call__(self, episodes: pa.Table) -> Array:
        salt = _split_mix(
            _split_mix(np.array([self.seed % 2**64], np.uint64)) + np.uint64(self.depth)
        )
        places = (_split_mix(self._keys(episodes) + salt) >> 11) / 2**53
        return np.flatnonzero((self.low <= places) & (places < self.high))

    def _keys(self, episodes: pa.Table) -> Array:
        return keys_of(episodes["episode"])


@dataclass(frozen=True)
class ShareByValue(Share):
    """One side of a split that hashes a column's value, and the id only where there is none.

    It is a class of its own so that a release without it refuses the pickle. That release would
    ignore a further field of `Share`, and split by id.
    """

    column: str

    def _keys(self, episodes: pa.Table) -> Array:
        keys = super()._keys(episodes)
        if not len(episodes):
            # An empty store has no tags yet, and a learner may start before its actors.
            return keys
        known = {name: name for name in episodes.column_names if not name.startswith("_")}
        for stored in stored_returns(episodes.column_names):
            known.setdefault(RETURN + stored.removeprefix(STORED_RETURN), stored)
        if self.column not in known:
            raise NotFoundError(
                f"cannot split by {self.column!r}{did_you_mean(self.column, known)}; "
                "name a tag, or another column of episodes()"
            )
        values = episodes[known[self.column]]
        keys[values.is_valid().to_numpy()] = keys_of(values.drop_null())
        return keys


def is_row_by_row(keep: Filter, schema: pa.Schema) -> bool:
    """Whether a filter is known to judge each row of such a table by itself, always alike."""
    if keep is finished or isinstance(keep, IdRange | Keep | Share):
        return True
    # A `Where` answers for itself, since that takes Polars.
    return hasattr(keep, "is_row_by_row") and keep.is_row_by_row(schema)


def shares(
    fractions: Iterable[float], seed: SupportsIndex, by: str | None, earlier: Iterable[Filter]
) -> list[Share]:
    """The filters that split a dataset, which the `earlier` filters have selected."""
    given = [fraction("a share", f) for f in fractions] if isinstance(fractions, Iterable) else []
    if not math.isclose(sum(given), 1, abs_tol=1e-6):
        raise ArgumentError(f"fractions must add up to 1, as [0.9, 0.1] do; got {fractions!r}")
    seed = whole_number("seed", seed, least=0)
    if not isinstance(by, str | None):
        raise ArgumentError(f"by must be the name of one column of episodes(), got {by!r}")
    share = Share if by is None else partial(ShareByValue, column=by)
    depth = sum(isinstance(keep, Share) for keep in earlier)
    edges = [0.0, *accumulate(given)]
    return [share(low / edges[-1], high / edges[-1], seed, depth) for low, high in pairwise(edges)]


def _split_mix(words: Array) -> Array:
    """The SplitMix64 hash. Published splits depend on it, so it must never change."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = words ^ (words >> 31)
    return mixed
