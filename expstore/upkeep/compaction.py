"""Merging groups of neighbouring shards into large Parquet ones, with the rows in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from expstore.dataset.reading.selection import Selection
from expstore.errors import DamageError, VacuumedError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import BUILT_IN_COLUMNS, Schema
from expstore.schema.successors import without_implied_finals
from expstore.storage.log import checkpoints
from expstore.storage.log.commit import Committer
from expstore.storage.log.staging import Staged
from expstore.storage.log.state import State
from expstore.storage.records.entry import Entry
from expstore.storage.records.files import Shard, Upload
from expstore.storage.shards.builder import ShardBuilder
from expstore.storage.shards.parquet.index import LEAST_INDEXED_BYTES
from expstore.storage.shards.pieces import Part, RowFilter
from expstore.storage.shards.reader import Check, ShardReader
from expstore.support.progress import Advance
from expstore.upkeep.history import removed_since

_CHUNK_BYTES = 64 * 2**20
_SHARDS_PER_COMMIT = 10_000


@dataclass(frozen=True)
class Compacted:
    """What `Store.compact` did.

    Attributes:
        shards_removed: How many shards it replaced. They stay on disk until `vacuum`.
        shards_added: How many shards took their place.
        bytes_removed: The size of the replaced shards.
        bytes_added: The size of the new shards.
    """

    shards_removed: int
    shards_added: int
    bytes_removed: int
    bytes_added: int


class Compaction:
    """One call of `Store.compact`."""

    def __init__(self, state: State, max_rows: int, max_bytes: int) -> None:
        self._state = state
        self._max_rows = max_rows
        self._max_bytes = max_bytes
        self._committer = Committer(state.log)
        # Later shards are left alone, or live writers would keep this going forever.
        self._newest = state.version
        # These have the size of each shard, by its path.
        self._removed: dict[str, int] = {}
        self._added: dict[str, int] = {}

    def run(self, advance: Advance) -> Compacted:
        """Merge until nothing is worth merging. `advance` gets the size of each group."""
        checkpoints.write_missing(self._state.log, self._state.version, self._state.dropped)
        # Merging saves room, so what one pass leaves may be worth another.
        while True:
            selection = Selection.of(self._state, self._state.episodes)
            try:
                groups = list(self._plan(selection))
            except VacuumedError:
                self._state = self._state.latest()  # Another compaction has got there first.
                continue
            if not groups:
                removed = self._removed.values()
                added = self._added.values()
                return Compacted(len(removed), len(added), sum(removed), sum(added))
            for group in groups:
                self._replace(group, selection)
                advance(len(group))

    def _plan(self, selection: Selection) -> Iterator[list[Shard]]:
        """The groups that are worth merging, each into one shard."""
        shards = [shard for shard in selection.state.shards if shard.commit <= self._newest]
        outdated = _outdated(selection, shards)

        def may_join(shard: Shard) -> bool:
            is_small = shard.rows <= self._max_rows // 2 and shard.size <= self._max_bytes // 2
            return is_small or shard.path in outdated

        for joins, neighbours in groupby(shards, may_join):
            if joins:
                groups = self._fitting_groups(neighbours)
                yield from (g for g in groups if len(g) > 1 or g[0].path in outdated)

    def _fitting_groups(self, shards: Iterable[Shard]) -> Iterator[list[Shard]]:
        group: list[Shard] = []
        rows = size = 0
        for shard in shards:
            is_over = rows + shard.rows > self._max_rows or size + shard.size > self._max_bytes
            if group and (is_over or len(group) == _SHARDS_PER_COMMIT):
                yield group
                group = []
                rows = size = 0
            group.append(shard)
            rows += shard.rows
            size += shard.size
        yield group

    def _replace(self, group: Sequence[Shard], selection: Selection) -> None:
        """Commit the merge of a group, unless a compaction or a repair takes any of it first."""
        sizes = {shard.path: shard.size for shard in group}

        def is_taken(state: State) -> bool:
            return not removed_since(selection.state.version, state).isdisjoint(sizes)

        try:
            uploads = _merge(group, selection)
        except DamageError:
            self._state = self._state.latest()
            if is_taken(self._state):
                return  # The shards are missing because they have been vacuumed since.
            raise
        staged = Staged(Entry(operation="compact", removed=list(sizes)), steps=uploads)
        entry = staged.upload(self._state.log)
        self._state = self._committer.transact(
            self._state, lambda state: None if is_taken(state) else entry
        )
        if self._state.ends_with(entry):
            # A shard that an earlier pass added counts as neither added nor removed.
            self._removed |= {path: size for path, size in sizes.items() if path not in self._added}
            self._added = {path: size for path, size in self._added.items() if path not in sizes}
            self._added |= {shard.path: shard.size for shard in entry.steps}


def _outdated(selection: Selection, shards: Sequence[Shard]) -> set[str]:
    """The shards that are JSONL, lack an index, or hold steps of deleted episodes."""
    selected = {shard.path for shard in selection.shards}
    return {
        shard.path
        for shard in shards
        if shard.format != "parquet"
        or (shard.footer is None and shard.size >= LEAST_INDEXED_BYTES)
        or shard.path not in selected
        or selection.count(shard) < shard.rows
    }


def _merge(group: Sequence[Shard], selection: Selection) -> list[Upload[Shard]]:
    """The shard that holds a group's rows, or none if every row was deleted."""
    state = selection.state
    names = {name for shard in group for name in shard.counts}
    held = [c for c in state.schema.values() if c in BUILT_IN_COLUMNS or c.name in names]
    sparse = [c.name for c in held if not all(shard.is_full(c.name) for shard in group)]
    schema = Schema(held)
    builder = ShardBuilder(schema, sparse, "parquet", ())
    reader = ShardReader(state.log.folder, state.schema, list(schema.stored.values()), Check.FILES)
    keep = _all_but_deleted(selection)
    for block in _chunks(reader.blocks(Part(shard, keep=keep) for shard in group)):
        builder.add(without_implied_finals(block))
    # The commit is that of the newest rows, so that readers who have had them skip this shard.
    return [builder.finish(commit=max(shard.commit for shard in group))] if builder.rows else []


def _all_but_deleted(selection: Selection) -> RowFilter:
    """A step is dropped only on the proof of a tombstone, and not for lack of an episode row."""
    state = selection.state

    def keep(keys: Block) -> Array:
        is_listed = selection.contains(keys)
        if is_listed.all():
            return is_listed
        unaccounted = np.setdiff1d(keys["episode"][~is_listed], state.episode_table.deleted)
        if len(unaccounted):
            raise DamageError(
                f"the shards of {state.log.folder.uri} hold steps of episode {unaccounted[0]} "
                "that its episodes table lacks; repair the store before compacting it"
            )
        return is_listed

    return keep


def _chunks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join blocks into ones as large as those that a writer encodes at once."""
    held: list[Block] = []
    size = 0
    for block in blocks:
        if held and size + block.nbytes > _CHUNK_BYTES:
            yield Block.concat(held)
            held = []
            size = 0
        held.append(block)
        size += block.nbytes
    if held:
        yield Block.concat(held)
