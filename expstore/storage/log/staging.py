"""Files on their way into a commit."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from expstore.storage.log.log import Log
from expstore.storage.records.entry import Entry
from expstore.storage.records.files import File, Shard, Upload


class Staged:
    """An entry together with the files that it is to list, which are not stored yet.

    The entry is made before any upload starts, so its time tells how old the files may be.
    """

    def __init__(
        self,
        entry: Entry,
        *,
        steps: Iterable[Upload[Shard]] = (),
        episodes: Iterable[Upload[File]] = (),
        evals: Iterable[Upload[File]] = (),
    ) -> None:
        self._steps = list(steps)
        self._episodes = list(episodes)
        self._evals = list(evals)
        self._waiting = deque[Upload[Any]]([*self._steps, *self._episodes, *self._evals])
        self._entry = replace(
            entry.renewed(),
            steps=[upload.file for upload in self._steps],
            episodes=[upload.file for upload in self._episodes],
            evals=[upload.file for upload in self._evals],
        )

    def upload(self, log: Log) -> Entry:
        """Store the files that are not yet stored, and return the entry to commit."""
        while self._waiting:
            self._waiting[0].store(log.folder)
            self._waiting.popleft()
        return self._entry

    def renamed(self) -> Staged:
        """The same content under new names, for when a vacuum may have removed the uploads."""
        return Staged(
            self._entry,
            steps=[upload.renamed() for upload in self._steps],
            episodes=[upload.renamed() for upload in self._episodes],
            evals=[upload.renamed() for upload in self._evals],
        )
