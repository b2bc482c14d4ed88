"""NumPy's arrays and PyTorch's tensors, as views of bytes that may still be in the file."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from expstore.convert.containers.inert.unpickler import LARGE_BYTES, Allowance, Extent
from expstore.convert.containers.lazy import LazyArray
from expstore.schema.arrays import Array, DType

# NumPy has no bfloat16. Its bits are the upper half of a float32's, so widening it is exact.
BFLOAT16 = np.dtype([("bits", "<u2")])
_PLAIN_DTYPE = re.compile(r"[<>|=]?([biuf][1248]|[SU][0-9]+|O[48]?)")
_TORCH_DTYPES: dict[tuple[str, ...], DType] = {
    ("DoubleStorage", "float64"): np.dtype("<f8"),
    ("FloatStorage", "float32"): np.dtype("<f4"),
    ("HalfStorage", "float16"): np.dtype("<f2"),
    ("BFloat16Storage", "bfloat16"): BFLOAT16,
    ("LongStorage", "int64"): np.dtype("<i8"),
    ("IntStorage", "int32"): np.dtype("<i4"),
    ("ShortStorage", "int16"): np.dtype("<i2"),
    ("CharStorage", "int8"): np.dtype("i1"),
    ("ByteStorage", "UntypedStorage", "uint8"): np.dtype("u1"),
    ("BoolStorage", "bool"): np.dtype("?"),
    ("uint16",): np.dtype("<u2"),
    ("uint32",): np.dtype("<u4"),
    ("uint64",): np.dtype("<u8"),
}


def plain_dtype(code: str | bytes) -> DType:
    """The dtype for a code such as "<f4". Raises `ValueError` unless it is a simple one."""
    text = code.decode() if isinstance(code, bytes) else code
    if not _PLAIN_DTYPE.fullmatch(text):
        raise ValueError(f"it holds an array of type {text!r}, which is not numbers or text")
    return np.dtype(text)


def torch_dtype(name: str) -> DType:
    """The dtype for the name of one of PyTorch's storages or dtypes."""
    for names, dtype in _TORCH_DTYPES.items():
        if name.rpartition(".")[2] in names:
            return dtype
    raise ValueError(f"it holds a tensor of {name}, which no column can hold")


def counts(values: Any) -> tuple[int, ...]:
    """A shape or strides from a pickle. Raises `ValueError` if they cannot be."""
    is_short = isinstance(values, tuple | list) and len(values) <= 32
    if not (is_short and all(type(value) is int and 0 <= value < 2**62 for value in values)):
        raise ValueError("its pickle is damaged: an array has an impossible shape")
    return tuple(values)


def dense_strides(shape: Sequence[int], *, is_fortran: bool) -> tuple[int, ...]:
    """The strides, in elements, of an array with no gaps."""
    axes = range(len(shape))
    return tuple(math.prod(shape[:axis] if is_fortran else shape[axis + 1 :]) for axis in axes)


def view(
    data: bytes | Extent,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    allowance: Allowance,
) -> Array | LazyArray:
    """The array at these strides and this offset, in elements. A large one is read lazily."""
    width = dtype.itemsize
    size = data.size if isinstance(data, Extent) else len(data)
    if len(shape) != len(strides) or not width or (offset + _span(shape, strides)) * width > size:
        raise ValueError("its pickle is damaged: an array's data does not match its shape")
    # With strides of 0, a few bytes may stand for any number.
    allowance.limit.check(math.prod(shape) * width, size)

    def read(shape: tuple[int, ...], first: int) -> Array:
        start = first * width
        length = _span(shape, strides) * width
        allowance.limit.check(max(length, math.prod(shape) * width))
        if isinstance(data, Extent):
            piece: Any = data.read(start, length)
        else:
            piece = memoryview(data)[start : start + length]
        array = np.ndarray(shape, dtype, piece, strides=[stride * width for stride in strides])
        if dtype == BFLOAT16:
            return np.asarray(array["bits"].astype(np.uint32) << 16).view(np.float32)
        # Any byte but 0 is true, whereas NumPy expects only 1.
        return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array

    if not shape or max(math.prod(shape), _span(shape, strides)) * width < LARGE_BYTES:
        if isinstance(data, Extent):
            allowance.take(max(math.prod(shape), _span(shape, strides)) * width)
        return read(shape, offset)

    # In a transposed array each row is spread over all the bytes, so those are read only once.
    is_spread = 2 * _span(shape[1:], strides[1:]) > _span(shape, strides) and shape[0] > 2

    @cache
    def whole() -> Array:
        allowance.take(_span(shape, strides) * width)
        return read(shape, offset)

    def rows(start: int, stop: int) -> Array:
        if is_spread and stop - start < shape[0]:
            return whole()[start:stop]
        return read((stop - start, *shape[1:]), offset + start * strides[0])

    return LazyArray(shape, np.dtype(np.float32) if dtype == BFLOAT16 else dtype, rows)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between an array's first and last, with both."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
