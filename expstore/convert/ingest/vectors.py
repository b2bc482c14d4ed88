"""Joining columns such as `obs_0` and `obs_1` into one vector."""

from typing import Any

import numpy as np
import pyarrow as pa

from expstore.convert import names


def with_vectors(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns, with those numbers that are the elements of a vector replaced by it."""
    columns = dict(columns)
    for base, members in names.vectors(columns).items():
        elements = {name: _as_numbers(name, columns[name]) for name in members}
        if all(element is not None for element in elements.values()):
            for name in members:
                del columns[name]
            vector = _joined(elements)
            if vector.null_count < len(vector):
                columns[base] = vector
    return columns


def _as_numbers(name: str, cells: Any) -> pa.Array | None:
    """The cells as an array, or None if they are not all numbers or bools."""
    if isinstance(cells, list):
        types = set(map(type, cells)) - {type(None)}
        if not types <= {bool, int, float}:
            return None
        if len(types) > 1:
            cells = [int(cell) if type(cell) is bool else cell for cell in cells]
        try:
            return pa.array(cells)
        except (OverflowError, pa.ArrowInvalid) as error:
            raise _too_large(name) from error
    array = cells if isinstance(cells, pa.Array) else pa.array(cells)
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    return array if any(check(array.type) for check in checks) else None


def _joined(elements: dict[str, pa.Array]) -> pa.Array:
    """A vector for each row, which is null if all its elements are."""
    arrays = list(elements.values())
    rows = len(arrays[0])
    is_empty = np.ones(rows, bool)
    for array in arrays:
        is_empty &= array.is_null().to_numpy(zero_copy_only=False)
        if not is_empty.any():
            break
    types = {array.type for array in arrays}
    has_holes = sum(array.null_count for array in arrays) > is_empty.sum() * len(arrays)
    if has_holes or len(types) > 1:
        is_float = has_holes or any(map(pa.types.is_floating, types))
        arrays = [_cast(name, array, is_float) for name, array in elements.items()]
    by_row = np.arange(rows * len(arrays)).reshape(len(arrays), rows).T.ravel()
    flat = pa.concat_arrays(arrays).take(by_row)
    if has_holes:
        # An empty cell is how spreadsheets and pandas save NaN.
        flat = flat.fill_null(float("nan"))
    return pa.FixedSizeListArray.from_arrays(flat, len(arrays), mask=pa.array(is_empty))


def _cast(name: str, array: pa.Array, is_float: bool) -> pa.Array:
    dtype = pa.float64() if is_float else pa.int64()
    try:
        return array if array.type == dtype else array.cast(dtype)
    except pa.ArrowInvalid as error:
        raise _too_large(name) from error


def _too_large(name: str) -> ValueError:
    return ValueError(
        f"column {name!r} has integers that its vector would round; give it another name with --map"
    )
