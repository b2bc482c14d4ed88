"""The checks of any Parquet file that we read, and the files that hold tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from expstore.schema.limits import MAX_BLOCK_BYTES
from expstore.storage.records.documents import MalformedError

MAGIC = b"PAR1"
# A file's *trailer* follows its footer. It is the footer's length, and the magic.
TRAILER_BYTES = 8
# A value of each physical type takes at least this many bytes once it is decoded.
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


def in_memory(data: bytes) -> pa.BufferReader:
    """A file that reads a copy of the bytes, which Arrow owns.

    Arrow's threads may be the last to let go of a buffer. With one of Python's they would need the
    interpreter, and abort the process if that is exiting.
    """
    buffer = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(buffer).write(data)
    return pa.BufferReader(buffer)


def footer_size(tail: bytes | memoryview) -> int:
    """How many of a file's last bytes are its footer and the trailer after that."""
    return int.from_bytes(tail[-TRAILER_BYTES : -len(MAGIC)], "little") + TRAILER_BYTES


def with_trailer(footer: bytes) -> bytes:
    return footer + len(footer).to_bytes(TRAILER_BYTES - len(MAGIC), "little") + MAGIC


def open_checked(source: Any, rows: int) -> pq.ParquetFile:
    """Read the footer of a file that must have so many rows. Raises `MalformedError`."""
    try:
        file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
    except UnicodeDecodeError as error:
        raise MalformedError("the name of a column is not UTF-8") from error
    if file.metadata.num_rows != rows:
        raise MalformedError(f"it has {file.metadata.num_rows:,} rows, and the log says {rows:,}")
    return file


def check_names(names: Sequence[str], wanted: Iterable[str]) -> None:
    """Refuse a table that does not have each wanted column exactly once."""
    counts = Counter(names)
    for name in wanted:
        if counts[name] != 1:
            raise MalformedError(f"column {name!r} is missing or repeated")


def decoded_size(metadata: pq.FileMetaData, group: pq.RowGroupMetaData, column: int) -> int:
    """The bytes that a column of a row group takes once it is decoded, going by the footer."""
    chunk = group.column(column)
    kind = chunk.physical_type
    if kind == "BYTE_ARRAY" and not _PLAIN.issuperset(chunk.encodings):
        raise MalformedError(f"{chunk.path_in_schema!r} has an encoding that hides its size")
    width = _WIDTHS.get(kind) or metadata.schema.column(column).length
    values = max(chunk.num_values, group.num_rows)
    return int(max(values * width, chunk.total_uncompressed_size))


def check_decoded_size(size: int) -> None:
    if size > MAX_BLOCK_BYTES:
        raise MalformedError(f"it decodes to more than {MAX_BLOCK_BYTES:,} bytes at once")


def encode_table(table: pa.Table) -> bytes:
    """The bytes of a file of episodes, labels, evals or metrics."""
    sink = pa.BufferOutputStream()
    # With no dictionary, the sizes in the footer say how much memory the file takes.
    settings = {"write_statistics": False, "store_schema": False, "use_dictionary": False}
    pq.write_table(table, sink, compression="zstd", **settings)
    return bytes(sink.getvalue())


def open_whole(data: bytes, rows: int) -> pq.ParquetFile:
    """Open a file of `rows` rows. Raises `MalformedError` if it is too large to decode at once."""
    file = open_checked(in_memory(data), rows)
    metadata = file.metadata
    size = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        size += sum(decoded_size(metadata, group, column) for column in range(group.num_columns))
    check_decoded_size(size)
    return file
