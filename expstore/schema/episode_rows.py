"""Building rows of the episodes table. All are built here, unless they are copied from a store."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from expstore.schema.agents import stored_returns
from expstore.schema.episodes import EPISODE_SCHEMA, WIDENING

# A row describes one episode, with any of the built-in columns, and its tags and infos.
Row = dict[str, Any]

_FROM_STEPS = [
    "episode",
    "episode_length",
    "episode_return",
    "partial_return",
    "outcome",
    "_has_steps",
]


def from_steps(episodes: pa.Table) -> list[str]:
    """The columns that follow from the steps. The others are facts that travel with the steps."""
    return [*_FROM_STEPS, *stored_returns(episodes.column_names)]


def table_of(columns: Mapping[str, pa.Array]) -> pa.Table:
    """A table of these columns, in which the other built-in ones are null."""
    rows = len(columns["episode"])
    nulls = {field.name: pa.nulls(rows, field.type) for field in EPISODE_SCHEMA}
    return pa.table({**nulls, **columns})


def tables_of(
    rows: Iterable[Row], ids: Iterator[int], keys: Iterable[pa.Field] = ()
) -> Iterator[pa.Table]:
    """Tables of episodes without steps.

    Args:
        rows: Their `outcome` is "done", and `partial_return` their `episode_return`, unless given.
        ids: Gives each row its `episode`.
        keys: Further columns that every row has, such as those of the evals table.
    """

    def whole(row: Row) -> Row:
        defaults = {"outcome": "done", "partial_return": row.get("episode_return")}
        return defaults | row | {"episode": next(ids), "_has_steps": False}

    return tables_by_type(map(whole, rows), keys)


def tables_by_type(rows: Iterable[Row], keys: Iterable[pa.Field] = ()) -> Iterator[pa.Table]:
    """Tables of these rows, one for each combination of tags' names and types."""
    fixed = pa.schema([*EPISODE_SCHEMA, *keys])
    fixed_names = frozenset(fixed.names)
    groups: dict[tuple[tuple[str, type], ...], list[Row]] = {}
    for row in rows:
        tag_types = tuple(
            (name, type(value))
            for name, value in row.items()
            if value is not None and name not in fixed_names
        )
        groups.setdefault(tag_types, []).append(row)
    for tag_types, group in groups.items():
        tags = [(name, WIDENING[tag_type]) for name, tag_type in tag_types]
        yield pa.Table.from_pylist(group, pa.schema([*fixed, *tags]))


def in_groups(tables: Iterable[pa.Table], rows: int) -> Iterator[list[pa.Table]]:
    """The tables in lists, each of which ends as soon as it has so many rows."""
    waiting: list[pa.Table] = []
    waiting_rows = 0
    for table in tables:
        waiting.append(table)
        waiting_rows += len(table)
        if waiting_rows >= rows:
            yield waiting
            waiting = []
            waiting_rows = 0
    if waiting:
        yield waiting
