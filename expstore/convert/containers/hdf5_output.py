"""Writing an HDF5 file on a disk that may fill up.

Once one of its writes has failed, the HDF5 library can no longer close the file, and crashes the
process when it tries. So it never hears of a failure: we do its I/O, and raise between its calls.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from expstore.convert.containers import hdf5
from expstore.support.interrupts import uninterrupted


class Hdf5Output:
    """A new file. Use `root`, and use and free what is made in it, only inside `writing`."""

    def __init__(self, file: _UnfailingFile, options: dict[str, Any]) -> None:
        self._file = file
        with uninterrupted():
            self.root = hdf5.h5py().File(file, "w", **options)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Raises `OSError` at its end if a write has failed. Memory holds the rest until then."""
        # Ctrl-C in the middle of our `write` would be a failed write as well.
        with uninterrupted():
            yield
        self._file.check()

    def close(self) -> None:
        with uninterrupted():
            self.root.close()


@contextmanager
def created(path: Path, **options: Any) -> Iterator[Hdf5Output]:
    """Create a file, which must not exist yet. The options are those of `h5py.File`."""
    with path.open("x+b", buffering=0) as raw:
        file = _UnfailingFile(raw.fileno())
        with closing(Hdf5Output(file, options)) as output:
            yield output
        file.check()


class _UnfailingFile(io.RawIOBase):
    """From the first error on it keeps writes in memory, since HDF5 may read them back."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._position = 0
        self._size = 0
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        if self._error:
            raise self._error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer)
        written = 0
        with self._noting_errors():
            while written < len(data) and not self._error:
                written += os.pwrite(self._descriptor, data[written:], self._position + written)
        if self._error:
            self._unwritten.append((self._position, bytes(data)))
        self._position += len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        start = self._position
        stop = start + len(view)
        with self._noting_errors():
            view[:] = os.pread(self._descriptor, len(view), start).ljust(len(view), b"\0")
        for offset, data in self._unwritten:
            first = max(start, offset)
            last = min(stop, offset + len(data))
            if first < last:
                view[first - start : last - start] = data[first - offset : last - offset]
        self._position = stop
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        with self._noting_errors():
            os.ftruncate(self._descriptor, self._size)
        return self._size

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error
