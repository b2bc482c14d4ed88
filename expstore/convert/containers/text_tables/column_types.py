"""Deciding what each column of a text table holds, and parsing its cells."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from expstore.convert.containers.text_tables.csv_output import FORMULA_START
from expstore.convert.containers.text_tables.delimited import Piece
from expstore.convert.containers.text_tables.printed import parse_vector
from expstore.schema.arrays import Array

_TYPES = ("bool", "int", "digits", "float", "vector")
_MISSING = ["na", "n/a", "#n/a", "null", "none", "<na>"]
_TRUTH = {"true": 1, "false": 0}
# People also write flags like this, and so do German and French spreadsheets.
_FLAG_WORDS = _TRUTH | {"yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
_FLAG_WORDS |= {"wahr": 1, "falsch": 0, "vrai": 1, "faux": 0}
_GROUPING = "[ \u00a0\u202f']"
_MINUS = "\u2212"
# 1,234 may be about a thousand or about one.
_AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


class ColumnTypes:
    """The result of a first pass over a table, since any row may decide a type or the mark."""

    def __init__(
        self, pieces: Iterable[Piece], header: Sequence[str], delimiter: str, decimal: str | None
    ) -> None:
        # For each decimal mark and type, this says which of the columns could have that type.
        fits = {mark: dict.fromkeys(_TYPES, np.ones(len(header), bool)) for mark in decimal or ".,"}
        # These have the first number in which a mark must be the decimal one, and may be.
        proofs: dict[str, str] = {}
        doubts: dict[str, str] = {}
        for lines, cells, _ in pieces:
            is_ambiguous = cells.str.contains(_AMBIGUOUS)
            for mark, so_far in fits.items():
                plain = _plain(cells, mark)
                for name, holds in _possible_types(cells, plain, (len(header), len(lines))).items():
                    so_far[name] = so_far[name] & holds
                has_mark = cells.str.contains(mark, literal=True) & _floats(plain).is_not_null()
                for examples, is_example in ((proofs, ~is_ambiguous), (doubts, is_ambiguous)):
                    for at in (has_mark & is_example).arg_true().head(1):
                        examples.setdefault(mark, f"{cells[at]!r} in line {lines[at % len(lines)]}")
        self._mark = decimal or _decimal_mark(proofs, doubts, delimiter)
        self._types = {
            name: {type for type, holds in fits[self._mark].items() if holds[at]}
            for at, name in enumerate(header)
        }

    def type_of(self, header: str) -> str:
        """The narrowest of "bool", "int", "float", "vector" and "text" that holds the column."""
        types = self._types[header]
        # Digits that make no integer are a name, such as 007 or a very long id.
        if "digits" in types:
            types = types - {"float"}
        return next((type for type in ("bool", "int", "float", "vector") if type in types), "text")

    def values(self, cells: pl.Series, type: str) -> Any:
        """The cells in a type from `type_of`: as an Arrow array, or a list if they are vectors."""
        if type == "bool":
            return self.flags(cells).cast(pl.Boolean).to_arrow()
        if type == "int":
            return self.plain(cells).cast(pl.Int64, strict=False).to_arrow()
        if type == "float":
            return self.floats(cells).to_arrow()
        if type == "vector":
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


def _possible_types(cells: pl.Series, plain: pl.Series, shape: tuple[int, int]) -> dict[str, Array]:
    """For each type, which columns could have it. `shape` counts the columns and the rows."""
    is_blank = is_missing(cells)

    def for_all(holds: pl.Series) -> Array:
        return np.asarray((holds.fill_null(False) | is_blank).to_numpy().reshape(shape).all(axis=1))

    are_digits = for_all(cells.str.contains(r"^\d+$"))
    are_codes = are_digits & ~for_all(~cells.str.contains(r"^0\d"))
    return {
        "bool": for_all(cells.str.to_lowercase().is_in(list(_TRUTH))),
        "int": for_all(plain.cast(pl.Int64, strict=False).is_not_null()) & ~are_codes,
        "digits": are_digits,
        "float": for_all(_floats(plain).is_not_null()),
        "vector": for_all(cells.str.contains(r"(?s)^(array\()?[\[(].*[\])]$")),
    }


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
