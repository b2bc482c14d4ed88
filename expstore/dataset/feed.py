"""What a ring is filled from: the steps of a selection that it has not had yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from expstore.dataset.projection import Columns, Projection
from expstore.dataset.selection import Selection, overlapping
from expstore.dataset.transitions import stored_columns
from expstore.replay.source import Delivery
from expstore.schema.block import Block
from expstore.schema.casting import convert, declared_dtypes
from expstore.schema.columns import EPISODE, Array, Column, T, select
from expstore.schema.nesting import lookup, with_root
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
        self._projection: Projection | None = None
        # The selection at the newest state, and the part of it that is being delivered.
        self._selected = self._pending = first
        self._delivered = 0
        # Every episode that was ever selected, and how many of its steps.
        self._known_ids, self._known_steps = first.ids, first.stop

    def deliveries(self, capacity: int | None, *, refresh: bool) -> Iterator[Delivery]:
        # What an error cut short comes first.
        yield from self._deliver(capacity)
        if refresh and self._advance():
            yield from self._deliver(capacity)

    def acknowledge(self, rows: int) -> None:
        self._delivered += rows

    def _advance(self) -> bool:
        before = self._selected
        state = before.state.latest()
        if state is before.state:
            return False
        now = self._select_at(state)
        ids = np.union1d(self._known_ids, now.ids)
        steps = np.zeros_like(ids)
        steps[np.searchsorted(ids, self._known_ids)] = self._known_steps
        at = np.searchsorted(ids, now.ids)
        grown = now.stop > steps[at]

        # An episode that a filter lets in only now, say once it ends, has steps in older shards.
        joined = np.setdiff1d(now.ids[grown], before.ids, assume_unique=True)
        revisited = {shard.file.path for shard in overlapping(state.shards, joined)}
        candidates = [
            shard
            for shard in state.shards
            if shard.commit > before.state.version or shard.file.path in revisited
        ]
        self._pending = Selection(
            state, now.ids[grown], steps[at][grown], now.stop[grown], candidates
        )
        steps[at] = np.maximum(steps[at], now.stop)
        self._selected, self._delivered = now, 0
        self._known_ids, self._known_steps = ids, steps
        return True

    def _deliver(self, capacity: int | None) -> Iterator[Delivery]:
        pending = self._pending
        if capacity is not None:
            # Rows that would be evicted at once are not read at all.
            self._delivered = max(self._delivered, pending.rows - capacity)
        rows = pending.rows - self._delivered
        if rows:
            projection = self._projection or self._project(pending)
            columns = [self._as_held(column) for column in projection.columns]
            yield Delivery(columns, rows, self._blocks(projection, rows))

    def _project(self, selection: Selection) -> Projection:
        """Columns are chosen with the first rows, since a store may start out empty."""
        for name in self._dtypes:
            select(selection.state.schema, name)
        self._projection = Projection.of(selection, self._wanted, self._fill, strings=False)
        return self._projection

    def _as_held(self, column: Column) -> Column:
        is_derived = column.path[0] in ("next_obs", "final_obs")
        dtype = lookup(self._dtypes, with_root(column.name, "obs") if is_derived else column.name)
        return column if dtype is None else replace(column, dtype=dtype)

    def _blocks(self, projection: Projection, rows: int) -> Iterator[Block]:
        """The last `rows` of the pending selection."""
        pending = self._pending
        columns = stored_columns(pending.state.schema, [EPISODE, T, *projection.columns])
        shards, surplus = _last_shards(pending, rows) if self._delivered else (None, 0)
        for block in pending.blocks(columns, verify=True, shards=shards):
            skipped = min(surplus, block.rows)
            surplus -= skipped
            if skipped < block.rows:
                yield self._dense(block.slice(skipped, block.rows), projection, columns)

    def _dense(self, block: Block, projection: Projection, columns: list[Column]) -> Block:
        dense = Block(block.rows)
        for column in columns:
            name = column.name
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
