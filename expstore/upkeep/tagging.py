"""Setting tags of stored episodes, by committing labels. Importing this loads Polars."""

from collections.abc import Mapping
from typing import Any

import polars as pl
import pyarrow as pa

from expstore.dataset.filters import Filter
from expstore.dataset.queries.where import where_of
from expstore.errors import ArgumentError, NotFoundError
from expstore.schema.arrays import Array
from expstore.schema.episodes import Scalar, checked_tags
from expstore.storage.log.commit import Committer
from expstore.storage.log.staging import Staged
from expstore.storage.log.state import State
from expstore.storage.records.entry import Entry
from expstore.storage.tables import label_files
from expstore.storage.tables.episode_table import WIDENESS
from expstore.storage.tables.labels import tags_of
from expstore.support.notices import listed, warn
from expstore.upkeep.given_labels import checked_ids, checked_labels, is_table
from expstore.upkeep.matching import commit_for_matching

Tags = Mapping[str, Scalar | None]

_TYPE_NAMES = {
    pa.bool_(): "bools",
    pa.int64(): "integers",
    pa.float64(): "floats",
    pa.string(): "text",
}
_NUMBERS = {pa.int64(), pa.float64()}


def tag(state: State, which: Any, given_tags: Mapping[str, Any]) -> int:
    """Do the work of `Store.tag`."""
    tags = checked_tags(given_tags)
    if is_table(which):
        if tags:
            raise ArgumentError(
                "a table of labels has a column for each tag; give no others, or choose the "
                "episodes by their ids, as in tag(table['episode'], success=True)"
            )
        return _commit(checked_labels(which), state)
    if not tags:
        raise ArgumentError("name the tags to set, as in tag(which, success=True)")
    if isinstance(which, pl.Expr | str):
        return _commit_where(where_of(which), tags, state)
    return _commit(_labels_for(checked_ids(which), tags), state)


def _commit(labels: pa.Table, state: State) -> int:
    _check_stored(labels["episode"].to_numpy(), state)
    labels = _with_typed_nulls(labels, state)
    if len(labels) and tags_of(labels):
        entry = _staged(labels).upload(state.log)
        after = Committer(state.log).transact(state, lambda _: entry)
        _warn_of_mixed_types(labels, state, after)
    return len(labels)


def _commit_where(matching: Filter, tags: Tags, state: State) -> int:
    known = state.episode_table.schema.names
    if all(value is None and name not in known for name, value in tags.items()):
        return len(matching(state.episodes))  # There is nothing to clear.

    def stage(chosen_at: State, ids: Array) -> Staged:
        return _staged(_with_typed_nulls(_labels_for(ids, tags), chosen_at))

    after, ids = commit_for_matching(state, matching, stage)
    _warn_of_mixed_types(_labels_for(ids, tags), state, after)
    return len(ids)


def _labels_for(ids: Array, tags: Tags) -> pa.Table:
    """The same tags for each of these episodes."""
    return pa.table({"episode": ids} | {name: pa.repeat(tags[name], len(ids)) for name in tags})


def _staged(labels: pa.Table) -> Staged:
    return Staged(Entry(operation="tag"), labels=label_files.encode([labels]))


def _with_typed_nulls(labels: pa.Table, state: State) -> pa.Table:
    """A tag that is only cleared keeps its type, or is left out if the store has no such tag."""
    stored = state.episode_table.schema
    columns = {}
    for name, column in zip(labels.column_names, labels.columns, strict=True):
        if name == "episode" or column.null_count < len(column):
            columns[name] = column
        elif name in stored.names:
            columns[name] = pa.nulls(len(column), stored.field(name).type)
    return pa.table(columns)


def _check_stored(ids: Array, state: State) -> None:
    unknown = ids[state.episode_table.lengths_of(ids) == 0]
    if len(unknown):
        raise NotFoundError(
            f"there is no episode {listed(unknown.tolist())}, so nothing was tagged; take the ids "
            "from episodes(), and flush a writer before you tag what it wrote"
        )


def _warn_of_mixed_types(labels: pa.Table, before: State, after: State) -> None:
    """A column takes the widest type among its values, which changes how the others compare."""
    earlier = before.episode_table.schema
    for name in tags_of(labels):
        given = labels[name]
        if name not in earlier.names or given.null_count == len(given):
            continue
        types = {given.type, earlier.field(name).type}
        if len(types) == 1 or types == _NUMBERS:
            continue
        shown = after.episodes[name]
        has_other_values = len(shown) - shown.null_count > len(given) - given.null_count
        if has_other_values and shown.type == max(types, key=WIDENESS.__getitem__):
            warn(
                f"the tag {name!r} held {_TYPE_NAMES[earlier.field(name).type]} and was given "
                f"{_TYPE_NAMES[given.type]}, so all its values now read as "
                f"{_TYPE_NAMES[shown.type]}; tag again until they are of one type"
            )
