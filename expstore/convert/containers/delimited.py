"""CSV and TSV as people and spreadsheets save them: with a title, empty rows or torn ones."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

import polars as pl

from expstore.convert import names, own_exports
from expstore.convert.containers import text
from expstore.convert.containers.chunks import CHUNK_ROWS, groups
from expstore.convert.containers.csv_output import FORMULA_START
from expstore.convert.sources.files import SourceFile
from expstore.support.csv_rows import csv_rows

_MOST_TITLE_LINES = 50
# The lines and cells of neighbouring rows, and whether a torn one came just before.
Piece = tuple[list[int], pl.DataFrame, bool]


class Delimited:
    """A text table. `header` has its columns' names, and `title` the text above them."""

    def __init__(self, file: SourceFile, rename: Mapping[str, str]) -> None:
        self.file = file
        top = list(islice(text.lines(file), _MOST_TITLE_LINES))
        self._header_line, self.delimiter, cells = _find_header(top, rename)
        self.title = "".join(top[: max(0, self._header_line - 1)]).strip()
        self._header_cells = [cell.strip() for cell in cells]
        # An unnamed column is a row number, or one that a spreadsheet has only formatted.
        self._named = {
            at: re.sub(f"^(#+ *|'(?={FORMULA_START}))", "", cell)
            for at, cell in enumerate(self._header_cells)
            if cell not in ("", "Unnamed: 0")
        }
        self.header = list(self._named.values())
        self.is_own_export = own_exports.table_of(self.header) is not None
        # Reading fills in these two. Monitors' files that were joined have a title each, by line.
        self.has_unnamed_values = False
        self.later_titles: dict[int, str] = {}

    def name_of(self, header: str) -> str:
        """People spell a header in many ways, but our own exports have each tag's exact name."""
        return header if self.is_own_export else names.tidy(header)

    def pieces(self, skip: text.Skip) -> Iterator[Piece]:
        """As `groups`, with the cells as text. A row with too few or too many of them is torn."""
        if len(set(map(self.name_of, self.header))) < len(self.header):
            raise ValueError(f"two of its columns have the same name: {self.header}")
        for lines, rows, follows_gap in groups(self._records(), self.file, skip, CHUNK_ROWS):
            columns = dict(enumerate(zip(*rows, strict=False)))
            named = [pl.Series(n, columns.pop(at, ()), pl.String) for at, n in self._named.items()]
            self.has_unnamed_values |= any(map(any, columns.values()))
            frame = pl.DataFrame(named).select(pl.all().str.strip_chars().replace("", None))
            yield lines, frame, follows_gap

    def ends_abruptly(self) -> bool:
        """Whether the last line has no line ending, so that its last cell may be cut short."""
        return not deque(text.lines(self.file), 1)[0].endswith(("\n", "\r"))

    def _records(self) -> Iterator[text.Record]:
        """Each row that is not empty, a title, or the header again."""
        header = self._header_cells
        width = len(header)
        last_named = max(self._named)
        body = islice(text.lines(self.file), self._header_line, None)
        usual_limit = csv.field_size_limit(self.file.limit.most)
        try:
            for line, cells, is_cut in csv_rows(body, self.delimiter, self._header_line + 1):
                first = cells[0].strip() if cells else ""
                is_header = first == header[0] and [cell.strip() for cell in cells] == header
                if first.startswith(("#{", "# {")):
                    self.later_titles[line] = ",".join(cells)
                elif not is_header and (first or "".join(cells).strip()):
                    if is_cut:
                        cells.pop()
                    if len(cells) > last_named and not any(cells[width:]):
                        yield line, len("".join(cells)), cells
                    else:
                        reason = f"it has {len(cells)} fields, and the header {width}"
                        yield line, 0, text.Torn(reason)
        finally:
            csv.field_size_limit(usual_limit)


def _find_header(lines: list[str], rename: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The line and delimiter that give the most names that we know, and the cells that result."""
    renamed = {names.tidy(name) for pair in rename.items() for name in pair}

    def rank(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
        number, _, cells = candidate
        known = names.recognised(names.mapped(cells, rename).values())
        known += len(renamed.intersection(map(names.tidy, cells)))
        return known, len(list(filter(None, cells))), -number

    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(lines, start=1)
        for delimiter in ",;\t|"
        # A monitor's title is a line of JSON, with more commas than its header has.
        if len(line) <= csv.field_size_limit() and not line.lstrip('"').startswith("#{")
    ]
    return max(candidates, key=rank, default=(0, ",", []))
