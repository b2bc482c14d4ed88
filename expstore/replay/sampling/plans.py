"""The kinds of batch that can be made from chosen rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from expstore.errors import ArgumentError, NotHeldError, SchemaError
from expstore.replay.kernels import walks
from expstore.replay.memory.rows import Rows
from expstore.replay.sampling.outputs import IS_PADDING, Flat, Outputs, check_fits
from expstore.schema.arrays import Array
from expstore.schema.casting import as_value
from expstore.schema.columns import EPISODE, RING_INDEX, Column, Columns, T, select
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Batch

Pad = Literal["start", "end"] | None
_KEYS = {column.name: column for column in (EPISODE, T, RING_INDEX)}


def chosen_columns(rows: Rows, columns: Columns, *, has_next: bool) -> list[Column]:
    available = rows.layout.columns | _KEYS
    if columns is None:
        return [column for name, column in available.items() if has_next or name != "has_next"]
    return list(({column.name: column for column in select(available, columns)} | _KEYS).values())


def read(rows: Rows, indices: Array, columns: Columns) -> Batch:
    outputs = Outputs(rows, chosen_columns(rows, columns, has_next=True), indices.shape)
    return outputs.nest(outputs.fill(indices.ravel(), indices.ravel()))


def as_indices(ring_index: ArrayLike) -> Array:
    given = as_value("ring_index", ring_index).array
    if given.size and given.dtype.kind not in "iu":
        raise ArgumentError(f"ring_index must be integers, got {given.dtype}")
    return given.astype(np.int64)


def check_filled(indices: Array, rows: Rows) -> None:
    if len(unknown := indices[(indices < 0) | (indices >= rows.stop)]):
        raise NotHeldError(f"ring_index {unknown[0]} was never filled; {_held(rows)}")


def checked_indices(ring_index: ArrayLike, rows: Rows) -> Array:
    indices = as_indices(ring_index)
    check_filled(indices, rows)
    if len(evicted := indices[indices < rows.start]):
        raise NotHeldError(f"ring_index {evicted[0]} was evicted; {_held(rows)}")
    return indices


def _held(rows: Rows) -> str:
    return f"the ring holds {rows.start} to {rows.stop - 1}" if len(rows) else "the ring is empty"


class Steps:
    """A sampler fills `anchors` with rows that are valid for `span`, and then calls `fill`."""

    span = 1

    def __init__(
        self, rows: Rows, size: int, columns: Sequence[Column], extra: Sequence[Column]
    ) -> None:
        self._plan(rows, (size,), columns, extra)

    def fill(self, out: Batch | None) -> Flat:
        return self._outputs.fill(self.anchors, self.anchors, out)

    def _plan(
        self, rows: Rows, shape: tuple[int, ...], columns: Sequence[Column], extra: Sequence[Column]
    ) -> None:
        names = [column.path[0] for column in (*columns, *extra)]
        for name in (IS_PADDING.name, *(column.name for column in extra)):
            if names.count(name) > 1:
                raise SchemaError(
                    f"this batch adds a column {name!r}, and the ring has one of that name; "
                    "leave that out with columns=[...]"
                )
        self._rows, self._outputs = rows, Outputs(rows, columns, shape, extra)
        self.needs_next, self.nest = self._outputs.needs_next, self._outputs.nest
        self.anchors = np.empty(shape[0], np.int64)


class NSteps(Steps):
    def __init__(
        self, rows: Rows, size: int, columns: Sequence[Column], extra: Sequence[Column], n: int
    ) -> None:
        self._rewards = [column for column in columns if column.path[0] == "reward"]
        for reward in self._rewards:
            if reward.dtype not in (np.float32, np.float64):
                raise SchemaError(
                    f"n_step sums rewards, but {reward.name!r} is {reward}; "
                    "make the ring with dtypes={'reward': 'float32'}"
                )
        dtype = self._rewards[0].dtype if self._rewards else DTYPES["float32"]
        self._plan(rows, (size,), columns, [Column(("n_step_discount",), dtype), *extra])
        check_fits(size * n, size * n * 8)
        self._paths, self._lasts = np.empty((size, n), np.int64), np.empty(size, np.int64)
        self._discounts = np.empty(size)
        self.gamma = 1.0

    def fill(self, out: Batch | None) -> Flat:
        header, paths, gamma = self._rows.header, self._paths, self.gamma
        walks.walk(header, self.anchors, False, self.needs_next, paths)
        walks.path_ends(paths, gamma, self._lasts, self._discounts)
        flat = self._outputs.fill(self.anchors, self._lasts, out)
        flat["n_step_discount"][:] = self._discounts
        for reward in self._rewards:
            offset, sums = self._rows.layout.offsets[reward.name], flat[reward.name]
            walks.discounted_sums(header, paths, offset, gamma, sums.reshape(len(paths), -1))
        return flat


class Sequences(Steps):
    def __init__(
        self,
        rows: Rows,
        size: int,
        columns: Sequence[Column],
        extra: Sequence[Column],
        length: int,
        pad: Pad,
    ) -> None:
        self._plan(rows, (size, length), [*columns, IS_PADDING] if pad else columns, extra)
        self.span = 1 if pad else length
        self._paths, self._backwards = np.empty((size, length), np.int64), pad == "start"

    def fill(self, out: Batch | None) -> Flat:
        walks.walk(self._rows.header, self.anchors, self._backwards, self.needs_next, self._paths)
        indices = self._paths.reshape(-1)
        return self._outputs.fill(indices, indices, out)
