"""Reading a dataset in an order that mixes its shards, in bounded memory.

An epoch lays the shards end to end in a random order. Each rank takes an equal *portion* of those
rows, and cuts it into *segments*. The segments are read side by side, and take turns to give a row.

A saved state of `Batches` counts rows in this order, so the order must not change.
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
from expstore.storage.folders.prefetch import fetch_ahead

_MOST_SEGMENTS = 16
# The reader of each segment holds a shard and one decoded block of it. Together they may take as
# much memory as `capacity` raw rows would, within these bounds.
_LEAST_BYTES, _MOST_BYTES = 128 * 2**20, 2**30
_BLOCK_BYTES = 64 * 2**20
# A segment hands over about this much at a time.
_PIECE_BYTES = 2 * 2**20


class _Part(NamedTuple):
    """A range of the selected rows of `selection.shards[shard]`."""

    shard: int
    rows: range


class Portion:
    """The rows of one rank. Their number is fixed, and each epoch draws which they are."""

    def __init__(
        self, selection: Selection, projection: Projection, capacity: int, rank: int, ranks: int
    ) -> None:
        self.selection = selection
        self.projection = projection
        self.stored = stored_columns(selection.schema, [EPISODE, T, *projection.columns])
        self.is_remote = selection.state.log.folder.is_remote
        counts = fetch_ahead(selection.count, selection.shards, overlap=self.is_remote)
        self._counts = np.fromiter(counts, np.int64)
        selection.check_total(int(self._counts.sum()))
        self._rows = range(selection.rows * rank // ranks, selection.rows * (rank + 1) // ranks)

        row_bytes = sum(c.row_bytes for c in self.stored if c.path[0] != "final_obs")
        self.piece_rows = max(1, _PIECE_BYTES // row_bytes)
        budget = min(max(capacity * row_bytes, _LEAST_BYTES), _MOST_BYTES)
        costs = (s.size + min(s.rows * row_bytes, _BLOCK_BYTES) for s in selection.shards)
        affordable = budget // max(costs, default=1)
        # More segments than shards would decode the same small blocks over and over.
        useful = max(len(self._counts), selection.rows * row_bytes // _BLOCK_BYTES) // ranks + 1
        self.segments = min(_MOST_SEGMENTS, max(2, affordable), useful)

    def __len__(self) -> int:
        return len(self._rows)

    def cut(self, random: np.random.Generator) -> list[list[_Part]]:
        """Shuffle the shards, and list the parts of them that make up each segment."""
        order = random.permutation(len(self._counts))
        ends = np.cumsum(self._counts[order])
        starts = ends - self._counts[order]
        edges = np.cumsum([self._rows.start, *self.rows_by_segment(len(self))])
        return [
            [
                _Part(order[n], range(max(first - starts[n], 0), min(stop, ends[n]) - starts[n]))
                for n in np.flatnonzero(np.maximum(starts, first) < np.minimum(ends, stop))
            ]
            for first, stop in pairwise(edges)
        ]

    def rows_by_segment(self, rows: int) -> list[int]:
        """How many of an epoch's first `rows` come from each segment."""
        return [len(range(segment, rows, self.segments)) for segment in range(self.segments)]


class EpochReader:
    """Reads one epoch of a portion, from row `position` on."""

    def __init__(self, portion: Portion, random: np.random.Generator, position: int) -> None:
        self._portion = portion
        self._position = position
        cuts = zip(portion.cut(random), portion.rows_by_segment(position), strict=True)
        self._segments = [_Segment(_read(portion, parts, skipped)) for parts, skipped in cuts]

    def blocks(self, stop: int) -> Iterator[Block]:
        """The rows up to `stop` as a ring takes them, less those that have no successor."""
        portion = self._portion
        while self._position < stop:
            reached = min(stop, self._position + portion.piece_rows * portion.segments)
            done = portion.rows_by_segment(self._position)
            counts = np.subtract(portion.rows_by_segment(reached), done).tolist()
            turns = zip(self._segments, counts, strict=True)
            taken = fetch_ahead(lambda turn: _Segment.take(*turn), turns, overlap=portion.is_remote)
            for pieces in taken:
                yield from self._for_ring(pieces)
            self._position = reached

    def _for_ring(self, pieces: list[Block]) -> Iterator[Block]:
        projection = self._portion.projection
        for piece in pieces:
            if any(column.path[0] == "next_obs" for column in projection.columns):
                piece = piece.filter(piece["has_next"])
            if piece.rows:
                yield projection.for_ring(without_implied_finals(piece), self._portion.stored)


class _Segment:
    """Hands out a segment's rows in any amounts, whatever the size of its blocks."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._rest = Block(0)

    def take(self, rows: int) -> list[Block]:
        pieces = []
        while rows:
            block = self._rest if self._rest.rows else next(self._blocks)
            pieces.append(block.slice(0, rows))
            self._rest = block.slice(pieces[-1].rows, block.rows)
            rows -= pieces[-1].rows
        return pieces


def _read(portion: Portion, parts: Sequence[_Part], skipped: int) -> Iterator[Block]:
    """The rows of a segment's parts, after the first `skipped`."""
    for shard, rows in parts:
        if skipped >= len(rows):
            skipped -= len(rows)
            continue
        # A part is always read from its start, since rows that wait for a successor come later.
        for block in transitions_of_part(
            portion.selection, portion.stored, shard, rows, portion.piece_rows
        ):
            if skipped < block.rows:
                yield block.slice(skipped, block.rows)
            skipped = max(0, skipped - block.rows)
