"""NumPy's npz archives, read a slice of rows at a time."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from expstore.convert.containers.inert.files import object_array
from expstore.convert.sources.files import SourceFile, Stream


@contextmanager
def opened(file: SourceFile) -> Iterator[dict[str, StreamedArray]]:
    """The archive's arrays, by name."""
    with file.seekable() as stream, zipfile.ZipFile(stream) as archive, ExitStack() as stack:
        members = {name: stack.enter_context(archive.open(name)) for name in archive.namelist()}
        yield {
            name.removesuffix(".npy"): StreamedArray(name, member, file)
            for name, member in members.items()
        }


class StreamedArray:
    """An array that is quick to slice in order. `np.load` would read it all at once."""

    def __init__(self, name: str, stream: Stream, file: SourceFile) -> None:
        self._name = name
        self._stream = stream
        self._file = file
        npy = np.lib.format
        is_old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        self.shape, is_fortran, self.dtype = read_header(stream)
        self._data_start = stream.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        # In Fortran order a row is spread over the whole file.
        is_spread = is_fortran and not self.dtype.hasobject
        self._whole = self._read_next(self.shape[::-1]).T if is_spread else None
        # The rows just before the stream's position are kept, since going back unpacks it anew.
        self._held = np.empty((0, *self.shape[1:]), self.dtype)
        self._next_row = 0

    def __getitem__(self, rows: slice | tuple[()]) -> Any:
        if self._whole is None and (self.dtype.hasobject or not isinstance(rows, slice)):
            self._whole = self._read_next(self.shape)
        if self._whole is not None or not isinstance(rows, slice):
            return self._whole[rows]  # type: ignore[index]
        wanted = range(self.shape[0])[rows]
        first_held = self._next_row - len(self._held)
        if not first_held <= wanted.start <= self._next_row:
            self._stream.seek(self._data_start + wanted.start * self._row_bytes)
            self._held = self._held[:0]
            first_held = self._next_row = wanted.start
        if wanted.stop > self._next_row:
            kept = self._held[max(0, wanted.start - 1 - first_held) :]
            new = self._read_next((wanted.stop - self._next_row, *self.shape[1:]))
            self._held = np.concatenate([kept, new]) if len(kept) else new
            self._next_row = wanted.stop
            first_held = self._next_row - len(self._held)
        return self._held[wanted.start - first_held : wanted.stop - first_held]

    def _read_next(self, shape: tuple[int, ...]) -> Any:
        if self.dtype.hasobject:
            # The objects are one pickle. More of it than the limit would not be held anyway.
            limit = self._file.limit
            data = self._stream.read(limit.most + 1)
            limit.check(len(data))
            return object_array(data, shape, limit)
        size = math.prod(shape) * self.dtype.itemsize
        self._file.limit.check(size)
        data = self._stream.read(size)
        if len(data) < size:
            raise ValueError(f"{self._name} is cut short")
        return np.frombuffer(data, self.dtype).reshape(shape)
