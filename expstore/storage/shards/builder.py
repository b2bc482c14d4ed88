"""Encoding blocks into one shard of either format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Protocol

import numpy as np

from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import BUILT_IN, Column, Schema
from expstore.schema.nesting import is_under, with_root
from expstore.storage.records.files import Shard, Upload, new_upload
from expstore.storage.shards.parquet import ParquetEncoder

_MAX_RANGES = 32


class _Encoder(Protocol):
    @property
    def size(self) -> int: ...
    def add(self, block: Block) -> None: ...
    def finish(self) -> bytes: ...


class ShardBuilder:
    """A shard in memory. `sparse` names the columns that may have nulls in it."""

    def __init__(
        self, schema: Schema, sparse: Collection[str], format: str, compress: Collection[str]
    ) -> None:
        self._schema, self._format = schema, format
        columns = list(schema.stored.values())
        self._sparse = {*sparse, *(column.name for column in schema.observations("final_obs"))}
        self._compressed: list[str] = []
        self._encoder: _Encoder
        if format == "parquet":
            self._encoder = ParquetEncoder(columns, self._sparse)
        else:
            # Imported here because Arrow's compute kernels are slow to load.
            from expstore.storage.shards.jsonl import JsonlEncoder

            self._compressed = [c.name for c in columns if _is_compressed(c, compress)]
            self._encoder = JsonlEncoder(columns, self._compressed)
        self._counts: Counter[str] = Counter()
        self._episodes: list[Array] = []
        self.rows = 0

    @property
    def size(self) -> int:
        return self._encoder.size

    def fits(self, block: Block) -> bool:
        """False if the block has a new column, or nulls where this shard cannot hold them."""
        columns = self._schema.stored
        if any(name not in columns for name in block.values):
            return False
        return self._format == "jsonl" or all(
            block.is_full(name) or name in self._sparse or not column.shape
            for name, column in columns.items()
        )

    def add(self, block: Block) -> None:
        self._encoder.add(block)
        self.rows += block.rows
        self._counts.update({name: len(values) for name, values in block.values.items()})
        self._episodes += [_run_ids(block["episode"])]

    def finish(self, *, commit: int = 0) -> Upload[Shard]:
        """`commit` is the version that first committed the newest rows, if there was one."""
        return new_upload(
            Shard,
            self._encoder.finish(),
            "steps",
            self._format,
            rows=self.rows,
            format=self._format,
            episodes=_ranges(np.unique(np.concatenate(self._episodes))),
            counts=dict(self._counts),
            commit=commit,
            compressed=self._compressed,
        )


def _run_ids(episode: Array) -> Array:
    ids: Array = episode[np.append(True, episode[1:] != episode[:-1])]
    return ids


def _ranges(ids: Array) -> list[tuple[int, int]]:
    """A few ranges that include these sorted ids, and leave out the widest gaps between them."""
    gaps = np.diff(ids)
    widest = np.argsort(gaps, kind="stable")[-(_MAX_RANGES - 1) :]
    cuts = np.sort(widest[gaps[widest] > 1])
    return [(int(part[0]), int(part[-1])) for part in np.split(ids, cuts + 1)]


def _is_compressed(column: Column, compress: Collection[str]) -> bool:
    if column in BUILT_IN:
        return False
    names = [column.name]
    if column.path[0] == "final_obs":
        names += [with_root(column.name, root) for root in ("obs", "next_obs")]
    return column.kind.is_packed or any(
        is_under(name, prefix) for name in names for prefix in compress
    )
