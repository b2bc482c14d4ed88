"""The value that each cell of a sheet of labels stands for.

A tag that the store has keeps its type, since one stray cell would turn all its values into text.
"""

import re
from decimal import Decimal

import polars as pl

from expstore.convert.containers.text_tables.column_types import ColumnTypes, as_text, is_missing

# Spreadsheets in English, German and French save a bool as one of these.
_TRUTHS = {"true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False}
# These are digits that no number would be written as, such as 007 or a very long id.
_CODE = r"^(0\d+|\d{20,})$"
_NUMBER = re.compile(r"[-+]?\d{1,19}(\.\d*)?([eE][-+]?\d{1,2})?")
# A spreadsheet saves as many significant digits as it shows, which are this many by default.
_DIGITS = range(6, 16)


class Cells:
    """Parses the columns of one sheet. Its methods raise `ValueError`, which names the line."""

    def __init__(self, types: ColumnTypes, lines: list[int]) -> None:
        self._types = types
        self._lines = lines

    def ids(self, cells: pl.Series) -> pl.Series:
        ids = self._integers(cells)
        self._refuse_any(cells, ids.is_null(), "is no episode's id")
        return ids

    def of_new_tag(self, cells: pl.Series) -> pl.Series:
        """Bools or numbers if most of the cells are, and otherwise text."""
        given = cells.filter(~is_missing(cells))
        advice = f"as most of the column is; correct it, or pass --text {cells.name!r}"
        if 2 * _truths(given).count() > len(given):
            return self._bools(cells, advice)
        are_numbers = 2 * self._types.floats(given).count() > len(given)
        if not are_numbers or given.str.contains(_CODE).any():
            return as_text(cells)
        floats = self._floats(cells, advice)
        integers = self._types.plain(cells).cast(pl.Int64, strict=False)
        return integers if integers.count() == floats.count() else floats

    def of_stored_tag(self, cells: pl.Series, dtype: pl.DataType) -> pl.Series:
        """Values of the tag's type, except that integers may become floats."""
        if dtype == pl.String:
            return as_text(cells)
        advice = "as the tag's stored values are; correct it, or give the column another name"
        if dtype == pl.Boolean:
            return self._bools(cells, advice)
        floats = self._floats(cells, advice)
        if dtype == pl.Float64:
            return floats
        integers = self._integers(cells)
        return integers if integers.count() == floats.count() else floats

    def is_respelt(self, values: pl.Series, stored: pl.Series) -> pl.Series:
        """Whether each value is what saving a sheet makes of the stored one, as 7 is of "007"."""
        if stored.dtype == pl.Float64:
            return _is_rounding(values, stored)
        if stored.dtype != pl.String:
            return pl.repeat(False, len(values), eager=True)
        stripped = stored.str.strip_chars()
        is_same_text = values.fill_null("") == stripped
        numbers = self._types.floats(values)
        is_same_number = _is_rounding(numbers, stripped.cast(pl.Float64, strict=False))
        is_same_truth = _truths(values) == _truths(stripped)
        return (is_same_text | is_same_number | is_same_truth).fill_null(False)

    def _bools(self, cells: pl.Series, advice: str) -> pl.Series:
        flags = self._types.flags(cells)
        is_stray = ~flags.is_in([0.0, 1.0]).fill_null(False) & ~is_missing(cells)
        self._refuse_any(cells, is_stray, f"is not true or false, {advice}")
        return flags.cast(pl.Boolean)

    def _floats(self, cells: pl.Series, advice: str) -> pl.Series:
        floats = self._types.floats(cells)
        self._refuse_any(cells, floats.is_null() & ~is_missing(cells), f"is not a number, {advice}")
        return floats

    def _integers(self, cells: pl.Series) -> pl.Series:
        """The cells that are whole numbers, in any notation, and null for the others."""
        plain = self._types.plain(cells)
        integers = plain.cast(pl.Int64, strict=False)
        rows = (integers.is_null() & plain.is_not_null()).arg_true()
        exact = []
        for row, text in zip(rows, plain.gather(rows), strict=True):
            number = Decimal(text) if _NUMBER.fullmatch(text) else None
            if number is not None and int(number.as_tuple().exponent) > 0:
                raise self._refusal(
                    cells,
                    row,
                    "a spreadsheet may have rounded; format the column as a number with no "
                    "decimals, and save it again",
                )
            is_integer = number is not None and abs(number) < 2**63 and number % 1 == 0
            exact.append(int(number or 0) if is_integer else None)
        return integers.scatter(rows, pl.Series(exact, dtype=pl.Int64))

    def _refuse_any(self, cells: pl.Series, is_wrong: pl.Series, reason: str) -> None:
        if is_wrong.any():
            raise self._refusal(cells, is_wrong.arg_true()[0], reason)

    def _refusal(self, cells: pl.Series, row: int, reason: str) -> ValueError:
        shown = "blank" if cells[row] is None else repr(cells[row][:60])
        return ValueError(f"line {self._lines[row]}: {cells.name!r} is {shown}, which {reason}")


def _truths(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=pl.Boolean)


def _is_rounding(numbers: pl.Series, exact: pl.Series) -> pl.Series:
    """Whether each number is the exact one, or that with as few digits as a spreadsheet saves."""
    is_equal = (numbers == exact).fill_null(False)
    rows = (numbers.is_close(exact, rel_tol=10.0 ** (1 - _DIGITS.start)) & ~is_equal).arg_true()
    is_rounded = [
        any(number == float(f"{whole:.{digits}g}") for digits in _DIGITS)
        for number, whole in zip(numbers.gather(rows), exact.gather(rows), strict=True)
    ]
    return is_equal.scatter(rows, pl.Series(is_rounded, dtype=pl.Boolean))
