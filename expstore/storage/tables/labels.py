"""The labels of a store. A *label* is the value that `Store.tag` gave to one tag of one episode.

Labels come in tables of `episode`, `_version` and some tags. Each row sets all of its table's tags,
to null as well. The highest version counts, so the order and grouping of tables do not matter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from expstore.schema.arrays import Array
from expstore.schema.episode_rows import in_groups
from expstore.schema.ids import distinct, find

VERSION = "_version"
KEYS = ("episode", VERSION)
_ROWS_AT_ONCE = 2**18


class Labels:
    """The labels that stand, having been replaced by no later one. It never changes.

    `by_tag` has a table for each type that a tag's labels have. Those are sorted by id, and no id
    is in two of them. `version` is that of the newest label.
    """

    def __init__(self, by_tag: Mapping[str, Sequence[pa.Table]], version: int = 0) -> None:
        self.by_tag = by_tag
        self.version = version

    @staticmethod
    def empty() -> Labels:
        return Labels({})

    def extended(self, tables: Iterable[pa.Table]) -> Labels:
        """The labels that stand once these are added. Only a few `tables` are held at a time."""
        extended = self
        for waiting in in_groups(tables, _ROWS_AT_ONCE):
            extended = extended._with(waiting)
        return extended

    def _with(self, tables: Iterable[pa.Table]) -> Labels:
        added = defaultdict(list)
        version = self.version
        for table in tables:
            version = int(table[VERSION].to_numpy().max(initial=version))
            for tag in tags_of(table):
                added[tag].append(table.select([*KEYS, tag]))
        merged = {tag: _standing([*self.by_tag.get(tag, ()), *added[tag]]) for tag in added}
        return Labels({**self.by_tag, **merged}, version)

    def tables(self) -> list[pa.Table]:
        return [table for tables in self.by_tag.values() for table in tables]

    def ids_after(self, version: int) -> Array:
        """The sorted ids of the episodes that have a label of a later version."""
        ids = [np.empty(0, np.int64)]
        if version < self.version:
            ids += [t["episode"].to_numpy()[t[VERSION].to_numpy() > version] for t in self.tables()]
        return distinct(np.concatenate(ids))

    def values_of(self, tag: str, ids: Array) -> Iterator[tuple[Array, pa.ChunkedArray]]:
        """For each type of the tag: which of the ids have such a label, and a value for every id.

        The values of the other ids are null. A type that none of the ids has is left out.
        """
        for table in self.by_tag[tag]:
            positions, is_labelled = find(table["episode"].to_numpy(), ids)
            if is_labelled.any():
                yield is_labelled, table[tag].take(pa.array(positions, mask=~is_labelled))


def tags_of(table: pa.Table) -> list[str]:
    """The tags that a table of labels sets. Later formats may add names with an underscore."""
    return [name for name in table.column_names if name != "episode" and name[:1] != "_"]


def _standing(tables: Sequence[pa.Table]) -> list[pa.Table]:
    """The newest label of each episode among tables of one tag, in a table for each type."""
    by_schema = defaultdict(list)
    for table in tables:
        by_schema[table.schema].append(table)
    typed = [pa.concat_tables(alike) for alike in by_schema.values()]
    keys = pa.concat_tables(table.select(KEYS) for table in typed)
    ids = keys["episode"].to_numpy()
    order = np.lexsort((keys[VERSION].to_numpy(), ids))
    ordered = ids[order]
    newest = order[np.append(ordered[1:] != ordered[:-1], True)]

    standing = []
    start = 0
    for table in typed:
        own = newest[(start <= newest) & (newest < start + len(table))] - start
        start += len(table)
        if len(own):
            standing.append(table.take(own).combine_chunks())
    return standing
