"""Arrays that may be larger than memory."""

import math
import tempfile

import numpy as np

from expstore.schema.columns import Array, DType

_IN_MEMORY_BYTES = 32 * 2**20


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """A large one is mapped from a temporary file, which goes when the array does."""
    if dtype.kind == "T" or math.prod(shape) * dtype.itemsize <= _IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
