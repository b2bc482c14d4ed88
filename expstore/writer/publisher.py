"""Uploading sealed shards and committing them, exactly once however often it is retried."""

from __future__ import annotations

import time
from collections import deque
from functools import partial

from expstore.storage import episode_files
from expstore.storage.commit import Committer, persist
from expstore.storage.documents import Document
from expstore.storage.entry import new_entry
from expstore.storage.files import Upload
from expstore.storage.log import Log
from expstore.writer.rotation import Sealed

_SHARDS_PER_COMMIT = 256


class Publisher:
    def __init__(self, log: Log) -> None:
        self._log, self._committer = log, Committer(log)
        self._uploads: deque[Upload] = deque()
        self._entry: Document | None = None

    def publish(self, sealed: list[Sealed]) -> None:
        """Empty the list into the store. After an error, the next call goes on from there."""
        while sealed or self._entry:
            if self._entry is None:
                self._entry = self._prepare(sealed[:_SHARDS_PER_COMMIT])
                del sealed[:_SHARDS_PER_COMMIT]
            while self._uploads:
                store = partial(self._uploads[0].store, self._log.folder)
                persist(store, time.monotonic() + self._log.timeout)
                self._uploads.popleft()
            self._committer.append(self._entry)
            self._entry = None

    def _prepare(self, sealed: list[Sealed]) -> Document:
        steps = [item.shard for item in sealed if item.shard]
        episodes = episode_files.encode([table for item in sealed for table in item.episodes])
        self._uploads.extend([*steps, *episodes])
        return new_entry(
            "append",
            steps=[upload.document for upload in steps],
            episodes=[upload.document for upload in episodes],
        )
