"""Files on their way into a commit."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence

from expstore.storage.log.log import Log
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import new_entry
from expstore.storage.records.files import Upload


class Staged:
    """An entry, and its files under the keys that list them."""

    def __init__(
        self, operation: str, files: Mapping[str, Sequence[Upload]], **content: object
    ) -> None:
        self._operation, self._files, self._content = operation, files, content
        records = {key: [upload.document for upload in uploads] for key, uploads in files.items()}
        self._entry = new_entry(operation, **records, **content)
        self._waiting = deque(upload for uploads in files.values() for upload in uploads)

    def upload(self, log: Log) -> Document:
        """Store the files that are not yet stored, and return the entry to commit."""
        while self._waiting:
            self._waiting[0].store(log.folder)
            self._waiting.popleft()
        return self._entry

    def renamed(self) -> Staged:
        files = {
            key: [upload.renamed() for upload in uploads] for key, uploads in self._files.items()
        }
        return Staged(self._operation, files, **self._content)
