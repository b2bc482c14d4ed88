"""The log's record of an immutable file, and reading and writing such files."""

from __future__ import annotations

import re
import uuid
from dataclasses import dataclass
from typing import NoReturn

from expstore.errors import DamageError
from expstore.schema.limits import MAX_FILE_BYTES
from expstore.storage.folders.folder import Folder
from expstore.storage.records import checkouts
from expstore.storage.records.documents import (
    Document,
    MalformedError,
    checksum,
    count,
    member,
    typed,
)

# No separator and no leading dot, so a record can never point outside its store.
_NAME = re.compile(r"[0-9A-Za-z][0-9A-Za-z_.-]{0,199}")
_DIRECTORIES = ("steps", "episodes", "evals", "metrics", "_checkpoints")

# Vacuum spares a file that no entry lists until it is this old, whatever its grace period. Nobody
# tries a new slot with uploads of a third of that age; the rest allows for clocks that differ.
ORPHAN_SECONDS = 3600.0
UPLOAD_SECONDS = ORPHAN_SECONDS / 3


class AbsentError(DamageError):
    """A file is missing or cut short. It is lost, or else it has not been copied here yet."""


@dataclass(frozen=True)
class File:
    path: str
    rows: int
    size: int
    sha256: str
    document: Document

    @staticmethod
    def parse(document: object, directory: str | None = None) -> File:
        """It must lie in `directory`, or else in one of those that the log refers to."""
        record = typed(document, dict, "a file's record")
        path = member(record, "path", str)
        parent, _, name = path.rpartition("/")
        if parent not in ([directory] if directory else _DIRECTORIES) or not _NAME.fullmatch(name):
            raise MalformedError(f"{path!r} is not a path inside the store")
        rows, size = count(record.get("rows"), "rows"), count(record.get("bytes"), "bytes")
        if size > MAX_FILE_BYTES:
            raise MalformedError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes")
        return File(path, rows, size, member(record, "sha256", str), record)

    def read(self, folder: Folder) -> bytes:
        """The whole file, checked. Raises `DamageError`, naming it, if it is not as written."""
        data = self.read_range(folder, 0, self.size + 1)
        if len(data) != self.size or not self._is_original(data):
            self._raise_damage(folder, data)
        return data

    def read_range(self, folder: Folder, start: int, end: int) -> bytes:
        data = folder.read(self.path, start, end)
        if data is None:
            raise AbsentError(f"{folder.locate(self.path)} is missing")
        return data

    def _is_original(self, data: bytes) -> bool:
        return checksum(data) == self.sha256

    def _raise_damage(self, folder: Folder, data: bytes) -> NoReturn:
        location = folder.locate(self.path)
        # A cache would otherwise go on serving the bad bytes after the file was restored.
        folder.discard_copy(self.path)
        checkouts.check_not_a_pointer(data, location)
        if len(data) < self.size:
            raise AbsentError(
                f"{location} is damaged: it has {len(data):,} of the {self.size:,} bytes that "
                "were written"
            )
        if len(data) == self.size:
            raise DamageError(f"{location} is damaged: its checksum differs from the log's")
        if self.path.endswith((".json", ".jsonl")):
            # Changed line ends can at most double a file's size.
            whole = self.read_range(folder, 0, 2 * self.size + 1)
            checkouts.check_line_ends(whole, self._is_original, location)
        raise DamageError(
            f"{location} is damaged: it has more than the {self.size:,} bytes that were written"
        )


@dataclass(frozen=True)
class Upload:
    """A file that is not yet stored, with its record for the log."""

    data: bytes
    document: Document

    @staticmethod
    def of(data: bytes, directory: str, suffix: str, rows: int, **details: object) -> Upload:
        path = f"{directory}/{uuid.uuid4().hex}.{suffix}"
        record = {"path": path, "rows": rows, "bytes": len(data), "sha256": checksum(data)}
        return Upload(data, record | details)

    def renamed(self) -> Upload:
        path = re.sub("[0-9a-f]{32}", uuid.uuid4().hex, self.document["path"])
        return Upload(self.data, self.document | {"path": path})

    def store(self, folder: Folder) -> Document:
        folder.write(self.document["path"], self.data)
        return self.document
