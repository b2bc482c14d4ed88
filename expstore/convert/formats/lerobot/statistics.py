"""The statistics by which LeRobot normalises a feature."""

import math

import numpy as np

from expstore.schema.arrays import Array

_PERCENTILES = (1, 10, 50, 90, 99)
_MOST_SAMPLED_VALUES = 2**20
_PIECE_VALUES = 2**20


class Statistics:
    """Sums up each position of the last axis. Quantiles of very many rows are those of a sample."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._frames = 0
        self._rows = 0
        self._least = np.full(width, np.inf)
        self._most = np.full(width, -np.inf)
        self._mean = np.zeros(width)
        self._squared_deviations = np.zeros(width)
        # Each row is in the sample with this chance, which halves when the sample is full.
        self._chance = 1.0
        self._sample: list[Array] = []
        self._sampled_rows = 0
        self._random = np.random.default_rng(0)

    def add(self, frames: Array) -> None:
        """Take the values of some frames, whose last axis has the `width`."""
        self._frames += len(frames)
        rows = frames.reshape(-1, self._width)
        for piece in np.array_split(rows, min(len(rows), math.ceil(rows.size / _PIECE_VALUES))):
            # An infinite value makes the statistics NaN, as it does in LeRobot.
            with np.errstate(invalid="ignore", over="ignore"):
                self._add_rows(piece.astype(np.float64))

    def _add_rows(self, rows: Array) -> None:
        self._least = np.minimum(self._least, rows.min(axis=0))
        self._most = np.maximum(self._most, rows.max(axis=0))
        total = self._rows + len(rows)
        shift = rows.mean(axis=0) - self._mean
        self._squared_deviations += len(rows) * (rows.var(axis=0) + shift**2 * self._rows / total)
        self._mean += shift * len(rows) / total
        self._rows = total

        self._sample.append(self._thinned(rows, self._chance))
        self._sampled_rows += len(self._sample[-1])
        while self._sampled_rows > max(100, _MOST_SAMPLED_VALUES // self._width):
            self._chance /= 2
            self._sample = [self._thinned(np.concatenate(self._sample), 0.5)]
            self._sampled_rows = len(self._sample[0])

    def _thinned(self, rows: Array, chance: float) -> Array:
        return rows[self._random.random(len(rows)) < chance]

    def summary(self, shape: tuple[int, ...]) -> dict[str, list[object]]:
        """LeRobot's record of what was added, with each statistic in this shape."""
        with np.errstate(invalid="ignore"):
            quantiles = np.percentile(np.concatenate(self._sample), _PERCENTILES, axis=0)
        values = {
            "min": self._least,
            "max": self._most,
            "mean": self._mean,
            "std": np.sqrt(self._squared_deviations / self._rows),
            **{f"q{share:02}": row for share, row in zip(_PERCENTILES, quantiles, strict=True)},
        }
        summary = {name: array.reshape(shape).tolist() for name, array in values.items()}
        return summary | {"count": [self._frames]}
