"""What a writer must have in the log before it accepts rows: columns, envs and episode ids."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from expstore.schema.columns import Array, Column, Schema
from expstore.storage.log.commit import Committer
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import ColumnRecord, Entry

# Whoever commits a "define" entry as version V owns this many ids, from (V - 1) times as many.
IDS_PER_CLAIM = 10**9


class Definitions:
    def __init__(self, state: State, ids: range = range(0)) -> None:
        self._state, self._committer = state, Committer(state.log)
        self._ids = ids
        self.claims: list[range] = []

    @property
    def schema(self) -> Schema:
        return self._state.schema

    def define(
        self,
        new_columns: Callable[[Schema], list[Column]],
        envs: Mapping[str, Document] | None = None,
    ) -> None:
        """Commit the columns that `new_columns` finds missing, and the envs, unless they are known.

        It is asked again about each newer schema, so that it can refuse what another writer
        has defined differently.
        """
        entry = None

        def prepare(state: State) -> Entry | None:
            nonlocal entry
            columns = new_columns(state.schema)
            state.schema.extended(columns)
            unknown = {key: env for key, env in (envs or {}).items() if key not in state.envs}
            entry = _define(columns, unknown) if columns or unknown else None
            return entry

        if prepare(self._state):
            self._state = self._committer.transact(self._state, prepare)
            if entry and not self._ids:
                self._use(_ids_of(self._state.version))

    def reserve(self, episodes: int) -> None:
        """Make sure that `new_ids` can give this many without waiting for storage."""
        if len(self._ids) < episodes:
            self._use(self.claim())

    def claim(self) -> range:
        return _ids_of(self._committer.append(_define([], {})))

    def receipt(self) -> tuple[int, str]:
        """The version and id of the commit that gave this writer its ids, made now if need be."""
        self.reserve(1)
        version = self.claims[-1].start // IDS_PER_CLAIM + 1
        return version, self._state.log.entry(version).id

    def steps_committed(self, receipt: tuple[int, str]) -> int:
        """How many steps the writer with this receipt committed here, whatever became of them.

        That is 0 if the receipt is from another store.
        """
        version, id = receipt
        state = self._state.latest()
        if version > state.version or state.log.entry(version).id != id:
            return 0
        appends = [change for change in state.changes(after=version) if not change.removed]
        shards = [shard for change in appends for shard in change.steps]
        ids = _ids_of(version)
        own = [shard for shard in shards if any(first in ids for first, _ in shard.episodes)]
        return sum(shard.rows for shard in own)

    def new_ids(self, episodes: int) -> Array:
        ids, self._ids = self._ids[:episodes], self._ids[episodes:]
        return np.arange(ids.start, ids.stop)

    def _use(self, ids: range) -> None:
        self._ids = ids
        self.claims.append(ids)


def _define(columns: list[Column], envs: Mapping[str, Document]) -> Entry:
    return Entry(operation="define", columns=list(map(ColumnRecord.of, columns)), envs=dict(envs))


def _ids_of(version: int) -> range:
    return range((version - 1) * IDS_PER_CLAIM, version * IDS_PER_CLAIM)
