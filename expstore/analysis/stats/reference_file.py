"""A file of reference scores, as people save them from a spreadsheet or an editor."""

import csv
from pathlib import Path

from expstore.errors import ArgumentError
from expstore.support.csv_rows import csv_rows


def read_reference(path: Path) -> dict[str, tuple[float, float]]:
    """After a header, each line has a task and the scores that become 0 and 1."""
    try:
        text = path.read_text("utf-8-sig").strip()
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        rows = list(csv_rows(text.splitlines(keepends=True), delimiter))
    except (OSError, ValueError, csv.Error) as error:
        raise ArgumentError(f"cannot read {path} as CSV in UTF-8: {error}") from error

    # A spreadsheet also saves columns that were only formatted.
    used = {at for _, cells, _ in rows for at, cell in enumerate(cells) if cell.strip()}
    ranges = {}
    for line, cells, _ in rows[1:]:
        if not "".join(cells).strip():
            continue
        try:
            task, low, high = (cell.strip() for at, cell in enumerate(cells) if at in used)
            scores = float(low), float(high)
        except ValueError:
            raise ArgumentError(
                f"{path}, line {line}: expected a task and two numbers, got {cells}"
            ) from None
        if task in ranges:
            raise ArgumentError(f"{path}, line {line}: task {task!r} is there twice")
        ranges[task] = scores
    return ranges
