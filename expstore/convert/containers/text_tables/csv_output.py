"""Writing a table as CSV that a spreadsheet can open safely."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TextIO

from expstore.support.strict_json import to_json

if TYPE_CHECKING:
    import polars as pl

# A spreadsheet runs text that starts so, unless a quote comes first. Importing takes that off.
FORMULA_START = r"'*[ ]*[=+\-@\t\r]"


def write_csv(frame: pl.DataFrame, file: TextIO, shown: Callable[[str], str] = str) -> None:
    """Write the header and the rows. `shown` has the last word on each cell of text."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return shown(f"'{value}" if re.match(FORMULA_START, value) else value)
        return value if value is None or type(value) in (int, float) else to_json(value).strip('"')

    writer = csv.writer(file)
    writer.writerow(map(cell, frame.columns))
    writer.writerows(map(cell, row) for row in frame.iter_rows())
