"""Splitting CSV text into rows, for every file that we read as CSV.

The readers of pyarrow and Polars cannot do this. Both misread `1, "a, b"`, which people type.
Polars pads a torn row with nulls, and pyarrow refuses a row that is longer than its blocks.
"""

import csv
from collections.abc import Iterable, Iterator


def csv_rows(
    lines: Iterable[str], delimiter: str, first_line: int = 1
) -> Iterator[tuple[int, list[str], bool]]:
    """Each row's first line, its cells, and whether the text ends inside its last cell's quotes.

    Raises `ValueError` if a quote that is never closed has swallowed further lines.
    """
    is_at_end = False

    def watched_lines() -> Iterator[str]:
        nonlocal is_at_end
        yield from lines
        is_at_end = True

    reader = csv.reader(watched_lines(), delimiter=delimiter, skipinitialspace=True)
    line = first_line
    for cells in reader:
        next_line = first_line + reader.line_num
        if is_at_end and next_line > line + 1:
            raise ValueError(f"line {line} opens a quote that is never closed")
        yield line, cells, is_at_end
        line = next_line
