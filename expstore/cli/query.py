"""`expstore query`."""

from __future__ import annotations

import csv
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from expstore.cli.arguments import AsJson, AtVersion, StorageOptions, StoreUri, existing_store
from expstore.cli.output import complain, print_frame, printable, progress_bar
from expstore.errors import ArgumentError, StorageError
from expstore.strict_json import to_json

if TYPE_CHECKING:
    import polars as pl

_FORMATS = ("table", "csv", "json", "parquet")
_TABLE_ROWS = 100


def query(
    store: StoreUri,
    sql: Annotated[
        str, typer.Argument(metavar="SQL", help="Over steps, episodes, evals, metrics.")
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
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the file if it exists.")
    ] = False,
    version: AtVersion = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Run SQL on a store, and print the result or write it to a file."""
    format = _chosen_format("json" if as_json else format, output)
    if output and output.exists() and not overwrite:
        raise ArgumentError(f"{output} exists; choose another name, or pass --overwrite")
    opened = existing_store(store, storage_option, version=version)
    with progress_bar("querying"):
        frame = opened.sql(sql)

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
    allowed = _FORMATS[1:] if output else _FORMATS
    if chosen not in allowed:
        raise ArgumentError(
            f"unknown format {chosen!r}; pass --format with one of {', '.join(allowed)}"
        )
    if chosen == "parquet" and not output:
        raise ArgumentError("Parquet is not text; pass --output FILE")
    return chosen


def _save(frame: pl.DataFrame, format: str, output: Path) -> None:
    """Through a temporary file, so that a failure leaves no half of a result."""
    temporary = output.parent / f".{output.name}.{os.getpid()}.tmp"
    try:
        if format == "parquet":
            with temporary.open("wb") as binary:
                frame.write_parquet(binary)
        else:
            with temporary.open("w", encoding="utf-8", newline="") as file:
                _write_text(frame, format, file)
        temporary.replace(output)
    except OSError as error:
        raise StorageError(
            f"cannot write {output}: {error.strerror or error}; choose another --output"
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def _write_text(frame: pl.DataFrame, format: str, file: TextIO) -> None:
    if format == "json":
        file.write("[")
        for number, row in enumerate(frame.iter_rows(named=True)):
            file.write((",\n" if number else "\n") + to_json(row))
        file.write("\n]\n")
        return

    is_terminal = file.isatty()

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return printable(value) if is_terminal else value
        return value if value is None or type(value) in (int, float) else to_json(value).strip('"')

    writer = csv.writer(file)
    writer.writerow(map(cell, frame.columns))
    writer.writerows(map(cell, row) for row in frame.iter_rows())
