"""Files on their way into a commit."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from expstore.storage.log.log import Log
from expstore.storage.records.entry import Entry
from expstore.storage.records.files import File, LabelFile, Shard, Upload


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
        labels: Iterable[Upload[LabelFile]] = (),
    ) -> None:
        self._uploads: dict[str, list[Upload[Any]]] = {
            "steps": list(steps),
            "episodes": list(episodes),
            "evals": list(evals),
            "labels": list(labels),
        }
        self._stored: dict[str, list[Any]] = {key: [] for key in self._uploads}
        self._entry = entry.renewed()

    def upload(self, log: Log) -> Entry:
        """Store the files that are not yet stored, and return the entry to commit."""
        for key, uploads in self._uploads.items():
            stored = self._stored[key]
            for upload in uploads[len(stored) :]:
                stored.append(upload.store(log.folder))
        return replace(self._entry, **self._stored)

    def renamed(self) -> Staged:
        """The same content under new names, for when a vacuum may have removed the uploads."""
        renamed = {key: map(Upload.renamed, uploads) for key, uploads in self._uploads.items()}
        return Staged(self._entry, **renamed)
