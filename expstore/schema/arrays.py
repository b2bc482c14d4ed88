"""The types of NumPy arrays, and what can be asked of an array of any kind."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]


def is_numeric(dtype: DType) -> bool:
    """Whether these are bools, integers or floats, which convert to each other and have means."""
    return dtype.kind in "biuf"


def has_fixed_size(dtype: DType) -> bool:
    """Whether an array's own bytes are its values, so that they can be copied and compared."""
    return not dtype.hasobject


def content_bytes(values: Array) -> bytes | memoryview:
    """Bytes to hash. Two arrays of one dtype and shape give the same only if their values agree."""
    if has_fixed_size(values.dtype):
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    return repr(values.tolist()).encode()


def portable(values: Array) -> Array:
    """The array as other libraries take it, with values of no fixed size as Python objects."""
    return values if has_fixed_size(values.dtype) else values.astype(object)
