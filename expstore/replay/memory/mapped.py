"""Rows of bytes in a memory-mapped file."""

import errno
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from expstore.errors import StorageError
from expstore.schema.arrays import Array
from expstore.support.disk import UNSUPPORTED

MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_ZEROS_AT_ONCE = 2**20


def _default_directory() -> str:
    if chosen := os.environ.get("EXPSTORE_RING_DIR") or os.environ.get("TMPDIR"):
        return chosen
    # /tmp is often in memory, where pages cannot be dropped and read back.
    return "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


class OpenFile:
    """A descriptor that is closed when nothing refers to it any more."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False


class Extent(NamedTuple):
    """Where some rows lie in a file."""

    file: OpenFile
    offset: int
    rows: int


class MappedRows:
    """A table that can grow, whose rows have `stride` bytes.

    The file that it makes has no name, and so goes away with the process however that ends. A file
    that other processes may see `is_shared`, and is never changed: `reserve` makes a copy first.
    """

    def __init__(self, stride: int, directory: str | None) -> None:
        self.stride = stride
        self._directory = directory
        self.array: Array = np.empty((0, stride), np.uint8)
        self.address = 0
        self.extent: Extent | None = None
        self.is_shared = False

    def __len__(self) -> int:
        return len(self.array)

    def adopt(self, contents: Extent | Array | None) -> None:
        """Start out sharing a part of a file, or with a copy of an array."""
        if isinstance(contents, Extent):
            self._map(contents, mmap.ACCESS_READ)
            self.is_shared = True
        elif contents is not None:
            self.reserve(len(contents))
            self.array[:] = contents

    def is_ready(self, rows: int) -> bool:
        """Whether so many rows can be written without `reserve`."""
        return rows <= len(self) and not self.is_shared

    def reserve(self, rows: int, limit: int = sys.maxsize) -> None:
        """Be ready to write `rows`, growing to at most `limit`. This may change `address`."""
        rows = min(limit, max(rows, len(self) * 5 // 4)) if rows > len(self) else len(self)
        if rows > len(self) or (rows and self.is_shared):
            self._resize(rows)
        self.is_shared = False

    def _resize(self, rows: int) -> None:
        size = rows * self.stride
        directory = self._directory or _default_directory()
        old = self.array
        private = None if self.is_shared else self.extent
        try:
            file = private.file if private else _unnamed_file(directory)
            allocate(file.descriptor, old.nbytes if private else 0, size)
            self._map(Extent(file, 0, rows), mmap.ACCESS_WRITE)
        except OSError as error:
            raise StorageError(
                f"cannot make a ring file of {size:,} bytes in {directory}: {error.strerror}; "
                "give a smaller capacity, or another disk in path= or EXPSTORE_RING_DIR"
            ) from error
        if not private:
            self.array[: len(old)] = old

    def _map(self, extent: Extent, access: int) -> None:
        if extent.rows:
            size = extent.rows * self.stride
            mapping = mmap.mmap(extent.file.descriptor, size, access=access, offset=extent.offset)
            _prefer_huge_pages(mapping)
            self.array = np.frombuffer(mapping, np.uint8).reshape(extent.rows, self.stride)
            self.address = self.array.ctypes.data
            self.extent = extent


def _prefer_huge_pages(mapping: mmap.mmap) -> None:
    """With small pages, every random row also misses the processor's cache of page addresses.

    A ring that may not stay in memory keeps them, or it would read megabytes back for each row.
    """
    if hasattr(mmap, "MADV_HUGEPAGE") and len(mapping) <= MEMORY_BYTES // 4:
        with suppress(OSError):  # It is only a hint, which a kernel without them refuses.
            mapping.madvise(mmap.MADV_HUGEPAGE)


def _unnamed_file(directory: str) -> OpenFile:
    with tempfile.TemporaryFile(prefix="expstore-ring-", dir=directory) as file:
        return OpenFile(os.dup(file.fileno()))


def allocate(descriptor: int, start: int, stop: int) -> None:
    """Claim disk space for these bytes now, since running out inside a mapping is a bus error."""
    check_free_space(descriptor, stop - start)
    if hasattr(os, "posix_fallocate"):
        with _unless_unsupported():
            os.posix_fallocate(descriptor, start, stop - start)
            return
    # A file that is merely made longer has holes, and those take no space until they are filled.
    zeros = memoryview(bytes(_ZEROS_AT_ONCE))
    while start < stop:
        start += os.pwrite(descriptor, zeros[: stop - start], start)


def check_free_space(descriptor: int, size: int) -> None:
    """Raise `OSError` if `size` will not fit, as a doomed write fills the disk while it runs."""
    with _unless_unsupported():
        disk = os.fstatvfs(descriptor)
        if disk.f_blocks and size > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
