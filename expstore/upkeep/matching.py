"""Committing a change to the episodes that meet a condition, while others commit too."""

import time
from collections.abc import Callable
from functools import partial

from expstore.dataset.filters import Filter
from expstore.errors import StorageError
from expstore.schema.arrays import Array
from expstore.schema.ids import is_among
from expstore.storage.log.commit import Committer
from expstore.storage.log.staging import Staged
from expstore.storage.log.state import State
from expstore.storage.records.entry import Entry


def commit_for_matching(
    state: State, matching: Filter, stage: Callable[[State, Array], Staged]
) -> tuple[State, Array]:
    """Commit what `stage` makes of the matching ids. Returns the state after that, and the ids.

    Episodes that come to match meanwhile count as coming after. But if a chosen one gets steps or
    tags with which it no longer matches, the episodes are chosen again.
    """
    log = state.log
    committer = Committer(log)
    deadline = time.monotonic() + log.timeout
    while time.monotonic() < deadline:
        ids = _ids_of(matching, state)
        if not len(ids):
            return state, ids
        entry = stage(state, ids).upload(log)
        state = committer.transact(state, partial(_if_all_still_match, entry, matching, ids, state))
        if state.ends_with(entry):
            return state, ids
    raise StorageError(
        "the episodes that match kept changing; stop their writers, or select finished ones"
    )


def _ids_of(matching: Filter, state: State) -> Array:
    ids: Array = state.episodes["episode"].to_numpy()[matching(state.episodes)]
    return ids


def _if_all_still_match(
    entry: Entry, matching: Filter, ids: Array, chosen_at: State, newest: State
) -> Entry | None:
    changed = newest.episode_table.changed_since(chosen_at.episode_table)["episode"].to_numpy()
    doubtful = changed[is_among(changed, ids)]
    if len(doubtful) and not is_among(doubtful, _ids_of(matching, newest)).all():
        return None
    return entry
