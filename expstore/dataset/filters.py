"""Ways of choosing episodes that need no Polars."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from expstore.errors import ArgumentError
from expstore.schema.arrays import Array
from expstore.support.arguments import fraction, whole_number

# Given an episodes table, the positions of the rows to keep.
Filter = Callable[[pa.Table], Array]


@dataclass(frozen=True)
class IdRange:
    ids: range

    def __call__(self, episodes: pa.Table) -> Array:
        ends = np.searchsorted(episodes["episode"].to_numpy(), [self.ids.start, self.ids.stop])
        return np.arange(*ends)


@dataclass(frozen=True, eq=False)
class Keep:
    ids: Array

    def __call__(self, episodes: pa.Table) -> Array:
        return np.flatnonzero(np.isin(episodes["episode"].to_numpy(), self.ids))


def finished(episodes: pa.Table) -> Array:
    return np.flatnonzero(episodes["outcome"].to_numpy() != "unfinished")


@dataclass(frozen=True)
class Share:
    """Each id has a fixed place between 0 and 1, and this keeps a stretch of them."""

    low: float
    high: float
    seed: int
    # Or a split of a split would find its episodes all in one stretch.
    depth: int

    def __call__(self, episodes: pa.Table) -> Array:
        salt = _mixed(_mixed(np.array([self.seed % 2**64], np.uint64)) + np.uint64(self.depth))
        places = (_mixed(episodes["episode"].to_numpy().astype(np.uint64) + salt) >> 11) / 2**53
        return np.flatnonzero((self.low <= places) & (places < self.high))


def shares(fractions: Sequence[float], seed: int, earlier: Iterable[Filter]) -> list[Share]:
    given = [fraction("a share", f) for f in fractions] if isinstance(fractions, Iterable) else []
    if not math.isclose(sum(given), 1, abs_tol=1e-6):
        raise ArgumentError(f"fractions must add up to 1, as [0.9, 0.1] do; got {fractions!r}")
    seed = whole_number("seed", seed, least=0)
    depth = sum(isinstance(keep, Share) for keep in earlier)
    edges = [0.0, *accumulate(given)]
    return [Share(low / edges[-1], high / edges[-1], seed, depth) for low, high in pairwise(edges)]


def _mixed(words: Array) -> Array:
    """SplitMix64. Splits that people have published depend on it, so it must never change."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = words ^ (words >> 31)
    return mixed
