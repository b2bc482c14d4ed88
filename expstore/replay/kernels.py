"""The compiled paths into and out of a ring.

They move bytes by a table of fields, so one compilation serves every schema and is cached on
disk. They release the GIL, and use no thread pool, which would not survive a fork. Nothing here
checks bounds: callers hold the ring's lock and pass addresses that they own.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from expstore.replay.layout import FIRST_FINAL, NO_SUCCESSOR
from expstore.replay.machine import copy, load, prefetch
from expstore.schema.columns import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Where an output's bytes come from: the step's row, its successor's, or what `gather` works out.
FROM_ROW, FROM_NEXT, FROM_INDEX, FROM_HAS_NEXT = range(4)
# Enough rows to keep memory busy while we wait for the first, and few enough to stay in cache.
_TILE = 64
_PREFETCHED_BYTES = 512


def _kernel(function: _Function) -> _Function:
    return cast(_Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


@_kernel
def scatter(rows: int, stride: int, capacity: int, slot: int, count: int, fields: Array) -> None:
    """Write `count` rows from `slot` on. A field is (address of its values, size, row offset)."""
    for number in range(count):
        row = rows + slot * stride
        for field in range(len(fields)):
            size = fields[field, 1]
            _move(row + fields[field, 2], fields[field, 0] + number * size, size)
        slot = slot + 1 if slot + 1 < capacity else 0


@_kernel
def gather(
    ring: Array, fields: Array, out: Array, count: int, first: int, random: Array, needs_next: bool
) -> None:
    """Fill `count` rows of the outputs: from row `first` on, or at random if `first` is negative.

    `ring` is (rows, stride, finals, final stride, capacity, start, length). A field is
    (source, row offset, size, offset of its output from `out`). With `needs_next`, rows that
    have no successor are drawn again; the caller makes sure that there are others.
    """
    rows, stride, finals, final_stride = ring[0], ring[1], ring[2], ring[3]
    capacity, start, length = ring[4], ring[5], ring[6]
    start_slot = start % capacity
    # For each source, the address of each row of the tile; then the values of the last two.
    table = np.empty((6, _TILE), np.int64)
    for row in range(_TILE):
        table[FROM_INDEX, row] = table.ctypes.data + (4 * _TILE + row) * 8
        table[FROM_HAS_NEXT, row] = table.ctypes.data + (5 * _TILE + row) * 8

    for done in range(0, count, _TILE):
        tile = min(_TILE, count - done)
        for row in range(tile):
            age = first - start + done + row if first >= 0 else _below(random, length)
            table[4, row] = age
            _prefetch_row(rows + _wrap(start_slot + age, capacity) * stride, stride)

        for row in range(tile):
            age = table[4, row]
            slot = _wrap(start_slot + age, capacity)
            link = load(rows + slot * stride)
            while needs_next and link == NO_SUCCESSOR:
                age = _below(random, length)
                slot = _wrap(start_slot + age, capacity)
                link = load(rows + slot * stride)
            if link <= FIRST_FINAL:
                following = finals + (FIRST_FINAL - link) * final_stride
            else:
                following = rows + _wrap(slot + max(link, 0), capacity) * stride
            _prefetch_row(following, final_stride)
            table[FROM_ROW, row], table[FROM_NEXT, row] = rows + slot * stride, following
            table[4, row], table[5, row] = start + age, link != NO_SUCCESSOR

        for field in range(len(fields)):
            source, offset, size = fields[field, 0], fields[field, 1], fields[field, 2]
            target = np.int64(out.ctypes.data) + fields[field, 3] + done * size
            for row in range(tile):
                _move(target + row * size, table[source, row] + offset, size)


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _move(target: int, source: int, size: int) -> None:
    """Copies of a constant size compile to a few instructions, where others call `memcpy`.

    A size between two constants is covered from both ends, with an overlap.
    """
    if size == 8:
        copy(target, source, 8)
    elif size == 1:
        copy(target, source, 1)
    elif size == 4:
        copy(target, source, 4)
    elif 16 <= size <= 32:
        copy(target, source, 16)
        copy(target + size - 16, source + size - 16, 16)
    else:
        copy(target, source, size)


@_kernel
def _prefetch_row(address: int, size: int) -> None:
    for line in range(address & -64, address + min(size, _PREFETCHED_BYTES), 64):
        prefetch(line)


@_kernel
def _wrap(slot: int, capacity: int) -> int:
    return slot - capacity if slot >= capacity else slot


@_kernel
def _below(random: Array, bound: int) -> int:
    """A uniform integer below `bound`, from the SplitMix64 generator whose state is `random[0]`."""
    random[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = random[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return int((bits >> np.uint64(11)) * 2.0**-53 * bound)
