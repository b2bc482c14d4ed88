"""Which steps a reader wants, and reading exactly those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from expstore.errors import DamageError
from expstore.schema.block import Block
from expstore.schema.columns import EPISODE, Array, Column, T
from expstore.storage.entry import Shard
from expstore.storage.shard_reader import read_blocks
from expstore.storage.state import State


@dataclass(frozen=True)
class Selection:
    """The steps `start <= t < stop` of each episode in `ids`, which are sorted."""

    state: State
    ids: Array
    start: Array
    stop: Array
    # Only these shards, if given, can hold any of them.
    candidates: Sequence[Shard] | None = None

    @staticmethod
    def of(state: State, episodes: pa.Table) -> Selection:
        has_steps = episodes["_has_steps"].to_numpy()
        ids, stop = (episodes[name].to_numpy()[has_steps] for name in ("episode", "episode_length"))
        return Selection(state, ids, np.zeros_like(stop), stop)

    @cached_property
    def rows(self) -> int:
        return int((self.stop - self.start).sum())

    @cached_property
    def shards(self) -> list[Shard]:
        candidates = self.state.shards if self.candidates is None else self.candidates
        return overlapping(candidates, self.ids)

    @cached_property
    def fills_its_shards(self) -> bool:
        """True if every row of `shards` is selected, so that none needs a closer look."""
        return self.rows == sum(shard.file.rows for shard in self.shards)

    def positions(self, episodes: Array) -> Array:
        """The places in `ids` of episodes that are in it."""
        return np.minimum(np.searchsorted(self.ids, episodes), len(self.ids) - 1)

    def blocks(
        self, columns: Sequence[Column], *, verify: bool, shards: Sequence[Shard] | None = None
    ) -> Iterator[Block]:
        """The selected rows of `shards`, or of all, in the order they were committed."""
        folder = self.state.log.folder
        rows = 0
        for block in read_blocks(
            folder,
            self.state.schema,
            self.shards if shards is None else shards,
            columns,
            keep=None if self.fills_its_shards else self._contains,
            verify=verify,
        ):
            rows += block.rows
            yield block
        if shards is None and rows != self.rows:
            raise DamageError(
                f"{folder.uri} is damaged: its shards hold {rows:,} of these episodes' steps, "
                f"and its episodes table counts {self.rows:,}"
            )

    def count(self, shard: Shard) -> int:
        if self.fills_its_shards:
            return shard.file.rows
        return sum(block.rows for block in self.blocks([EPISODE, T], verify=False, shards=[shard]))

    def without_nulls(self, columns: Sequence[Column]) -> list[Column]:
        """Those of the columns that have a value in every selected row."""
        return [column for column in columns if self._is_full(column)]

    def _is_full(self, column: Column) -> bool:
        with_nulls = [shard for shard in self.shards if not shard.is_full(column.name)]
        if not with_nulls or self.fills_its_shards:
            return not with_nulls
        if not any(shard.counts.get(column.name) for shard in self.shards):
            return False
        blocks = self.blocks([column], verify=False, shards=with_nulls)
        return all(block.is_full(column.name) for block in blocks)

    def _contains(self, keys: Block) -> Array:
        at = self.positions(keys["episode"])
        found: Array = (self.ids[at] == keys["episode"]) & (keys["t"] >= self.start[at])
        return found


def overlapping(shards: Sequence[Shard], ids: Array) -> list[Shard]:
    """The shards whose range of episodes includes any of these sorted ids."""
    before = np.searchsorted(ids, [shard.first_episode for shard in shards], "left")
    through = np.searchsorted(ids, [shard.last_episode for shard in shards], "right")
    return [shard for shard, is_hit in zip(shards, through > before, strict=True) if is_hit]
