"""NumPy's npz archives, read a slice of rows at a time."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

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
    """An array whose slices must be taken in order. `np.load` would read it all at once."""

    def __init__(self, name: str, stream: Stream, file: SourceFile) -> None:
        self._name = name
        self._stream = stream
        self._file = file
        npy = np.lib.format
        is_old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        self.shape, is_fortran, self.dtype = read_header(stream)
        # In Fortran order a row is spread over the whole file.
        self._whole = self._read_next(self.shape[::-1]).T if is_fortran else None

    def __getitem__(self, rows: slice) -> Any:
        if self._whole is not None:
            return self._whole[rows]
        return self._read_next((len(range(self.shape[0])[rows]), *self.shape[1:]))

    def _read_next(self, shape: tuple[int, ...]) -> Any:
        if self.dtype.hasobject:
            raise ValueError(f"{self._name} holds pickled objects, which are not loaded")
        size = math.prod(shape) * self.dtype.itemsize
        self._file.limit.check(size)
        data = self._stream.read(size)
        if len(data) < size:
            raise ValueError(f"{self._name} is cut short")
        return np.frombuffer(data, self.dtype).reshape(shape)
