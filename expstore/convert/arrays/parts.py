"""The parts that a file's arrays fall into, and views of arrays that read nothing until sliced."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from expstore.convert.containers.chunks import CHUNK_BYTES
from expstore.convert.ingest.fitting import squeezed
from expstore.convert.names import ALL_FLAGS, ENDS, OVER
from expstore.schema.arrays import Array
from expstore.schema.nesting import root_of

# Each value has a `shape` and a `dtype`, and gives slices of its rows. Shape () is a scalar.
Arrays = Mapping[str, Any]


@dataclass
class Part:
    """Arrays of steps under our names, that no episode runs into or out of.

    Attributes:
        arrays: Those of observations may have one row more than the others.
        mark: The mark for its last row, if it has one.
        scalars: Values of the part as a whole, which become its flags or its tags.
        sign: Words for the summary that say what showed where its episodes end.
    """

    arrays: dict[str, Any]
    mark: str | None = None
    scalars: dict[str, Any] = field(default_factory=dict)
    sign: str | None = None


class Structure(NamedTuple):
    """A file's parts, how many there are, and words that say what showed them."""

    parts: Iterable[Part]
    total: int = 1
    sign: str | None = None


class Rows:
    """Some neighbouring rows of an array."""

    def __init__(self, array: Any, start: int, stop: int) -> None:
        self._array = array
        self._rows = range(start, stop)
        self.shape = (stop - start, *array.shape[1:])
        self.dtype = array.dtype

    def __getitem__(self, rows: slice) -> Any:
        wanted = self._rows[rows]
        return self._array[wanted.start : wanted.stop]


class Merged:
    """An array of shape (steps, lanes, ...) as one of (steps * lanes, ...)."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._lanes = array.shape[1]
        self.shape = (array.shape[0] * self._lanes, *array.shape[2:])
        self.dtype = array.dtype

    def __getitem__(self, rows: slice) -> Any:
        wanted = range(self.shape[0])[rows]
        first, skipped = divmod(wanted.start, self._lanes)
        steps = np.asarray(self._array[first : -(-wanted.stop // self._lanes)])
        return steps.reshape(-1, *self.shape[1:])[skipped : skipped + len(wanted)]


def step_count(arrays: Arrays) -> int:
    """The rows of the actions and the rewards, or if there are none, of the observations."""
    for roots in (("action", "reward"), ALL_FLAGS, ("obs",)):
        shapes = {name: array.shape for name, array in arrays.items() if root_of(name) in roots}
        if len({shape[0] for shape in shapes.values()}) > 1:
            raise ValueError(f"its arrays differ in length: {shapes}")
        if shapes:
            return int(next(iter(shapes.values()))[0])
    return 0


def whole(array: Any) -> Array:
    """All rows of a small array, such as one of flags."""
    starts = range(0, max(array.shape[0], 1), CHUNK_BYTES // 8)
    return squeezed(np.concatenate([array[start : start + starts.step] for start in starts]))


def flags_in(arrays: Arrays, rows: int) -> Array:
    """Whether each step has any flag."""
    has_flag = np.zeros(rows, bool)
    for name in arrays.keys() & ALL_FLAGS:
        if arrays[name].shape in ((rows,), (rows, 1)):
            has_flag |= whole(arrays[name]) == 1
    return has_flag


def mark_for(arrays: Arrays, rows: int) -> str:
    """`OVER` for one episode, or `ENDS` for a stretch in which some end and others go on."""
    flags = flags_in(arrays, rows)
    return ENDS if (flags[:-1] & ~flags[1:]).any() else OVER
