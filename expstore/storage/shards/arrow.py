"""Step columns as Arrow arrays, and back."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from expstore.schema.block import Block
from expstore.schema.columns import STRING, Array, Column
from expstore.storage.records.documents import MalformedError


def arrow_type(column: Column, *, sparse: bool = False) -> pa.DataType:
    """A `sparse` column has a variable outer size, so that its nulls take no room.

    Older pyarrow also cannot read nulls in a fixed-size list.
    """
    if column.is_binary:
        return pa.binary() if sparse else pa.binary(column.row_bytes)
    kind = pa.string() if column.is_string else pa.from_numpy_dtype(column.dtype)
    for axis in reversed(range(len(column.shape))):
        kind = pa.list_(kind) if sparse and axis == 0 else pa.list_(kind, column.shape[axis])
    return kind


def to_arrow(block: Block, column: Column, *, sparse: bool = False) -> pa.Array:
    """The array may share the block's memory."""
    kind = arrow_type(column, sparse=sparse)
    if column.name not in block.values:
        return pa.nulls(block.rows, kind)
    values, present = np.ascontiguousarray(block[column.name]), block.present.get(column.name)
    if sparse and (column.shape or column.is_binary):
        return _variable_size(kind, values, column, block.mask(column.name))
    if column.is_binary:
        dense = pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
    else:
        dense = _nested(values, column.shape)
    return dense if present is None else spread(dense, present)


def spread(values: pa.Array, present: Array) -> pa.Array:
    """Put the values at the rows that are present, and nulls between them."""
    return values.take(pa.array(np.cumsum(present) - 1, mask=~present))


def _variable_size(kind: pa.DataType, values: Array, column: Column, present: Array) -> pa.Array:
    width = column.row_bytes if column.is_binary else column.shape[0]
    offsets = np.zeros(len(present) + 1, np.int32)
    np.cumsum(present * width, out=offsets[1:])
    buffers = [pa.py_buffer(np.packbits(present, bitorder="little")), pa.py_buffer(offsets)]
    if column.is_binary:
        return pa.Array.from_buffers(kind, len(present), [*buffers, pa.py_buffer(values)])
    return pa.Array.from_buffers(
        kind, len(present), buffers, children=[_nested(values, column.shape[1:])]
    )


def _nested(values: Array, shape: tuple[int, ...]) -> pa.Array:
    flat = values.reshape(-1)
    array = pa.array(flat.tolist(), pa.string()) if flat.dtype.kind == "T" else pa.array(flat)
    for size in reversed(shape):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def from_arrow(array: pa.Array, column: Column) -> tuple[Array, Array | None]:
    """The values that are present, and a mask if some are not.

    Raises `MalformedError` if the array does not fit the column.
    """
    if array.type not in (arrow_type(column), arrow_type(column, sparse=True)):
        raise MalformedError(f"column {column.name!r} is {array.type}, not {column}")
    present = None
    if array.null_count:
        present = array.is_valid().to_numpy(zero_copy_only=False)
        array = array.drop_null()
    rows = len(array)
    if rows == 0:
        return column.empty(0), present

    if column.is_binary:
        array = array.cast(pa.binary(column.row_bytes))
        start = array.offset * column.row_bytes
        values = np.frombuffer(array.buffers()[1], column.dtype, rows * column.size, start)
    else:
        array = array.cast(arrow_type(column))
        for _ in column.shape:
            array = array.flatten()
        if array.null_count:
            raise MalformedError(f"column {column.name!r} has nulls inside its arrays")
        values = array.to_numpy(zero_copy_only=False)
    return (values.astype(STRING) if column.is_string else values).reshape(
        rows, *column.shape
    ), present
