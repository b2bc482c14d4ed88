"""The types of NumPy arrays, and what can be asked of an array of any kind."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

# A column whose rows differ in size is a flat array of this dtype. Each row is a *cell*: an array,
# bytes, or a `Packet`.
CELLS: DType = np.dtype(object)
# In a column's shape, this stands for an axis whose length varies.
VARIABLE = -1
_NBYTES = attrgetter("nbytes")


def is_numeric(dtype: DType) -> bool:
    """Whether these are bools, integers or floats, which convert to each other and have means."""
    return dtype.kind in "biuf"


def is_torch(value: object) -> bool:
    """Whether this is a PyTorch tensor. Asking does not import PyTorch."""
    return hasattr(value, "detach") and hasattr(value, "cpu")


def has_fixed_size(dtype: DType) -> bool:
    """Whether an array's own bytes are its values, so that they can be copied and compared."""
    return not dtype.hasobject


def content_bytes(values: Array) -> bytes | memoryview:
    """Bytes to hash. Two arrays of one dtype and shape give the same only if their values agree."""
    if has_fixed_size(values.dtype):
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    if values.dtype == CELLS:
        contents = list(map(cell_bytes, values.flat))
        return b"".join(len(content).to_bytes(8, "little") + content for content in contents)
    return repr(values.tolist()).encode()


def portable(values: Array) -> Array:
    """The array as other libraries take it, with values of no fixed size as Python objects."""
    return values if has_fixed_size(values.dtype) else values.astype(object)


def as_cells(cells: Sequence[Any] | Array) -> Array:
    """A flat array of these objects, or of views of this array's rows."""
    return np.fromiter(cells, CELLS, len(cells))


def cell_bytes(cell: Any) -> bytes:
    return cell.tobytes() if isinstance(cell, np.ndarray) else bytes(cell)


def cell_sizes(cells: Array) -> Array:
    """The bytes of each cell of one column."""
    are_bytes = len(cells) and isinstance(cells[0], bytes)
    return np.fromiter(map(len if are_bytes else _NBYTES, cells), np.int64, len(cells))


def is_same_cell(left: Any, right: Any) -> bool:
    """Whether two cells of one column have the same bits."""
    if left is right or type(left) is not type(right):
        return left is right
    return bool(left.tobytes() == right.tobytes() if type(left) is np.ndarray else left == right)


def copied(values: Array) -> Array:
    """A copy that keeps no other array alive, even through its cells. Those never change."""
    if values.dtype != CELLS:
        return values.copy()
    is_view = [getattr(cell, "base", None) is not None for cell in values]
    cells = values.copy()
    cells[is_view] = as_cells([cell.copy() for cell in values[is_view]])
    return cells
