"""Images and other large arrays of numbers."""

from __future__ import annotations

import math

import numpy as np

from expstore.schema.arrays import Array, DType
from expstore.schema.kinds import arrow as pa
from expstore.schema.kinds.kind import sparse_buffers
from expstore.schema.kinds.numbers import Numbers

_LONGEST_LIST = 1024


class PackedNumbers(Numbers):
    """Each row is stored as its raw bytes, which is far faster than a list of its elements."""

    is_packed = True

    @classmethod
    def suits(cls, dtype: DType, shape: tuple[int, ...]) -> bool:
        # Format 1 lays this rule down, so it must not change.
        is_image = len(shape) >= 2 and dtype.itemsize == 1
        return super().suits(dtype, shape) and (is_image or math.prod(shape) > _LONGEST_LIST)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def arrow_type(self, *, sparse: bool = False) -> pa.DataType:
        return pa.binary() if sparse else pa.binary(self.row_bytes)

    def to_arrow(self, rows: Array) -> pa.Array:
        return pa.Array.from_buffers(self.arrow_type(), len(rows), [None, pa.py_buffer(rows)])

    def to_sparse_arrow(self, rows: Array, present: Array) -> pa.Array:
        buffers = [*sparse_buffers(present, self.row_bytes), pa.py_buffer(rows)]
        return pa.Array.from_buffers(pa.binary(), len(present), buffers)

    def from_arrow(self, array: pa.Array) -> Array:
        count = len(array) * math.prod(self.shape)
        values = np.frombuffer(array.buffers()[1], self.dtype, count, array.offset * self.row_bytes)
        return values.reshape(len(array), *self.shape)
