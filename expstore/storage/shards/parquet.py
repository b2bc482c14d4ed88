"""Parquet shards: one row group per block."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from expstore.schema.block import Block
from expstore.schema.columns import Column
from expstore.schema.limits import MAX_BLOCK_BYTES
from expstore.storage.records.documents import MalformedError
from expstore.storage.records.entry import ColumnRecord
from expstore.storage.records.record import FORMAT_VERSION
from expstore.storage.shards.arrow import from_arrow, to_arrow

_WIDTHS = {
    "BOOLEAN": 1,
    "INT32": 4,
    "FLOAT": 4,
    "BYTE_ARRAY": 4,
    "INT64": 8,
    "DOUBLE": 8,
    "INT96": 12,
}
_PLAIN = frozenset({"PLAIN", "RLE"})


class ParquetEncoder:
    """Builds a shard in memory. Its columns, and which of them are `sparse`, are fixed."""

    def __init__(self, columns: Sequence[Column], sparse: Collection[str]) -> None:
        self._columns, self._sparse = columns, frozenset(sparse)
        self._schema = pa.schema(
            {
                column.name: column.kind.arrow_type(sparse=column.name in sparse)
                for column in columns
            },
            metadata=described(columns),
        )
        # Arrow's own pool would hold on to each size that this has outgrown.
        self._sink = pa.BufferOutputStream(pa.system_memory_pool())
        self._writer = pq.ParquetWriter(self._sink, self._schema, **_settings(columns))

    @property
    def size(self) -> int:
        return int(self._sink.tell())

    def add(self, block: Block) -> None:
        arrays = [to_arrow(block, c, sparse=c.name in self._sparse) for c in self._columns]
        table = pa.Table.from_arrays(arrays, schema=self._schema)
        # Nulls take no room in a block, but do once decoded.
        rows = max(1, MAX_BLOCK_BYTES // 4 // (8 * len(self._columns)))
        self._writer.write_table(table, row_group_size=min(block.rows, rows))

    def finish(self) -> bytes:
        self._writer.close()
        return bytes(self._sink.getvalue())


def described(columns: Sequence[Column]) -> dict[str, str]:
    """The metadata that gives each column's dtype and shape."""
    records = [ColumnRecord.of(column).members() for column in columns]
    description = {"format": FORMAT_VERSION, "columns": records}
    return {"expstore": json.dumps(description)}


def in_memory(data: bytes) -> pa.BufferReader:
    """A copy that Arrow owns.

    Its threads may be the last to let go of a buffer. With one of Python's they would need the
    interpreter, and abort the process if that is exiting.
    """
    buffer = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(buffer).write(data)
    return pa.BufferReader(buffer)


def _settings(columns: Sequence[Column]) -> dict[str, Any]:
    # pyarrow silently ignores a setting for a list column unless it names the innermost element.
    leaves = {
        c.name + ".list.element" * (0 if c.kind.is_packed else len(c.shape)): c for c in columns
    }
    # DuckDB cannot read float16 in the encoding that the wider floats get.
    floats = [
        leaf
        for leaf, c in leaves.items()
        if c.dtype.kind == "f" and c.dtype.itemsize > 2 and not c.kind.is_packed
    ]
    return {
        "compression": "zstd",
        # Pixels shrink by matching earlier frames in their page, which takes a longer search.
        "compression_level": {leaf: 3 if c.kind.is_packed else 1 for leaf, c in leaves.items()},
        "column_encoding": dict.fromkeys(floats, "BYTE_STREAM_SPLIT")
        | dict.fromkeys(("episode", "t"), "DELTA_BINARY_PACKED"),
        # zstd removes repeats as well, and leaves the footer's sizes true to the decoded ones.
        "use_dictionary": False,
        "write_statistics": ["episode"],
        "write_page_checksum": True,
        # Pages end only between batches. Numbers go quicker in large ones, and pixels are large.
        "write_batch_size": 1024
        if any(c.kind.is_packed or not c.kind.has_fixed_size for c in columns)
        else 2**16,
    }


def open_parquet(source: Any, rows: int) -> pq.ParquetFile:
    try:
        file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
    except UnicodeDecodeError as error:
        raise MalformedError("the name of a column is not UTF-8") from error
    if file.metadata.num_rows != rows:
        raise MalformedError(f"it has {file.metadata.num_rows:,} rows, and the log says {rows:,}")
    return file


def check_names(found: Sequence[str], wanted: Iterable[str]) -> None:
    """Refuse a table that does not have each wanted column exactly once."""
    counts = Counter(found)
    for name in wanted:
        if counts[name] != 1:
            raise MalformedError(f"column {name!r} is missing or repeated")


def check_size(file: pq.ParquetFile, groups: Iterable[int]) -> None:
    """Refuse row groups that would decode to more than the limit, going by the footer."""
    metadata, total = file.metadata, 0
    for group in map(metadata.row_group, groups):
        for number in range(group.num_columns):
            chunk = group.column(number)
            kind = chunk.physical_type
            if kind == "BYTE_ARRAY" and not _PLAIN.issuperset(chunk.encodings):
                raise MalformedError(
                    f"{chunk.path_in_schema!r} has an encoding that hides its size"
                )
            width = _WIDTHS.get(kind) or metadata.schema.column(number).length
            total += max(
                max(chunk.num_values, group.num_rows) * width, chunk.total_uncompressed_size
            )
    if total > MAX_BLOCK_BYTES:
        raise MalformedError(f"it decodes to more than {MAX_BLOCK_BYTES:,} bytes at once")


def encode_table(table: pa.Table) -> bytes:
    """A file of one of the small tables."""
    sink = pa.BufferOutputStream()
    # With no dictionary, the sizes in the footer say how much memory the file takes.
    settings = {"write_statistics": False, "store_schema": False, "use_dictionary": False}
    pq.write_table(table, sink, compression="zstd", **settings)
    return bytes(sink.getvalue())


def open_whole(data: bytes, rows: int) -> pq.ParquetFile:
    """Refuses a file that is too large to decode at once."""
    file = open_parquet(in_memory(data), rows)
    check_size(file, range(file.num_row_groups))
    return file


class RowGroup:
    """One block of a shard, decoded only as far as it is asked for."""

    def __init__(self, file: pq.ParquetFile, number: int, threads: bool) -> None:
        check_size(file, [number])
        self._file, self._number, self._threads = file, number, threads
        self.rows: int = file.metadata.row_group(number).num_rows

    def read(self, columns: Sequence[Column]) -> Block:
        names = [column.name for column in columns]
        table = self._file.read_row_group(self._number, names, use_threads=self._threads)
        check_names(table.column_names, names)
        block = Block(self.rows)
        for column in columns:
            chunks = table[column.name]
            array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
            array.validate(full=not column.kind.has_fixed_size)
            if len(array) != self.rows:
                raise MalformedError(f"column {column.name!r} has a wrong number of rows")
            block.put(column.name, *from_arrow(array, column))
        return block


def row_groups(source: Any, rows: int) -> Iterator[RowGroup]:
    file = open_parquet(source, rows)
    # Arrow's threads must not call back into a Python file.
    threads = isinstance(source, pa.NativeFile)
    return (RowGroup(file, number, threads) for number in range(file.num_row_groups))
