"""A record's flat lists as columns.

A record is an `Example`: for each name, one list of float32, of int64 or of strings. All the steps
of an episode share a list, and only their `Feature` tells their shape and dtype.
"""

import math
import re
import zlib
from itertools import pairwise
from typing import Any

import numpy as np

from expstore.convert.containers.cells import DescribedCells, child_path
from expstore.convert.formats.rlds.features import STEPS, Feature
from expstore.convert.ingest.uneven import codec_of_file
from expstore.convert.sources.files import Limit
from expstore.schema.arrays import CELLS, VARIABLE, Array, DType, is_numeric
from expstore.schema.cells.picture_files import declared_by
from expstore.schema.codecs.codec import Codec
from expstore.schema.codecs.table import coder_for
from expstore.schema.columns import Column
from expstore.schema.kinds.table import DTYPES
from expstore.support.strict_json import to_json

# A sequence within the steps is these lists, and a tensor with several axes that vary is those.
_RAGGED = re.compile("/ragged_(flat_values|row_lengths_[0-9]+)$")
_DYNAMIC = re.compile("/(shape|value)$")
_LIST_DTYPES = {"float_list": np.float32, "int64_list": np.int64}
_List = Array | list[bytes]


class NoColumnError(Exception):
    """A feature is sound, but no column can hold it. The message says why."""


class Example:
    """Decodes the features of one record. Together they may unpack to no more than `limit`."""

    def __init__(self, message: Any, features: dict[str, Feature], limit: Limit) -> None:
        self._lists = {
            entry.key.decode(errors="backslashreplace"): _list_of(entry.value)
            for entry in message.features.feature
        }
        self._features = features
        self._limit = limit
        self._unpacked = 0
        # Writers put them in any order.
        self.names = sorted(set(map(self._feature_of, self._lists)))

    def count(self, name: str) -> int:
        """How many values a feature has, or at most has if its shape is not known."""
        feature = self._features.get(name, Feature())
        size = math.prod(feature.shape or ()) if feature.encoding == "none" else 1
        values = self._lists.get(name, self._lists.get(f"{name}/ragged_row_lengths_0", ()))
        return len(values) // size if size > 0 and name in self._lists else len(values)

    def column(self, name: str, rows: int) -> Any:
        """A feature as so many rows, in a form that `StepImporter.add` takes. None if it is empty.

        Raises:
            ValueError: Its list does not fit its description, or unpacks to too much.
            NoColumnError: No column can hold it.
        """
        feature = self._features.get(name, Feature())
        if name not in self._lists:
            return self._ragged(name, feature, rows)
        if feature.sequences and not name.startswith(STEPS):
            feature = feature._replace(shape=(VARIABLE, *(feature.shape or ())))
        values = self._lists[name]
        return self._decoded(name, values, feature, rows) if len(values) else None

    def _ragged(self, name: str, feature: Feature, rows: int) -> Any:
        """A sequence within the steps, which is all its items and how many each step has."""
        lengths = self._lists.get(f"{name}/ragged_row_lengths_0")
        is_deeper = f"{name}/ragged_row_lengths_1" in self._lists or not name.startswith(STEPS)
        if lengths is None or is_deeper:
            raise NoColumnError("several of its axes vary in length")
        if len(lengths) != rows or not all(isinstance(n, np.int64) and n >= 0 for n in lengths):
            raise ValueError(f"it has no length for each of {rows:,} steps")
        values = self._lists.get(f"{name}/ragged_flat_values", [])
        if total := sum(map(int, lengths)):
            items = self._decoded(name, values, feature, total)
        elif feature.dtype == "string":
            items = []
        elif feature.shape is None or VARIABLE in feature.shape or feature.encoding == "image":
            return None
        else:
            items = np.empty((0, *feature.shape), _dtype_of(feature))
        if items is None or isinstance(items, DescribedCells):
            raise NoColumnError("it is a list of pictures, of bytes or of uneven arrays")
        cells = [items[start:stop] for start, stop in pairwise([0, *np.cumsum(lengths)])]
        if isinstance(items, list):
            return [to_json([as_text(item) for item in cell]) for cell in cells]
        is_even = len(feature.sequences) > 1 and set(lengths) == {feature.sequences[1]}
        return np.stack(cells) if is_even else _varying(name, cells)

    def _feature_of(self, key: str) -> str:
        whole = _DYNAMIC.sub("", key)
        is_dynamic = key not in self._features and whole in self._features
        return whole if is_dynamic else _RAGGED.sub("", key)

    def _decoded(self, name: str, values: _List, feature: Feature, rows: int) -> Any:
        if len(values) % rows or not len(values):
            raise ValueError(f"its {len(values):,} values do not make {rows:,} rows")
        if not isinstance(values, list):
            return _shaped(name, _in_own_dtype(values, feature).reshape(rows, -1), feature)
        if len(values) > rows:
            if feature.encoding != "none" or not all(map(_is_text, values)):
                raise NoColumnError("it is a list of pictures, of bytes or of packed arrays")
            texts = np.array([each.decode() for each in values], object)
            return texts.reshape(rows, -1).tolist()
        if feature.encoding in ("bytes", "zlib"):
            dtype = _dtype_of(feature)
            flat = [np.frombuffer(self._unpack(cell, feature), dtype) for cell in values]
            return _shaped(name, flat, feature)
        first = next(filter(None, values), b"")
        if codec_name := codec_of_file(first):
            return self._pictures(name, values, feature, Codec(codec_name).with_defaults())
        if feature.encoding == "image" and first:
            raise ValueError("its pictures are neither PNG nor JPEG")
        if feature.encoding == "image":
            return None
        # Text stays bytes for now, since the user may have declared it so.
        is_text = all(map(_is_text, values))
        return values if is_text else DescribedCells(Column(child_path(name), CELLS), values)

    def _unpack(self, cell: bytes, feature: Feature) -> bytes:
        if feature.encoding == "bytes":
            return cell
        inflater = zlib.decompressobj()
        data = inflater.decompress(cell, self._limit.most - self._unpacked + 1)
        self._count_unpacked(len(data))
        if not inflater.eof:
            raise ValueError("a compressed tensor is cut short")
        return data

    def _count_unpacked(self, size: int) -> None:
        self._unpacked += size
        self._limit.check(self._unpacked)

    def _pictures(self, name: str, files: list[bytes], feature: Feature, codec: Codec) -> Any:
        dtype, shape = declared_by(name, codec, next(filter(None, files)))
        if feature.dtype != "float32":
            # A file does not tell (height, width) from (height, width, 1).
            shape = (*shape, 1) if len(shape) == 2 and feature.encoding == "image" else shape
            column = Column(child_path(name), dtype, shape, codec)
            self._limit.check(column.row_bytes)
            return DescribedCells(column, (file or None for file in files))
        # TFDS stores a depth map as a PNG whose four channels are the bytes of each float.
        if dtype != np.uint8 or shape[2:] != (4,):
            raise ValueError("its pictures do not have the four bytes of a float32")
        self._count_unpacked(len(files) * math.prod(shape))
        coder = coder_for(codec, dtype, shape)
        coder.require()
        pixels = np.empty((len(files), *shape), dtype)
        for frame, out in zip(coder.decode(files), pixels, strict=True):
            coder.paint(frame, out)
        return pixels.view("<f4")


def _list_of(feature: Any) -> _List:
    for field, dtype in _LIST_DTYPES.items():
        if feature.HasField(field):
            return np.array(getattr(feature, field).value, dtype)
    return list(feature.bytes_list.value)


def _dtype_of(feature: Feature) -> DType:
    dtype = DTYPES.get(str(feature.dtype))
    if dtype is None or not is_numeric(dtype):
        raise NoColumnError(f"its numbers are {feature.dtype!s:.40}")
    return dtype


def _in_own_dtype(numbers: Array, feature: Feature) -> Array:
    """The numbers in the dtype that they had before they were written."""
    if feature.dtype in (None, "bfloat16"):
        return numbers
    dtype = _dtype_of(feature)
    if numbers.dtype == np.int64 and dtype == np.uint64:
        return numbers.view(dtype)
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
        if not np.array_equal(cast, numbers, equal_nan=True):
            raise ValueError(f"it has numbers that are no {dtype}")
    return cast


def _shaped(name: str, rows: Array | list[Array], feature: Feature) -> Any:
    """Give flat rows the shape of their feature."""
    shape = feature.shape
    if shape is None:
        return np.asarray(rows)[:, 0] if len(rows[0]) == 1 else rows
    if VARIABLE in shape[1:]:
        raise NoColumnError("an axis other than its first varies in length")
    if VARIABLE in shape:
        return _varying(name, [row.reshape(shape) for row in rows])
    if wrong := {len(row) for row in rows} - {math.prod(shape)}:
        raise ValueError(f"its shape is {shape}, but a row has {wrong.pop():,} numbers")
    return np.reshape(rows, (len(rows), *shape))


def _varying(name: str, cells: list[Array]) -> DescribedCells:
    column = Column(child_path(name), cells[0].dtype, (VARIABLE, *cells[0].shape[1:]))
    return DescribedCells(column, cells)


def _is_text(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="replace").encode() == data


def as_text(cell: Any) -> Any:
    """Text in place of its bytes. Anything else stays."""
    return cell.decode() if isinstance(cell, bytes) else cell
