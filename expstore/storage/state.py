"""A store at one version."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from expstore.errors import NotFoundError, UnsupportedError
from expstore.schema.columns import Schema
from expstore.storage import episode_files, spans
from expstore.storage.documents import as_damage
from expstore.storage.entry import FORMAT_VERSION, Entry, Shard
from expstore.storage.log import LOG, Log, entry_path
from expstore.storage.spans import Extent, Span

# After this many entries, moving on looks for checkpoints again.
_LONGEST_TAIL = 64


class State:
    """Immutable. The shard list and the episodes table are read on first use."""

    def __init__(self, log: Log, parts: Sequence[Span], planned_at: int) -> None:
        self.log, self.spans, self._planned_at = log, parts, planned_at
        self.version = parts[-1].extent.last
        self.envs = {key: env for span in parts for key, env in span.entry.envs.items()}
        with as_damage(log.folder.locate(LOG)):
            self.schema = Schema().extended(c for span in parts for c in span.entry.columns)
        self._shards: list[Shard] | None = None
        self._episodes: pa.Table | None = None
        log.saw(self.version)

    @staticmethod
    def load(log: Log, version: int | None = None) -> State:
        checkpoints = spans.list_checkpoints(log)
        folded = max((extent.last for extent in checkpoints), default=0)
        head = log.listed_head(folded)
        if head == folded and folded:
            log.entry(head)  # A checkpoint is no proof of its entries: the log is the truth.
        if version is None:
            version = head
        elif version > head:
            raise NotFoundError(f"{log.folder.uri} has no version {version}; its newest is {head}")
        return State(log, spans.load(log, spans.cover(0, version, checkpoints)), version)

    def latest(self) -> State:
        """The newest state. With nothing new this is one request."""
        following = self.log.find(self.version + 1)
        if following is None:
            return self
        state = self._with(following)
        return state.at(self.log.head(state.version))

    def at(self, version: int) -> State:
        """The state at a version that is known to exist, if it is later than this one."""
        if version <= self.version:
            return self
        if version - self._planned_at > _LONGEST_TAIL:
            extents = spans.cover(0, version, spans.list_checkpoints(self.log))
            return State(self.log, spans.load(self.log, extents, self.spans), version)
        tail = spans.load(self.log, spans.cover(self.version + 1, version))
        return State(self.log, [*self.spans, *tail], self._planned_at)

    def followed_by(self, entry: bytes) -> State:
        return self._with(Entry.parse(entry, self.version + 1, entry_path(self.version + 1)))

    def _with(self, entry: Entry) -> State:
        span = Span(self.log, Extent(self.version + 1, self.version + 1), entry)
        return State(self.log, [*self.spans, span], self._planned_at)

    def check_writable(self) -> None:
        needed = max(span.entry.min_writer for span in self.spans)
        if needed > FORMAT_VERSION:
            raise UnsupportedError(
                f"{self.log.folder.uri} needs a writer of format {needed}, and this expstore "
                f"writes format {FORMAT_VERSION}; upgrade expstore, or open it with mode 'r'"
            )

    @property
    def shards(self) -> list[Shard]:
        """In the order they were committed."""
        if self._shards is None:
            self._shards = spans.gather(self.log, self.spans, Span.shards)
        return self._shards

    @property
    def episodes(self) -> pa.Table:
        """One row per episode, ordered by id, hidden columns included."""
        if self._episodes is None:
            self._episodes = episode_files.resolve(
                spans.gather(self.log, self.spans, Span.episodes)
            )
        return self._episodes
