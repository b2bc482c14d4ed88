"""The value in a file of `pickle.dump`, of `torch.save`, or of `np.save` with objects."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from expstore.convert.containers.inert import storages
from expstore.convert.containers.inert.unpickler import (
    Allowance,
    Extent,
    read_at,
    reporting_damage,
    unpickle,
)
from expstore.convert.containers.inert.values import loaded, value_of
from expstore.convert.sources.files import ZIP, Limit, SourceFile, Stream, is_torch_archive
from expstore.schema.arrays import Array

_PROTOCOL = re.compile(rb"\x80[\2-\5]")
_NPY_OF_OBJECTS = re.compile(rb"\x93NUMPY.{4,6}\{'descr': '\|O'[^\n]*\n", re.DOTALL)


def is_pickle(file: SourceFile) -> bool:
    head = file.head
    if head.startswith(ZIP):
        return is_torch_archive(head)
    # Before protocol 2 a pickle has no mark of its own.
    has_suffix = file.base.endswith((".pkl", ".pkl.gz", ".pickle"))
    return bool(_PROTOCOL.match(head) or _NPY_OF_OBJECTS.match(head) or (head and has_suffix))


@contextmanager
def opened(file: SourceFile) -> Iterator[Any]:
    """The file's value, as `values` describes it. Its large arrays can be read until the exit."""
    allowance = Allowance(file.limit)
    with file.seekable() as stream:
        with reporting_damage():
            pickled = _unpickled(file, stream, allowance)
        value = value_of(pickled, file.size, allowance)
        del pickled
        yield value


def _unpickled(file: SourceFile, stream: Stream, allowance: Allowance) -> Any:
    if file.head.startswith(ZIP):
        return storages.from_zip(stream, allowance)
    if storages.LEGACY_MAGIC in file.head[:32]:
        whole = Extent(file.size, partial(read_at, stream, 0))
        return storages.from_legacy(stream, whole, allowance)
    if header := _NPY_OF_OBJECTS.match(file.head):
        stream.seek(header.end())
    pickles = [unpickle(stream, allowance)[0]]
    # A program may have appended a pickle for each step or episode.
    while (start := stream.tell()) < file.size and stream.read(1) == file.head[:1]:
        stream.seek(start)
        pickles.append(unpickle(stream, allowance)[0])
    return pickles if len(pickles) > 1 else pickles[0]


def object_array(data: bytes, shape: tuple[int, ...], limit: Limit) -> Array:
    """The array of objects that follows the header of an npy file. Raises `ValueError`."""
    allowance = Allowance(limit)
    pickled, _ = unpickle(io.BytesIO(data), allowance)
    cells = [loaded(value_of(pickled, len(data), allowance))]
    for length in shape:
        if any(type(cell) is not list or len(cell) != length for cell in cells):
            raise ValueError("its pickle is not the array that its header describes")
        cells = [inner for cell in cells for inner in cell]
    return np.fromiter(cells, object, len(cells)).reshape(shape)
