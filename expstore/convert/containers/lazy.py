"""Arrays whose rows are read only when a slice of them is taken."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from expstore.schema.arrays import Array, DType


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array of at least one axis. `read` gives the rows from a start to a stop."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[int, int], Array]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, step = rows.indices(len(self))
        return self.read(start, max(start, stop))[::step]
