"""The rows of a text table, with each column in the type that its cells and its name call for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import compress
from typing import Any

import polars as pl

from expstore.convert.containers import text
from expstore.convert.containers.chunks import Chunk, as_list
from expstore.convert.containers.text_tables.column_types import ColumnTypes, is_missing
from expstore.convert.containers.text_tables.delimited import Delimited, Piece
from expstore.convert.containers.text_tables.printed import ABRIDGED, unwrapped
from expstore.convert.containers.text_tables.summary_rows import without_summaries
from expstore.convert.names import FLAGS_OR_NEGATIONS
from expstore.convert.options import ImportOptions, Notes

_FLAGS = (*FLAGS_OR_NEGATIONS, "has_next")
_VECTORS = ("obs", "next_obs", "action")
# These may be words, unless most of their cells are numbers.
_USUALLY_NUMBERS = (*_VECTORS, "metric")
_NUMBERS = ("reward", "episode_return", "episode_length", "value")
_VERSION = r"^\d{1,3}\.\d{0,2}[1-9]0*$"
_NAMED_VERSION = re.compile(r"(?i)(^|[^a-z])(ver|release|python)$|version")
_UNENDED = "it has no line ending, so it may be cut short; add one if it is whole"


def typed_chunks(
    table: Delimited,
    roles: Mapping[str, str],
    options: ImportOptions,
    notes: Notes,
    *,
    is_lenient: bool,
    needs_line_ending: bool = False,
) -> Iterator[Chunk]:
    """The table's rows, with each column in its type.

    Args:
        table: It is read twice.
        roles: Our name for each header, or "metric" or "tag". It says whether the column must hold
            numbers or flags. Other text there raises `ValueError`, but among a metric's numbers
            only that cell is skipped.
        options: They may give the decimal mark.
        notes: They get the rows that are skipped, and what is decided.
        is_lenient: Take a row with such text for a torn one, and skip it.
        needs_line_ending: The file's writer ends every line, so a last one without that is torn.
    """
    pieces = partial(_pieces, table, needs_line_ending)
    tags = _Versions(table, [header for header, role in roles.items() if role == "tag"])
    first_pass = map(tags.watch, pieces(lambda *_: None))
    types = ColumnTypes(first_pass, table.header, table.delimiter, options.decimal)
    type_of = {header: types.type_of(header) for header in table.header}
    for header, example in tags.versions():
        if type_of[header] == "float":
            type_of[header] = "text"
            notes.add(f"{header!r} is kept as text, since a number would lose the 0 of {example}")
    names = list(map(table.name_of, table.header))
    place = f"{table.file.location}, line"
    for lines, stacked, follows_gap in pieces(notes.skip):
        # All the columns of numbers are parsed at once, since there may be thousands.
        parsed = cache(partial(types.values, stacked))
        columns = {}
        faults: dict[int, str] = {}
        for at, (header, name) in enumerate(zip(table.header, names, strict=True)):
            role = roles.get(header)
            type = type_of[header]
            if type in ("bool", "int", "float") and role not in _FLAGS:
                columns[name] = parsed(type).slice(at * len(lines), len(lines))
                continue
            cells = stacked.slice(at * len(lines), len(lines)).alias(header)
            columns[name], reasons = _checked(cells, type, role, types, lines)
            for line, reason in reasons.items():
                is_cut = line == table.unended_line and header == table.header[-1]
                if role == "metric":
                    notes.skip(f"{place} {line}, one cell", reason)
                elif is_lenient or is_cut:
                    faults.setdefault(line, reason)
                else:
                    raise ValueError(f"line {line}: {reason}")
        if faults:
            for line, reason in sorted(faults.items()):
                notes.skip(f"{place} {line}", reason)
            is_sound = [line not in faults for line in lines]
            columns = {name: list(compress(as_list(c), is_sound)) for name, c in columns.items()}
            lines = list(compress(lines, is_sound))
        is_unended = bool(lines) and lines[-1] == table.unended_line
        if is_unended and type_of[table.header[-1]] in ("int", "float"):
            notes.add(
                "# file(s) [has|have] no line ending after the last number; if that is cut short, "
                "import again once the file has grown"
            )
        yield Chunk(columns, place, lines, follows_gap, is_unended=is_unended)


def _pieces(table: Delimited, needs_line_ending: bool, skip: text.Skip) -> Iterator[Piece]:
    records: Iterable[text.Record] = table.records()
    if table.is_own_export:
        yield from table.pieces(skip, records)
        return
    if needs_line_ending:
        records = (
            (line, size, text.Torn(_UNENDED) if line == table.unended_line else cells)
            for line, size, cells in records
        )
    for lines, cells, follows_gap in table.pieces(skip, without_summaries(records)):
        yield lines, unwrapped(cells), follows_gap


def _checked(
    cells: pl.Series, type: str, role: str | None, types: ColumnTypes, lines: list[int]
) -> tuple[Any, dict[int, str]]:
    """A column's values, and by line why any of its cells is not what its role needs."""
    if role in _VECTORS and (abridged := cells.str.contains(ABRIDGED)).any():
        raise ValueError(
            f"line {lines[abridged.arg_true()[0]]}: {cells.name!r} was saved with '...' in "
            "place of some of its values; save the table again with .tolist() on each array"
        )
    if role in _FLAGS:
        # A vector env of one gives each flag in an array.
        values = types.flags(cells.str.strip_chars("[] "))
        expected = "true or false"
    elif type == "text" and _needs_numbers(cells, role, types):
        values = types.floats(cells)
        expected = "a number"
    else:
        return types.values(cells, type), {}
    reasons = {
        lines[row]: f"{cells.name!r} is {cells[row][:60]!r}, which is not {expected}"
        for row in (values.is_null() & ~is_missing(cells)).arg_true()
    }
    return values.to_arrow(), reasons


def _needs_numbers(cells: pl.Series, role: str | None, types: ColumnTypes) -> bool:
    # A column of codes, such as 007, is no metric.
    if role == "metric" and cells.str.contains(r"^0\d+$").any():
        return False
    if role in _USUALLY_NUMBERS:
        return 2 * types.floats(cells).count() >= cells.count()
    return role in _NUMBERS


class _Versions:
    """Finds the tags in which 1.10 is not 1.1, although every cell reads as a number."""

    def __init__(self, table: Delimited, tags: list[str]) -> None:
        self._table = table
        self._tags = set(tags)
        self._spellings = defaultdict[str, set[str]](set)

    def watch(self, piece: Piece) -> Piece:
        lines, cells, _ = piece
        for at, header in enumerate(self._table.header):
            if header in self._tags:
                column = cells.slice(at * len(lines), len(lines))
                self._spellings[header].update(column.filter(column.str.contains(_VERSION)))
        return piece

    def versions(self) -> Iterator[tuple[str, str]]:
        """Each such tag, with a cell that shows it."""
        for header, cells in self._spellings.items():
            # We never export a float with a zero at the end of its decimals.
            is_text = self._table.is_own_export or _NAMED_VERSION.search(header)
            padded = [cell for cell in cells if cell.endswith("0")]
            if examples := [cell for cell in padded if is_text or cell.rstrip("0") in cells]:
                yield header, min(examples)
