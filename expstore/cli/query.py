"""`expstore query`."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from expstore.cli import arguments
from expstore.cli.output import (
    check_is_free,
    complain,
    output_file,
    print_frame,
    printable,
    progress_bar,
)
from expstore.errors import ArgumentError
from expstore.support.strict_json import to_json

if TYPE_CHECKING:
    import polars as pl

    from expstore import Dataset

_FILE_FORMATS = ("csv", "json", "parquet")
_FORMATS = ("table", *_FILE_FORMATS)
_TABLE_ROWS = 100


def query(
    store: arguments.StoreUri,
    sql: Annotated[
        str, typer.Argument(metavar="SQL", help="SQL over steps, episodes, evals, metrics.")
    ],
    format: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(_FORMATS), help="By default the output's suffix, or else table."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write to this file.")
    ] = None,
    overwrite: arguments.Overwrite = False,
    where: arguments.Where = None,
    version: arguments.AtVersion = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Run SQL on a store, and print the result or write it to a file."""
    format = _chosen_format("json" if as_json else format, output)
    if output:
        check_is_free(output, overwrite)
    dataset = arguments.existing_dataset(store, storage_option, version, where)
    with progress_bar("querying"):
        frame = dataset.sql(sql)

    if format != "table":
        _note_video(frame, dataset)
    if output:
        _save(frame, format, output)
    elif format == "table":
        print_frame(frame.head(_TABLE_ROWS))
        if len(frame) > _TABLE_ROWS:
            complain(
                "note", f"the first {_TABLE_ROWS} of {len(frame):,} rows; --format csv prints all"
            )
    else:
        _write_text(frame, format, sys.stdout)


def _chosen_format(format: str | None, output: Path | None) -> str:
    chosen = format or (output.suffix.removeprefix(".").lower() if output else "table")
    allowed = _FILE_FORMATS if output else _FORMATS
    if chosen not in allowed:
        raise ArgumentError(
            f"unknown format {chosen!r}; pass --format with one of {', '.join(allowed)}"
        )
    if chosen == "parquet" and not output:
        raise ArgumentError("Parquet is not text; pass --output FILE")
    return chosen


def _note_video(frame: pl.DataFrame, dataset: Dataset) -> None:
    """A packet of video is of no use in a result, since it needs the packets before it."""
    from expstore.schema.columns import has_video

    for name, column in dataset.schema.readable.items():
        if name in frame.columns and has_video(column):
            complain(
                "note",
                f"{name!r} holds packets of video, and not pictures; "
                "'expstore export' decodes them",
            )


def _save(frame: pl.DataFrame, format: str, output: Path) -> None:
    with output_file(output) as path:
        if format == "parquet":
            # Polars would report a full disk as an error of its own, with the cause only in text.
            encoded = io.BytesIO()
            frame.write_parquet(encoded)
            path.write_bytes(encoded.getbuffer())
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                _write_text(frame, format, file)


def _write_text(frame: pl.DataFrame, format: str, file: TextIO) -> None:
    if format == "json":
        file.write("[")
        for number, row in enumerate(frame.iter_rows(named=True)):
            file.write((",\n" if number else "\n") + to_json(row))
        file.write("\n]\n")
        return

    from expstore.convert.containers.text_tables.csv_output import write_csv

    write_csv(frame, file, printable if file.isatty() else str)
