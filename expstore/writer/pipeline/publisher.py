"""Uploading sealed shards and committing them, exactly once however often it is retried."""

from __future__ import annotations

from expstore.errors import StaleUploadError
from expstore.storage.log.commit import Committer
from expstore.storage.log.log import Log
from expstore.storage.log.staging import Staged
from expstore.storage.records.entry import Entry
from expstore.storage.tables import episode_files
from expstore.writer.pipeline.rotation import Sealed

_SHARDS_PER_COMMIT = 256


class Publisher:
    def __init__(self, log: Log) -> None:
        self._log, self._committer = log, Committer(log)
        self._staged: Staged | None = None

    def publish(self, sealed: list[Sealed]) -> None:
        """Empty the list into the store. After an error, the next call goes on from there."""
        while sealed or self._staged:
            if self._staged is None:
                part = sealed[:_SHARDS_PER_COMMIT]
                episodes = episode_files.encode(table for item in part for table in item.episodes)
                steps = [item.shard for item in part if item.shard]
                self._staged = Staged(Entry(operation="append"), steps=steps, episodes=episodes)
                del sealed[: len(part)]
            try:
                self._committer.append(self._staged.upload(self._log))
            except StaleUploadError:
                self._staged = self._staged.renamed()
                self._committer.append(self._staged.upload(self._log))
            self._staged = None
