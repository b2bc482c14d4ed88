"""Sources and targets that are not on a local disk, with a store's retries and timeouts.

Paths are whole here, as fsspec has them, since a source may be one file or a glob. fsspec's `glob`
and its general `find` are not used, because they pass over any folder that they fail to list.
"""

import math
import posixpath
import re
from functools import partial
from pathlib import Path
from typing import Any

from fsspec.spec import AbstractBufferedFile
from fsspec.utils import glob_translate

from expstore.errors import SourceError, StorageError
from expstore.storage.folders import failures
from expstore.storage.folders.buckets import BucketFolder
from expstore.storage.folders.folder import Folder, without_credentials
from expstore.storage.folders.waiting import answer_to

# fsspec describes a file or a folder by its `name`, `type` and `size`, and perhaps more.
ListingItem = dict[str, Any]
WILDCARD = re.compile(r"[*?\[]")
_REQUEST_BYTES = 8 * 2**20
# A listing of a million files is slow, so it gets the time of a transfer of this size.
_LISTING_BYTES = 256 * 2**20


def entry_at(folder: Folder, path: str) -> ListingItem | None:
    """What is at the path, or None if there is nothing."""

    def ask() -> ListingItem | None:
        try:
            return dict(folder.request("info", path))
        except FileNotFoundError as error:
            folder.check_missing(error)
            # fsspec's client for the web calls a file missing whatever went wrong.
            cause = None if folder.lists_everything else error.__cause__
            if isinstance(cause, Exception) and failures.may_pass(cause):
                raise cause from None
            return None

    return folder.retried("read", "", ask)


def is_surely_a_file(entry: ListingItem) -> bool:
    """A web page may be a folder's listing, and an empty object may mark a folder in a bucket."""
    return entry["type"] == "file" and entry["size"] != 0 and entry.get("mimetype") != "text/html"


def sizes_at(folder: Folder, top: str) -> dict[str, int]:
    """The size of the file at `top`, or of every file below it."""
    top_entry = entry_at(folder, top)
    if top_entry and is_surely_a_file(top_entry):
        return {top: _size(top, top_entry)}
    entries = _entries_below(folder, top, math.inf)
    if entries is None:
        return {}
    sizes = {}
    for entry in entries:
        path = entry["name"]
        if entry["type"] != "directory" and not path.endswith("/"):
            # A web server's listing has no sizes, and the size of a link is not its file's.
            is_sized = entry["type"] == "file" and entry["size"] is not None
            sizes[path] = _size(path, entry if is_sized else entry_at(folder, path))
    if not sizes and top_entry and top_entry["type"] == "file":
        return {top: _size(top, top_entry)}
    return sizes


def matches(folder: Folder, pattern: str) -> list[str]:
    """The files and folders that a glob names."""
    top = posixpath.dirname(WILDCARD.split(pattern)[0])
    depth = math.inf if "**" in pattern else pattern.removeprefix(top).lstrip("/").count("/") + 1
    paths = (entry["name"].rstrip("/") for entry in _entries_below(folder, top, depth) or [])
    return list(filter(re.compile(glob_translate(pattern)).match, paths))


def upload(folder: Folder, file: Path, path: str) -> None:
    """Copy a local file to the path, in place of anything that is there."""
    size = file.stat().st_size
    ping = partial(folder.start_request, "cat_file", path, start=0, end=1)

    def put() -> None:
        answer_to(folder.start_request("put_file", str(file), path), size, ping)

    folder.retried("write", "", put)


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file to read, which is fetched a few megabytes at a time."""

    def __init__(self, folder: Folder, path: str) -> None:
        self._folder = folder
        self._entry = entry_at(folder, path)
        self._whole: bytes | None = None
        super().__init__(folder.fs, path, block_size=_REQUEST_BYTES, size=_size(path, self._entry))

    def _fetch_range(self, start: int, end: int) -> bytes:
        if self._whole is not None:
            return self._whole[start:end]
        folder = self._folder
        fetch = partial(
            folder.request, "cat_file", self.path, size=end - start, start=start, end=end
        )
        data = bytes(folder.retried("read", "", fetch))
        if len(data) == self.size:
            # A web server without ranges sends the whole file, whatever was asked for.
            self._whole = data
            return data[start:end]
        if len(data) != end - start or self._was_replaced():
            raise StorageError(
                f"{without_credentials(self.path)} changed as it was read; try again"
            )
        return data

    def _was_replaced(self) -> bool:
        # The machines behind one web address may each have their own tag for the same file.
        if not (self._folder.lists_everything and self._entry and "ETag" in self._entry):
            return False
        current = entry_at(self._folder, self.path) or {}
        return bool(current.get("ETag") != self._entry["ETag"])


def _size(path: str, entry: ListingItem | None) -> int:
    if entry is None:
        raise StorageError(f"cannot read {without_credentials(path)}: it is listed, but not there")
    if entry["size"] is None:
        raise SourceError(
            f"{without_credentials(path)}: its server does not say its size; download it first"
        )
    return int(entry["size"])


def _entries_below(folder: Folder, top: str, depth: float) -> list[ListingItem] | None:
    """The files and folders that are at most `depth` levels down, or None if `top` is missing."""
    if isinstance(folder, BucketFolder) and depth == math.inf:
        by_path = _listing(folder, "find", top, withdirs=True)
        # For a file, Azure's client gives a list of its name.
        return list(by_path.values()) if isinstance(by_path, dict) else []
    listing = _listing(folder, "ls", top)
    if listing is None:
        return None
    entries = []
    for entry in listing:
        path = entry["name"].rstrip("/")
        # A web page also links to itself in another order, and to its parent.
        is_other_link = not folder.lists_everything and posixpath.basename(path)[:1] in ".?#"
        if path == top.rstrip("/") or is_other_link:
            continue
        entries.append(entry)
        if entry["type"] == "directory" and depth > 1:
            inner = _entries_below(folder, entry["name"], depth - 1)
            if inner is None and not folder.lists_everything:
                raise StorageError(
                    f"the web server gives no listing of {without_credentials(path)}"
                )
            entries += inner or []
    return entries


def _listing(folder: Folder, method: str, path: str, **options: Any) -> Any:
    """The answer of one of fsspec's methods for listing, or None if there is no such folder."""

    def ask() -> Any:
        try:
            return folder.request(method, path, size=_LISTING_BYTES, detail=True, **options)
        except FileNotFoundError as error:
            folder.check_missing(error)
            return None

    return folder.retried("list", "", ask)
