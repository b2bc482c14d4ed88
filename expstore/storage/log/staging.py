"""Files on their way into a commit."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import chain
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
        self._uploads: dict[str, list[Upload[Any]]]
        self._uploads = {"steps": list(steps), "episodes": list(episodes), "evals": list(evals)}
        self._waiting = deque(chain.from_iterable(self._uploads.values()))
        files = {key: [upload.file for upload in uploads] for key, uploads in self._uploads.items()}
        self._entry = replace(entry.renewed(), **files)

    def upload(self, log: Log) -> Entry:
        """Store the files that are not yet stored, and return the entry to commit."""
        while self._waiting:
            self._waiting[0].store(log.folder)
            self._waiting.popleft()
        return self._entry

    def renamed(self) -> Staged:
        """The same content under new names, for when a vacuum may have removed the uploads."""
        renamed = {key: map(Upload.renamed, uploads) for key, uploads in self._uploads.items()}
        return Staged(self._entry, **renamed)
