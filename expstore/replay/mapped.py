"""Rows of bytes in a temporary memory-mapped file."""

from __future__ import annotations

import errno
import mmap
import os
import tempfile
import weakref

import numpy as np

from expstore.errors import StorageError
from expstore.schema.columns import Array


def ring_directory() -> str:
    """On disk: /tmp is often in memory, where pages cannot be dropped and read back."""
    if chosen := os.environ.get("EXPSTORE_RING_DIR") or os.environ.get("TMPDIR"):
        return chosen
    return "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


class MappedRows:
    """The file has no name, so it goes away with the process however that ends."""

    def __init__(self, stride: int) -> None:
        self.stride = stride
        self.array: Array = np.empty((0, stride), np.uint8)
        self.address = 0
        self._descriptor: int | None = None

    def __len__(self) -> int:
        return len(self.array)

    def reserve(self, rows: int, limit: int) -> None:
        """Grow to at least `rows` and at most `limit`. This changes `array` and `address`."""
        if rows > len(self):
            self._resize(min(limit, max(rows, len(self) * 5 // 4)))

    def copy(self) -> MappedRows:
        other = MappedRows(self.stride)
        other.reserve(len(self), len(self))
        other.array[:] = self.array
        return other

    def _resize(self, rows: int) -> None:
        size, directory = rows * self.stride, ring_directory()
        try:
            if self._descriptor is None:
                with tempfile.TemporaryFile(prefix="expstore-ring-", dir=directory) as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            _allocate(self._descriptor, self.array.nbytes, size)
            mapping = mmap.mmap(self._descriptor, size)
        except OSError as error:
            raise StorageError(
                f"cannot make a ring file of {size:,} bytes in {directory}: {error.strerror}; "
                "give a smaller capacity, or set EXPSTORE_RING_DIR to another disk"
            ) from error
        self.array = np.frombuffer(mapping, np.uint8).reshape(rows, self.stride)
        self.address = self.array.ctypes.data


def _allocate(descriptor: int, start: int, stop: int) -> None:
    """Claim the disk space now: running out of it inside a mapping would be a bus error."""
    disk = os.fstatvfs(descriptor)
    if disk.f_blocks and stop - start > disk.f_bavail * disk.f_frsize:
        # Asked first, because a doomed allocation fills the disk for everyone while it runs.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, stop - start)
    else:
        os.ftruncate(descriptor, stop)
