"""The types of a text table's columns, and their values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import polars as pl

from expstore.convert.containers.csv_output import FORMULA_START
from expstore.convert.containers.delimited import Rows

_MISSING = ["na", "n/a", "#n/a", "null", "none", "<na>"]
_TRUTH = {"true": 1, "false": 0}
# As spreadsheets in other languages write them, and people.
_FLAG_WORDS = _TRUTH | {"yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
_FLAG_WORDS |= {"wahr": 1, "falsch": 0, "vrai": 1, "faux": 0}
_SPACES = "[ \u00a0\u202f']"
# 1,234 is a thousand or one.
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


class Numerals:
    """A first pass over the rows, since any one of them may decide a column's type."""

    def __init__(self, rows: Iterable[Rows], delimiter: str, decimal: str | None) -> None:
        # The types that each column could have, with either decimal mark.
        self._types: dict[str, dict[str, set[str]]] = {".": {}, ",": {}}
        proofs: dict[str, str] = {}
        doubts: dict[str, str] = {}
        self.last_line = 0
        for numbers, frame, _ in rows:
            self.last_line = max(numbers, default=self.last_line)
            for cells in frame:
                for mark, types in self._types.items():
                    found = _types_of(cells, mark)
                    types[cells.name] = types.get(cells.name, found) & found
                    marked = (
                        cells.str.contains(mark, literal=True) & _floats(cells, mark).is_not_null()
                    )
                    if marked.any():
                        is_either = cells.str.contains(_EITHER)
                        for seen, mask in (
                            (proofs, marked & ~is_either),
                            (doubts, marked & is_either),
                        ):
                            for row in mask.arg_true().head(1):
                                seen.setdefault(mark, f"{cells[row]!r} in line {numbers[row]}")
        self.mark = decimal or _decimal_mark(proofs, doubts, delimiter)

    def values(self, cells: pl.Series) -> Any:
        """As an Arrow array, or a list if the cells are vectors."""
        types = self._types[self.mark][cells.name]
        if "bool" in types:
            return self.flags(cells).cast(pl.Boolean).to_arrow()
        if "int" in types:
            return _plain(cells, self.mark).cast(pl.Int64, strict=False).to_arrow()
        if "float" in types and "long" not in types:
            return self.floats(cells).to_arrow()
        if "vector" in types:
            return [cell and _vector(cell) for cell in cells]
        return cells.str.replace(f"^'({FORMULA_START})", "$1").to_arrow()

    def floats(self, cells: pl.Series) -> pl.Series:
        return _floats(cells, self.mark)

    def flags(self, cells: pl.Series) -> pl.Series:
        words = cells.str.to_lowercase().replace_strict(_FLAG_WORDS, default=None)
        return self.floats(cells).fill_null(words.cast(pl.Float64))

    def is_numeric(self, name: str) -> bool:
        return bool(self._types[self.mark][name] & {"bool", "int", "float", "vector"})


def is_missing(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().is_in(_MISSING).fill_null(True)


def _decimal_mark(proofs: dict[str, str], doubts: dict[str, str], delimiter: str) -> str:
    if len(proofs) == 1:
        return next(iter(proofs))
    if proofs:
        raise ValueError(
            f"it has decimal points, as {proofs['.']}, and decimal commas, as {proofs[',']}; "
            "choose one with --decimal"
        )
    usual = "," if delimiter == ";" else "."
    if unusual := [doubt for mark, doubt in doubts.items() if mark != usual]:
        raise ValueError(
            f"{unusual[0]} may have a decimal mark or a thousands separator; "
            "pass --decimal . or --decimal ,"
        )
    return usual


def _types_of(cells: pl.Series, mark: str) -> set[str]:
    given = cells.filter(~is_missing(cells))
    plain = _plain(given, mark)
    is_whole = plain.cast(pl.Int64, strict=False).null_count() == 0
    has_digits_alone = bool(given.str.contains(r"^\d+$").all())
    # 007 is a name, and so is a number too long for an integer.
    is_code = has_digits_alone and bool(given.str.contains(r"^0\d").any())
    checks = {
        "bool": given.str.to_lowercase().is_in(list(_TRUTH)).all(),
        "int": is_whole and not is_code,
        "long": has_digits_alone,
        "float": plain.cast(pl.Float64, strict=False).null_count() == 0,
        "vector": given.str.contains(r"(?s)^(array\()?[\[(].*[\])]$").all(),
    }
    return {name for name, holds in checks.items() if holds}


def _plain(cells: pl.Series, mark: str) -> pl.Series:
    """With a decimal point and no grouping, or null where the other mark groups no thousands."""
    if mark == "." and not cells.str.contains(f",|\u2212|{_SPACES}").any():
        return cells
    other = r"\." if mark == "," else ","
    cell = pl.first().str.replace("\u2212", "-")
    thousands = rf"(({other}|{_SPACES})\d{{3}})+"
    is_grouped = cell.str.contains(rf"^[-+]?[1-9]\d{{0,2}}{thousands}([{mark}]\d*)?$")
    ungrouped = pl.when(is_grouped).then(cell.str.replace_all(f"{other}|{_SPACES}", ""))
    plain = ungrouped.when(~cell.str.contains(other)).then(cell).str.replace(",", ".")
    return cells.to_frame().select(plain).to_series()


def _floats(cells: pl.Series, mark: str) -> pl.Series:
    return _plain(cells, mark).cast(pl.Float64, strict=False)


def _vector(cell: str) -> Any:
    """JSON, or what Python or NumPy print. Anything else stays text."""
    try:
        return json.loads(cell)
    except ValueError:
        body = re.sub(r"np\.\w+\((.*?)\)", r"\1", re.sub(r"^array\(|, *dtype=\w+\)$", "", cell))
        body = body.removesuffix(")") if body.startswith("[") else body
    body = body.replace(",", ".") if ";" in body else body
    tokens = re.findall(r"[\[\]()]|[^\s,;\[\]()]+", body)
    try:
        spelt = ",".join(
            {"(": "[", ")": "]"}.get(t) or (t if t in "[]" else _number(t)) for t in tokens
        )
        return json.loads(spelt.replace("[,", "[").replace(",]", "]"))
    except ValueError:
        return cell


def _number(token: str) -> str:
    if token.lower() in _TRUTH:
        return token.lower()
    return str(int(token)) if re.fullmatch(r"[-+]?\d+", token) else json.dumps(float(token))
