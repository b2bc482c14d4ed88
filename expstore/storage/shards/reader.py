"""Decoding shards of either format into blocks, in bounded memory."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from expstore.errors import DamageError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import EPISODE, Column, Schema, T
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.parallel import fetch_ahead
from expstore.storage.records.documents import MalformedError
from expstore.storage.records.files import File, Shard
from expstore.storage.shards.decoding import UndecodedError, decoding
from expstore.storage.shards.parquet import in_memory, row_groups

# Given `episode` and `t`, says which rows to keep.
RowFilter = Callable[[Block], Array]

# Fetching this much costs about the same as making one more remote request.
_REQUEST_BYTES = 2 * 2**20


class _Group(Protocol):
    rows: int

    def read(self, columns: Sequence[Column]) -> Block: ...


def read_blocks(
    folder: Folder,
    schema: Schema,
    shards: Sequence[Shard],
    columns: Sequence[Column],
    *,
    keep: RowFilter | None = None,
    verify: bool,
) -> Iterator[Block]:
    """The shards' rows in file order. Raises `DamageError`, naming the file.

    With `verify` each shard is fetched whole and checked against the log's checksum first.
    Without it only the needed parts of a Parquet shard are fetched, and its pages' checksums
    are checked.
    """

    def is_fetched_whole(shard: Shard) -> bool:
        is_small = folder.is_remote and shard.size <= _REQUEST_BYTES
        return verify or shard.format == "jsonl" or is_small

    def fetch(shard: Shard) -> Any:
        if not is_fetched_whole(shard):
            buffer_size = _REQUEST_BYTES if folder.is_remote else io.DEFAULT_BUFFER_SIZE
            return io.BufferedReader(_RangeReader(folder, shard), buffer_size)
        if verify or shard.format == "jsonl":
            return shard.read(folder)
        return shard.read_range(folder, 0, shard.size)

    sources = fetch_ahead(
        fetch,
        shards,
        overlap=folder.is_remote or verify,
        size=lambda shard: shard.size if is_fetched_whole(shard) else 0,
    )
    for shard, source in zip(shards, sources, strict=True):
        held = [
            column for column in columns if shard.counts.get(column.name) or column.name in _KEYS
        ]
        is_checked = verify or shard.format == "jsonl"
        with _decoding(folder, shard, is_checked=is_checked):
            if unknown := shard.counts.keys() - schema.stored.keys():
                raise MalformedError(
                    f"the log gives it a column {min(unknown)!r}, which is not defined"
                )
            rows = 0
            for group in _groups(shard, source, schema):
                rows += group.rows
                block = _read_group(group, held, keep)
                if block.rows:
                    _check_nulls(block, shard, held)
                    yield block
            if rows != shard.rows:
                raise MalformedError(f"it has {rows:,} rows, and the log says {shard.rows:,}")


_KEYS = ("episode", "t", "terminated", "truncated")


@contextmanager
def _decoding(folder: Folder, file: File, *, is_checked: bool) -> Iterator[None]:
    """If a file that was not checked fails to decode, its checksum tells whether it is damaged."""
    try:
        with decoding(folder.locate(file.path)):
            yield
    except (DamageError, UndecodedError):
        if not is_checked:
            file.read(folder)
        raise


def _groups(shard: Shard, source: Any, schema: Schema) -> Iterator[_Group]:
    if shard.format == "parquet":
        return row_groups(in_memory(source) if isinstance(source, bytes) else source, shard.rows)
    from expstore.storage.shards.jsonl import line_groups

    return line_groups(source, schema, shard.compressed)


def _read_group(group: _Group, columns: Sequence[Column], keep: RowFilter | None) -> Block:
    if keep is None:
        return group.read(columns)
    keys = group.read([EPISODE, T])
    if not (keys.is_full("episode") and keys.is_full("t")):
        raise MalformedError("a row has no episode or no t")
    mask = keep(keys)
    if not mask.any():
        return Block(0)
    block = group.read([column for column in columns if column not in (EPISODE, T)])
    block.values |= {column.name: keys[column.name] for column in columns if column in (EPISODE, T)}
    return block.filter(mask)


def _check_nulls(block: Block, shard: Shard, columns: Sequence[Column]) -> None:
    for column in columns:
        if (column.name in _KEYS or shard.is_full(column.name)) and not block.is_full(column.name):
            raise MalformedError(f"column {column.name!r} has nulls that it may not")


class _RangeReader(io.RawIOBase):
    def __init__(self, folder: Folder, file: File) -> None:
        self._folder, self._file, self._position = folder, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._file.size)
        if end <= self._position:
            return 0
        data = self._file.read_range(self._folder, self._position, end)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
