"""A source's column as regular arrays, whether it comes as NumPy, Arrow or Python values."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.schema.arrays import Array, DType
from expstore.schema.casting import as_value
from expstore.schema.columns import Column
from expstore.schema.kinds.kind import STRING
from expstore.schema.limits import MAX_NESTING
from expstore.schema.nesting import Path, flatten
from expstore.support.strict_json import to_json

_FROM_SPACES = ("obs", "next_obs", "action", "actions")
_TENSOR = b"ray.data.arrow_tensor"


class Leaf(NamedTuple):
    """A column with no more nesting in it.

    `values` has only the rows that are `present`. It is a list if they make no regular array.
    If it is an array of cells, `column` says what they are.
    """

    path: Path
    values: Array | list[Any]
    present: Array
    column: Column | None = None
    # If `values` are lists of numbers, this is the dtype that the file has for those.
    entry_dtype: DType | None = None

    def as_text(self) -> Array:
        """The values as strings, with JSON for any that is not one."""
        return np.array([v if isinstance(v, str) else to_json(v) for v in self.values], STRING)


class DescribedCells(list[Any]):
    """The cells of a file that says which column they are of. None stands for a null."""

    def __init__(self, column: Column, cells: Iterable[Any]) -> None:
        super().__init__(cells)
        self.column = column


# This gives the leaf for a column that is kept as cells, and None for any other.
UnevenLeaf = Callable[[Path, Any], Leaf | None]


def leaves(path: Path, cells: Any, uneven_leaf: UnevenLeaf = lambda *_: None) -> Iterator[Leaf]:
    """Take a column apart. It may be a dict or tuple of columns, or have one in each row."""
    if len(path) > MAX_NESTING:
        raise ValueError(f"column {path[0]!r} is nested deeper than {MAX_NESTING} levels")
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if isinstance(cells, pa.DictionaryArray):
        cells = cells.dictionary_decode()
    if isinstance(cells, Mapping | tuple):
        # This takes one level at a time, so that a dict that holds itself is refused at once.
        for inner, column in flatten(cells, path, child_path=child_path, depth=len(path)):
            yield from leaves(inner, column, uneven_leaf)
    elif (leaf := uneven_leaf(path, cells)) is not None:
        yield leaf
    elif isinstance(cells, pa.Array):
        yield from _of_arrow(path, cells, uneven_leaf)
    elif isinstance(cells, list):
        yield from _of_list(path, cells, uneven_leaf)
    elif (array := np.asarray(cells)).dtype.kind in "OS":
        yield from _of_list(path, array.tolist(), uneven_leaf)
    elif array.size:
        yield Leaf(path, as_value(str(path[0]), array).array, np.ones(len(array), bool))


def child_path(key: object, path: Path = ()) -> Path:
    """The path for any key, even one that is a number, empty or unprintable."""
    text = "".join(c if c.isprintable() else "_" for c in str(key))
    return (*path, *(part or "_" for part in text.split("/")))


def _of_list(path: Path, cells: list[Any], uneven_leaf: UnevenLeaf) -> Iterator[Leaf]:
    types = set(map(type, cells))
    given = cells
    present = np.ones(len(cells), bool)
    if type(None) in types:
        types.remove(type(None))
        present = np.array([cell is not None for cell in cells])
        given = [cell for cell in cells if cell is not None]
    if not types:
        return
    if types == {dict}:
        for key in dict.fromkeys(key for cell in given for key in cell):
            members = [cell.get(key) if cell else None for cell in cells]
            yield from leaves(child_path(key, path), members, uneven_leaf)
    elif types == {tuple} and len(set(map(len, given))) == 1:
        for at in range(len(given[0])):
            members = [cell[at] if cell else None for cell in cells]
            yield from leaves((*path, at), members, uneven_leaf)
    else:
        values = _regular(given, types)
        may_be_tuples = path[0] in _FROM_SPACES and types == {list} and isinstance(values, list)
        is_one_length = may_be_tuples and len(set(map(len, given))) == 1
        if is_one_length and isinstance(_regular(given[:1], types), list):
            # These are a Tuple space's values, of which JSON and msgpack have made lists.
            yield from _of_list(path, [cell and tuple(cell) for cell in cells], uneven_leaf)
        elif isinstance(values, list) or values.size:
            yield Leaf(path, values, present)


def _regular(cells: list[Any], types: set[type]) -> Array | list[Any]:
    """The cells as one array, or as they are if they differ in shape or type."""
    if types == {float}:
        return np.array(cells)
    if types <= {date, datetime}:
        return np.array([cell.isoformat() for cell in cells], STRING)
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if types == {bytes}:
            return np.array([cell.decode() for cell in cells], STRING)
        if types <= {bool, int, list}:
            # Arrow is far quicker than `as_value`, and as careful with large integers.
            values = _dense(pa.array(cells))
            if values is not None:
                return values
    try:
        return as_value("", cells).array
    except ValueError:
        return cells


def are_numbers(value: Any) -> bool:
    """Whether a value from JSON is a list of one or more numbers."""
    return isinstance(value, list) and bool(value) and set(map(type, value)) <= {int, float}


def as_floats(cells: Any) -> Any:
    """An array in place of a list of equally long lists of floats. Anything else stays."""
    first = cells[0] if type(cells) is list and cells else None
    if type(first) is list and first and type(first[0]) is float:
        with suppress(pa.ArrowException, OverflowError):
            values = _dense(pa.array(cells))
            return cells if values is None else values
    return cells


def _of_arrow(path: Path, array: pa.Array, uneven_leaf: UnevenLeaf) -> Iterator[Leaf]:
    if pa.types.is_struct(array.type):
        for member, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(child_path(member.name, path), shaped(child, member), uneven_leaf)
    elif array.null_count < len(array):
        values = _dense(array.drop_null())
        if values is None:
            for leaf in _of_list(path, array.to_pylist(), uneven_leaf):
                yield leaf._replace(entry_dtype=_entry_dtype(array.type))
        elif values.size:
            yield Leaf(path, values, array.is_valid().to_numpy(zero_copy_only=False))


def _entry_dtype(kind: pa.DataType) -> DType | None:
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return pa.array([], kind).to_numpy().dtype if is_number else None


def _dense(array: pa.Array) -> Array | None:
    """The array in NumPy, or None unless it is numbers or text in lists of equal lengths."""
    shape = [len(array)]
    kind = array.type
    while (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    ):
        lengths = pc.min_max(pc.list_value_length(array)).as_py()
        if array.null_count or lengths["min"] != lengths["max"]:
            return None
        shape.append(lengths["max"] or 0)
        array = array.flatten()
        kind = array.type
    is_text = kind in (pa.string(), pa.large_string(), pa.string_view())
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    # pandas writes NaN as null, and NumPy makes NaN of that again.
    has_holes = array.null_count and (is_text or kind == pa.bool_())
    if has_holes or not (is_text or is_number):
        return None if len(array) else np.empty(0)
    values: Array = array.to_numpy(zero_copy_only=False)
    return (values.astype(STRING) if is_text else values).reshape(shape)


def shaped(array: pa.Array, field: pa.Field, shape: Sequence[int] | None = None) -> pa.Array:
    """Give a tensor its shape back. Ray, Arrow and Minari keep that apart from a flat list."""
    metadata = field.metadata or {}
    if isinstance(array, pa.ExtensionArray):
        shape = getattr(array.type, "shape", None)
        array = array.storage
    elif metadata.get(b"ARROW:extension:name", b"").startswith(_TENSOR):
        described = metadata[b"ARROW:extension:metadata"]
        if not described.startswith(b"["):
            raise ValueError(f"the shape of column {field.name!r} is a pickle, which is not loaded")
        shape = json.loads(described)
    elif b"shape" in metadata:
        shape = json.loads(b"[%s]" % metadata[b"shape"])
    if shape is None or len(shape) == 1 or not hasattr(array.type, "value_type"):
        return array
    present = array.is_valid().to_numpy(zero_copy_only=False)
    flat = array.flatten()
    if hasattr(flat.type, "value_type"):
        return array  # The tensors of Hugging Face's `datasets` are lists of lists already.
    if len(flat) != present.sum() * math.prod(shape):
        raise ValueError(f"column {field.name!r} does not have the shape {list(shape)}")
    for size in reversed(shape):
        flat = pa.FixedSizeListArray.from_arrays(flat, size)
    return flat if present.all() else flat.take(pa.array(np.cumsum(present) - 1, mask=~present))
