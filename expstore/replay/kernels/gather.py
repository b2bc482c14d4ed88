"""Copying chosen rows into the columns of a batch."""

import numpy as np

from expstore.replay.kernels.links import FIRST_FINAL, NO_SUCCESSOR, final_at, geometry, row_at
from expstore.replay.kernels.primitives import (
    address_of,
    copy,
    helper,
    kernel,
    load32,
    load64,
    prefetch_span,
)
from expstore.schema.arrays import Array

# Where an output's bytes come from: the row, the last row of its n steps, that one's successor,
# or three integers that `gather` works out, at these offsets.
FROM_ROW, FROM_LAST, FROM_NEXT, FROM_FACTS = range(4)
INDEX, HAS_NEXT, IS_PADDING = 0, 8, 16
PADDING = -1

# Enough rows to keep memory busy while we wait for the first, and few enough to stay in cache.
_TILE = 32
_PREFETCHED_BYTES = 512


@kernel
def gather(
    header: Array, fields: Array, out: Array, rows: Array, lasts: Array, zeros: Array
) -> None:
    """Fill the outputs from the rows with these indices, or from `zeros` for `PADDING`.

    A field is (source, offset in the source, size, offset of its output from `out`).
    """
    ring = geometry(header)
    row_bytes = min(ring.stride, _PREFETCHED_BYTES)
    obs_bytes = min(ring.final_stride, _PREFETCHED_BYTES)
    sources, facts = np.empty((4, _TILE), np.int64), np.empty((_TILE, 3), np.int64)
    for n in range(_TILE):
        sources[FROM_FACTS, n] = address_of(facts) + n * 24
    per_field = _TILE // max(len(fields), 1) + 1

    fetched = min(_TILE, len(rows))
    for n in range(fetched):
        prefetch_span(row_at(ring, rows[n]), row_bytes)

    for done in range(0, len(rows), _TILE):
        tile_rows, tile_lasts = rows[done : done + _TILE], lasts[done : done + _TILE]
        for n in range(len(tile_rows)):
            index, last_index = tile_rows[n], tile_lasts[n]
            facts[n, 0], facts[n, 1], facts[n, 2] = max(index, 0), 0, index == PADDING
            if index == PADDING:
                row = last = following = address_of(zeros)
            else:
                row, last = row_at(ring, index), row_at(ring, last_index)
                link = load32(last)
                if link <= FIRST_FINAL:
                    following = final_at(ring, link)
                else:
                    following = row_at(ring, last_index + max(link, 0))
                prefetch_span(following, obs_bytes)
                facts[n, 1] = link != NO_SUCCESSOR
            sources[FROM_ROW, n], sources[FROM_LAST, n] = row, last
            sources[FROM_NEXT, n] = following

        horizon = min(done + 3 * _TILE, len(rows))
        for field in range(len(fields)):
            # The next two tiles are fetched a little at a time, so that copying hides the wait.
            for index in rows[fetched : min(fetched + per_field, horizon)]:
                prefetch_span(row_at(ring, index), row_bytes)
                fetched += 1
            source, offset, size = fields[field, 0], fields[field, 1], fields[field, 2]
            target = address_of(out) + fields[field, 3] + done * size
            table = address_of(sources) + source * _TILE * 8
            _move_all(target, table, offset, size, len(tile_rows))


@helper
def _move_all(target: int, sources: int, offset: int, size: int, count: int) -> None:
    """Pack `size` bytes from `offset` past each address in a table.

    As `move` would, but choosing the way only once.
    """
    if size == 8:
        _move_ends(target, sources, offset, 8, count, 8)
    elif size == 1:
        _move_ends(target, sources, offset, 1, count, 1)
    elif size == 4:
        _move_ends(target, sources, offset, 4, count, 4)
    elif 8 < size < 16:
        _move_ends(target, sources, offset, size, count, 8)
    elif 16 <= size <= 32:
        _move_ends(target, sources, offset, size, count, 16)
    elif 32 < size <= 64:
        _move_ends(target, sources, offset, size, count, 32)
    elif 64 < size <= 96:
        _move_ends(target, sources, offset, size, count, 48)
    else:
        for n in range(count):
            copy(target + n * size, load64(sources + 8 * n) + offset, size)


@helper
def _move_ends(target: int, sources: int, offset: int, size: int, count: int, end: int) -> None:
    for n in range(count):
        source, place = load64(sources + 8 * n) + offset, target + n * size
        copy(place, source, end)
        if size > end:
            copy(place + size - end, source + size - end, end)
