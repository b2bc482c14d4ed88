"""What a format's module declares: how its files are recognised, read and written."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from expstore.convert.export.request import ExportRequest
from expstore.convert.export.steps import ExportSteps
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import Notes, Table
from expstore.convert.probe import Container, Probe
from expstore.convert.sources.files import SourceFile


def pass_over(file: SourceFile, destination: Destination) -> None:
    """The `read` of a file that only accompanies another. It is left out without a note."""


def _no_writer(*arguments: object) -> None:
    raise NotImplementedError("an exporter needs a writer for each of its tables")


@dataclass(frozen=True)
class Reader:
    """How one kind of file of a format is recognised and read."""

    container: Container
    read: Callable[[SourceFile, Destination], None]
    # None for a container's general reader. That takes our own exports, and any file that no
    # other reader recognises, if its columns make a table.
    recognises: Callable[[Probe], bool] | None = None
    # For the container "folder": the other files of the dataset that the recognised one describes.
    members: Callable[[SourceFile], Iterable[SourceFile]] = lambda file: ()
    # For a file that is written anew as it grows, and so cannot be known again by its first bytes:
    # its rows, oldest first.
    stable_rows: Callable[[SourceFile], Iterable[object]] | None = None


@dataclass(frozen=True)
class Exporter:
    """How a format is written. The path is a temporary one, which then becomes the target."""

    write_steps: Callable[[ExportSteps, Path], None] = _no_writer
    # Writes any table other than "steps".
    write_table: Callable[[pl.DataFrame, Path, Notes], None] = _no_writer
    # The tables that it can hold. The first is the default.
    tables: tuple[Table, ...] = ("steps",)
    # If the target is a folder, a pattern for the paths of the files in it. A folder that holds
    # any other file is never overwritten.
    folder_files: str | None = None
    # A target with one of these suffixes needs no --format.
    suffixes: tuple[str, ...] = ()
    # If this is false, a request with any `codecs` is refused.
    takes_codecs: bool = False
    # If this is false, a request for a `readme` is refused.
    writes_readme: bool = False
    # If this is false, a note says that the dataset's card was left out.
    holds_card: bool = False
    # For a format that changes its target atomically by itself, and needs no temporary path.
    # Returns the number of rows, and the notes.
    write_in_place: Callable[[ExportRequest], tuple[int, list[str]]] | None = None


@dataclass(frozen=True, eq=False)
class Format:
    """An outside format. It is imported if it has readers, and exported if it has an exporter."""

    name: str
    other_names: tuple[str, ...] = ()
    # They are tried in this order.
    readers: tuple[Reader, ...] = ()
    exporter: Exporter | None = None
    # Gives the same place and number for files whose episodes may go on from one into the next,
    # and None for a file that stands alone.
    series_of: Callable[[SourceFile], tuple[str, int] | None] = lambda file: None
    # A source may be an earlier one, grown or changed, if so many last names of their paths agree.
    names_in_place: int = 2
    # If different sources often share those names, this many more tell them apart. They must agree
    # too before a note says that a source has changed. A source that has grown needs no such
    # check, since it starts with the same bytes as before.
    further_names: int = 0
    # The name of a wider format. Asking for that one takes this one's files too.
    counts_as: str | None = None
    # Its files are so plain that, beside those of any other format, they are ignored.
    yields_to_others: bool = False
    # Its files repeat those of these names, and are left out where one comes from the same folder.
    yields_beside: tuple[str, ...] = ()
    # Its reader records where each row came from and leaves out what it has copied before, so
    # the import neither tags its episodes with a file's name nor compares its files' digests.
    tracks_own_imports: bool = False
