"""Applying an operator's verdicts to the steps and the episode rows that pass through a writer."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.episode_rows import Row, tables_by_type
from expstore.schema.episodes import EPISODE_SCHEMA, REVISION, Scalar
from expstore.schema.ids import distinct, is_among
from expstore.storage.tables import episode_files


class Verdict(NamedTuple):
    """More `tags` for an episode that has steps. With None in their place it is discarded."""

    episode: int
    tags: Mapping[str, Scalar | None] | None


class Verdicts:
    """The verdicts that still have rows to change.

    A verdict may come after its episode's row was sealed. So the rows of the *latest* episodes,
    which are the only ones that can still get one, are kept, and go out again as revisions.
    """

    def __init__(self) -> None:
        self._latest = np.empty(0, np.int64)
        self._sealed_rows: list[pa.Table] = []
        self._tags: dict[int, dict[str, Scalar | None]] = {}
        self._discarded: set[int] = set()
        # No sealed row shows the verdicts on these episodes yet.
        self._to_revise: set[int] = set()
        self._to_delete: set[int] = set()

    def add(self, verdicts: Iterable[Verdict], latest: Array) -> None:
        """Take the verdicts that come with a chunk, before its steps."""
        self._latest = np.sort(latest)
        for episode, tags in verdicts:
            if tags is not None:
                self._tags.setdefault(episode, {}).update(tags)
                self._to_revise.add(episode)
            elif episode not in self._discarded:
                self._discarded.add(episode)
                self._to_delete.add(episode)

    def without_discarded(self, steps: Block) -> Block:
        if not self._discarded:
            return steps
        is_discarded = is_among(steps["episode"], _sorted(self._discarded))
        # An episode that loses its first step here has left no trace, and needs no tombstone.
        self._to_delete -= set(steps["episode"][is_discarded & (steps["t"] == 0)].tolist())
        return steps.filter(~is_discarded)

    def applied_to(self, tables: list[pa.Table]) -> list[pa.Table]:
        """The rows to seal in place of these, which are in the order in which they were made."""
        if self._tags:
            tables = self._tagged(tables)
        if len(self._latest):
            self._keep_latest(tables)
        if self._to_delete:
            tables = [*tables, episode_files.tombstones(_sorted(self._to_delete))]
            self._to_delete = set()
        return tables

    def forget_settled(self) -> None:
        """Call this once every row so far is sealed. Only the latest episodes can get more."""
        latest = set(self._latest.tolist())
        self._tags = {episode: self._tags[episode] for episode in self._tags.keys() & latest}
        self._discarded &= latest

    def _tagged(self, tables: Sequence[pa.Table]) -> list[pa.Table]:
        rows: dict[int, Row] = {}
        for table in _only(self._sealed_rows, _sorted(self._to_revise - self._discarded)):
            for row in table.to_pylist():
                rows[row["episode"]] = row | {REVISION: (row.get(REVISION) or 0) + 1}
        self._to_revise = set()

        judged = _sorted(self._tags)
        for table in _only(tables, judged):
            rows |= {row["episode"]: row for row in table.to_pylist()}
        tagged = tables_by_type(row | self._tags[episode] for episode, row in rows.items())
        return [*map(_without_empty_tags, _other_than(tables, judged)), *tagged]

    def _keep_latest(self, tables: Sequence[pa.Table]) -> None:
        kept = _only(self._sealed_rows, self._latest)
        for table in _only(tables, self._latest):
            kept = [*_other_than(kept, distinct(table["episode"].to_numpy())), table]
        self._sealed_rows = kept


def _sorted(episodes: Collection[int]) -> Array:
    return np.sort(np.fromiter(episodes, np.int64, len(episodes)))


def _only(tables: Iterable[pa.Table], ids: Array) -> list[pa.Table]:
    """The tables' rows of the episodes with these sorted ids."""
    parts = (table.filter(is_among(table["episode"].to_numpy(), ids)) for table in tables)
    return [part for part in parts if len(part)]


def _other_than(tables: Iterable[pa.Table], ids: Array) -> list[pa.Table]:
    parts = (table.filter(~is_among(table["episode"].to_numpy(), ids)) for table in tables)
    return [part for part in parts if len(part)]


def _without_empty_tags(table: pa.Table) -> pa.Table:
    """The type of a column would otherwise widen its tag, although all its values were replaced."""
    empty = (name for name in table.column_names if table[name].null_count == len(table))
    return table.drop_columns([name for name in empty if name not in EPISODE_SCHEMA.names])
