"""Results that were computed elsewhere, on their way into the evals table."""

import reprlib
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from expstore.errors import ArgumentError, SchemaError
from expstore.schema.episode_rows import Row
from expstore.schema.episodes import as_scalar, checked_tags
from expstore.writer.evals.attempts import checked_eval_tags

_OUTCOMES = ("terminated", "truncated", "unfinished", "done")
_RANGES = {"index": range(2**63), "episode_length": range(1, 2**62), "reset_seed": range(2**64)}


def checked_rows(given: Any, tags: Mapping[str, Any] | None) -> list[Row]:
    """The rows of a table or a list, with `tags`. A `SchemaError` names the row and the column."""
    common = checked_eval_tags(tags)
    rows = []
    names = set()
    for number, row in enumerate(_as_dicts(given)):
        if not isinstance(row, Mapping):
            raise ArgumentError(f"row {number} is not a dict, but {reprlib.repr(row)}")
        if both := common.keys() & row.keys():
            raise SchemaError(f"{both.pop()!r} is both a column and one of the tags")
        # Rows that were read from a store have `name` and `episode`, which this one assigns anew.
        row = dict(row)
        names.add(repr(row.pop("name", None)))
        row.setdefault("index", row.pop("episode", None))
        try:
            cells = {name: checked_cell(name, value) for name, value in row.items()}
        except SchemaError as error:
            raise SchemaError(f"row {number}: {error}") from None
        cells = {name: value for name, value in cells.items() if value is not None}
        rows.append({"index": number} | common | cells)
    if not rows:
        raise ArgumentError("there are no rows to add")
    if len(names) > 1:
        raise SchemaError("the column 'name' has several values; rename it, or add each on its own")
    if len({row["index"] for row in rows}) < len(rows):
        raise SchemaError(
            "each row needs its own index, or else episode; without either they are counted"
        )
    return rows


def _as_dicts(given: Any) -> Iterable[Any]:
    # Polars, Arrow and pandas are recognised by their methods, so that none has to be imported.
    if hasattr(given, "collect_schema") and hasattr(given, "collect"):
        given = given.collect()
    for method, arguments in (("to_dicts", ()), ("to_pylist", ()), ("to_dict", ("records",))):
        if hasattr(given, method):
            return list(getattr(given, method)(*arguments))
    if isinstance(given, Mapping):
        for name, column in given.items():
            if isinstance(column, str | bytes | Mapping | set):
                raise SchemaError(f"column {name!r} must be a list, got {reprlib.repr(column)}")
        try:
            rows = zip(*given.values(), strict=True)
            return [dict(zip(given, cells, strict=True)) for cells in rows]
        except (TypeError, ValueError) as error:
            raise SchemaError("a dict of results needs columns of one length") from error
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ArgumentError(
            f"expected a DataFrame, a list of dicts or a dict of columns, got {reprlib.repr(given)}"
        )
    return given


def checked_cell(name: Any, given: Any) -> Any:
    """A value as a built-in column, a tag or an info holds it. Raises `SchemaError`."""
    value = given.item() if getattr(given, "ndim", None) == 0 else given
    if value is None:
        return None
    # Such a number is not in the message, since Python may refuse to print it.
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise SchemaError(f"column {name!r}: received an integer too large even for a float")
    if name in _RANGES:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        if type(number) is int and number in _RANGES[name]:
            return number
        expected = "a whole number in range"
    elif name in ("episode_return", "partial_return"):
        if isinstance(value, int | float):
            return float(value)
        expected = "a number"
    elif name in ("started_at", "ended_at"):
        if isinstance(value, datetime) and value.tzinfo:
            return value
        expected = "a time with its zone"
    elif name == "outcome":
        if isinstance(value, str) and value in _OUTCOMES:
            return value
        expected = f"one of {_OUTCOMES}"
    elif name == "env_id":
        if isinstance(as_scalar(value), str):
            return value
        expected = "a string"
    else:
        # An info is checked as a tag is, under a label that a tag may have.
        label = f"the {name}" if isinstance(name, str) and name.startswith("info/") else name
        return checked_tags({label: value})[label]
    raise SchemaError(f"column {name!r}: expected {expected}, received {reprlib.repr(given)}")
