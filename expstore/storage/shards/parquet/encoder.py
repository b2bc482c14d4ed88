"""Encoding blocks as a Parquet shard."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from expstore.schema.block import Block
from expstore.schema.columns import FLAGS, Column
from expstore.schema.seams import find_seams
from expstore.storage.folders.folder import Content
from expstore.storage.records.documents import checksum
from expstore.storage.records.entry import ColumnRecord, format_for
from expstore.storage.records.files import FooterRecord
from expstore.storage.records.record import Record
from expstore.storage.shards.arrow import to_arrow
from expstore.storage.shards.parquet import cutting, index
from expstore.storage.shards.parquet.assembly import EncodedGroup, assemble
from expstore.support.cores import map_on_all_cores


class ParquetEncoder:
    """A `formats.Encoder`. Every page is compressed, so `compress` makes no difference."""

    def __init__(
        self, columns: Sequence[Column], sparse: Collection[str], compress: Collection[str]
    ) -> None:
        self._columns = columns
        self._sparse = frozenset(sparse)
        self._parts_of_obs = [column.name for column in columns if column.path[0] == "obs"]
        types = {c.name: c.kind.arrow_type(sparse=c.name in sparse) for c in columns}
        self._schema = pa.schema(types, metadata=footer_metadata(columns))
        self._settings = _settings(columns)
        self._groups: list[EncodedGroup] = []
        self.size = 0
        self.compressed: list[str] = []
        self.footer: FooterRecord | None = None

    def can_hold_nulls_of(self, block: Block) -> bool:
        """An array with nulls needs another type, and a file's types are fixed when it is begun."""
        return all(
            block.is_full(column.name) or column.name in self._sparse or not column.kind.row_shape
            for column in self._columns
        )

    def add(self, block: Block) -> list[Block]:
        blocks = cutting.row_groups(block, len(self._columns))
        groups = map_on_all_cores(self._encode, blocks)
        self._groups += groups
        self.size += sum(group.size_of_chunks for group in groups)
        return blocks

    def finish(self) -> Content:
        first, *others = self._groups
        if not others and len(first.file) < index.LEAST_INDEXED_BYTES:
            return [first.file]
        body, footer = assemble(self._groups, [column.kind.is_packed for column in self._columns])
        self.footer = FooterRecord(size=len(footer), sha256=checksum(footer))
        return [*body, footer]

    def _encode(self, block: Block) -> EncodedGroup:
        arrays = [to_arrow(block, c, sparse=c.name in self._sparse) for c in self._columns]
        table = pa.Table.from_arrays(arrays, schema=self._schema)
        # Arrow's own pool would hold on to each size that this has outgrown.
        sink = pa.BufferOutputStream(pa.system_memory_pool())
        pq.write_table(table, sink, row_group_size=block.rows, **self._settings)
        parts = self._parts_of_obs
        seams = index.seams_to_bytes(find_seams(block, parts), parts) if parts else b""
        episodes = int(block["episode"].min()), int(block["episode"].max())
        group = EncodedGroup(memoryview(sink.getvalue()), episodes, seams)
        if len(group.file) >= index.LEAST_INDEXED_BYTES:
            _ = group.parsed  # The index will need this, and here the cores share the work.
        return group


def footer_metadata(columns: Sequence[Column]) -> dict[str, str]:
    """The metadata that gives each column's dtype and shape."""
    records = list(map(ColumnRecord.of, columns))
    description = {"format": format_for(records), "columns": records}
    return {"expstore": json.dumps(description, default=Record.members)}


def _settings(columns: Sequence[Column]) -> dict[str, Any]:
    # pyarrow silently ignores a setting for a list column unless it names the innermost element.
    leaves = {
        c.name if c.kind.is_packed else c.name + ".list.element" * len(c.shape): c for c in columns
    }
    # DuckDB cannot read float16 in the encoding that the wider floats get.
    floats = [
        leaf
        for leaf, c in leaves.items()
        if c.dtype.kind == "f" and c.dtype.itemsize > 2 and not c.kind.is_packed
    ]
    # Discrete actions take half the time in this encoding, and as a rule less room.
    counts = [c.name for c in columns if c.name in ("episode", "t", "action") and _is_integer(c)]
    # A batch counts a list's numbers, so long lists do not make it large.
    has_large_cells = any(
        c.kind.is_packed or not (c.kind.has_fixed_size or c.is_variable) for c in columns
    )
    return {
        "compression": "zstd",
        "compression_level": {
            leaf: cutting.compression_level(c.kind) for leaf, c in leaves.items()
        },
        "column_encoding": dict.fromkeys(floats, "BYTE_STREAM_SPLIT")
        | dict.fromkeys(counts, "DELTA_BINARY_PACKED")
        # The default is to look for runs first, which zstd finds for less.
        | dict.fromkeys(FLAGS, "PLAIN"),
        # zstd removes repeats as well, and leaves the footer's sizes true to the decoded ones.
        "use_dictionary": False,
        "write_statistics": ["episode"],
        "write_page_checksum": True,
        "write_page_index": False,
        # Readers of an indexed shard rely on this, as `flat.py` says.
        "data_page_version": "2.0",
        # Pages end only between batches. Numbers go quicker in large ones, and pixels are large.
        "write_batch_size": 1024 if has_large_cells else 2**16,
    }


def _is_integer(column: Column) -> bool:
    return column.dtype.kind == "i" and not column.shape
