"""What a ring is filled from: the steps of a selection that it has not had yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from expstore.dataset.projection import Projection
from expstore.dataset.selection import Selection, overlapping
from expstore.dataset.transitions import stored_columns
from expstore.errors import ArgumentError
from expstore.replay.source import Delivery
from expstore.schema.block import Block
from expstore.schema.casting import convert, declared_dtypes
from expstore.schema.columns import EPISODE, Array, Column, Columns, T, select
from expstore.schema.nesting import lookup
from expstore.storage.entry import Shard
from expstore.storage.state import State


class Feed:
    """Progress is counted in steps per episode, so it does not depend on how shards are cut.

    `select_at` gives the selection at a state. It is not called if nothing was committed.
    """

    def __init__(
        self,
        first: Selection,
        select_at: Callable[[State], Selection],
        columns: Columns,
        dtypes: Mapping[str, Any] | None,
        fill: Mapping[str, Any] | None,
    ) -> None:
        self._select_at = select_at
        self._wanted = list(columns) if isinstance(columns, Iterator) else columns
        self._dtypes, self._fill = declared_dtypes(dtypes), fill
        if self._dtypes.keys() & {"episode", "t"}:
            raise ArgumentError("a ring's episode and t are always int64; leave them out of dtypes")
        self._projection: Projection | None = None
        self._selected = first
        # The last selection that was delivered in full.
        self._settled: Selection | None = None
        # Every episode that was ever selected, and how many of its steps the ring has had.
        self._ids, self._steps = first.ids, np.zeros_like(first.stop)

    def poll(self, capacity: int | None, *, refresh: bool) -> Delivery | None:
        if refresh and (state := self._selected.state.latest()) is not self._selected.state:
            self._select(state)
        if self._settled is self._selected:
            return None
        pending = self._pending()
        if not pending.rows:
            self._settled = self._selected
            return None
        # Rows that would be evicted at once are not read at all.
        rows = min(pending.rows, capacity or pending.rows)
        projection = self._projection or self._project(pending)
        columns = [self._as_held(column) for column in projection.columns]
        return Delivery(columns, rows, self._blocks(pending, projection, rows))

    def acknowledge(self, block: Block) -> None:
        episode = block["episode"]
        ends_run = np.append(episode[1:] != episode[:-1], True)
        at = np.minimum(np.searchsorted(self._ids, episode[ends_run]), len(self._ids) - 1)
        np.maximum.at(self._steps, at, block["t"][ends_run] + 1)

    def _select(self, state: State) -> None:
        selected = self._select_at(state)
        ids = np.union1d(self._ids, selected.ids)
        steps = np.zeros_like(ids)
        steps[np.searchsorted(ids, self._ids)] = self._steps
        self._selected, self._ids, self._steps = selected, ids, steps

    def _pending(self) -> Selection:
        now, before = self._selected, self._settled
        steps = self._steps[np.searchsorted(self._ids, now.ids)]
        grown = now.stop > steps
        shards = now.state.shards
        if before is not None:
            # Only an episode that a filter lets in late, say once it ends, needs older shards.
            joined = np.setdiff1d(now.ids[grown], before.ids, assume_unique=True)
            needed = {shard.file.path for shard in overlapping(shards, joined)}
            shards = [s for s in shards if s.commit > before.state.version or s.file.path in needed]
        return Selection(now.state, now.ids[grown], steps[grown], now.stop[grown], shards)

    def _project(self, selection: Selection) -> Projection:
        """Columns are chosen with the first rows, since a store may start out empty."""
        for name in self._dtypes:
            select(selection.state.schema, name)
        self._projection = Projection.of(selection, self._wanted, self._fill, strings=False)
        return self._projection

    def _as_held(self, column: Column) -> Column:
        dtype = lookup(self._dtypes, column.source)
        return column if dtype is None else replace(column, dtype=dtype)

    def _blocks(self, pending: Selection, projection: Projection, rows: int) -> Iterator[Block]:
        """The last `rows` of the pending selection."""
        columns = stored_columns(pending.state.schema, [EPISODE, T, *projection.columns])
        shards, surplus = _last_shards(pending, rows) if rows < pending.rows else (None, 0)
        for block in pending.blocks(columns, verify=True, shards=shards):
            skipped = min(surplus, block.rows)
            surplus -= skipped
            if skipped < block.rows:
                yield self._dense(block.slice(skipped, block.rows), projection, columns)
        self._steps[np.searchsorted(self._ids, pending.ids)] = pending.stop
        self._settled = self._selected

    def _dense(self, block: Block, projection: Projection, columns: list[Column]) -> Block:
        dense = Block(block.rows)
        held = {column.source for column in projection.columns}
        for column in columns:
            name = column.name
            if column.path[0] == "obs" and name not in held:
                continue  # Read only to tell which rows have a successor.
            if column.path[0] != "final_obs":
                dense.put(name, self._converted(column, projection.dense(block, column)))
            elif name in block.values:
                dense.put(name, self._converted(column, block[name]), block.present.get(name))
        return dense

    def _converted(self, column: Column, values: Array) -> Array:
        return convert(self._as_held(column), values, rounding=True)


def _last_shards(selection: Selection, rows: int) -> tuple[list[Shard], int]:
    """The shards that hold the last `rows` of a selection, and how many more rows they hold."""
    first, held = len(selection.shards), 0
    while held < rows and first:
        first -= 1
        held += selection.count(selection.shards[first])
    return selection.shards[first:], max(0, held - rows)
