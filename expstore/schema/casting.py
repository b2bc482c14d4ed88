"""Which values a column accepts. Every conversion in expstore is decided here."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from expstore.errors import SchemaError
from expstore.schema.arrays import CELLS, Array, DType, is_numeric, is_torch
from expstore.schema.columns import FLAGS, Column, coder_of
from expstore.schema.kinds.kind import STRING
from expstore.schema.kinds.table import ACCEPTED, DTYPES, dtype_name, kind_of

NUMERIC_DTYPES = dict.fromkeys(filter(is_numeric, DTYPES.values()))  # This is an ordered set.
# For each `dtype.kind`, these are the kinds that its numbers may be rounded to.
_ROUNDS_TO = {"b": "biuf", "i": "iuf", "u": "iuf", "f": "f"}


class Value(NamedTuple):
    """An input as an array, which may still share memory with the caller's."""

    array: Array
    # Python numbers have no dtype of their own, so they take the column's.
    is_python: bool


def as_value(name: str, given: Any) -> Value:
    """What was given for the column of this name. Raises `SchemaError` if no column can hold it."""
    if type(given) is np.ndarray and given.dtype in NUMERIC_DTYPES:
        return Value(given, False)
    if isinstance(given, np.ma.MaskedArray):
        raise SchemaError(f"column {name!r} is a masked array; call .filled(value) on it first")
    try:
        array, is_python = _to_array(given)
        if array.dtype.kind in "TU":
            array = array.astype(STRING, copy=False)
        elif array.dtype.kind == "V" and array.dtype.name == "bfloat16":
            # Parquet has no such type, and a float32 holds each of its values exactly.
            array = array.astype(np.float32)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise SchemaError(f"column {name!r} is not a regular array: {error}") from error
    dtype = DTYPES.get(dtype_name(array.dtype))
    if dtype is None or dtype == CELLS:
        raise SchemaError(
            f"column {name!r}: expected {ACCEPTED}, received {array.dtype}; "
            "convert it with .astype(...), or give a dict of arrays for nested data"
        )
    return Value(array.astype(dtype, copy=False), is_python)


def _to_array(given: Any) -> tuple[Array, bool]:
    """The array, and whether it was made from Python's own scalars."""
    first = given
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if type(first) not in (bool, int, float) and not isinstance(first, str):
        array = np.asarray(_without_tensors(given) if is_torch(first) else given)
        is_list_of_text = isinstance(given, list) and array.dtype.kind == "U"
        if is_list_of_text and np.asarray(first).dtype.kind != "U":
            raise TypeError("it mixes strings and numbers")
        return array, False

    # Left to itself NumPy turns [1, "a"] into text and [1, 2**63] into floats.
    objects = np.array(given, dtype=object)
    types = set(map(type, objects.flat))
    if any(issubclass(kind, str) for kind in types):
        if not all(issubclass(kind, str) for kind in types):
            raise TypeError("it mixes strings with other values")
        return objects.astype(STRING), True
    if int in types and types <= {bool, int}:
        return objects.astype(np.uint64 if objects.max() >= 2**63 else np.int64), True
    return np.asarray(given), types <= {bool, int, float}


def _without_tensors(given: Any) -> Any:
    """A PyTorch tensor as a NumPy array, wherever it is held, and the same for lists of them."""
    if isinstance(given, list | tuple):
        return list(map(_without_tensors, given))
    if not is_torch(given):
        return given
    tensor = given.detach().cpu()
    return np.asarray(tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor)


def check(
    column: Column, value: Value, *, rounding: bool = False, leading: int = 1, declaration: str = ""
) -> None:
    """Raise `SchemaError` unless `value.array.astype(column.dtype)` is a cast we allow.

    The first `leading` axes count rows. `rounding` permits a narrower dtype, but never a number
    outside its range, which would wrap around or turn infinite. An error suggests the `declaration`
    that would permit it, which by default is the column's dtype.
    """
    array = value.array
    target = column.dtype
    shape = array.shape[leading:]
    if column.codec:
        # A library that is missing must show now, and not when the background comes to encode.
        coder_of(column).require()
    if not is_numeric(array.dtype) and array.size:
        rows = array.reshape(-1, *shape)
        if fault := kind_of(rows).fault_of(rows):
            raise SchemaError(f"column {column.name!r} {fault}")
    if shape == column.shape and (array.dtype is target or is_lossless(array.dtype, target)):
        return
    if shape == column.shape and column.name in FLAGS and _are_zeros_and_ones(array):
        return

    hint = " with values other than 0 and 1" if column.name in FLAGS and not shape else ""
    if shape == column.shape and target.kind in _ROUNDS_TO.get(array.dtype.kind, ""):
        is_integer_reward = column.name == "reward" and target == np.float64
        if not (rounding or value.is_python or is_integer_reward):
            dtypes = {column.name: declaration or target.name}
            hint = f"; pass dtypes={dtypes} to permit rounding"
        elif _is_in_range(array, target):
            return
        else:
            hint = f" with numbers outside the range of {target}"
    received = dtype_name(array.dtype) + (str(list(shape)) if shape else "")
    raise SchemaError(f"column {column.name!r}: expected {column}, received {received}{hint}")


def convert(column: Column, given: Any, *, rounding: bool = False, leading: int = 1) -> Array:
    """`given` in the column's dtype, if `check` allows. It may share the caller's memory."""
    value = as_value(column.name, given)
    check(column, value, rounding=rounding, leading=leading)
    return value.array.astype(column.dtype, copy=False)


def row_value(column: Column, value: Any) -> Array:
    """A user's value to fill a column with, checked. It is a scalar, or one whole row."""
    is_scalar = getattr(value, "ndim", 0) == 0 and not isinstance(value, list | tuple)
    return convert(replace(column, shape=()) if is_scalar else column, value, leading=0)


def is_lossless(source: DType, target: DType) -> bool:
    """Whether every value of the source dtype has an exact equal in the target dtype."""
    if source == target:
        return True
    if not (is_numeric(source) and is_numeric(target)):
        return False
    # NumPy calls int64 to float64 safe, but it rounds above 2**53.
    rounds = source.kind in "iu" and source.itemsize == 8 and target.kind == "f"
    return np.can_cast(source, target) and not rounds


def _are_zeros_and_ones(array: Array) -> bool:
    return is_numeric(array.dtype) and np.count_nonzero(array) == np.count_nonzero(array == 1)


def _is_in_range(array: Array, target: DType) -> bool:
    finite = np.isfinite(array) if array.dtype.kind == "f" else True
    ends = array.min(initial=0, where=finite), array.max(initial=0, where=finite)
    if target.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(np.array(ends).astype(target)).all())
    return bool(np.iinfo(target).min <= int(ends[0]) and int(ends[1]) <= np.iinfo(target).max)
