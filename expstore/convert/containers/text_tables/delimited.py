"""CSV and TSV as people and spreadsheets save them: with a title, empty rows or torn ones."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice

import polars as pl

from expstore.convert import names, own_exports
from expstore.convert.containers import text
from expstore.convert.containers.chunks import CHUNK_ROWS, groups
from expstore.convert.containers.text_tables.csv_output import FORMULA_START
from expstore.convert.containers.text_tables.printed import with_whole_arrays
from expstore.convert.sources.files import SourceFile
from expstore.support.csv_rows import csv_rows

_MOST_TITLE_LINES = 50
# A line is judged by this many of its cells, which may each be this long.
_CELLS_TO_JUDGE = 500
_LONGEST_NAME = 1000
# The lines and cells of neighbouring rows, and whether a torn one came just before. The cells are
# stacked, one column after another, so that a table of any width takes only a few calls of Polars.
Piece = tuple[list[int], pl.Series, bool]


class Delimited:
    """A text table. `header` has its columns' names, and `title` the text above them."""

    def __init__(self, file: SourceFile, rename: Mapping[str, str]) -> None:
        self.file = file
        top = list(islice(text.lines(file), _MOST_TITLE_LINES))
        with _cells_up_to_limit(file):
            self._header_line, self.delimiter, cells = _find_header(top, rename)
        self.title = "".join(top[: max(0, self._header_line - 1)]).strip()
        self.use_header(cells)
        self.is_own_export = own_exports.table_of(self.header) is not None
        # People spell a header in many ways, but our own exports have each tag's exact name.
        self.has_exact_names = self.is_own_export
        # Reading fills in these three. Monitors' files that were joined have a title each, by line.
        self.has_unnamed_values = False
        self.later_titles: dict[int, str] = {}
        # This is the last row's line if nothing ends its last cell, which may thus be cut short.
        self.unended_line: int | None = None

    def use_header(self, cells: Sequence[str], first_row: Sequence[str] = ()) -> None:
        """Name the columns. A reader that knows better may find a row in the header's line."""
        self._header_cells = [cell.strip() for cell in cells]
        self._first_row = list(first_row)
        # An unnamed column is a row number, or one that a spreadsheet has only formatted.
        self._named = {
            at: re.sub(f"^(#+ *|'(?={FORMULA_START}))", "", cell)
            for at, cell in enumerate(self._header_cells)
            if cell not in ("", "Unnamed: 0")
        }
        self.header = list(self._named.values())

    def name_of(self, header: str) -> str:
        return header if self.has_exact_names else names.tidy(header)

    def pieces(
        self, skip: text.Skip, records: Iterable[text.Record] | None = None
    ) -> Iterator[Piece]:
        """As `groups`, with the cells as text. The rows are `records`, or else all of them."""
        names.check_distinct(map(self.name_of, self.header))
        records = self.records() if records is None else records
        for lines, rows, follows_gap in groups(records, self.file, skip, CHUNK_ROWS):
            columns = dict(enumerate(zip(*rows, strict=False)))
            named = chain.from_iterable(columns.pop(at, ()) for at in self._named)
            cells = pl.Series(list(named), dtype=pl.String)
            self.has_unnamed_values |= any(map(any, columns.values()))
            yield lines, cells.str.strip_chars().replace("", None), follows_gap

    def records(self) -> Iterator[text.Record]:
        """Each row that is not empty, a title, or the header again. One of another width is torn.

        Once they have all been read, `unended_line` is known.
        """
        header = self._header_cells
        width = len(header)
        last_named = max(self._named)
        self._is_at_open_end = False
        rows = csv_rows(self._body(), self.delimiter, self._header_line + 1)
        in_header_line = [(self._header_line, self._first_row, False)]
        with _cells_up_to_limit(self.file):
            for line, cells, is_cut in chain(in_header_line, rows):
                first = cells[0].strip() if cells else ""
                is_header = first == header[0] and [cell.strip() for cell in cells] == header
                if first.startswith(("#{", "# {")):
                    self.later_titles[line] = ",".join(cells)
                elif not is_header and (first or "".join(cells).strip()):
                    if is_cut:
                        cells.pop()
                    if len(cells) > width:
                        cells = with_whole_arrays(cells, self.delimiter, width)
                    if self._is_at_open_end:
                        self.unended_line = line
                    if len(cells) > last_named and not any(cells[width:]):
                        yield line, len("".join(cells)), cells
                    else:
                        reason = f"it has {len(cells)} fields, and the header {width}"
                        yield line, 0, text.Torn(reason)

    def _body(self) -> Iterator[str]:
        for line in islice(text.lines(self.file), self._header_line, None):
            self._is_at_open_end = not line.endswith(("\n", "\r", '"'))
            yield line


def unstacked(cells: pl.Series, header: Sequence[str]) -> pl.DataFrame:
    """The cells of a piece as a table."""
    rows = len(cells) // len(header)
    return pl.DataFrame({name: cells.slice(at * rows, rows) for at, name in enumerate(header)})


@contextmanager
def _cells_up_to_limit(file: SourceFile) -> Iterator[None]:
    usual_limit = csv.field_size_limit(file.limit.most)
    try:
        yield
    finally:
        csv.field_size_limit(usual_limit)


def _find_header(lines: list[str], rename: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The line and delimiter that give the most names that we know, and the cells that result."""
    renamed = {names.tidy(name) for pair in rename.items() for name in pair}

    def rank(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
        number, _, cells = candidate
        sample = [cell for cell in cells[:_CELLS_TO_JUDGE] if len(cell) <= _LONGEST_NAME]
        known = names.recognised(names.mapped(filter(names.is_word, sample), rename).values())
        known += len(renamed.intersection(map(names.tidy, sample))) if renamed else 0
        # A header with no name for its row numbers is as wide as its rows, and comes before them.
        return known, len(cells) - cells[1:].count(""), -number

    candidates = (
        (number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(lines, start=1)
        for delimiter in ",;\t|"
        # A monitor's title is a line of JSON, with more commas than its header has.
        if not line.lstrip('"').startswith("#{")
    )
    return max(candidates, key=rank, default=(0, ",", []))
