"""The file at a ring's `path`: its tables as they are mapped, then a description and a footer.

It is replaced whole and never changed, so any number of processes may map it, and a crash leaves
the one before. It is too large to replace at each `save_latest`, so a small file beside it, with
the same kind of description and footer, records which of its rows have been saved since.
"""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import os
import stat
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from expstore.errors import ArgumentError, DamageError, ExpstoreError, StorageError, UsageError
from expstore.replay.memory.mapped import Extent, OpenFile, check_free_space
from expstore.replay.persistence.contents import LAYOUT_VERSION, Contents
from expstore.support.disk import sync_folder
from expstore.support.notices import warn
from expstore.support.replacing import remove_leftovers, replacing

_CACHE, _POOL = b"expstore ring of a dataset\n", b"expstore ring, stand-alone\n"
_SAVES = b"expstore record of the saves of a ring\n"
_KINDS = {_CACHE: "a dataset's ring", _POOL: "a stand-alone ring"}
# The description's size and checksum.
_FOOTER = struct.Struct("<QI")
# A multiple of every system's page size.
_ALIGNMENT = 2**16
_READ_BYTES = 2**22


class RingFile:
    """`fingerprint` is that of a dataset's ring. A stand-alone ring has none."""

    def __init__(self, path: object, fingerprint: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or "://" in os.fsdecode(path):
            raise ArgumentError(f"a ring's path must be that of a local file, got {path!r}")
        self.path = os.path.realpath(os.path.expanduser(os.fsdecode(path)))
        self.directory = os.path.dirname(self.path)
        self._fingerprint, self._magic = fingerprint, _POOL if fingerprint is None else _CACHE
        self._process, self._identity = os.getpid(), self._identify()
        self._written: dict[str, Any] | None = None
        self._saves_path = f"{self.path}.saves"
        # What tells this version of the file from others, and where its rows stop.
        self._digest = ""
        self._stop = 0
        # The rows before this one are known on disk to need no saving.
        self._recorded_first = 0
        self._has_warned = False
        self._contents: Callable[[], Contents | None] = lambda: None

    def open_pool(self, contents: Contents) -> None:
        """Take over from a ring of this process that has the same path, as when a cell is rerun."""
        earlier = _pools.get(self.path)
        if earlier and earlier._process == self._process and (rows := earlier._contents()):
            earlier.save_at_end(rows)
            self._identity = self._identify()
        if not self.load(contents):
            self.save(contents)
        self._contents, _pools[self.path] = weakref.ref(contents), self

    def load(self, contents: Contents) -> bool:
        """Map the file into empty contents. False if there is none, or it is a stale cache."""
        remove_leftovers(self.path)
        if self._identity is None:
            with self._errors("write"):
                os.makedirs(self.directory, exist_ok=True)
            return False
        with self._errors("read"):
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise self._refusal("something that is not a ring")
            with open(self.path, "rb") as file:
                return self._load(file, contents)

    def _load(self, file: BinaryIO, contents: Contents) -> bool:
        magic, is_cache = file.read(len(self._magic)), self._magic == _CACHE
        if not magic:
            return False  # As from mkstemp.
        if magic != self._magic:
            raise self._refusal(_KINDS.get(magic, "something that is not a ring"))
        head = _description(file)
        if head and is_cache:
            found = head["fingerprint"], head["contents"]["version"], head["contents"]["capacity"]
            if found != (self._fingerprint, LAYOUT_VERSION, contents.capacity):
                return False
        if not head or not all(_is_sound(file, *table[1:]) for table in head["tables"]):
            if is_cache:
                return False
            raise DamageError(f"{self.path} is damaged; remove it to start an empty ring")
        if (capacity := head["contents"]["capacity"]) != contents.capacity:
            raise self._refusal(f"a ring of capacity {capacity}")
        self._map(file, head, contents)
        if not is_cache:
            self._remember(head)
            self._resume_saves(contents)
        return True

    def save(self, contents: Contents) -> None:
        """Replace the file, durably, and map it in place of the contents' own files."""
        description = contents.describe()
        if description == self._written and self._identify():
            return
        if self._magic == _POOL and self._written and self._is_taken():
            raise UsageError(f"{self.path} was taken over by another ring, so it is left alone")
        with self._errors("write"):
            with replacing(self.path) as (file, replace):
                head = self._write(file, description, contents)
                replace()
                self._identity, self._written = self._identify(), description
                self._remember(head)
                if self._magic == _CACHE:
                    self._map(file, head, contents)
            sync_folder(self.directory)
            if self._magic == _POOL and self._recorded_saves():
                os.remove(self._saves_path)

    def record_saves(self, contents: Contents) -> None:
        """Record durably how far saving has got, if the file has rows that this may be about."""
        with contents.lock:
            if self._recorded_first >= self._stop:
                return
            progress = contents.unsaved.progress()
            try:
                if not self._is_taken():
                    self._write_saves({"file": self._digest, "progress": progress})
                    self._recorded_first = progress["first"]
            except StorageError as error:
                # When this disk is full or gone, saving to a store is how the rows are rescued.
                self._warn_once(
                    f"{error}; the rows are saved all the same, but if this process is killed "
                    "before its next flush(), the reopened ring may save some of them again"
                )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def _write_saves(self, record: dict[str, Any]) -> None:
        with self._errors("write", self._saves_path):
            if os.path.exists(self._saves_path) and not self._recorded_saves():
                raise FileExistsError(errno.EEXIST, "another kind of file is there")
            with replacing(self._saves_path) as (file, replace):
                file.write(_SAVES)
                _write_description(file, record)
                replace()
            sync_folder(self.directory)

    def _recorded_saves(self) -> bool:
        """Whether there is a record of saves, and not some file of the user's with its name."""
        if not os.path.isfile(self._saves_path):
            return False
        with open(self._saves_path, "rb") as file:
            return file.read(len(_SAVES)) == _SAVES

    def _resume_saves(self, contents: Contents) -> None:
        remove_leftovers(self._saves_path)
        with self._errors("read", self._saves_path):
            if not self._recorded_saves():
                return
            with open(self._saves_path, "rb") as file:
                record = _description(file)
        if not record:
            raise DamageError(
                f"{self._saves_path} is damaged; remove it to open the ring, whose next "
                "save_latest() may then repeat rows that were saved after its last flush()"
            )
        # A record of another version of the file is out of date.
        if record["file"] == self._digest:
            contents.unsaved.resume(record["progress"], self._stop)

    def _remember(self, head: Any) -> None:
        self._digest = hashlib.sha256(json.dumps(head).encode()).hexdigest()
        self._stop = head["contents"]["rows"]["counters"]["stop"]
        self._recorded_first = head["contents"]["unsaved"][0]

    def _is_taken(self) -> bool:
        is_replaced = self._identify() not in (None, self._identity)
        return is_replaced or _pools.get(self.path, self) is not self

    def save_at_end(self, contents: Contents) -> None:
        """For a finalizer, which has no caller to raise to."""
        if os.getpid() == self._process:
            try:
                with contents.lock:
                    self.save(contents)
            except ExpstoreError:
                logging.getLogger("expstore").exception("a ring was NOT written to %s", self.path)

    def _write(self, file: BinaryIO, description: dict[str, Any], contents: Contents) -> Any:
        tables, end = [], len(self._magic)
        arrays = contents.rows.filled()
        for array in arrays:
            offset = end + -end % _ALIGNMENT
            tables.append((len(array), offset, array.nbytes, zlib.crc32(array.data)))
            end = offset + array.nbytes
        check_free_space(file.fileno(), end)
        file.write(self._magic)
        for array, (_, offset, _, _) in zip(arrays, tables, strict=True):
            file.seek(offset)
            file.write(array.data)
        head = {"fingerprint": self._fingerprint, "tables": tables, "contents": description}
        _write_description(file, head)
        return head

    def _map(self, file: BinaryIO, head: Any, contents: Contents) -> None:
        shared = OpenFile(os.dup(file.fileno()))
        tables = [Extent(shared, offset, rows) for rows, offset, _, _ in head["tables"]]
        contents.restore(head["contents"], tables)
        # Whatever env was in mid-episode is gone.
        contents.intake.end(None)
        self._written = contents.describe()

    def _identify(self) -> tuple[int, int] | None:
        with self._errors("read"), suppress(FileNotFoundError):
            status = os.stat(self.path)
            return status.st_ino, status.st_mtime_ns
        return None

    def _refusal(self, found: str) -> ArgumentError:
        return ArgumentError(f"{self.path} holds {found}; give another path, or remove it")

    @contextmanager
    def _errors(self, verb: str, path: str | None = None) -> Iterator[None]:
        try:
            yield
        except ExpstoreError:
            raise
        except OSError as error:
            raise StorageError(f"cannot {verb} {path or self.path}: {error.strerror}") from error


_pools: weakref.WeakValueDictionary[str, RingFile] = weakref.WeakValueDictionary()


def _write_description(file: BinaryIO, description: Any) -> None:
    text = json.dumps(description).encode()
    file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))


def _description(file: BinaryIO) -> Any:
    """None if it is damaged."""
    end = file.seek(-_FOOTER.size, os.SEEK_END)
    size, checksum = _FOOTER.unpack(file.read())
    if not 0 < size <= end or not _is_sound(file, end - size, size, checksum):
        return None
    file.seek(end - size)
    return json.loads(file.read(size))


def _is_sound(file: BinaryIO, offset: int, size: int, checksum: int) -> bool:
    """Kernels trust what they map, so a flipped bit must be found here."""
    file.seek(offset)
    found = 0
    for done in range(0, size, _READ_BYTES):
        found = zlib.crc32(file.read(min(_READ_BYTES, size - done)), found)
    return found == checksum
