"""Statistics of step columns, in one pass."""

from __future__ import annotations

from typing import Any

import numpy as np

from expstore.dataset.reading import scratch
from expstore.dataset.reading.selection import Selection
from expstore.dataset.reading.transitions import transitions
from expstore.errors import SchemaError
from expstore.schema.arrays import Array
from expstore.schema.columns import Column, Columns, select
from expstore.support.notices import listed, warn

_PERCENTS = (1, 5, 25, 50, 75, 95, 99)
_PIECE_NUMBERS = 2**18


def statistics(selection: Selection, wanted: Columns) -> dict[str, dict[str, Any]]:
    columns = _default_columns(selection) if wanted is None else _named_columns(selection, wanted)
    tallies = [_Tally(column, selection.rows) for column in columns]
    for block in transitions(selection, [tally.column for tally in tallies], verify=True):
        for name in block.names_under("next_obs"):
            block.nullify(name, ~block["has_next"])
        for tally in tallies:
            if tally.column.name in block.values:
                tally.add(block[tally.column.name])
    return {tally.column.name: tally.result() for tally in tallies}


def _default_columns(selection: Selection) -> list[Column]:
    columns = [c for c in selection.schema.values() if c.name not in ("episode", "t")]
    left_out = [c for c in columns if not c.kind.is_numeric or c.kind.is_packed]
    _warn_left_out([column for column in left_out if selection.has_values(column)])
    return [column for column in columns if column not in left_out]


def _named_columns(selection: Selection, wanted: Columns) -> list[Column]:
    columns = select(selection.schema.readable, wanted)
    texts = [column for column in columns if not column.kind.is_numeric]
    if texts and len(texts) == len(columns):
        raise SchemaError(f"column {texts[0].name!r} is text, which has no statistics")
    _warn_left_out(texts)
    return [column for column in columns if column.kind.is_numeric]


def _warn_left_out(columns: list[Column]) -> None:
    reasons = []
    if large := [column.name for column in columns if column.kind.is_packed]:
        reasons.append(
            f"left out {listed(large)}, since images and other large arrays are slow to read: "
            f"ask for them, as in stats(columns={large[:1]})"
        )
    if texts := [column.name for column in columns if not column.kind.is_numeric]:
        reasons.append(
            f"left out {listed(texts)}, since text has no statistics: count its values with "
            "steps(), and name only the other columns here"
        )
    if reasons:
        warn("; ".join(reasons))


class _Tally:
    def __init__(self, column: Column, rows: int) -> None:
        self.column, self._count = column, 0
        self._mean, self._squares = np.zeros(column.size), np.zeros(column.size)
        self._min, self._max = np.full(column.size, np.inf), np.full(column.size, -np.inf)
        # An exact quantile needs every value. Laid out so, only one element's are in use at a time.
        self._values = scratch.zeros(
            (column.size, 0 if column.kind.is_packed else rows), column.dtype
        )

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, values: Array) -> None:
        rows, stride = values.reshape(len(values), -1), max(1, _PIECE_NUMBERS // self.column.size)
        if self._values.size:
            self._values[:, self._count : self._count + len(rows)] = rows.T
        for start in range(0, len(rows), stride):
            piece = rows[start : start + stride].astype(np.float64)
            mean, before, self._count = piece.mean(axis=0), self._count, self._count + len(piece)
            # Chan's update, which stays exact where the mean dwarfs the spread.
            shift, share = mean - self._mean, len(piece) / self._count
            self._squares += ((piece - mean) ** 2).sum(axis=0) + shift**2 * before * share
            is_finite = np.isfinite(shift)
            self._mean = np.where(is_finite, self._mean + shift * share, self._mean + mean)
            self._min = np.minimum(self._min, piece.min(axis=0))
            self._max = np.maximum(self._max, piece.max(axis=0))

    @np.errstate(invalid="ignore")
    def result(self) -> dict[str, Any]:
        count, size = self._count, self.column.size
        found = {"mean": self._mean, "std": np.sqrt(self._squares / max(count, 1))}
        found |= {"min": self._min, "max": self._max}
        if not self.column.kind.is_packed:
            quantiles = np.empty((size, len(_PERCENTS)))
            for element in range(size if count else 0):
                values = self._values[element, :count].astype(np.float64)
                quantiles[element] = np.percentile(values, _PERCENTS, overwrite_input=True)
            found |= {f"q{p:02}": quantiles[:, at].copy() for at, p in enumerate(_PERCENTS)}
        return {"count": count} | {
            name: (values if count else np.full(size, np.nan)).reshape(self.column.shape)[()]
            for name, values in found.items()
        }
