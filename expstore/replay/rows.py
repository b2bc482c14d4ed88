"""A ring's contents: adding steps, linking them to their successors, and evicting the oldest."""

from __future__ import annotations

from itertools import repeat

import numpy as np

from expstore.replay import kernels
from expstore.replay.layout import FIRST_FINAL, LINK_BYTES, NO_SUCCESSOR, REPEATS_OBS, Layout
from expstore.replay.mapped import MappedRows
from expstore.schema.block import Block
from expstore.schema.columns import Array, T
from expstore.schema.nesting import with_root
from expstore.schema.successors import has_final, successors, without_implied_finals

UNBOUNDED = 2**62


class Rows:
    """Holds the rows numbered `start` to `stop`. Row i is in slot i % capacity."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout, self.capacity = layout, capacity
        self.start = self.stop = 0
        self.without_successor = 0
        self.steps = MappedRows(layout.stride)
        self.finals = MappedRows(layout.final_stride)
        self._finals_used = 0
        self._free_finals: list[int] = []
        # The last row of each episode that may go on.
        self._tails: dict[int, int] = {}

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        finals = self._finals_used - len(self._free_finals)
        return len(self) * self.steps.stride + finals * self.finals.stride

    def reserve(self, rows: int) -> None:
        self.steps.reserve(min(self.stop + rows, self.capacity), self.capacity)

    def make_private(self) -> None:
        """Stop sharing files with other processes."""
        self.steps, self.finals = self.steps.copy(), self.finals.copy()

    def append(self, block: Block) -> None:
        """Add at most `capacity` rows: all of them, or none if the disk is full."""
        if block.rows > self.capacity:
            raise ValueError(
                f"{block.rows} rows would overwrite each other in {self.capacity} slots"
            )
        block = without_implied_finals(block)
        is_final = has_final(block)
        self.reserve(block.rows)
        finals = int(is_final.sum())
        self.finals.reserve(self._finals_used + max(0, finals - len(self._free_finals)), UNBOUNDED)
        self._evict(self.stop + block.rows - self.capacity)

        following = successors(block)
        links = np.where(following >= 0, following - np.arange(block.rows), NO_SUCCESSOR)
        if "terminated" in block.values:
            links[block["terminated"] != 0] = REPEATS_OBS
        if finals:
            links[is_final] = FIRST_FINAL - self._store_finals(block, is_final)
        self._write(block, links)
        self._link_tails(block, following)
        self.without_successor += int((links == NO_SUCCESSOR).sum())
        self.stop += block.rows

    def _write(self, block: Block, links: Array) -> None:
        layout = self.layout
        parts = [layout.to_bytes(links), *(layout.to_bytes(block[c.name]) for c in layout.fields)]
        offsets = [0, *layout.offsets.values()]
        fields = np.array(
            [(p.ctypes.data, p.shape[1], o) for p, o in zip(parts, offsets, strict=True)]
        )
        first = self.stop % self.capacity
        kernels.scatter(
            self.steps.address, self.steps.stride, self.capacity, first, block.rows, fields
        )

    def _store_finals(self, block: Block, is_final: Array) -> Array:
        count = int(is_final.sum())
        kept = max(0, len(self._free_finals) - count)
        reused, self._free_finals[kept:] = self._free_finals[kept:], []
        fresh = np.arange(self._finals_used, self._finals_used + count - len(reused))
        self._finals_used += len(fresh)
        numbers = np.append(np.array(reused, np.int64), fresh)

        for column in self.layout.observations:
            name = with_root(column.name, "final_obs")
            field = self.layout.field(self.finals.array, column)
            if not block.mask(name)[is_final].all():
                # A part of the observation that was null, and has been filled in.
                field[numbers] = self.layout.to_bytes(block[column.name][is_final])
            if name in block.values:
                field[numbers[block.mask(name)[is_final]]] = self.layout.to_bytes(block[name])
        return numbers

    def _link_tails(self, block: Block, following: Array) -> None:
        """Join the rows just written to their episodes' earlier rows."""
        is_first = block["t"] > 0
        is_first[following[following >= 0]] = False
        episodes = block["episode"][is_first].tolist()
        tails = np.fromiter(map(self._tails.pop, episodes, repeat(-1)), np.int64, len(episodes))
        steps = self.layout.field(self.steps.array, T)[np.maximum(tails, 0) % self.capacity]
        continues = (tails >= self.start) & (steps.view(np.int64)[:, 0] + 1 == block["t"][is_first])
        tails, heads = tails[continues], self.stop + np.flatnonzero(is_first)[continues]

        links = self.layout.links(self.steps.array)
        old = links[tails % self.capacity]
        joins = old == NO_SUCCESSOR
        self.without_successor -= int(joins.sum())
        # A final that equals the next observation only marked a shard's end. Any other is a jump.
        ended = np.flatnonzero(old <= FIRST_FINAL)
        obs = slice(LINK_BYTES, self.finals.stride)
        given = self.finals.array[FIRST_FINAL - old[ended], obs]
        ended = ended[(given == self.steps.array[heads[ended] % self.capacity, obs]).all(axis=1)]
        self._free_finals += (FIRST_FINAL - old[ended]).tolist()
        joins[ended] = True
        links[tails[joins] % self.capacity] = (heads - tails)[joins]

        is_last = following < 0
        for flag in ("terminated", "truncated"):
            if flag in block.values:
                is_last &= block[flag] == 0
        lasts = (self.stop + np.flatnonzero(is_last)).tolist()
        self._tails.update(zip(block["episode"][is_last].tolist(), lasts, strict=True))
        if len(self._tails) > 2 * self.capacity:
            self._tails = {key: row for key, row in self._tails.items() if row >= self.start}

    def _evict(self, until: int) -> None:
        if until > self.start:
            links = self.layout.links(self.steps.array)[
                np.arange(self.start, until) % self.capacity
            ]
            self.without_successor -= int((links == NO_SUCCESSOR).sum())
            self._free_finals += (FIRST_FINAL - links[links <= FIRST_FINAL]).tolist()
            self.start = until
