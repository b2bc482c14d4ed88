"""Stores that are read through something else: a cache on the local disk, or a zip file."""

import hashlib
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from expstore.errors import StorageError
from expstore.schema.limits import MAX_FILE_BYTES
from expstore.storage.folders.folder import Details, Folder
from expstore.support.replacing import replacing

# The log, the checkpoints and the runs' states are JSON, and are always asked for anew. Every
# other file has a random name and never changes, so a copy of it cannot go stale.
_CACHED_SUFFIXES = (".parquet", ".jsonl")


class CachedFolder(Folder):
    """Another folder, each of whose shards is downloaded once, whole, into a local directory.

    fsspec's own caches would also keep listings and misses, and let one process read a copy that
    another is still writing.
    """

    is_writable = False

    def __init__(self, origin: Folder, directory: str | None) -> None:
        super().__init__("", origin.root, origin.uri, {}, False)
        self._origin = origin
        if directory is None:
            directory = tempfile.mkdtemp(prefix="expstore-cache-")
            # Workers that get a pickle share the directory, and only its maker removes it.
            weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        self._directory = os.path.abspath(os.path.expanduser(directory))
        self.is_remote = origin.is_remote
        self.is_shared = origin.is_shared
        self.lists_everything = origin.lists_everything

    @property
    def fs(self) -> Any:
        return self._origin.fs

    @property
    def can_list(self) -> bool:  # type: ignore[override]
        return self._origin.can_list

    @property
    def timeout(self) -> float:
        return self._origin.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._origin.timeout = seconds

    def names(self, path: str = "", *, after: str = "") -> list[str]:
        return self._origin.names(path, after=after)

    def details(self, path: str) -> dict[str, Details]:
        return self._origin.details(path)

    def read(self, path: str, start: int, end: int) -> bytes | None:
        if not path.endswith(_CACHED_SUFFIXES):
            return self._origin.read(path, start, end)
        try:
            return self._read_copy(path, start, end)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"cannot keep {self.locate(path)} in {self._directory}: {error.strerror}; "
                "free some space, or give another cache_storage in storage_options"
            ) from error

    def discard_copy(self, path: str) -> None:
        with self.translated("remove the copy of", path), suppress(FileNotFoundError):
            os.unlink(self._copy_of(path))

    def _read_copy(self, path: str, start: int, end: int) -> bytes | None:
        copy = self._copy_of(path)
        with suppress(FileNotFoundError), open(copy, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(start)
            return file.read(max(0, min(end, size) - start))
        data = self._origin.read(path, 0, MAX_FILE_BYTES + 1)
        if data is None:
            return None
        os.makedirs(self._directory, exist_ok=True)
        with replacing(copy, is_disposable=True) as (new_file, replace):
            new_file.write(data)
            replace()
        return data[start:end]

    def _copy_of(self, path: str) -> str:
        name = hashlib.sha256(os.fsencode(self.locate(path))).hexdigest()
        return os.path.join(self._directory, name)


class ZippedFolder(Folder):
    """A folder inside a zip file, as in `zip://run::data.zip`."""

    is_writable = False
    # A compressed member can only be read from its start.
    serves_ranges = False

    def __init__(self, inside: str, archive: Folder, archive_url: str, options: Any) -> None:
        uri = f"zip://{inside}::{archive.uri}"
        super().__init__("zip", inside, uri, {"fo": archive_url, "target_options": options}, False)
        self.is_remote = archive.is_remote
        self.is_shared = archive.is_shared

    def locate(self, path: str) -> str:
        return self.uri.replace(f"zip://{self.root}::", f"zip://{self._full(path)}::", 1)

    def _full(self, path: str) -> str:
        return super()._full(path).lstrip("/")

    def _read(self, full: str, start: int, end: int) -> bytes:
        try:
            return super()._read(full, start, end)
        except KeyError as error:
            # This is how fsspec before 2026.9 says that the archive has no such member.
            raise FileNotFoundError(full) from error

    def _classify(self, error: Exception) -> tuple[type[StorageError], str]:
        # fsspec's own advice, to stream the file, cannot work: a zip file's index is at its end.
        if "range requests" in str(error):
            return StorageError, "; for a zip file, put simplecache:: before its address instead"
        return super()._classify(error)
