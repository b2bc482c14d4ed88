"""A file of reference scores, as people save them from a spreadsheet or an editor."""

import csv
from pathlib import Path

from expstore.errors import ArgumentError

_DELIMITERS = ",;\t"


def read_reference(path: Path) -> dict[str, tuple[float, float]]:
    """After a header, each line has a task and the scores that become 0 and 1."""
    try:
        text = path.read_text("utf-8-sig").strip()
        delimiter = max(_DELIMITERS, key=text.partition("\n")[0].count)
        lines = list(csv.reader(text.splitlines(keepends=True), delimiter=delimiter))
    except (OSError, UnicodeError, csv.Error) as error:
        raise ArgumentError(f"cannot read {path} as CSV in UTF-8: {error}") from error

    # A spreadsheet also saves columns that were only formatted.
    used = {at for cells in lines for at, cell in enumerate(cells) if cell.strip()}
    ranges = {}
    for number, cells in enumerate(lines[1:], start=2):
        if not "".join(cells).strip():
            continue
        try:
            task, low, high = (cell.strip() for at, cell in enumerate(cells) if at in used)
            pair = float(low), float(high)
        except ValueError:
            raise ArgumentError(
                f"{path}, line {number}: expected a task and two numbers, got {cells}"
            ) from None
        if task in ranges:
            raise ArgumentError(f"{path}, line {number}: task {task!r} is there twice")
        ranges[task] = pair
    return ranges
