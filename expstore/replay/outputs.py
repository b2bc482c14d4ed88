"""The arrays of a batch, and the table that tells the kernel how to fill them."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expstore.errors import ArgumentError
from expstore.replay.kernels import FROM_HAS_NEXT, FROM_INDEX, FROM_NEXT, FROM_ROW
from expstore.replay.layout import Layout, held_bytes, held_dtype
from expstore.schema.columns import Array, Column
from expstore.schema.nesting import Batch, leaves, name_of, nester, with_root

_ALIGNMENT = 64
# From about this size the allocator maps fresh pages, whose faults cost more than the copy.
_REUSED_BYTES = 64 * 2**10
_REUSED_BUFFERS = 4


class Outputs:
    """A plan for batches of `rows` with these columns. Each batch is views of one buffer."""

    def __init__(
        self, layout: Layout, columns: Sequence[Column], rows: int, *, reuse: bool
    ) -> None:
        self._layout, self._columns, self._rows = layout, columns, rows
        self.needs_next = any(column.path[0] == "next_obs" for column in columns)
        self._views: list[tuple[str, tuple[int, ...], Any, int]] = []
        fields = []
        self._nbytes = 0
        for column in columns:
            size = held_bytes(column)
            fields.append((*_source(layout, column), size, self._nbytes))
            self._views.append(
                (column.name, (rows, *column.shape), held_dtype(column), self._nbytes)
            )
            self._nbytes += rows * size + -(rows * size) % _ALIGNMENT
        self.fields = np.array(fields, np.int64)
        self._strings = [column.name for column in columns if column.is_string]
        self._nest = nester(column.path for column in columns)
        self._buffers: list[Array] | None = [] if reuse and self._nbytes >= _REUSED_BYTES else None

    def buffer(self) -> Array:
        """Memory that no earlier batch still refers to."""
        buffers = self._buffers
        if buffers is None:
            return np.empty(self._nbytes, np.uint8)
        for position in range(len(buffers)):
            # One reference is the list's and one the argument's. Every view would add its own.
            if sys.getrefcount(buffers[position]) == 2:
                return buffers[position]
        buffers.append(np.empty(self._nbytes, np.uint8))
        del buffers[:-_REUSED_BUFFERS]
        return buffers[-1]

    def batch(self, buffer: Array) -> Batch:
        view = np.ndarray
        flat = {
            name: view(shape, dtype, buffer, start) for name, shape, dtype, start in self._views
        }
        for name in self._strings:
            flat[name] = self._layout.vocabulary.decode(flat[name])
        return self._nest(flat)

    def aimed_at(self, out: Mapping[str, Any], origin: Array) -> Array:
        """`fields` for writing into the caller's arrays, by their distance from `origin`."""
        given = {name_of(path): array for path, array in leaves(out)}
        if self._strings or given.keys() != {column.name for column in self._columns}:
            raise ArgumentError(
                "out must have the columns of a batch, with no strings: expected "
                f"{[column.name for column in self._columns]}, received {list(given)}"
            )
        fields = self.fields.copy()
        for field, (name, shape, dtype, _) in zip(fields, self._views, strict=True):
            array = given[name]
            is_array = isinstance(array, np.ndarray)
            if not (
                is_array and array.shape == shape and array.dtype == dtype and array.flags.carray
            ):
                raise ArgumentError(
                    f"out[{name!r}] must be a writable C-contiguous {dtype} array of shape {shape}"
                )
            field[3] = array.ctypes.data - origin.ctypes.data
        return fields


def _source(layout: Layout, column: Column) -> tuple[int, int]:
    if column.name == "ring_index":
        return FROM_INDEX, 0
    if column.name == "has_next":
        return FROM_HAS_NEXT, 0
    if column.path[0] == "next_obs":
        return FROM_NEXT, layout.offsets[with_root(column.name, "obs")]
    return FROM_ROW, layout.offsets[column.name]
