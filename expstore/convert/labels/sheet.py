"""A CSV file with a column of episodes' ids and one for each tag, as a spreadsheet saves it."""

import io
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import NoReturn, get_args

import polars as pl

from expstore.convert import names
from expstore.convert.containers.text_tables.column_types import ColumnTypes, as_text
from expstore.convert.containers.text_tables.delimited import Delimited, unstacked
from expstore.convert.labels.cells import Cells
from expstore.convert.options import DecimalMark, Notes, check_choice, check_encoding
from expstore.convert.sources.files import ZIP, Limit, SourceFile, reading
from expstore.errors import SourceError
from expstore.schema.episodes import is_reserved
from expstore.support.notices import listed

_ID_NAMES = ("episode", "episode_id")
_WORKBOOKS = (ZIP, b"\xd0\xcf\x11\xe0")
_LONGEST_LINE = 2**30


def read_labels(
    path: Path,
    episodes: pl.DataFrame,
    stored_tags: list[str],
    notes: Notes,
    *,
    text: Collection[str],
    decimal: str | None,
    encoding: str | None,
) -> pl.DataFrame:
    """The table for `Store.tag`, with one row for each episode that the sheet has.

    `episodes` is the store's table, of whose columns `stored_tags` are tags. `text` names the
    columns to take as they are written. Raises `SourceError` for any row that cannot be used, since
    its label would be lost.
    """
    check_choice("decimal", decimal, get_args(DecimalMark))
    check_encoding(encoding)
    with reading(str(path)):
        table = Delimited(_file_at(path, encoding), {"episode": "episode"})
        id_header = _id_header(table)
        tags = _tags_by_header(table, id_header, episodes.columns, stored_tags, notes)
        lines, sheet = _rows(table, notes)
        literal = _headers_named(text, tags)
        # A tag that has been cleared everywhere may start again with another type.
        dtypes = {
            header: episodes[tag].dtype
            for header, tag in tags.items()
            if tag in episodes.columns and episodes[tag].count()
        }
        # Text such as "1.10" or "2,3" says nothing about the decimal mark.
        numeric = sheet.drop(literal | {h for h, dtype in dtypes.items() if dtype == pl.String})
        piece = (lines, pl.concat(numeric.get_columns()), False)
        cells = Cells(ColumnTypes([piece], numeric.columns, table.delimiter, decimal), lines)

        ids = cells.ids(sheet[id_header]).alias("episode")
        _check_stored(ids, episodes["episode"], lines)
        stored = ids.to_frame().join(episodes, "episode", "left", maintain_order="left")
        labels = {"episode": ids}
        for header, tag in tags.items():
            if header in literal:
                labels[tag] = as_text(sheet[header])
            elif header in dtypes:
                values = cells.of_stored_tag(sheet[header], dtypes[header])
                labels[tag] = _with_stored_spelling(values, stored[tag], cells, notes)
            else:
                labels[tag] = cells.of_new_tag(sheet[header])
        return _each_once(pl.DataFrame(labels), lines)


def _file_at(path: Path, encoding: str | None) -> SourceFile:
    try:
        # The file is read several times, and it may be a pipe.
        content = path.read_bytes()
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from error
    if content.startswith(_WORKBOOKS):
        raise ValueError("it is a workbook or an archive; save the sheet as CSV")
    opener = partial(io.BytesIO, content)
    return SourceFile(path.name, str(path), len(content), opener, Limit(_LONGEST_LINE), encoding)


def _id_header(table: Delimited) -> str:
    for name in _ID_NAMES:
        for header in table.header:
            if names.tidy(header) == name:
                return header
    raise ValueError(
        "it needs a header with the column 'episode', for the ids, and this one has "
        f"{listed(table.header) or 'nothing'}"
    )


def _tags_by_header(
    table: Delimited, id_header: str, columns: list[str], known: list[str], notes: Notes
) -> dict[str, str]:
    """The tag that each column is for. A sheet made by a query has built-in columns too."""
    spellings = {names.tidy(tag): tag for tag in known}
    tags: dict[str, str] = {}
    built_in = []
    for header in table.header:
        if header == id_header:
            continue
        tidied = names.tidy(header)
        tag = header if header in known else spellings.get(tidied, tidied)
        # No name is reserved for an agent's return, but a rounded copy must not hide it.
        if is_reserved(tag) or (header in columns and header not in known):
            built_in.append(header)
        elif tag in tags.values():
            raise ValueError(f"two of its columns are for the tag {tag!r}")
        else:
            tags[header] = tag
            notes.add(f"the column {header!r} is the tag {tag!r}", tag != header)
    if not tags:
        raise ValueError(
            f"it has only {listed(table.header)}, which the store keeps for itself; add a column "
            "with another name for each tag"
        )
    notes.add(f"left out {listed(built_in)}, which the store works out itself", len(built_in))
    return tags


def _headers_named(wanted: Collection[str], tags: dict[str, str]) -> set[str]:
    if unknown := [name for name in wanted if name not in (*tags, *tags.values())]:
        raise ValueError(f"--text names {listed(unknown)}, and its tags are {listed(tags)}")
    return {header for header, tag in tags.items() if header in wanted or tag in wanted}


def _rows(table: Delimited, notes: Notes) -> tuple[list[int], pl.DataFrame]:
    """The line of each row, and the cells as text."""

    def refuse(where: str, reason: str) -> NoReturn:
        raise SourceError(f"{where}: {reason}; put quotes around a cell that has the delimiter")

    pieces = list(table.pieces(refuse))
    notes.add(f"the lines above the header were left out: {table.title[:60]!r}", bool(table.title))
    notes.add("a column with no name was left out", table.has_unnamed_values)
    lines = [line for piece_lines, _, _ in pieces for line in piece_lines]
    return lines, pl.concat(unstacked(cells, table.header) for _, cells, _ in pieces)


def _check_stored(ids: pl.Series, stored_ids: pl.Series, lines: list[int]) -> None:
    for row in (~ids.is_in(stored_ids.implode())).arg_true():
        raise ValueError(f"line {lines[row]}: the store has no episode {ids[row]}")


def _with_stored_spelling(
    values: pl.Series, stored: pl.Series, cells: Cells, notes: Notes
) -> pl.Series:
    """A sheet made by a query has the stored tags too, and saving it must not change them."""
    is_respelt = cells.is_respelt(values, stored) & values.ne_missing(stored)
    for row in is_respelt.arg_true().head(1):
        cell = "a blank" if values[row] is None else repr(values[row])
        advice = "; --text takes them as written" if stored.dtype == pl.String else ""
        notes.add(
            f"kept {is_respelt.sum():,} of the values of {stored.name!r}, which the sheet has only "
            f"rounded or respelt, as with {cell} for {stored[row]!r}{advice}"
        )
    return stored.cast(values.dtype).zip_with(is_respelt, values)


def _each_once(labels: pl.DataFrame, lines: list[int]) -> pl.DataFrame:
    rows = labels.select(pl.struct(pl.all()).is_first_distinct()).to_series().arg_true()
    ids = labels["episode"].gather(rows)
    for episode in ids.filter(ids.is_duplicated()):
        first, second = rows.filter(ids == episode).head(2)
        raise ValueError(
            f"lines {lines[first]} and {lines[second]} give episode {episode} different labels; "
            "keep one of them"
        )
    return labels[rows]
