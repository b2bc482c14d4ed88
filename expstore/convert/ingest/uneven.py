"""A source's columns whose rows differ in size: variable-length arrays, bytes and picture files.

The values alone cannot tell that a column is one of these, since a chunk's lists may happen to be
equally long, and bytes may be text. The user says so, or the store, or a file that we exported.
"""

import base64
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from expstore.convert.containers.cells import DescribedCells, Leaf
from expstore.convert.options import ImportOptions, Notes
from expstore.errors import SchemaError
from expstore.schema.arrays import CELLS, VARIABLE, Array, as_cells, is_numeric
from expstore.schema.casting import as_value
from expstore.schema.cells.accepting import as_rows
from expstore.schema.cells.picture_files import declared_by
from expstore.schema.codecs.codec import Codec
from expstore.schema.columns import Column, Schema
from expstore.schema.declarations import Varying, as_declared, is_declared_as_cells
from expstore.schema.nesting import Path, lookup, name_of

_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}
# These are the members of a picture in Hugging Face's `datasets`, and of Ray's uneven tensor.
_IMAGE_MEMBERS = {"bytes", "path"}
_TENSOR_MEMBERS = {"data", "shape"}


class UnevenColumns:
    """Finds such columns among a source's. `schema` gives the store's columns so far."""

    def __init__(self, schema: Callable[[], Schema], options: ImportOptions, notes: Notes) -> None:
        self._schema = schema
        self._options = options
        self._notes = notes

    def leaf(self, path: Path, cells: Any) -> Leaf | None:
        """The column as a leaf of cells, or None if it is an ordinary column or has parts."""
        stored_path = ("obs", *path[1:]) if path[0] == "next_obs" else path
        name = name_of(stored_path)
        held = self._schema().get(name)
        column = held
        if isinstance(cells, DescribedCells) and not (held and held.is_variable):
            column = replace(cells.column, path=stored_path)
        if is_declared_as_cells(self._options.dtypes, name):
            column = as_declared(stored_path, (), lookup(self._options.dtypes, name))

        if column and column.is_variable:
            return _leaf(path, column, _arrays(name, cells))
        if column and column.dtype == CELLS:
            return _leaf(path, column, _bytes(name, cells))
        if isinstance(cells, DescribedCells):
            return _leaf(path, column, _rows(cells))
        if self.has_codec(name) or (held and len(held.shape) >= 2):
            return self._files(path, stored_path, cells)
        return None

    def has_codec(self, name: str) -> bool:
        """Whether the store or the user has a codec for the column, or for a parent of it."""
        held = self._schema().get(name)
        return bool((held and held.codec) or lookup(self._options.codecs, name))

    def _files(self, path: Path, stored_path: Path, cells: Any) -> Leaf | None:
        name = name_of(stored_path)
        if _members(cells) == _IMAGE_MEMBERS:
            cells = self._embedded_files(name, cells)
        first = _first(cells)
        codec_name = codec_of_file(first)
        if codec_name is None:
            if isinstance(first, bytes) and name in self._options.codecs:
                raise SchemaError(f"column {name!r} has bytes that are no PNG or JPEG file")
            return None
        named = lookup(self._options.codecs, name)
        # Files are kept untouched under their own codec, whatever settings it is named with.
        codec = named if named and named.name == codec_name else Codec(codec_name)
        held = self._schema().get(name)
        if held:
            dtype, shape = held.dtype, held.shape
        else:
            dtype, shape = declared_by(name, codec, _as_bytes(first))
        column = Column(stored_path, dtype, shape, codec.with_defaults())
        return _leaf(path, column, _bytes(name, cells))

    def _embedded_files(self, name: str, images: pa.StructArray) -> pa.Array:
        members = dict(zip(images.type.names, images.flatten(), strict=True))
        if members["bytes"].null_count > images.null_count:
            raise SchemaError(
                f"column {name!r} has pictures that are only paths, which are not followed; "
                "save the dataset with its pictures embedded"
            )
        if members["path"].null_count < len(images):
            self._notes.add(f"the file names of the pictures in {name!r} were left out")
        return members["bytes"]


def advice_for(leaf: Leaf) -> str:
    """How to declare a leaf that makes no regular array, if there is a way. It ends a message."""
    name = name_of(leaf.path)
    rows = list(leaf.values)
    if codec_name := codec_of_file(rows[0]):
        return f"; to keep its pictures, pass --codec {name.removesuffix('/bytes')}={codec_name}"
    if any(type(row) is int and not -(2**63) <= row < 2**64 for row in rows):
        return ", as an integer in it does not fit 64 bits; save it as a float or as text"
    if all(isinstance(row, bytes) for row in rows):
        return f"; to keep it as bytes, pass --dtype {name}=bytes"
    if not all(isinstance(row, list | np.ndarray) and np.iterable(row) for row in rows):
        return ""
    try:
        entries = as_value(name, [entry for row in rows for entry in row]).array
    except SchemaError:
        return ""  # More than the first axis varies, or the type does.
    if not is_numeric(entries.dtype):
        return ""
    declaration = Varying(leaf.entry_dtype or entries.dtype, (VARIABLE, *entries.shape[1:]))
    return f"; if its rows vary in length, pass --dtype '{name}={declaration}'"


# These are the cells that are not null, and a mask of the rows that have them.
_Rows = tuple[Array, Array]


def _leaf(path: Path, column: Column | None, rows: _Rows | None) -> Leaf | None:
    return Leaf(path, *rows, column) if rows and len(rows[0]) else None


def _rows(cells: Any) -> _Rows | None:
    """Each row as a Python object. It is None if the rows have parts, which are columns."""
    if _members(cells) or isinstance(_first(cells), dict | tuple):
        return None
    listed = cells.to_pylist() if isinstance(cells, pa.Array) else list(cells)
    present = np.array([cell is not None for cell in listed], bool)
    return as_cells(listed)[present], present


def _arrays(name: str, cells: Any) -> _Rows | None:
    if _members(cells) == _TENSOR_MEMBERS:
        data, shapes = (
            cells.field(member).filter(cells.is_valid()) for member in ("data", "shape")
        )
        pairs = zip(as_rows(name, data).array, shapes.to_pylist(), strict=True)
        values = as_cells([entries.reshape(shape) for entries, shape in pairs])
    elif isinstance(cells, pa.Array) and hasattr(cells.type, "value_type"):
        # This makes no Python object for each number.
        values = as_rows(name, cells.drop_null()).array
    else:
        return _rows(cells)
    return values, cells.is_valid().to_numpy(zero_copy_only=False)


def _bytes(name: str, cells: Any) -> _Rows | None:
    rows = _rows(cells)
    if rows is None:
        return None
    try:
        return as_cells(list(map(_as_bytes, rows[0]))), rows[1]
    except ValueError as error:
        raise SchemaError(f"column {name!r}: expected bytes, or base64 in text; {error}") from error


def _as_bytes(cell: Any) -> bytes:
    """Text files have bytes in base64, and HDF5 has them as arrays."""
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, str):
        return base64.b64decode(cell, validate=True)
    if isinstance(cell, np.ndarray) and (cell.dtype, cell.ndim) == (np.uint8, 1):
        return cell.tobytes()
    raise ValueError(f"received {type(cell).__name__}")


def codec_of_file(cell: Any) -> str | None:
    """The name of the codec, if the cell is a picture file."""
    with suppress(ValueError):
        data = _as_bytes(cell)
        return next((name for name, start in _SIGNATURES.items() if data.startswith(start)), None)
    return None


def _members(cells: Any) -> set[str]:
    return set(cells.type.names) if isinstance(cells, pa.StructArray) else set()


def _first(cells: Any) -> Any:
    """The first row that is not null. Arrow's nested rows stay as they are, which is quicker."""
    if not isinstance(cells, pa.Array):
        return next((cell for cell in cells if cell is not None), None)
    first = next(iter(cells.drop_null()), None) if cells.null_count else next(iter(cells), None)
    return first if first is None or pa.types.is_nested(cells.type) else first.as_py()
