"""Our own tables as plain Parquet and CSV, for tools that know nothing of episodes."""

from __future__ import annotations

from pathlib import Path

import polars as pl
import pyarrow as pa

from expstore.convert.containers.text_tables import csv_output
from expstore.convert.export.parquet_parts import PART_NAMES, write_parts
from expstore.convert.export.steps import ExportSteps
from expstore.convert.formats.declaration import Exporter, Format
from expstore.convert.options import Notes
from expstore.schema.block import Block
from expstore.schema.columns import Column, has_video, without_codec
from expstore.storage.shards.arrow import to_arrow
from expstore.storage.shards.parquet.encoder import footer_metadata


def _write_parquet_steps(steps: ExportSteps, folder: Path) -> None:
    stored = [column for column in steps.columns if column.name != "has_next"]
    full = {column.name for column in steps.full_columns(stored)}
    columns = [column if _has_files(column) else without_codec(column) for column in stored]

    def table(block: Block) -> pa.Table:
        for name in block.names_under("next_obs"):
            block.nullify(name, ~block["has_next"])
        # Hugging Face's `datasets` has no type for bytes of a fixed size, which is the dense form.
        arrays = {
            column.name: to_arrow(
                block, column, sparse=column.kind.is_packed or column.name not in full
            )
            for column in columns
        }
        return pa.table(arrays, metadata=footer_metadata(columns))

    steps.note_lost_tags()
    pieces = steps.pieces(stored, stays_encoded=_has_files)
    write_parts(map(table, pieces), table(Block(0)), folder)


def _has_files(column: Column) -> bool:
    """Whether each row is a PNG or JPEG file. A packet of video is of no use without others."""
    return column.codec is not None and not has_video(column)


def _write_parquet_table(frame: pl.DataFrame, folder: Path, notes: Notes) -> None:
    write_parts([], frame.to_arrow(), folder)


def _write_csv(frame: pl.DataFrame, path: Path, notes: Notes) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv_output.write_csv(frame, file)


PARQUET = Format(
    "parquet",
    exporter=Exporter(
        _write_parquet_steps,
        _write_parquet_table,
        tables=("steps", "episodes", "evals", "metrics"),
        folder_files=PART_NAMES,
    ),
)
CSV = Format(
    "csv",
    exporter=Exporter(
        write_table=_write_csv, tables=("episodes", "evals", "metrics"), suffixes=(".csv",)
    ),
)
