"""Deciding what each column of a text table holds, and parsing its cells."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, product
from typing import Any

import polars as pl

from expstore.convert.containers.chunks import Chunk, as_list
from expstore.convert.containers.csv_output import FORMULA_START
from expstore.convert.containers.delimited import Delimited, Piece
from expstore.convert.containers.printed import ABRIDGED, parse_vector
from expstore.convert.options import ImportOptions, Notes

_FLAGS = ("terminated", "truncated", "done", "has_next")
_VECTORS = ("obs", "next_obs", "action")
_NUMBERS = (*_VECTORS, "reward", "episode_return", "episode_length", "value")
_MISSING = ["na", "n/a", "#n/a", "null", "none", "<na>"]
_TRUTH = {"true": 1, "false": 0}
# People also write flags like this, and so do German and French spreadsheets.
_FLAG_WORDS = _TRUTH | {"yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
_FLAG_WORDS |= {"wahr": 1, "falsch": 0, "vrai": 1, "faux": 0}
_GROUPING = "[ \u00a0\u202f']"
_MINUS = "\u2212"
# 1,234 may be about a thousand or about one.
_AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


def typed_chunks(
    table: Delimited,
    roles: Mapping[str, str],
    options: ImportOptions,
    notes: Notes,
    *,
    is_lenient: bool,
) -> Iterator[Chunk]:
    """The table's rows, with each column in its type.

    `roles` has our name for each header, which says whether it must hold numbers or flags. Other
    text there raises `ValueError`, or if `is_lenient` is taken for a torn row and skipped.
    """
    types = ColumnTypes(table.pieces(skip=lambda *_: None), table.delimiter, options.decimal)
    place = f"{table.file.location}, line"
    for lines, frame, follows_gap in table.pieces(notes.skip):
        columns = {}
        is_sound = [True] * len(frame)
        for cells in frame:
            name = table.name_of(cells.name)
            role = roles.get(cells.name)
            if role in _VECTORS and (abridged := cells.str.contains(ABRIDGED)).any():
                raise ValueError(
                    f"line {lines[abridged.arg_true()[0]]}: {cells.name!r} was saved with '...' in "
                    "place of some of its values; save the table again with .tolist() on each array"
                )
            if role in _FLAGS:
                values, expected = types.flags(cells), "true or false"
            elif types.has_stray_text(cells, role):
                values, expected = types.floats(cells), "a number"
            else:
                columns[name] = types.values(cells)
                continue
            columns[name] = values.to_arrow()
            for row in (values.is_null() & ~is_missing(cells)).arg_true():
                reason = f"{cells.name!r} is {cells[row]!r}, which is not {expected}"
                is_last_cell = lines[row] == types.last_line and cells.name == table.header[-1]
                if not (is_lenient or (is_last_cell and table.ends_abruptly())):
                    raise ValueError(f"line {lines[row]}: {reason}")
                if is_sound[row]:
                    notes.skip(f"{place} {lines[row]}", reason)
                is_sound[row] = False
        if not all(is_sound):
            columns = {name: list(compress(as_list(c), is_sound)) for name, c in columns.items()}
            lines = list(compress(lines, is_sound))
        yield Chunk(columns, place, lines, follows_gap)


class ColumnTypes:
    """The result of a first pass over a table, since any row may decide a type or the mark."""

    def __init__(self, pieces: Iterable[Piece], delimiter: str, decimal: str | None) -> None:
        # These are the types that each column could have, by its name and the decimal mark.
        self._types: dict[tuple[str, str], set[str]] = {}
        # These have the first number in which a mark must be the decimal one, and may be.
        proofs: dict[str, str] = {}
        doubts: dict[str, str] = {}
        self.last_line = 0
        for lines, frame, _ in pieces:
            self.last_line = max(lines, default=self.last_line)
            for cells, mark in product(frame, decimal or ".,"):
                plain = _plain(cells, mark)
                types = _possible_types(cells, plain)
                self._types.setdefault((cells.name, mark), types).intersection_update(types)
                has_mark = cells.str.contains(mark, literal=True) & _floats(plain).is_not_null()
                is_ambiguous = cells.str.contains(_AMBIGUOUS)
                for examples, is_example in ((proofs, ~is_ambiguous), (doubts, is_ambiguous)):
                    for row in (has_mark & is_example).arg_true().head(1):
                        examples.setdefault(mark, f"{cells[row]!r} in line {lines[row]}")
        self._mark = decimal or _decimal_mark(proofs, doubts, delimiter)

    def values(self, cells: pl.Series) -> Any:
        """The cells in their column's type: as an Arrow array, or a list if they are vectors."""
        types = self._types[cells.name, self._mark]
        if "bool" in types:
            return self.flags(cells).cast(pl.Boolean).to_arrow()
        if "int" in types:
            return self.plain(cells).cast(pl.Int64, strict=False).to_arrow()
        # Digits that make no integer are a name, such as 007 or a very long id.
        if "float" in types and "digits" not in types:
            return self.floats(cells).to_arrow()
        if "vector" in types:
            return [cell and parse_vector(cell) for cell in cells]
        return as_text(cells).to_arrow()

    def plain(self, cells: pl.Series) -> pl.Series:
        """The cells as text in which a number has a decimal point and no grouping."""
        return _plain(cells, self._mark)

    def floats(self, cells: pl.Series) -> pl.Series:
        """The cells as floats, with null for any that is no number."""
        return _floats(self.plain(cells))

    def flags(self, cells: pl.Series) -> pl.Series:
        """As `floats`, but the words for true and false are 1 and 0."""
        words = cells.str.to_lowercase().replace_strict(_FLAG_WORDS, default=None)
        return self.floats(cells).fill_null(words.cast(pl.Float64))

    def has_stray_text(self, cells: pl.Series, role: str | None) -> bool:
        """Whether the column should hold only numbers, and does not."""
        if role not in _NUMBERS or self._types[cells.name, self._mark] - {"digits"}:
            return False
        # An observation or an action may be a word, unless most are numbers.
        return role not in _VECTORS or 2 * self.floats(cells).count() >= cells.count()


def as_text(cells: pl.Series) -> pl.Series:
    """The cells without the quote that keeps a spreadsheet from running one as a formula."""
    return cells.str.replace(f"^'({FORMULA_START})", "$1")


def is_missing(cells: pl.Series) -> pl.Series:
    """Whether each cell is blank, or has a word such as NA in place of a number."""
    return cells.str.to_lowercase().is_in(_MISSING).fill_null(True)


def _decimal_mark(proofs: dict[str, str], doubts: dict[str, str], delimiter: str) -> str:
    if len(proofs) == 1:
        return next(iter(proofs))
    if proofs:
        raise ValueError(
            f"it has decimal points, as {proofs['.']}, and decimal commas, as {proofs[',']}; "
            "choose one with --decimal"
        )
    usual, unusual = ",." if delimiter == ";" else ".,"
    if unusual in doubts:
        raise ValueError(
            f"{doubts[unusual]} may have a decimal mark or a thousands separator; "
            "pass --decimal . or --decimal ,"
        )
    return usual


def _possible_types(cells: pl.Series, plain: pl.Series) -> set[str]:
    is_given = ~is_missing(cells)
    cells, plain = cells.filter(is_given), plain.filter(is_given)
    are_digits = cells.str.contains(r"^\d+$").all()
    are_codes = are_digits and cells.str.contains(r"^0\d").any()
    checks = {
        "bool": cells.str.to_lowercase().is_in(list(_TRUTH)).all(),
        "int": not (are_codes or plain.cast(pl.Int64, strict=False).has_nulls()),
        "digits": are_digits,
        "float": not _floats(plain).has_nulls(),
        "vector": cells.str.contains(r"(?s)^(array\()?[\[(].*[\])]$").all(),
    }
    return {name for name, holds in checks.items() if holds}


def _plain(cells: pl.Series, mark: str) -> pl.Series:
    """Each cell with a decimal point and no grouping, or null if the other mark is out of place."""
    if mark == "." and not cells.str.contains(f",|{_MINUS}|{_GROUPING}").any():
        return cells
    other = r"\." if mark == "," else ","
    cell = pl.first().str.replace(_MINUS, "-")
    thousands = rf"(({other}|{_GROUPING})\d{{3}})+"
    is_grouped = cell.str.contains(rf"^[-+]?[1-9]\d{{0,2}}{thousands}([{mark}]\d*)?$")
    ungrouped = pl.when(is_grouped).then(cell.str.replace_all(f"{other}|{_GROUPING}", ""))
    plain = ungrouped.when(~cell.str.contains(other)).then(cell).str.replace(",", ".")
    return cells.to_frame().select(plain).to_series()


def _floats(plain: pl.Series) -> pl.Series:
    return plain.cast(pl.Float64, strict=False)
