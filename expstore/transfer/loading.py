"""Appending a dataset's steps to a ring, as new episodes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from expstore.dataset.dataset import Dataset, feed_of, view_of
from expstore.dataset.reading.projection import Projection
from expstore.errors import ArgumentError
from expstore.replay.memory.rows import Tails
from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.receiving import receive
from expstore.schema.block import Block
from expstore.schema.columns import BUILT_IN_COLUMNS
from expstore.support.notices import listed, warn
from expstore.transfer.env_actions import ActionScaler


def load(contents: Contents, dataset: Dataset, fill: Mapping[str, Any] | None) -> int:
    """Append the dataset's steps, or the newest that fit, and return how many."""
    if not isinstance(fill, Mapping | None):
        raise ArgumentError(f"fill must be a dict of column name to value, got {fill!r}")
    rows = contents.rows
    intake = contents.intake
    known = dataset.schema.readable
    with contents.lock:
        columns = [name for name in rows.layout.columns if name in known] if rows.stop else None
        defaults = {name: value for name, value in intake.defaults.items() if name in known}
    fills = {**defaults, **(fill or {})}
    source = feed_of(dataset, partial(Projection.of, wanted=columns, fill=fills, strings=True))
    delivery = source.poll(contents.capacity, refresh=False)
    if delivery is None:
        return 0
    if columns is not None:
        _warn_of_other_columns(dataset, columns)
    ring_ids: dict[int, int] = {}
    scaler = contents.action_bounds and ActionScaler(contents.action_bounds, dataset)

    def for_ring(block: Block) -> Block:
        """The block with the ring's scale of actions, and with the ring's ids for its episodes."""
        if scaler:
            scaler.scale(block)
        distinct, positions = np.unique(block["episode"], return_inverse=True)
        new = [id for id in distinct.tolist() if id not in ring_ids]
        with contents.lock:
            ring_ids.update(zip(new, intake.ids(len(new)).tolist(), strict=True))
        block.put("episode", np.array([ring_ids[id] for id in distinct.tolist()])[positions])
        return block

    return receive(contents, delivery._replace(blocks=map(for_ring, delivery.blocks)), Tails())


def _warn_of_other_columns(dataset: Dataset, held: list[str]) -> None:
    selection = view_of(dataset).selection
    built_in = [column.name for column in BUILT_IN_COLUMNS]
    others = [column for name, column in selection.schema.items() if name not in held + built_in]
    if names := [column.name for column in others if selection.has_values(column)]:
        warn(
            f"left out {listed(names)}, since a ring keeps the columns of its first rows; "
            "to load another, call ring.add_field() first"
        )
