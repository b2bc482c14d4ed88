"""Reading tables a bounded piece at a time, as columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from expstore.convert import names, own_exports
from expstore.convert.containers import lone_shards, text
from expstore.convert.containers.cells import DescribedCells, shaped
from expstore.convert.sources.files import PIECE_BYTES, SourceFile
from expstore.schema.cells.accepting import as_rows
from expstore.schema.columns import Column
from expstore.storage.records.documents import decode
from expstore.storage.records.entry import ColumnRecord
from expstore.storage.shards.arrow import from_arrow

CHUNK_BYTES = 8 * 2**20
CHUNK_ROWS = 2**15
# Text takes several times its size once it is Python objects.
_TEXT_BYTES = CHUNK_BYTES // 4
_SCALARS = ("reward", "terminated", "truncated", "done")
_CORE = ("obs", "action", *_SCALARS)
# The lines and values of neighbouring records, and whether a torn one came just before.
Group = tuple[list[int], list[Any], bool]


class Chunk(NamedTuple):
    """Neighbouring rows of a source, as columns."""

    columns: dict[str, Any]
    # Messages name a row by `place`, such as "file.csv, line", and its entry in `numbers`.
    place: str
    numbers: Sequence[int]
    # This is true if rows that could not be read came just before.
    follows_gap: bool = False
    # This is true if no episode goes on after the chunk.
    is_whole: bool = False
    # This is true if the file ends inside the last row's last cell, or just after it.
    is_unended: bool = False
    # Only steps that we exported ourselves have these.
    own_paths: own_exports.Paths | None = None

    def where(self, row: int) -> str:
        return f"{self.place} {self.numbers[row]}"


def groups(
    records: Iterable[text.Record], file: SourceFile, skip: text.Skip, most_rows: float = inf
) -> Iterator[Group]:
    """Neighbouring records of a text file. A torn one ends a group, and goes to `skip`."""
    lines: list[int] = []
    values: list[Any] = []
    held = 0
    follows_gap = False
    for line, size, value in records:
        is_torn = type(value) is text.Torn
        if values and (is_torn or held >= _TEXT_BYTES or len(values) >= most_rows):
            yield lines, values, follows_gap
            lines, values = [], []
            held = 0
            follows_gap = False
        if is_torn:
            follows_gap = True
            skip(f"{file.location}, line {line}", value)
        else:
            lines.append(line)
            values.append(value)
            held += size
    yield lines, values, follows_gap


def json_groups(file: SourceFile, skip: text.Skip) -> Iterator[Group]:
    return groups(text.records_or_torn(file), file, skip)


def json_chunks(file: SourceFile, skip: text.Skip) -> Iterator[Chunk]:
    """A record may be a row, or else the columns of a whole episode or table."""
    place = f"{file.location}, line"
    for numbers, records, follows_gap in json_groups(file, skip):
        if records and _as_columns(records[0]):
            for number, record in zip(numbers, records, strict=True):
                if not (columns := _as_columns(record)):
                    raise ValueError(f"line {number} is one row, and those before are columns")
                rows = max(map(len, columns.values()))
                yield Chunk(columns, place, [number] * rows, follows_gap, is_whole=True)
        else:
            keys = dict.fromkeys(name for record in records for name in record)
            columns = {name: [record.get(name) for record in records] for name in keys}
            lone_shards.check_jsonl(file.base, columns)
            yield Chunk(columns, place, numbers, follows_gap)


def _as_columns(record: dict[str, Any]) -> dict[str, Any] | None:
    """The record's columns, which are lists or pandas' dicts by row number. None if it is a row."""
    cells = list(record.values())
    if cells and all(isinstance(c, dict) and c and all(map(str.isdecimal, c)) for c in cells):
        return {name: list(column.values()) for name, column in record.items()}
    ours = {name: record[theirs] for theirs, name in names.canonical(record, "steps").items()}
    core = [ours[name] for name in _CORE if name in ours]
    # An observation or an action may be a list in a single row too, but these may not.
    scalars = [ours[name] for name in _SCALARS if name in ours]
    if not core:
        core = scalars = cells
    if not scalars or not all(isinstance(column, list) for column in core):
        return None
    rows = len(scalars[0])
    if any(len(column) != rows for column in scalars) or len(core[0]) - rows not in (0, 1):
        return None
    columns = {name: c if isinstance(c, list) else [c] * rows for name, c in record.items()}
    if "obs" in ours and len(ours["obs"]) > rows and "next_obs" not in ours:
        name = next(name for name, column in record.items() if column is ours["obs"])
        columns |= {name: ours["obs"][:-1], "next_obs": ours["obs"][1:]}
    return columns


def parquet_columns(file: SourceFile) -> tuple[list[str], list[Column]]:
    """The names of a file's columns, and what its footer says of them if we wrote it."""
    with file.seekable() as stream:
        parquet = pq.ParquetFile(stream)
        return list(parquet.schema_arrow.names), _described(parquet)


def _described(parquet: pq.ParquetFile) -> list[Column]:
    description = (parquet.metadata.metadata or {}).get(b"expstore")
    records = decode(description)["columns"] if description else []
    return [ColumnRecord.from_document(record).column for record in records]


def parquet_chunks(file: SourceFile) -> Iterator[Chunk]:
    """The rows in batches of about `CHUNK_BYTES`, with any pictures that we packed unpacked."""
    with file.seekable() as stream:
        parquet = pq.ParquetFile(
            stream, buffer_size=PIECE_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        footer = parquet.metadata
        first = 0
        described = _described(parquet)
        lone_shards.check_parquet(described)
        opaque = {c.name: c for c in described if c.kind.is_packed or c.kind.holds_cells}
        own_paths = own_exports.parquet_paths(parquet.schema_arrow.names, described)
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            chunks = map(group.column, range(group.num_columns))
            size = sum(max(chunk.total_uncompressed_size, chunk.num_values * 4) for chunk in chunks)
            file.limit.check(size, file.size)
            rows = min(max(1, group.num_rows * CHUNK_BYTES // max(size, 1)), CHUNK_ROWS)
            for batch in parquet.iter_batches(rows, [number], use_threads=False):
                columns = {field.name: shaped(batch[field.name], field) for field in batch.schema}
                for name in opaque.keys() & columns.keys():
                    columns[name] = _unpacked(batch[name], opaque[name])
                numbers = range(first + 1, first + 1 + len(batch))
                yield Chunk(columns, f"{file.location}, row", numbers, own_paths=own_paths)
                first += len(batch)
                file.reached(file.size * first // footer.num_rows)


def _unpacked(array: pa.Array, column: Column) -> Any:
    """A column that only our footer explains. Polars and pandas may have changed its type."""
    if column.is_variable:
        values = as_rows(column.name, array.drop_null()).array
        present = array.is_valid().to_numpy(zero_copy_only=False)
        return DescribedCells(column, _with_nulls(values, present))
    rows = _with_nulls(*from_arrow(array.cast(pa.binary()), column))
    return DescribedCells(column, rows) if column.kind.holds_cells else rows


def _with_nulls(values: Any, present: Any) -> Any:
    rows = iter(values)
    return values if present is None else [next(rows) if is_there else None for is_there in present]


def as_list(cells: Any) -> list[Any]:
    """A chunk's column as Python values."""
    return list(cells.to_pylist() if isinstance(cells, pa.Array) else cells)


def rows_of(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each row of a chunk's columns, as Python values by name."""
    for cells in zip(*map(as_list, columns.values()), strict=True):
        yield dict(zip(columns, cells, strict=True))
