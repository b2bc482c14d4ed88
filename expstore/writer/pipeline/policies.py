"""When a pipeline's columns and shards become part of the store.

There are two commit policies. `CommitAsYouGo`, here, commits each shard once it is full.
`CommitAtEnd`, in `commit_at_end.py`, uploads shards as they fill and lists them all in one entry.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

from expstore.errors import StaleUploadError
from expstore.schema.columns import Column, Schema
from expstore.storage.log.commit import Committer
from expstore.storage.log.staging import Staged
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import ColumnRecord, Entry
from expstore.storage.tables import episode_files
from expstore.writer.pipeline.episode_ids import EpisodeIds
from expstore.writer.pipeline.rotation import Sealed

# Given a store's schema, this returns the columns that some rows need. It may raise `SchemaError`.
NeededColumns = Callable[[Schema], Iterable[Column]]
Envs = Mapping[str, Document]

_SHARDS_PER_COMMIT = 256


class CommitPolicy(ABC):
    """The thread that writes uses `define` and `ids`, and the background thread `publish`."""

    def __init__(self, state: State, ids: range = range(0)) -> None:
        self.state = state
        self.ids = EpisodeIds(state.log, ids)

    @property
    def schema(self) -> Schema:
        """The columns that rows may have."""
        return self.state.schema

    def define(self, needed: NeededColumns, envs: Envs | None = None) -> None:
        """Commit the needed columns and these envs, unless the store has them already.

        `needed` is asked again about each newer schema, so that it can refuse what another writer
        has defined differently.
        """
        if not (envs or missing_columns(self.state.schema, needed)):
            return  # Nearly every write ends here.
        entry = None

        def prepare(state: State) -> Entry | None:
            nonlocal entry
            columns = list(map(ColumnRecord.of, missing_columns(state.schema, needed)))
            new_envs = {key: env for key, env in (envs or {}).items() if key not in state.envs}
            is_due = columns or new_envs
            entry = Entry(operation="define", columns=columns, envs=new_envs) if is_due else None
            return entry

        if prepare(self.state):
            self.state = self.ids.committer.transact(self.state, prepare)
            if entry:
                self.ids.offer(self.state.version)

    @abstractmethod
    def publish(self, sealed: list[Sealed]) -> None:
        """Empty the list into the store. After an error, the next call goes on from there."""


class CommitAsYouGo(CommitPolicy):
    """Each shard is committed as soon as it is sealed, exactly once however often it is retried."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._committer = Committer(state.log)
        self._staged: Staged | None = None

    def publish(self, sealed: list[Sealed]) -> None:
        while sealed or self._staged:
            if self._staged is None:
                part = sealed[:_SHARDS_PER_COMMIT]
                steps = [item.shard for item in part if item.shard]
                episodes = episode_files.encode(table for item in part for table in item.episodes)
                self._staged = Staged(Entry(operation="append"), steps=steps, episodes=episodes)
                del sealed[: len(part)]
            try:
                self._committer.append(self._staged.upload(self.state.log))
            except StaleUploadError:
                self._staged = self._staged.renamed()
                self._committer.append(self._staged.upload(self.state.log))
            self._staged = None


def missing_columns(schema: Schema, needed: NeededColumns) -> list[Column]:
    """The needed columns that the schema lacks. Raises `SchemaError` if any contradicts it."""
    differing = [column for column in needed(schema) if schema.get(column.name) != column]
    if not differing:
        return []  # This is quicker, since `extended` copies the schema.
    schema.extended(differing)
    return [column for column in differing if column.name not in schema]
