"""Reading a dataset in an order that mixes its shards, in bounded memory.

An epoch lays the shards end to end in a random order. Each rank takes an equal stretch of those
rows, and cuts it into *lanes*, which are read side by side.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from expstore.dataset.reading.projection import Projection
from expstore.dataset.reading.selection import Selection
from expstore.dataset.reading.transitions import stored_columns, transitions_of_part
from expstore.schema.block import Block
from expstore.schema.columns import EPISODE, T
from expstore.schema.successors import without_implied_finals
from expstore.storage.folders.parallel import fetch_ahead

_MOST_LANES = 16
# Each lane holds a shard and one decoded block of it. Together they may take as much as the
# capacity's raw rows, within these bounds.
_LEAST_BYTES, _MOST_BYTES = 128 * 2**20, 2**30
_BLOCK_BYTES = 64 * 2**20
_PIECE_BYTES = 2 * 2**20


class _Part(NamedTuple):
    """Some of the selected rows of the shard with this position in the selection."""

    shard: int
    rows: range


class Stretch:
    """One rank's share of a selection."""

    def __init__(
        self, selection: Selection, projection: Projection, capacity: int, rank: int, ranks: int
    ) -> None:
        self.selection, self.projection = selection, projection
        self.stored = stored_columns(selection.schema, [EPISODE, T, *projection.columns])
        self._counts = np.array(
            list(fetch_ahead(selection.count, selection.shards, overlap=self.is_remote)), np.int64
        )
        selection.check_total(int(self._counts.sum()))
        self._rows = range(selection.rows * rank // ranks, selection.rows * (rank + 1) // ranks)

        row_bytes = sum(c.row_bytes for c in self.stored if c.path[0] != "final_obs")
        self.piece_rows = max(1, _PIECE_BYTES // row_bytes)
        held = (s.size + min(s.rows * row_bytes, _BLOCK_BYTES) for s in selection.shards)
        affordable = min(max(capacity * row_bytes, _LEAST_BYTES), _MOST_BYTES) // max(
            held, default=1
        )
        # More lanes than shards would decode the same small blocks over and over.
        useful = max(len(self._counts), selection.rows * row_bytes // _BLOCK_BYTES) // ranks + 1
        self.lanes = min(_MOST_LANES, max(2, affordable), useful)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def is_remote(self) -> bool:
        return self.selection.state.log.folder.is_remote

    def cut(self, random: np.random.Generator) -> list[list[_Part]]:
        order = random.permutation(len(self._counts))
        ends = np.cumsum(self._counts[order])
        starts = ends - self._counts[order]
        edges = np.cumsum([self._rows.start, *self.dealt(len(self))])
        return [
            [
                _Part(order[n], range(max(first - starts[n], 0), min(stop, ends[n]) - starts[n]))
                for n in np.flatnonzero(np.maximum(starts, first) < np.minimum(ends, stop))
            ]
            for first, stop in pairwise(edges)
        ]

    def dealt(self, rows: int) -> list[int]:
        """How many of the first so many rows come from each lane. They take turns."""
        return [len(range(lane, rows, self.lanes)) for lane in range(self.lanes)]


class Reader:
    """One epoch of a stretch, from row `position` on."""

    def __init__(self, stretch: Stretch, random: np.random.Generator, position: int) -> None:
        self._stretch, self._position = stretch, position
        cuts = zip(stretch.cut(random), stretch.dealt(position), strict=True)
        self._lanes = [_Lane(stretch, parts, skipped) for parts, skipped in cuts]

    def blocks(self, stop: int) -> Iterator[Block]:
        """The rows up to `stop` as a ring takes them, less those that have no successor."""
        stretch = self._stretch
        while self._position < stop:
            reached = min(stop, self._position + stretch.piece_rows * stretch.lanes)
            counts = np.subtract(stretch.dealt(reached), stretch.dealt(self._position)).tolist()
            turns = zip(self._lanes, counts, strict=True)
            for pieces in fetch_ahead(
                lambda turn: turn[0].take(turn[1]), turns, overlap=stretch.is_remote
            ):
                yield from filter(lambda block: block.rows, map(self._for_ring, pieces))
            self._position = reached

    def _for_ring(self, block: Block) -> Block:
        if any(column.path[0] == "next_obs" for column in self._stretch.projection.columns):
            block = block.filter(block["has_next"])
        if not block.rows:
            return block
        return self._stretch.projection.for_ring(
            without_implied_finals(block), self._stretch.stored
        )


class _Lane:
    def __init__(self, stretch: Stretch, parts: Sequence[_Part], skipped: int) -> None:
        self._blocks, self._rest = _read(stretch, parts, skipped), Block(0)

    def take(self, rows: int) -> list[Block]:
        pieces = []
        while rows:
            block = self._rest if self._rest.rows else next(self._blocks)
            pieces.append(block.slice(0, rows))
            self._rest = block.slice(pieces[-1].rows, block.rows)
            rows -= pieces[-1].rows
        return pieces


def _read(stretch: Stretch, parts: Sequence[_Part], skipped: int) -> Iterator[Block]:
    for shard, rows in parts:
        if skipped >= len(rows):
            skipped -= len(rows)
            continue
        # A part is always read from its start, since rows that wait for a successor come later.
        for block in transitions_of_part(
            stretch.selection, stretch.stored, shard, rows, stretch.piece_rows
        ):
            if skipped < block.rows:
                yield block.slice(skipped, block.rows)
            skipped = max(0, skipped - block.rows)
