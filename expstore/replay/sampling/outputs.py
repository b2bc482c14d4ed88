"""The arrays of a batch, and the tables that tell the kernels how to fill them."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expstore.errors import ArgumentError, TooLargeError
from expstore.replay.kernels.decoding import decode_pictures
from expstore.replay.kernels.gather import (
    COMPUTED,
    FROM_COMPUTED,
    FROM_LAST,
    FROM_NEXT,
    FROM_ROW,
    gather,
)
from expstore.replay.memory.layout import Layout, batch_bytes, batch_dtype
from expstore.replay.memory.mapped import MEMORY_BYTES
from expstore.replay.memory.rows import Rows
from expstore.schema.arrays import Array
from expstore.schema.columns import FLAGS, Column
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Batch, leaves, name_of, nester

IS_PADDING = Column(("is_padding",), DTYPES["bool"])
Flat = dict[str, Array]
# A column's name, shape and dtype, and where in a buffer it starts.
_View = tuple[str, tuple[int, ...], Any, int]

_ALIGNMENT = 64
# A fresh buffer's page faults can cost more than the copy into it.
_REUSED_BUFFERS = 4


def check_fits(steps: int, size: int) -> None:
    if size > MEMORY_BYTES:
        raise TooLargeError(
            f"a batch of {steps:,} steps takes {size:,} bytes, which is more than this machine's "
            "memory; ask for fewer steps or columns"
        )


class Outputs:
    """A plan for batches of `columns` with this leading `shape`, each views of one buffer.

    The `extra` columns have one row for each along the first axis, and are the caller's to fill.
    """

    def __init__(
        self,
        rows: Rows,
        columns: Sequence[Column],
        shape: tuple[int, ...],
        extra: Sequence[Column] = (),
    ) -> None:
        self._rows, count = rows, math.prod(shape)
        self.needs_next = any(column.path[0] == "next_obs" for column in columns)
        self.nest = nester(column.path for column in (*columns, *extra))
        self._held_as_words = {c.name: c.kind for c in columns if not c.kind.has_fixed_size}
        self._zeros = np.zeros(rows.layout.stride, np.uint8)

        self._views: list[_View] = []
        self._nbytes = 0
        starts = [self._place(column, shape) for column in columns]
        for column in extra:
            self._place(column, shape[:1])
        check_fits(count, self._nbytes)
        self._buffers: list[_Buffer] = []

        self._gathered: list[str] = []
        fields, sides = [], dict[str, list[Column]]()
        for column, start in zip(columns, starts, strict=True):
            if column.source in rows.heaps:
                sides.setdefault(column.source, []).append(column)
            else:
                self._gathered.append(column.name)
                fields.append((*_source(rows.layout, column), batch_bytes(column), start))
        self._fields = np.array(fields, np.int64).reshape(-1, 4)
        self._pictures = [_Picture(rows, name, group, count) for name, group in sides.items()]

    def fill(self, rows: Array, lasts: Array, out: Batch | None = None) -> Flat:
        """The rows with these indices. Their flags and `next_obs` are those of `lasts`."""
        if out is None:
            fields, free = self._fields, self._buffer()
            flat, buffer = free.views(), free.memory
        else:
            flat, fields, buffer = self._checked(out), self._fields.copy(), np.empty(1, np.uint8)
            fields[:, 3] = [flat[name].ctypes.data - buffer.ctypes.data for name in self._gathered]
        header = self._rows.header
        gather(header, fields, buffer, rows, lasts, self._zeros)
        for picture in self._pictures:
            gather(header, picture.fields, picture.buffer, rows, lasts, self._zeros)
            picture.paint(flat)
        for name, kind in self._held_as_words.items():
            flat[name] = kind.from_words(self._rows.vocabulary.decode(flat[name]))
        return flat

    def _place(self, column: Column, shape: tuple[int, ...]) -> int:
        start, size = self._nbytes, math.prod(shape) * batch_bytes(column)
        self._views.append((column.name, (*shape, *column.shape), batch_dtype(column), start))
        self._nbytes += size + -size % _ALIGNMENT
        return start

    def _buffer(self) -> _Buffer:
        """Memory that no earlier batch still refers to."""
        for buffer in self._buffers:
            if sys.getrefcount(buffer.memory) == buffer.references:
                return buffer
        self._buffers.append(_Buffer(self._views, self._nbytes))
        del self._buffers[:-_REUSED_BUFFERS]
        return self._buffers[-1]

    def _checked(self, out: Batch) -> Flat:
        given = {name_of(path): a for path, a in leaves(out)} if isinstance(out, Mapping) else {}
        names = [name for name, *_ in self._views]
        if self._held_as_words or given.keys() != set(names):
            raise ArgumentError(
                "out must have the columns of a batch, with no strings: "
                f"expected {names}, received {list(given)}"
            )
        for name, shape, dtype, _ in self._views:
            array = given[name]
            is_array = isinstance(array, np.ndarray)
            if not (
                is_array and array.shape == shape and array.dtype == dtype and array.flags.carray
            ):
                raise ArgumentError(
                    f"out[{name!r}] must be a writable C-contiguous {dtype} array of shape {shape}"
                )
        return given


class _Buffer:
    """Each view of `memory` adds a reference to it."""

    def __init__(self, views: Sequence[_View], size: int) -> None:
        self.memory = np.empty(size, np.uint8)
        self._whole = {
            name: np.ndarray(shape, dtype, self.memory, start)
            for name, shape, dtype, start in views
        }
        self.references = sys.getrefcount(self.memory)

    def views(self) -> Flat:
        # Several times quicker than making each from the memory again.
        return {name: whole[...] for name, whole in self._whole.items()}


class _Picture:
    """A picture's references are gathered like any field, and then decoded."""

    def __init__(self, rows: Rows, name: str, sides: Sequence[Column], count: int) -> None:
        self._heap, self._names = rows.heaps[name], [column.name for column in sides]
        self._frames = np.empty((len(sides), count, self._heap.planes), np.int64)
        self.buffer = self._frames.reshape(-1).view(np.uint8)
        size = rows.layout.sizes[name]
        self.fields = np.array(
            [(*_source(rows.layout, side), size, n * count * size) for n, side in enumerate(sides)]
        )

    def paint(self, flat: Flat) -> None:
        outs = [flat[name].reshape(-1).view(np.uint8) for name in self._names]
        decode_pictures(self._heap.header, self._frames, outs[0], outs[-1])


def _source(layout: Layout, column: Column) -> tuple[int, int]:
    if column is IS_PADDING or (column.name in COMPUTED and column.name not in layout.fields):
        return FROM_COMPUTED, COMPUTED[column.name]
    if column.path[0] == "next_obs":
        return FROM_NEXT, layout.offsets[column.source]
    return FROM_LAST if column.name in FLAGS else FROM_ROW, layout.offsets[column.name]
