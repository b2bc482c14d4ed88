"""Copying chosen rows into the columns of a batch."""

import numpy as np

from expstore.replay.kernels.links import FIRST_FINAL, NO_SUCCESSOR, RING, final_at, row_at
from expstore.replay.kernels.machine import address_of, kernel, load32, move, prefetch_span
from expstore.schema.columns import Array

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
    ring = header.view(RING)[0]
    row_bytes = min(ring.stride, _PREFETCHED_BYTES)
    obs_bytes = min(ring.final_stride, _PREFETCHED_BYTES)
    sources, facts = np.empty((4, _TILE), np.int64), np.empty((_TILE, 3), np.int64)

    fetched = min(_TILE, len(rows))
    for n in range(fetched):
        prefetch_span(row_at(ring, rows[n]), row_bytes)

    for done in range(0, len(rows), _TILE):
        tile = min(_TILE, len(rows) - done)
        for n in range(tile):
            index, last_index = rows[done + n], lasts[done + n]
            sources[FROM_FACTS, n] = address_of(facts) + n * 24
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

        for field in range(len(fields)):
            # The next tile is fetched a little at a time, so that copying hides the wait.
            while fetched < min(done + _TILE + _TILE * (field + 1) // len(fields), len(rows)):
                prefetch_span(row_at(ring, rows[fetched]), row_bytes)
                fetched += 1
            source, offset, size = fields[field, 0], fields[field, 1], fields[field, 2]
            target = address_of(out) + fields[field, 3] + done * size
            for n in range(tile):
                move(target + n * size, sources[source, n] + offset, size)
