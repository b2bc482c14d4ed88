"""The tables that tell the kernels how to fill a batch's columns from a ring's rows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from expstore.replay.kernels.decoding import decode_pictures
from expstore.replay.kernels.gather import (
    COMPUTED,
    FROM_COMPUTED,
    FROM_LAST,
    FROM_NEXT,
    FROM_ROW,
    gather,
)
from expstore.replay.memory.layout import Layout, batch_bytes
from expstore.replay.memory.rows import Rows
from expstore.schema.agents import is_agent_flag
from expstore.schema.arrays import Array
from expstore.schema.columns import FLAGS, Column
from expstore.schema.kinds.table import DTYPES

IS_PADDING = Column(("is_padding",), DTYPES["bool"])
# A batch's arrays by their flat names, before they are nested.
Flat = dict[str, Array]


class Fields:
    """The kernels' table for some columns that are no pictures, by their flat names in the batch.

    `starts` says where each of them starts in a batch's buffer.
    """

    def __init__(
        self, layout: Layout, columns: Mapping[str, Column], starts: Mapping[str, int]
    ) -> None:
        self._names = list(columns)
        fields = [
            (*_source(layout, column), batch_bytes(column), starts[name])
            for name, column in columns.items()
        ]
        self._table = np.array(fields, np.int64).reshape(-1, 4)

    def aimed_at(self, flat: Flat, memory: Array | None) -> tuple[Array, Array]:
        """The table and the buffer with which kernels write to the arrays in `flat`.

        Those are views of `memory`, or with None they are the user's own.
        """
        if memory is not None:
            return self._table, memory
        # The kernel takes offsets from one array, and any array will do as their origin.
        origin = np.empty(1, np.uint8)
        table = self._table.copy()
        table[:, 3] = [flat[name].ctypes.data - origin.ctypes.data for name in self._names]
        return table, origin


class Copier:
    """Copies some columns of a batch from `count` rows. The arguments are as for `Fields`."""

    def __init__(
        self, rows: Rows, columns: Mapping[str, Column], starts: Mapping[str, int], count: int
    ) -> None:
        fields = {}
        sides: dict[str, dict[str, Column]] = {}
        for name, column in columns.items():
            if rows.heaps and column.source in rows.heaps:
                sides.setdefault(column.source, {})[name] = column
            else:
                fields[name] = column
        self._fields = Fields(rows.layout, fields, starts)
        self._pictures = [_Picture(rows, name, group, count) for name, group in sides.items()]
        self._header = rows.header
        self._zeros = np.zeros(rows.layout.stride, np.uint8)

    def copy(self, indices: Array, lasts: Array, flat: Flat, memory: Array | None) -> None:
        """Fill the arrays in `flat`. `memory` is as in `Fields.aimed_at`."""
        table, origin = self._fields.aimed_at(flat, memory)
        gather(self._header, table, origin, indices, lasts, self._zeros)
        for picture in self._pictures:
            gather(self._header, picture.fields, picture.memory, indices, lasts, self._zeros)
            picture.decode(flat)


def lies_in_row(rows: Rows, column: Column) -> bool:
    """Whether a column's value is just some bytes of its own row."""
    source, _ = _source(rows.layout, column)
    return source in (FROM_ROW, FROM_LAST) and column.name not in rows.heaps


class _Picture:
    """A picture column, whose references are gathered like any field and then decoded.

    Its `sides` are the batch's columns that come from it: itself, its `next_obs`, or both.
    """

    def __init__(self, rows: Rows, name: str, sides: Mapping[str, Column], count: int) -> None:
        self._heap = rows.heaps[name]
        self._names = list(sides)
        self._frames = np.empty((len(sides), count, self._heap.planes), np.int64)
        self.memory = self._frames.reshape(-1).view(np.uint8)
        size = rows.layout.sizes[name]
        sources = [_source(rows.layout, side) for side in sides.values()]
        self.fields = np.array(
            [(*source, size, n * count * size) for n, source in enumerate(sources)]
        )

    def decode(self, flat: Flat) -> None:
        outs = [flat[name].reshape(-1).view(np.uint8) for name in self._names]
        decode_pictures(self._heap.header, self._frames, outs[0], outs[-1])


def _source(layout: Layout, column: Column) -> tuple[int, int]:
    """Which of `gather`'s sources has the column, and at what offset."""
    if column is IS_PADDING or (column.name in COMPUTED and column.name not in layout.fields):
        return FROM_COMPUTED, COMPUTED[column.name]
    if column.path[0] == "next_obs":
        return FROM_NEXT, layout.offsets[column.source]
    is_flag = column.name in FLAGS or is_agent_flag(column.name)
    return FROM_LAST if is_flag else FROM_ROW, layout.offsets[column.name]
