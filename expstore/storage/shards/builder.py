"""Encoding blocks into one shard of either format."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.cells.clips import check_clips_are_whole
from expstore.schema.columns import Schema, has_video
from expstore.schema.ids import distinct
from expstore.storage.records.files import Shard, Upload, new_upload
from expstore.storage.shards.formats import ENCODERS

_MAX_RANGES = 32


class ShardBuilder:
    """A shard in memory. `sparse` names the columns that may have nulls in it.

    `compress` names the columns, or the parents of columns, whose cells JSONL compresses.
    """

    def __init__(
        self, schema: Schema, sparse: Collection[str], format: str, compress: Collection[str]
    ) -> None:
        self._columns = schema.stored
        self._format = format
        self._has_video = any(map(has_video, schema.values()))
        sparse = {*sparse, *(column.name for column in schema.observations("final_obs"))}
        self._encoder = ENCODERS[format](list(self._columns.values()), sparse, compress)
        self._counts: Counter[str] = Counter()
        self._episodes: list[Array] = []
        self.rows = 0

    @property
    def size(self) -> int:
        """The bytes that have been encoded so far."""
        return self._encoder.size

    def fits(self, block: Block) -> bool:
        """False if the block has a new column, or nulls where this shard cannot hold them."""
        is_known = block.values.keys() <= self._columns.keys()
        return is_known and self._encoder.can_hold_nulls_of(block)

    def add(self, block: Block) -> None:
        for stored in self._encoder.add(block):
            if self._has_video:
                check_clips_are_whole(stored)
            self._counts.update({name: len(values) for name, values in stored.values.items()})
        self.rows += block.rows
        ids = block["episode"]
        self._episodes.append(ids[np.append(True, ids[1:] != ids[:-1])])

    def finish(self, *, commit: int = 0) -> Upload[Shard]:
        """The finished shard. `commit` is the version that first committed its newest rows."""
        return new_upload(
            Shard,
            self._encoder.finish(),
            "steps",
            self._format,
            rows=self.rows,
            format=self._format,
            episodes=_ranges(distinct(np.concatenate(self._episodes))),
            counts=dict(self._counts),
            commit=commit,
            compressed=self._encoder.compressed,
            footer=self._encoder.footer,
        )


def _ranges(ids: Array) -> list[tuple[int, int]]:
    """A few ranges that include these sorted ids, and leave out the widest gaps between them."""
    gaps = np.diff(ids)
    widest = np.argsort(gaps, kind="stable")[-(_MAX_RANGES - 1) :]
    cuts = np.sort(widest[gaps[widest] > 1])
    return [(int(part[0]), int(part[-1])) for part in np.split(ids, cuts + 1)]
