"""The log's record of an immutable file, and reading and writing such files."""

from __future__ import annotations

import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Generic, Literal, NoReturn, TypeVar, get_args

from msgspec import field
from msgspec.structs import replace

from expstore.errors import DamageError
from expstore.schema.limits import MAX_FILE_BYTES
from expstore.storage.folders.folder import Content, Folder
from expstore.storage.folders.waiting import in_thread
from expstore.storage.records import checkouts
from expstore.storage.records.documents import MalformedError, checksum
from expstore.storage.records.record import Count, Record

# No separator and no leading dot, so a record can never point outside its store.
_NAME = re.compile(r"[0-9A-Za-z][0-9A-Za-z_.-]{0,199}")
ShardFormat = Literal["parquet", "jsonl"]
SHARD_FORMATS: tuple[ShardFormat, ...] = get_args(ShardFormat)
_LARGE_BYTES = 2**20

# Vacuum spares a file that no entry lists until it is this old, whatever its grace period.
ORPHAN_SECONDS = 3600.0
# A writer does not commit uploads that are older than this. The margin is for clocks that differ.
UPLOAD_SECONDS = ORPHAN_SECONDS / 3


class AbsentError(DamageError):
    """A file is missing or cut short. It is lost, or else it has not been copied here yet."""


class File(Record, frozen=True, kw_only=True):
    """A stored file, by its path inside the store."""

    path: str
    rows: Count
    size: Count = field(name="bytes")
    sha256: str

    def check_inside(self, directories: Collection[str]) -> None:
        """Raise `MalformedError` unless the file is directly in one of these, and not too large."""
        parent, _, name = self.path.rpartition("/")
        if parent not in directories or not _NAME.fullmatch(name):
            raise MalformedError(f"{self.path!r} is not a path inside the store")
        if self.size > MAX_FILE_BYTES:
            raise MalformedError(f"{self.path} is larger than {MAX_FILE_BYTES:,} bytes")

    def read(self, folder: Folder) -> bytes:
        """The whole file, checked. Raises `DamageError`, naming it, if it is not as written."""
        data = self.read_range(folder, 0, self.size + 1)
        if len(data) != self.size or not self._is_original(data):
            self._raise_damage(folder, data)
        return data

    def read_range(self, folder: Folder, start: int, end: int) -> bytes:
        """A part of the file, unchecked. Raises `AbsentError` if the file is missing."""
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


class FooterRecord(Record, frozen=True, kw_only=True):
    """The last bytes of a Parquet shard, which say where its parts are and have their checksums."""

    size: Count = field(name="bytes")
    sha256: str


class Shard(File, frozen=True, kw_only=True):
    """A file of steps."""

    format: ShardFormat
    # These ranges, each a first and a last id, include every episode that has rows in the shard.
    episodes: list[tuple[Count, Count]]
    # For each column in the file, this many rows have a value.
    counts: dict[str, Count]
    # The version that first committed the newest rows. In an entry, 0 stands for that entry's.
    commit: Count = 0
    # In a JSONL shard, the cells of these columns are compressed.
    compressed: list[str] = []
    # A shard with this is *indexed*: any part of it can be checked without the rest.
    footer: FooterRecord | None = None

    def is_full(self, name: str) -> bool:
        """Whether every row has a value in this column."""
        return self.counts.get(name, 0) == self.rows


class MetricFile(File, frozen=True, kw_only=True):
    """A file of metrics. `numbers` counts its scalars and the elements of its arrays."""

    numbers: Count = 0
    # An imported file names the runs that it has rows of.
    runs: list[str] = []


class LabelFile(File, frozen=True, kw_only=True):
    """A file of labels, with the names of the `tags` that it sets."""

    tags: list[str]


FileType = TypeVar("FileType", bound=File)


@dataclass(frozen=True)
class Upload(Generic[FileType]):
    """A file that is not yet stored. Its `draft` is its record, maybe with an empty checksum."""

    content: Content
    draft: FileType

    def renamed(self) -> Upload[FileType]:
        """The same file under a new random name."""
        path = re.sub("[0-9a-f]{32}", uuid.uuid4().hex, self.draft.path)
        return Upload(self.content, replace(self.draft, path=path))

    def store(self, folder: Folder) -> FileType:
        """Write the file durably, and return its record for the log."""
        # Hashing takes about as long as writing to a disk, so a large file has both at once.
        hashing = in_thread(self._record) if self.draft.size >= _LARGE_BYTES else None
        folder.write(self.draft.path, self.content)
        return hashing.result() if hashing else self._record()

    def _record(self) -> FileType:
        return replace(self.draft, sha256=self.draft.sha256 or checksum(*self.content))


def new_upload(
    kind: type[FileType], content: Content, directory: str, suffix: str, **members: Any
) -> Upload[FileType]:
    """An upload under a new random name. `members` are those of its record, such as `rows`."""
    path = f"{directory}/{uuid.uuid4().hex}.{suffix}"
    return Upload(content, kind(path=path, size=sum(map(len, content)), sha256="", **members))
