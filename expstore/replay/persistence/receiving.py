"""Adding a store's rows to a ring, a block at a time, so that others can sample between."""

from __future__ import annotations

from collections.abc import Callable

from expstore.replay.memory.rows import Tails
from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.source import Delivery, Source
from expstore.schema.block import Block
from expstore.support.interrupts import uninterrupted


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
