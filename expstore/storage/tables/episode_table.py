"""The one table that rows of episodes add up to, held so that adding to it is cheap.

The table is cut by id into *pieces* of bounded size. New rows replace only the pieces that they
fall into, so the tables of successive versions share all the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from operator import attrgetter

import numpy as np
import pyarrow as pa

from expstore.schema.agents import STORED_RETURN
from expstore.schema.arrays import Array
from expstore.schema.episode_rows import in_groups
from expstore.schema.episodes import EPISODE_SCHEMA, REVISION, WIDENING
from expstore.schema.ids import find, is_among
from expstore.storage.tables.labels import Labels
from expstore.support.caching import cached_property

# Smaller pieces are quicker to replace, and fewer pieces are quicker to read.
PIECE_ROWS = 2**15
_MANY_PIECES = 8
DELETED_LENGTH = 2**63 - 1
WIDENESS = {kind: width for width, kind in enumerate(WIDENING.values())}
_BUILT_IN_NAMES = frozenset(EPISODE_SCHEMA.names)
_NO_TAGS = _BUILT_IN_NAMES | {REVISION}


class EpisodeTable:
    """The current row of each episode that is not deleted, ordered by id. It never changes.

    Attributes:
        schema: The built-in columns, then tags, then infos, each of the widest type it was given.
            For a tag that has labels, only the values that stand count.
        deleted: The sorted ids of the episodes that have a tombstone.
        labels: They take the place of the tags in any row, however late that comes.
    """

    def __init__(
        self, schema: pa.Schema, pieces: Sequence[_Piece], deleted: Array, labels: Labels
    ) -> None:
        self.schema = _with_labelled_tags(schema, pieces, labels)
        self.deleted = deleted
        self.labels = labels
        self._pieces = pieces
        self._first_ids = np.array([piece.first_id for piece in pieces], np.int64)

    @staticmethod
    def empty() -> EpisodeTable:
        return EpisodeTable(EPISODE_SCHEMA, [], np.empty(0, np.int64), Labels.empty())

    def __len__(self) -> int:
        return sum(len(piece.ids) for piece in self._pieces)

    @cached_property
    def whole(self) -> pa.Table:
        """All rows. They share the pieces' memory."""
        return self._joined(piece.shown_as(self.schema) for piece in self._pieces)

    def extended(self, tables: Iterable[pa.Table]) -> EpisodeTable:
        """The table that also has these rows. Only a few of the `tables` are held at a time."""
        extended = self
        for waiting in in_groups(tables, PIECE_ROWS):
            extended = extended._with(waiting)
        if len(extended._pieces) > len(self._pieces) + _MANY_PIECES:
            # Arrow would keep the memory that it decoded into, where Polars cannot use it.
            pa.default_memory_pool().release_unused()
        return extended

    def labelled(self, tables: Iterable[pa.Table]) -> EpisodeTable:
        """The table that also has these labels, of which the new ones are of later versions."""
        labels = self.labels.extended(tables)
        if labels is self.labels:
            return self
        pieces = list(self._pieces)
        for number, _ in self._parts_by_piece(labels.ids_after(self.labels.version)):
            pieces[number] = _Piece(_with_labels(pieces[number].rows, labels))
        return EpisodeTable(self.schema, pieces, self.deleted, labels)

    def lengths_of(self, ids: Array) -> Array:
        """The length of each episode with one of these sorted ids, or 0 if it is not here."""
        return self._look_up(ids, attrgetter("lengths"))

    def changed_since(self, earlier: EpisodeTable) -> pa.Table:
        """The rows of the episodes that are new, longer or retagged. Shared pieces need no look."""
        shared = set(earlier._pieces)
        relabelled = self.labels.ids_after(earlier.labels.version)
        changed = []
        for piece in self._pieces:
            if piece not in shared:
                has_changed = piece.lengths > earlier.lengths_of(piece.ids)
                has_changed |= is_among(piece.ids, relabelled)
                if piece.revisions.any():
                    before = earlier._look_up(piece.ids, attrgetter("revisions"))
                    has_changed |= piece.revisions > before
                changed.append(piece.shown_as(self.schema).take(np.flatnonzero(has_changed)))
        return self._joined(changed)

    def _look_up(self, ids: Array, numbers_of: Callable[[_Piece], Array]) -> Array:
        """A number for each of these sorted ids, which is 0 for an episode that is not here."""
        numbers = np.zeros(len(ids), np.int64)
        for number, part in self._parts_by_piece(ids):
            piece = self._pieces[number]
            positions, is_found = find(piece.ids, ids[part])
            numbers[part][is_found] = numbers_of(piece)[positions[is_found]]
        return numbers

    def _joined(self, tables: Iterable[pa.Table]) -> pa.Table:
        return pa.concat_tables(list(tables) or [self.schema.empty_table()])

    def _parts_by_piece(self, ids: Array) -> Iterator[tuple[int, slice]]:
        """The number of each piece that some of the sorted ids fall into, and where those are."""
        if self._pieces:
            edges = np.concatenate([[0], np.searchsorted(ids, self._first_ids[1:]), [len(ids)]])
            for number in np.flatnonzero(np.diff(edges)).tolist():
                yield number, slice(*edges[number : number + 2].tolist())

    def _with(self, tables: Sequence[pa.Table]) -> EpisodeTable:
        # Most commits have the same columns as the one before, and are quicker to handle together.
        tables = [pa.concat_tables(alike) for _, alike in groupby(tables, attrgetter("schema"))]
        rows = current([_with_stored_names(table) for table in tables])
        ids = rows["episode"].to_numpy()
        _, was_deleted = find(self.deleted, ids)
        if was_deleted.any():
            rows = rows.filter(~was_deleted)
            ids = ids[~was_deleted]
        rows = _with_labels(rows, self.labels)

        pieces = list(self._pieces) or _first_pieces(rows)
        # Going backwards keeps the numbers of the pieces that are still to come.
        for number, part in reversed(list(self._parts_by_piece(ids))):
            pieces[number : number + 1] = pieces[number].joined_by(rows[part])

        deleted = self.deleted
        if len(newly_deleted := ids[is_tombstone(rows)]):
            deleted = np.insert(deleted, np.searchsorted(deleted, newly_deleted), newly_deleted)
        return EpisodeTable(_widened(self.schema, tables), pieces, deleted, self.labels)


@dataclass(eq=False)
class _Piece:
    """Some neighbouring rows, which need no column in which they have no value.

    A tag has a column for each type that it was given in. That way each value is converted straight
    to the widest type, whenever that turns up.
    """

    rows: pa.Table
    _shown: pa.Table | None = None

    def __post_init__(self) -> None:
        self.ids: Array = self.rows["episode"].to_numpy()
        self.first_id = int(self.ids[0])

    @cached_property
    def lengths(self) -> Array:
        """Only episodes are sure to have these. The evals table is made of pieces too."""
        return np.asarray(self.rows["episode_length"].to_numpy())

    @cached_property
    def revisions(self) -> Array:
        return _revisions(self.rows)

    @cached_property
    def filled(self) -> frozenset[str]:
        """The stored names of the columns that have a value."""
        columns = zip(self.rows.column_names, self.rows.columns, strict=True)
        return frozenset(name for name, column in columns if column.null_count < len(column))

    def joined_by(self, rows: pa.Table) -> list[_Piece]:
        """The pieces that take this one's place when it gets these rows, which are sorted."""
        is_large = len(self.ids) >= PIECE_ROWS // 2
        if is_large and rows["episode"][0].as_py() > self.ids[-1]:
            return [self, *_cut(rows)]
        return _cut(current([self.rows, rows]))

    def shown_as(self, schema: pa.Schema) -> pa.Table:
        """The rows with the columns of the whole table."""
        shown = self._shown
        if shown is None or shown.schema != schema:
            stored = dict(zip(self.rows.column_names, self.rows.columns, strict=True))
            columns = [self._column(field, stored) for field in schema]
            shown = self._shown = pa.Table.from_arrays(columns, schema=schema)
        return shown

    def _column(self, field: pa.Field, stored: dict[str, pa.ChunkedArray]) -> pa.ChunkedArray:
        names = [field.name] if field.name in _BUILT_IN_NAMES else _stored_names(field.name)
        parts = [stored[name] for name in names if name in stored]
        if not parts:
            return _nulls(field.type, PIECE_ROWS)[: len(self.ids)]
        column, *others = (
            part if part.type == field.type else part.cast(field.type, safe=False) for part in parts
        )
        for other in others:
            column = column.fill_null(other)
        return column


def current(tables: Sequence[pa.Table]) -> pa.Table:
    """The longest row of each episode, in its last revision, ordered by id."""
    table = pa.concat_tables(tables, promote_options="default")
    episode = table["episode"].to_numpy()
    if (episode[1:] > episode[:-1]).all():
        return table
    order = np.lexsort((_revisions(table), table["episode_length"].to_numpy(), episode))
    return table.take(order[np.append(np.diff(episode[order]) != 0, True)])


def _revisions(table: pa.Table) -> Array:
    if REVISION not in table.column_names:
        return np.zeros(len(table), np.int8)
    return np.asarray(table[REVISION].fill_null(0).to_numpy())


def is_tombstone(table: pa.Table) -> Array:
    return np.asarray(table["episode_length"].to_numpy() == DELETED_LENGTH)


def is_unknown(name: str) -> bool:
    """Whether a later format has added this column, as it may with a leading underscore."""
    return (
        name.startswith("_") and name not in _BUILT_IN_NAMES and not name.startswith(STORED_RETURN)
    )


def _first_pieces(rows: pa.Table) -> list[_Piece]:
    # Most stores fit in one piece, which would save too little memory to be worth a copy.
    if 0 < len(rows) <= PIECE_ROWS and not is_tombstone(rows).any():
        return [_Piece(rows.combine_chunks())]
    return _cut(rows)


def _cut(rows: pa.Table) -> list[_Piece]:
    """Pieces of equal size that hold these sorted rows, less their tombstones."""
    if (is_deleted := is_tombstone(rows)).any():
        rows = rows.filter(~is_deleted)
    count = -(-len(rows) // PIECE_ROWS)
    edges = np.linspace(0, len(rows), count + 1).astype(int).tolist()
    return [_Piece(_compact(rows[start:stop])) for start, stop in pairwise(edges)]


def _compact(rows: pa.Table) -> pa.Table:
    """A copy of the columns that have values. A slice would keep all its source in memory."""
    with_values = [n for n, column in enumerate(rows.columns) if column.null_count < len(rows)]
    rows = rows.select(with_values)
    # Arrow copies a column only if that has several chunks.
    chunked = pa.concat_tables([rows, rows[:0]])
    # Arrow's own pool would take half as much memory again for many buffers of this size.
    return chunked.combine_chunks(pa.system_memory_pool())


@cache
def _nulls(kind: pa.DataType, count: int) -> pa.Array:
    """Every piece that lacks a column of this type shows a slice of these."""
    return pa.nulls(count, kind)


def _stored_name(tag: str, kind: pa.DataType) -> str:
    # No tag starts with an underscore, and no built-in column has a slash.
    return f"_{WIDENESS[kind]}/{tag}"


def _stored_names(tag: str) -> dict[str, pa.DataType]:
    return {_stored_name(tag, kind): kind for kind in WIDENESS}


def _with_stored_names(table: pa.Table) -> pa.Table:
    """The table with its tags and infos named as in a piece, and without any unknown columns."""
    if unknown := [name for name in table.column_names if is_unknown(name) and name != REVISION]:
        table = table.drop_columns(unknown)
    fields = zip(table.column_names, table.schema.types, strict=True)
    names = [name if name in _NO_TAGS else _stored_name(name, kind) for name, kind in fields]
    return table.rename_columns(names)


def _with_labels(rows: pa.Table, labels: Labels) -> pa.Table:
    """Rows that are named as in a piece, with their labels in place of the tags that they had."""
    if not labels.by_tag:
        return rows
    ids = rows["episode"].to_numpy()
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    for tag in labels.by_tag:
        for is_labelled, values in labels.values_of(tag, ids):
            unlabelled = pa.array(np.arange(len(ids)), mask=is_labelled)
            for name in _stored_names(tag).keys() & columns.keys():
                columns[name] = columns[name].take(unlabelled)
            name = _stored_name(tag, values.type)
            columns[name] = values.fill_null(columns[name]) if name in columns else values
    return pa.table(columns)


def _with_labelled_tags(schema: pa.Schema, pieces: Sequence[_Piece], labels: Labels) -> pa.Schema:
    """The schema in which each tag that has labels is as wide as its values in the pieces.

    So a value of a wrong type leaves no trace once it is replaced. A tag that has lost all its
    values keeps its column, for the sake of the queries that name it.
    """
    if not labels.by_tag:
        return schema
    filled = frozenset().union(*(piece.filled for piece in pieces))
    fields = [field for field in schema if field.name not in labels.by_tag]
    for tag, tables in labels.by_tag.items():
        types = [kind for name, kind in _stored_names(tag).items() if name in filled]
        types = types or [table[tag].type for table in tables]
        fields.append(pa.field(tag, max(types, key=WIDENESS.__getitem__)))
    return _widened(pa.schema(fields), [])


def _widened(schema: pa.Schema, tables: Iterable[pa.Table]) -> pa.Schema:
    """The schema with the tags and infos of these tables as well."""
    widest: dict[str, pa.DataType] = {}
    for given in (schema, *(table.schema for table in tables)):
        for name, kind in zip(given.names, given.types, strict=True):
            if name not in _BUILT_IN_NAMES and not is_unknown(name):
                widest[name] = max(kind, widest.get(name, kind), key=WIDENESS.__getitem__)
    names = sorted(widest, key=lambda name: (name.startswith("info/"), name))
    return pa.schema([*EPISODE_SCHEMA, *((name, widest[name]) for name in names)])
