"""Decoding shards of either format into blocks, in bounded memory."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from expstore.errors import DamageError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import EPISODE, Column, Schema, T
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.records.documents import MalformedError
from expstore.storage.records.files import File, Shard
from expstore.storage.shards.decoding import UndecodedError, decoding
from expstore.storage.shards.formats import FORMATS, Group

# A filter takes a block of `episode` and `t`, and returns a mask of the rows to keep.
RowFilter = Callable[[Block], Array]

# Fetching this much costs about the same as making one more remote request.
_REQUEST_BYTES = 2 * 2**20
_NEVER_NULL = ("episode", "t", "terminated", "truncated")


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

    def is_checked(shard: Shard) -> bool:
        return verify or not FORMATS[shard.format].can_be_read_in_parts

    def is_fetched_whole(shard: Shard) -> bool:
        return is_checked(shard) or (folder.is_remote and shard.size <= _REQUEST_BYTES)

    def fetch(shard: Shard) -> bytes | io.BufferedReader:
        if is_checked(shard):
            return shard.read(folder)
        if is_fetched_whole(shard):
            return shard.read_range(folder, 0, shard.size)
        buffer_size = _REQUEST_BYTES if folder.is_remote else io.DEFAULT_BUFFER_SIZE
        return io.BufferedReader(_RangeReader(folder, shard), buffer_size)

    sources = fetch_ahead(
        fetch,
        shards,
        overlap=folder.is_remote or verify,
        size=lambda shard: shard.size if is_fetched_whole(shard) else 0,
    )
    for shard, source in zip(shards, sources, strict=True):
        present = [c for c in columns if shard.counts.get(c.name) or c.name in _NEVER_NULL]
        with _decoding(folder, shard, is_checked=is_checked(shard)):
            if unknown := shard.counts.keys() - schema.stored.keys():
                raise MalformedError(
                    f"the log gives it a column {min(unknown)!r}, which is not defined"
                )
            rows = 0
            for group in FORMATS[shard.format].groups(source, shard, schema):
                rows += group.rows
                block = _read_group(group, present, keep)
                if block.rows:
                    _check_nulls(block, shard, present)
                    yield block
            if rows != shard.rows:
                raise MalformedError(f"it has {rows:,} rows, and the log says {shard.rows:,}")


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


def _read_group(group: Group, columns: Sequence[Column], keep: RowFilter | None) -> Block:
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
        must_be_full = column.name in _NEVER_NULL or shard.is_full(column.name)
        if must_be_full and not block.is_full(column.name):
            raise MalformedError(f"column {column.name!r} has nulls that it may not")


class _RangeReader(io.RawIOBase):
    """A stored file as a binary file, each read of which is one request."""

    def __init__(self, folder: Folder, file: File) -> None:
        self._folder = folder
        self._file = file
        self._position = 0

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
