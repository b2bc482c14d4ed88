"""The rows such as "Total" that people put under a table in a spreadsheet."""

from collections.abc import Iterable, Iterator

from expstore.convert import names
from expstore.convert.containers.text import Record, Torn

SUMS_UP = "it sums up the other rows"
_TOTALS = {"total", "totals", "grand total", "overall", "summe", "gesamt", "total général"}
# These may as well be a setting, such as the kind of pooling that a run used.
_STATISTICS = {"sum", "mean", "average", "avg", "median", "min", "max", "std", "stdev", "count"}
_LABELS = _TOTALS | _STATISTICS
_MOST_SUMMARIES = 10


def without_summaries(records: Iterable[Record]) -> Iterator[Record]:
    """The records, with those at the end that sum up the others marked as torn."""
    held: list[Record] = []
    # A label that ordinary rows have is one of its column's values.
    ordinary_labels: set[str] = set()
    above: list[str] = []
    for record in records:
        cells = record[2]
        is_torn = type(cells) is Torn
        if not is_torn and above and _label(cells)[1] in _LABELS and len(held) < _MOST_SUMMARIES:
            held.append(record)
            continue
        if held or not above:
            rows = (row for _, _, row in (*held, record) if type(row) is not Torn)
            ordinary_labels |= {_label(row)[1] for row in rows}
            yield from held
            held = []
        yield record
        above = above if is_torn else cells
    for line, size, cells in held:
        at, label = _label(cells)
        is_out_of_place = at < len(above) and not names.is_word(above[at])
        # Under a column of settings, only a capital or a blank cell sets such a row apart.
        is_set_apart = (cells[at].strip().istitle() and above[at].islower()) or any(
            theirs.strip() and not its.strip() for theirs, its in zip(above, cells, strict=False)
        )
        is_summary = label in _TOTALS or is_out_of_place or is_set_apart
        yield line, size, Torn(SUMS_UP) if is_summary and label not in ordinary_labels else cells


def _label(cells: list[str]) -> tuple[int, str]:
    """The place and the text of the first cell that is not blank."""
    for at, cell in enumerate(cells):
        if cell:
            return at, cell.strip(" :").lower()
    return 0, ""
