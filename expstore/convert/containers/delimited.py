"""CSV and TSV as people and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

import polars as pl

from expstore.convert import names, own_exports
from expstore.convert.containers import text
from expstore.convert.containers.chunks import CHUNK_BYTES, CHUNK_ROWS
from expstore.convert.containers.csv_output import FORMULA_START
from expstore.convert.sources.files import File

_DELIMITERS = ",;\t|"
_LONGEST_TITLE = 50
# Lines, their cells, and whether rows that could not be read came just before.
Rows = tuple[list[int], pl.DataFrame, bool]


class Delimited:
    """The header is the line with the most names that we know, with whichever delimiter."""

    def __init__(self, file: File, rename: Mapping[str, str]) -> None:
        self.file = file
        start = list(islice(text.lines(file), _LONGEST_TITLE))
        given = {names.tidy(name) for pair in rename.items() for name in pair}

        def rank(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
            number, _, cells = candidate
            known = names.recognised(names.mapped(cells, rename).values())
            known += len(given.intersection(map(names.tidy, cells)))
            return known, len(list(filter(None, cells))), -number

        candidates = [
            (number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
            for number, line in enumerate(start, start=1)
            for delimiter in _DELIMITERS
            if len(line) <= csv.field_size_limit() and not line.lstrip('"').startswith("#{")
        ]
        self._line, self.delimiter, cells = max(candidates, key=rank, default=(0, ",", []))
        self.title = "".join(start[: max(0, self._line - 1)]).strip()
        self._cells = [cell.strip() for cell in cells]
        # An unnamed column is a row number, or one that a spreadsheet has only formatted.
        self._used = [at for at, cell in enumerate(self._cells) if cell not in ("", "Unnamed: 0")]
        self.header = [
            re.sub(f"^(#+ *|'(?={FORMULA_START}))", "", self._cells[at]) for at in self._used
        ]
        self._is_own_export = own_exports.table_of(self.header) is not None
        self.has_unnamed_values = False
        # By line: the monitors' own first lines, of files that were joined.
        self.later_titles: dict[int, str] = {}

    def name_of(self, header: str) -> str:
        """People spell a header in many ways, but our own exports have each tag's exact name."""
        return header if self._is_own_export else names.tidy(header)

    def rows(self, skip: text.Skip) -> Iterator[Rows]:
        if len(set(map(self.name_of, self.header))) < len(self.header):
            raise ValueError(f"two of its columns have the same name: {self.header}")
        numbers: list[int] = []
        rows: list[list[str]] = []
        held, follows_gap = 0, False
        for number, cells in self._records():
            is_whole = self._used[-1] < len(cells) and not any(cells[len(self._cells) :])
            if rows and (not is_whole or held >= CHUNK_BYTES // 4 or len(rows) >= CHUNK_ROWS):
                yield numbers, self._frame(rows), follows_gap
                numbers, rows, held, follows_gap = [], [], 0, False
            if is_whole:
                numbers.append(number)
                rows.append(cells)
                held += sum(map(len, cells))
            else:
                follows_gap = True
                skip(
                    f"{self.file.location}, line {number}",
                    f"it has {len(cells)} fields, and the header {len(self._cells)}",
                )
        yield numbers, self._frame(rows), follows_gap

    def ends_abruptly(self) -> bool:
        return not deque(text.lines(self.file), 1)[0].endswith(("\n", "\r"))

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        is_at_end = False

        def lines() -> Iterator[str]:
            nonlocal is_at_end
            yield from islice(text.lines(self.file), self._line, None)
            is_at_end = True

        reader = csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=True)
        limit, number = csv.field_size_limit(self.file.limit.most), self._line + 1
        try:
            for cells in reader:
                first = cells[0].strip() if cells else ""
                if is_at_end and self._line + reader.line_num > number:
                    raise ValueError(f"line {number} opens a quote that is never closed")
                if re.match("# ?{", first):
                    self.later_titles[number] = ",".join(cells)
                elif first == self._cells[0] and [cell.strip() for cell in cells] == self._cells:
                    pass
                elif "".join(cells).strip():
                    yield number, cells[:-1] if is_at_end else cells
                number = self._line + reader.line_num + 1
        finally:
            csv.field_size_limit(limit)

    def _frame(self, rows: list[list[str]]) -> pl.DataFrame:
        columns = list(zip(*rows, strict=False)) or [()] * len(self._cells)
        unnamed = set(range(len(columns))).difference(self._used)
        self.has_unnamed_values |= any(any(columns[at]) for at in unnamed)
        named = zip(self.header, self._used, strict=True)
        frame = pl.DataFrame([pl.Series(name, columns[at], pl.String) for name, at in named])
        return frame.select(pl.all().str.strip_chars().replace("", None))
