"""Versions: listing them, naming them, and deleting episodes in a new one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from expstore.dataset.filters import Filter
from expstore.errors import ArgumentError
from expstore.schema.arrays import Array
from expstore.storage.log.commit import Committer
from expstore.storage.log.staging import Staged
from expstore.storage.log.state import State
from expstore.storage.records.entry import Entry
from expstore.storage.tables import episode_files
from expstore.upkeep.matching import commit_for_matching

_TOMBSTONES_AT_ONCE = 2**20


def log_rows(state: State, limit: int | None) -> Iterator[dict[str, Any]]:
    """The rows of `Store.log`."""
    versions = range(state.version + 1)[-limit if limit else 0 :]
    for version, entry in zip(versions, state.log.entries(versions), strict=True):
        yield {
            "version": version,
            "time": entry.made_at,
            "operation": entry.operation,
            "steps": sum(shard.rows for shard in entry.steps),
            "episodes": sum(file.rows for file in (*entry.episodes, *entry.evals, *entry.labels)),
            "shards_added": len(entry.steps),
            "shards_removed": len(entry.removed),
            "detail": _detail(entry),
        }


def _detail(entry: Entry) -> str:
    if sources := [source.name for source in entry.imports.values()]:
        return sources[0] + (f" and {len(sources) - 1:,} more" if sources[1:] else "")
    details = [column.name for column in entry.defined_columns]
    details += dict.fromkeys(tag for file in entry.labels for tag in file.tags)
    for name, version in entry.snapshots.items():
        details.append(f"{name} dropped" if version is None else f"{name} = {version}")
    if entry.horizon:
        details.append(f"keeps versions from {entry.horizon}")
    return ", ".join([*details, *entry.evaluations])


def name_version(state: State, name: str) -> None:
    """Commit a snapshot of this state, unless the same one exists."""
    # The command line takes a version or a name in the same place.
    if not isinstance(name, str) or not name.isprintable() or not name.strip() or name.isdecimal():
        raise ArgumentError(f"a snapshot's name is printable text and not a number, got {name!r}")

    def prepare(newest: State) -> Entry | None:
        if name in newest.snapshots:
            if newest.snapshots[name] == state.version:
                return None
            raise ArgumentError(
                f"snapshot {name!r} is already version {newest.snapshots[name]}; "
                "choose another name, or drop it first"
            )
        newest.check_not_vacuumed(state.version)
        return Entry(operation="snapshot", snapshots={name: state.version})

    Committer(state.log).transact(state, prepare)


def drop_name(state: State, name: str) -> None:
    """Commit the end of a snapshot."""

    def prepare(newest: State) -> Entry:
        newest.version_named(name)  # This raises if there is no such snapshot.
        return Entry(operation="snapshot", snapshots={name: None})

    Committer(state.log).transact(state, prepare)


def delete(state: State, matching: Filter) -> int:
    """Commit tombstones for the matching episodes, and return how many there were."""

    def stage(_: State, ids: Array) -> Staged:
        parts = np.split(ids, range(_TOMBSTONES_AT_ONCE, len(ids), _TOMBSTONES_AT_ONCE))
        tables = map(episode_files.tombstones, parts)
        return Staged(Entry(operation="delete"), episodes=episode_files.encode(tables))

    _, ids = commit_for_matching(state, matching, stage)
    return len(ids)


def removed_since(version: int, state: State) -> set[str]:
    """The paths of the shards that commits after `version`, up to this state, have removed."""
    return {path for change in state.changes(after=version) for path in change.removed}
