"""Parquet files of episode rows. `episode_table.py` has the one table that they add up to.

A commit holds a row for each episode that it continues, so the longest row is the current one.
Files keep tags in the types they were given; only the final table widens them. That makes the
result independent of how rows were grouped into files.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from expstore.schema.arrays import Array
from expstore.schema.episode_rows import table_of
from expstore.schema.episodes import EPISODE_SCHEMA, REVISION
from expstore.storage.folders.folder import Folder
from expstore.storage.records.documents import MalformedError
from expstore.storage.records.files import File, Upload, new_upload
from expstore.storage.shards.decoding import decoding
from expstore.storage.shards.parquet.files import check_names, encode_table, open_whole
from expstore.storage.tables.episode_table import (
    DELETED_LENGTH,
    PIECE_ROWS,
    WIDENESS,
    EpisodeTable,
    current,
    is_tombstone,
    is_unknown,
)

_BUILT_IN_TYPES = dict(zip(EPISODE_SCHEMA.names, EPISODE_SCHEMA.types, strict=True))
_MERGED_BYTES = 16 * 2**20
# Merging pads each table with the others' columns, which is costly if there are very many.
_MERGED_COLUMNS = 256
_NEVER_NULL = ("episode", "episode_length", "outcome", "_has_steps")


def encode(tables: Iterable[pa.Table], directory: str = "episodes") -> Iterator[Upload[File]]:
    """Merge the tables into as few files as their tags' types allow, in bounded memory."""
    groups: list[tuple[dict[str, pa.DataType], list[pa.Table]]] = []
    pending_bytes = 0
    for table in tables:
        types = _types(table)
        for known, group in groups:
            is_narrow = len(known | types) <= _MERGED_COLUMNS
            if is_narrow and all(known.get(name, kind) == kind for name, kind in types.items()):
                known.update(types)
                group.append(table)
                break
        else:
            groups.append((types, [table]))
        pending_bytes += table.nbytes
        if pending_bytes >= _MERGED_BYTES:
            yield from (_upload(group, directory) for _, group in groups)
            groups = []
            pending_bytes = 0
    yield from (_upload(group, directory) for _, group in groups)


def _upload(tables: Sequence[pa.Table], directory: str) -> Upload[File]:
    merged = current(tables)
    return new_upload(File, [encode_table(merged)], directory, "parquet", rows=len(merged))


def tombstones(ids: Array) -> pa.Table:
    """Rows that delete these episodes. They outlast any steps that a live writer still adds."""
    given = {"episode_length": DELETED_LENGTH, "outcome": "deleted", "_has_steps": False}
    columns = {name: pa.repeat(value, len(ids)) for name, value in given.items()}
    return table_of(columns | {"episode": pa.array(ids)})


def deleted(tables: Sequence[pa.Table]) -> Array:
    """The ids of the episodes that have a tombstone in these tables."""
    ids = [table["episode"].to_numpy()[is_tombstone(table)] for table in tables]
    return np.concatenate([np.empty(0, np.int64), *ids])


def read(folder: Folder, file: File, never_null: Sequence[str] = _NEVER_NULL) -> pa.Table:
    """The rows of one file. Raises `DamageError` unless they are what the format allows."""
    return pa.concat_tables(decode(folder, file, file.read(folder), never_null))


def decode(
    folder: Folder, file: File, data: bytes, never_null: Sequence[str] = _NEVER_NULL
) -> Iterator[pa.Table]:
    """`read` for a file whose bytes are at hand, a bounded number of rows at a time."""
    with decoding(folder.locate(file.path)):
        opened = open_whole(data, file.rows)
        if file.rows <= PIECE_ROWS:
            yield _checked(opened.read(use_threads=False), never_null)
            return
        for batch in opened.iter_batches(PIECE_ROWS, use_threads=False):
            yield _checked(pa.Table.from_batches([batch]), never_null)


def _checked(table: pa.Table, never_null: Sequence[str]) -> pa.Table:
    table.validate(full=True)
    types = _types(table)
    check_names(table.column_names, [*_BUILT_IN_TYPES, *never_null, *types])
    for name in never_null:
        if table[name].null_count:
            raise MalformedError(f"column {name!r} has nulls that it may not")
    for name, kind in types.items():
        is_allowed = kind == _BUILT_IN_TYPES[name] if name in _BUILT_IN_TYPES else kind in WIDENESS
        if not is_allowed and not is_unknown(name):
            raise MalformedError(f"column {name!r} has a wrong type")
    if types.get(REVISION, pa.int64()) != pa.int64():
        raise MalformedError(f"column {REVISION!r} has a wrong type")
    if table["episode_length"].to_numpy().min(initial=1) < 1:
        raise MalformedError("an episode has no steps")
    return table


def resolve(tables: Iterable[pa.Table]) -> pa.Table:
    """The table that the files' rows add up to: built-in columns, then tags, then infos."""
    return EpisodeTable.empty().extended(tables).whole


def _types(table: pa.Table) -> dict[str, pa.DataType]:
    schema = table.schema
    return dict(zip(schema.names, schema.types, strict=True))
