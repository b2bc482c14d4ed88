"""Moving rows between a ring and a store, a block at a time, so that others can sample between."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from expstore.errors import ArgumentError
from expstore.replay.memory.rows import Tails
from expstore.replay.persistence.action_bounds import ActionScaler
from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.saving import Saver
from expstore.replay.persistence.source import Delivery, Source
from expstore.replay.sampling.plans import read
from expstore.schema.block import Block
from expstore.schema.columns import BUILT_IN
from expstore.schema.nesting import Batch
from expstore.support.interrupts import uninterrupted
from expstore.support.notices import listed, warn

if TYPE_CHECKING:
    from expstore.dataset.dataset import Dataset

# Less than a writer takes at once, so that each write is accepted whole or not at all.
_SAVED_BYTES = 8 * 2**20


def follow(
    contents: Contents,
    source: Source,
    *,
    refresh: bool,
    progress: Callable[[int], None] | None = None,
) -> int:
    delivery = source.poll(contents.capacity, refresh=refresh)
    if delivery is None:
        return 0
    return receive(contents, delivery, contents.followed, source.acknowledge, progress)


def load(contents: Contents, dataset: Dataset, fill: Mapping[str, Any] | None) -> int:
    if not isinstance(fill, Mapping | None):
        raise ArgumentError(f"fill must be a dict of column name to value, got {fill!r}")
    with contents.lock:
        rows, intake, known = contents.rows, contents.intake, dataset.schema.readable
        columns = [name for name in rows.layout.columns if name in known] if rows.stop else None
        defaults = {name: value for name, value in intake.defaults.items() if name in known}
    source = dataset._source(columns, {**defaults, **(fill or {})})
    delivery = source.poll(contents.capacity, refresh=False)
    if delivery is None:
        return 0
    if columns is not None:
        _warn_of_other_columns(dataset, columns)
    ids: dict[int, int] = {}
    scaler = contents.action_bounds and ActionScaler(contents.action_bounds, dataset)

    def as_own(block: Block) -> Block:
        if scaler:
            scaler.scale(block)
        distinct, positions = np.unique(block["episode"], return_inverse=True)
        new = [id for id in distinct.tolist() if id not in ids]
        with contents.lock:
            ids.update(zip(new, intake.ids(len(new)).tolist(), strict=True))
        block.put("episode", np.array([ids[id] for id in distinct.tolist()])[positions])
        return block

    return receive(contents, delivery._replace(blocks=map(as_own, delivery.blocks)), Tails())


def _warn_of_other_columns(dataset: Dataset, held: list[str]) -> None:
    selection = dataset._selection()
    built_in = [column.name for column in BUILT_IN]
    others = [column for name, column in selection.schema.items() if name not in held + built_in]
    if names := [column.name for column in others if selection.has_values(column)]:
        warn(
            f"left out {listed(names)}, since a ring keeps the columns of its first rows; "
            "to load another, call ring.add_field() first"
        )


def receive(
    contents: Contents,
    delivery: Delivery,
    tails: Tails,
    acknowledge: Callable[[Block], None] | None = None,
    progress: Callable[[int], None] | None = None,
) -> int:
    rows, added = contents.rows, 0
    for block in delivery.blocks:
        with uninterrupted(), contents.to_change():
            contents.intake.expect(delivery.columns)
            block, first = contents.intake.conformed(block), rows.stop
            try:
                rows.reserve(delivery.rows - added)
                rows.append(block, tails)
            finally:
                # A disk may fill up in the middle of a block of pictures.
                if rows.stop > first:
                    contents.unsaved.exclude(first, rows.stop, rows.start)
                    if acknowledge:
                        acknowledge(block.slice(0, rows.stop - first))
        added += block.rows
        if progress:
            progress(block.rows)
    return added


def save(contents: Contents, saver: Saver, allow_gaps: bool) -> int:
    rows = contents.rows

    def read_held(span: range) -> Batch:
        with contents.lock:
            batch = read(rows, np.arange(max(span.start, rows.start), span.stop), None)
        if contents.action_bounds and "action" in batch:
            batch["action"] = contents.action_bounds.to_env(batch["action"])
        return batch

    with contents.lock:
        held, open_episodes = range(rows.start, rows.stop), set(contents.intake.tails)
        row_bytes = sum(column.row_bytes for column in rows.layout.columns.values())
    chunk = max(1, _SAVED_BYTES // max(row_bytes, 1))
    return saver.save(held, read_held, chunk, open_episodes, allow_gaps)
