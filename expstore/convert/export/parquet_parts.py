"""Writing a folder of Parquet files that all have one schema."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

PART_NAMES = r"part-[0-9]{5,}\.parquet"
_FILE_BYTES = 128 * 2**20


def write_parts(tables: Iterable[pa.Table], empty: pa.Table, folder: Path) -> None:
    """Write the tables, or else `empty`, so that a glob always finds the columns."""
    remaining = iter(tables)
    table: pa.Table | None = next(remaining, empty)
    for number in count():
        with (
            pa.OSFile(str(folder / f"part-{number:05}.parquet"), "wb") as file,
            pq.ParquetWriter(
                file, empty.schema, compression="zstd", use_dictionary=False
            ) as writer,
        ):
            while table is not None and file.tell() < _FILE_BYTES:
                writer.write_table(table)
                table = next(remaining, None)
        if table is None:
            return
