"""A list with a value for each step, as arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from expstore.convert.containers.cells import child_path
from expstore.convert.containers.inert.values import loaded
from expstore.convert.containers.lazy import LazyArray
from expstore.schema.arrays import Array, is_numeric
from expstore.schema.casting import as_value
from expstore.schema.limits import MAX_NESTING

ARRAYS = (np.ndarray, LazyArray)
_LONGEST_PATH = 1000
_NUMBERS = (bool, int, float, np.bool_, np.number)


def path_of(parent: str, key: object) -> str:
    path = "/".join(map(str, child_path(key, (parent,) if parent else ())))
    # Every member of a dict repeats the path of that dict.
    if len(path) > _LONGEST_PATH:
        raise ValueError(f"its key {path[:50]!r} has more than {_LONGEST_PATH:,} characters")
    return path


def shape_of(cell: Any) -> tuple[int, ...] | None:
    """The shape of a number or an array, or that which a list seems to have by its first items."""
    if isinstance(cell, ARRAYS):
        return cell.shape
    if isinstance(cell, list | tuple):
        inner = shape_of(cell[0]) if cell else ()
        return None if inner is None else (len(cell), *inner)
    return () if isinstance(cell, _NUMBERS) else None


def columns_of(path: str, cells: list[Any]) -> Iterator[tuple[str, Any]]:
    """The arrays by path. Dicts give one for each key, and what is irregular gives objects."""
    are_dicts = bool(cells) and all(isinstance(cell, dict) for cell in cells)
    has_same_keys = are_dicts and all(cell.keys() == cells[0].keys() for cell in cells)
    if has_same_keys and path.count("/") < MAX_NESTING:
        for key in cells[0]:
            yield from columns_of(path_of(path, key), [cell[key] for cell in cells])
    else:
        yield path, column_of(cells)


def column_of(cells: list[Any]) -> Array | LazyArray:
    if all(isinstance(cell, (*ARRAYS, np.generic)) and is_numeric(cell.dtype) for cell in cells):
        shapes = {cell.shape for cell in cells}
        if len(shapes) == 1:
            dtype = np.result_type(*{cell.dtype for cell in cells})
            return _stacked(cells, shapes.pop(), dtype)
    if all(map(_is_numbers, cells)) and len(set(map(shape_of, cells))) == 1:
        try:
            return as_value("", loaded(cells)).array
        except ValueError:
            # The first items hid that they differ in length, which the import deals with.
            pass

    def objects(start: int, stop: int) -> Array:
        return np.fromiter(map(loaded, cells[start:stop]), object, stop - start)

    return LazyArray((len(cells),), np.dtype(object), objects)


def _is_numbers(cell: Any) -> bool:
    """A tuple is not, since it is the value of a Tuple space."""
    if type(cell) is list:
        return bool(cell) and _is_numbers(cell[0])
    return isinstance(cell, _NUMBERS) or (isinstance(cell, ARRAYS) and is_numeric(cell.dtype))


def _stacked(cells: list[Any], shape: tuple[int, ...], dtype: Any) -> LazyArray:
    def rows(start: int, stop: int) -> Array:
        return np.array(loaded(cells[start:stop]), dtype).reshape(stop - start, *shape)

    return LazyArray((len(cells), *shape), dtype, rows)


def are_same(one: Any, other: Any) -> bool:
    """Whether two cells hold the same values."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(are_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_same, one, other))
    if shape_of(one) is None or shape_of(one) != shape_of(other):
        return isinstance(one, str) and isinstance(other, str) and one == other
    if isinstance(one, list | tuple) or isinstance(other, list | tuple):
        return False
    return bool(np.array_equal(loaded(one), loaded(other)))


def _first_leaf(value: Any) -> Any:
    while isinstance(value, dict) and value:
        value = next(iter(value.values()))
    return value


def rows_in(value: Any) -> int | None:
    """The length of a list or an array, or of the first in a dict. None for anything else."""
    value = _first_leaf(value)
    has_rows = isinstance(value, list | tuple) or (isinstance(value, ARRAYS) and value.shape)
    return len(value) if has_rows else None


def rank_of(value: Any) -> int:
    return len(shape_of(_first_leaf(value)) or ())
