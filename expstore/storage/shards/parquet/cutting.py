"""Cutting a block into row groups.

A row group is the least that a reader fetches and decodes, so small ones make small requests cheap.
But each cut takes room: an entry in the footer for every column, a fresh start for the compressor,
and a final observation for every episode that it crosses.
"""

import math
from itertools import pairwise

import numpy as np
import pyarrow as pa

from expstore.schema.arrays import Array, content_bytes
from expstore.schema.block import Block
from expstore.schema.cells.clips import cuts_from
from expstore.schema.kinds.kind import Kind
from expstore.schema.kinds.table import kind_of
from expstore.schema.limits import MAX_BLOCK_BYTES, MAX_UNCUT_BYTES
from expstore.schema.successors import slice_with_finals, whole_successors

_GROUP_BYTES = 3 * 2**19
# A group is larger than that if it must be, to be this many times what a cut takes.
_GROUP_TO_CUT = 100
_FOOTER_BYTES_A_COLUMN = 150
# A sample is as long as zstd looks back, which is further for pictures. It is at most this share.
_SAMPLE_BYTES = 2**19
_PACKED_SAMPLE_BYTES = 2**21
_MOST_SAMPLE_SHARE = 1 / 8


def row_groups(block: Block, columns: int) -> list[Block]:
    """The block in groups of about equal size, for a file with so many columns.

    A group holds the next observation of each of its rows, if the block does.
    """
    # Nulls take no room in a block, but do once they are decoded.
    count = math.ceil(block.rows / max(1, MAX_BLOCK_BYTES // 8 // (8 * columns)))
    if count == 1 and block.nbytes <= _GROUP_BYTES:
        return [block]
    following = whole_successors(block)
    # The other two columns take next to no room in the encoding that they get.
    samples = {
        n: _Sample(values) for n, values in block.values.items() if n not in ("episode", "t")
    }
    size = sum(sample.size_of_column for sample in samples.values())
    if size > _GROUP_BYTES:
        middle = block.rows // 2
        crossed = int(np.count_nonzero(following[:middle] >= middle))
        cut = _FOOTER_BYTES_A_COLUMN * columns
        cut += sum(sample.size_of_restart() for sample in samples.values())
        cut += crossed * sum(samples[name].size_of_row() for name in block.names_under("obs"))
        count = max(count, round(size / max(_GROUP_BYTES, _GROUP_TO_CUT * cut)))
    edges = _edges(block, count)
    return [slice_with_finals(block, following, start, stop) for start, stop in pairwise(edges)]


class _Sample:
    """Rows from the middle of a column, whose compressed sizes stand for those of the rest."""

    def __init__(self, values: Array) -> None:
        kind = kind_of(values)
        self._level = compression_level(kind)
        raw_size = values.nbytes
        if not kind.has_fixed_size:
            raw_size += int(kind.bytes_beside(values).sum())
        wanted = _PACKED_SAMPLE_BYTES if kind.is_packed else _SAMPLE_BYTES
        rows = math.ceil(len(values) * min(wanted / raw_size, _MOST_SAMPLE_SHARE))
        self._rows = values[(len(values) - rows) // 2 :][:rows]
        self._size = self._compressed_size(self._rows)
        self.size_of_column = self._size * len(values) // rows

    def size_of_row(self) -> int:
        """What a row takes if it has no others to match, as a final observation has none."""
        return self._compressed_size(self._rows[:1])

    def size_of_restart(self) -> int:
        """What the compressor loses if it must begin again in the middle."""
        halves = np.array_split(self._rows, 2)
        return max(0, sum(map(self._compressed_size, halves)) - self._size)

    def _compressed_size(self, rows: Array) -> int:
        return len(pa.Codec("zstd", self._level).compress(content_bytes(rows)))


def compression_level(kind: Kind) -> int:
    """Pixels shrink by matching earlier frames in their page, which takes a longer search."""
    return 3 if kind.is_packed and not kind.holds_cells else 1


def _edges(block: Block, count: int) -> list[int]:
    """Where groups start and stop. If an episode starts near an edge, the edge moves there.

    No edge lies inside a clip of video.
    """
    even = np.arange(1, count) * block.rows // count
    starts = np.flatnonzero(block["t"] == 0)
    if len(starts):
        reach = block.rows // count // 4
        nearby = starts[np.minimum(np.searchsorted(starts, even - reach), len(starts) - 1)]
        even = np.where(np.abs(nearby - even) <= reach, nearby, even)
    if block.nbytes > MAX_UNCUT_BYTES:
        # However well the rows compress, a reader refuses a group that decodes to too much.
        shares = block.bytes_before_rows() // MAX_UNCUT_BYTES
        even = np.append(even, np.flatnonzero(np.diff(shares)) + 1)
    return sorted({0, *cuts_from(block, even).tolist(), block.rows})
