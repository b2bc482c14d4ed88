"""Arrays that may be larger than memory."""

import math
import tempfile

import numpy as np

from expstore.errors import StorageError
from expstore.replay.memory.mapped import allocate
from expstore.schema.arrays import Array, DType, has_fixed_size

_IN_MEMORY_BYTES = 32 * 2**20


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Like `np.zeros`, but a large array is mapped from a temporary file that goes with it."""
    size = math.prod(shape) * dtype.itemsize
    if not has_fixed_size(dtype) or size <= _IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    try:
        with tempfile.TemporaryFile() as file:
            allocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
    except OSError as error:
        raise StorageError(
            f"cannot make a temporary file of {size:,} bytes: {error.strerror}; "
            "set TMPDIR to a disk with room, or select fewer steps or columns"
        ) from error
