"""Recognising rows that RLlib wrote a second time."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from expstore.schema.arrays import CELLS, Array, cell_bytes, has_fixed_size

_REMEMBERED_ROWS = 2**18


def row_hashes(arrays: Iterable[Array], rows: int) -> Array:
    """A 64-bit hash for each row of these columns."""
    total = np.zeros(rows, np.uint64)
    for array in arrays:
        if array.dtype == CELLS:
            array = np.array([hash(cell_bytes(cell)) for cell in array])
        elif not has_fixed_size(array.dtype):
            array = np.array([hash(tuple(row)) for row in array.reshape(rows, -1).tolist()])
        flat = np.ascontiguousarray(array).reshape(rows, -1)
        for words in _as_words(flat.view(np.uint8)):
            factors = _factors(words.shape[1] + 1)
            total = total * factors[-1] + np.einsum("ij,j->i", words, factors[:-1])
    return total


def _as_words(data: Array) -> list[Array]:
    """The bytes as words, each in some word's low half, since a product loses the high half."""
    width = data.shape[1]
    if width % 8 or width < 1024:
        return [data.view(f"u{np.gcd(width, 4)}")]
    return [data.view("<u8"), data[:, 4:-4].view("<u8"), data[:, -4:].view("<u4")]


@cache
def _factors(count: int) -> Array:
    return np.random.default_rng(count).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


@dataclass
class _History:
    # These are the rows of a trajectory's latest episode.
    hashes: list[int] = field(default_factory=list)
    # A repetition that is under way has got to this row.
    position: int | None = None


class Repeats:
    """Remembers the hashes of the rows of the most recent trajectories."""

    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = {}
        self._rows = 0

    def count(self, key: Hashable, hashes: list[int], *, continues: bool, anywhere: bool) -> int:
        """How many of these rows, from the first on, the trajectory has had already.

        A repetition starts only where the rows do not continue it: at its first row, or else
        `anywhere` if the hashes include the step's number.
        """
        history = self._histories.get(key)
        if history is None or (continues and history.position is None):
            return 0
        starts = [0] if history.position is None else [history.position, 0]
        if anywhere and hashes[0] in history.hashes:
            starts = [history.hashes.index(hashes[0])]
        history.position = None
        for start in starts:
            known = history.hashes[start : start + len(hashes)]
            if known and known == hashes[: len(known)]:
                if start + len(known) < len(history.hashes):
                    history.position = start + len(known)
                return len(known)
        return 0

    def add(self, key: Hashable, hashes: list[int], *, is_new: bool) -> None:
        """Remember more rows, and with `is_new` forget the trajectory's episode before them."""
        history = self._histories.pop(key, None)
        if history is None or is_new:
            self._rows -= len(history.hashes) if history else 0
            history = _History()
        history.hashes += hashes
        self._histories[key] = history
        self._rows += len(hashes)
        while self._rows > _REMEMBERED_ROWS:
            self._rows -= len(self._histories.pop(next(iter(self._histories))).hashes)
