"""Checking and copying a few rows in microseconds, where `Incoming` would take a hundred.

A loop that runs an env gives the same keys, dtypes and shapes at every step. Once one such batch
has been accepted, a *form* is made from it, with a *slot* for each of its values. A form raises no
error of its own. It declines whatever it cannot take, and the general path then says what is wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from expstore.errors import SchemaError
from expstore.schema.arrays import Array, DType
from expstore.schema.casting import NUMERIC_DTYPES, convert, is_lossless
from expstore.schema.columns import DERIVED, Column, Schema
from expstore.schema.containers import has_dataclass
from expstore.schema.declarations import Declared
from expstore.schema.nesting import PLAIN_LEAVES, Path, lookup, name_of, root_of, split_key

# This is how many forms their owner keeps, for batches with different keys.
KEPT_FORMS = 16
# For a larger batch the general path costs little beside the copying, and holds on to no memory.
MOST_FORM_BYTES = 4 * 2**20

_ARRAY = np.ndarray
_KEPT_ROW_COUNTS = 256
# A float64 has every integer up to this exactly.
_EXACT_INTEGERS = 2**53


class _Rule(NamedTuple):
    """What one column takes."""

    column: Column
    # Arrays of these dtypes, and scalars of these types, fit whatever their values are.
    dtypes: Collection[DType]
    scalars: Collection[type]
    # Scalars of these further types fit if they are within these bounds.
    bounds: Mapping[type, tuple[float, float]]
    permits_rounding: bool


# A slot has a value's key, the array that it goes to, that array's shape, the dtypes and the types
# of scalar that need no closer look, and the rule. A plain tuple unpacks fastest.
_Slot = tuple[str | int, Array, tuple[int, ...], Collection[DType], Collection[type], _Rule]


class _Nesting(NamedTuple):
    """A dict with exactly these keys, or a tuple with these positions."""

    container: type
    keys: tuple[Any, ...]
    rules: list[tuple[str | int, _Rule]]
    children: list[tuple[str | int, _Nesting]]


# These are the slots of one dict or tuple, and those of each that is nested in it.
Slots = tuple[list[_Slot], list[tuple[str | int, _Nesting, "Slots"]]]


class Form:
    """A blank for up to `size` rows of batches that are nested like `example`.

    The example must be one that `schema` accepted, and that `suits_a_form`. `arrays` has the rows
    that were last filled in, by flat name and in their columns' dtypes.
    """

    def __init__(
        self,
        example: Mapping[str, Any],
        schema: Schema,
        declared: Mapping[str, Declared],
        size: int,
    ) -> None:
        self.size = size
        self.arrays: dict[str, Array] = {}
        self._schema = schema
        self._declared = declared
        self._nesting = self._nesting_of(example, ())
        self._slots_by_count: dict[int, Slots] = {}
        # These take one step, whose values have no row axis.
        self.step_slots = self._slots(self._nesting, 0)

    def batch_slots(self, count: int) -> Slots:
        """The slots for a batch of so many rows, which is at most `size`."""
        slots = self._slots_by_count.get(count)
        if slots is None:
            if len(self._slots_by_count) >= _KEPT_ROW_COUNTS:
                self._slots_by_count.clear()
            slots = self._slots_by_count[count] = self._slots(self._nesting, slice(count))
        return slots

    def fill(self, given: Any, slots: Slots) -> bool:
        """Copy in values that have the example's outer keys, or return False to decline them."""
        own, nested = slots
        for key, target, shape, dtypes, scalars, rule in own:
            value = given[key]
            value_type = type(value)
            if value_type in scalars:
                target[()] = value
            elif value_type is _ARRAY and value.shape == shape and value.dtype in dtypes:
                target[...] = value
            elif not (_put_plain(target, value, rule) or _put_checked(target, value, rule)):
                return False
        for key, nesting, inner_slots in nested:
            value = given[key]
            if not isinstance(value, nesting.container) or _keys(value) != nesting.keys:
                return False
            if not self.fill(value, inner_slots):
                return False
        return True

    def _nesting_of(self, example: Any, path: Path) -> _Nesting:
        # `dict` comes before `Mapping`, since it is several times as quick to test for.
        container = next(kind for kind in (tuple, dict, Mapping) if isinstance(example, kind))
        nesting = _Nesting(container, _keys(example), [], [])
        for key in nesting.keys:
            inner = (*path, key) if container is tuple else split_key(key, path)
            if isinstance(example[key], Mapping | tuple):
                nesting.children.append((key, self._nesting_of(example[key], inner)))
            else:
                column = self._schema.readable[name_of(inner)]
                self.arrays[column.name] = np.zeros((self.size, *column.shape), column.dtype)
                nesting.rules.append((key, _rule_for(column, self._declared)))
        return nesting

    def _slots(self, nesting: _Nesting, rows: int | slice) -> Slots:
        own: list[_Slot] = []
        for key, rule in nesting.rules:
            target = self.arrays[rule.column.name][rows, ...]
            scalars = () if target.shape else rule.scalars
            own.append((key, target, target.shape, rule.dtypes, scalars, rule))
        return own, [(key, child, self._slots(child, rows)) for key, child in nesting.children]


def suits_a_form(batch: Mapping[str, Any]) -> bool:
    """Whether a batch that was accepted is free of dataclasses, and of what only readers add."""
    return (DERIVED - {"next_obs"}).isdisjoint(map(root_of, batch)) and not has_dataclass(batch)


def apparent_rows(batch: Any) -> int:
    """The length of a batch's first value, or 0 if that is no array or list. Nothing is checked."""
    value = batch
    # A dict may hold itself, so the search has to end by count.
    for _ in range(8):
        if type(value) is _ARRAY:
            return len(value) if value.ndim else 0
        if type(value) is list:
            return len(value)
        if not isinstance(value, (dict, tuple)):
            break
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return 0


def _keys(container: Any) -> tuple[Any, ...]:
    return tuple(range(len(container)) if isinstance(container, tuple) else container)


def _rule_for(column: Column, declared: Mapping[str, Declared]) -> _Rule:
    permits_rounding = lookup(declared, column.source) is not None
    # Python's numbers have no dtype of their own, so they take the column's.
    bounds: dict[type, tuple[float, float]] = {}
    if column.dtype.kind in "iu":
        limits = np.iinfo(column.dtype)
        bounds[int] = limits.min, limits.max
    elif column.dtype.kind == "f":
        largest = float(np.finfo(column.dtype).max)
        largest_integer = min(largest, _EXACT_INTEGERS)
        bounds[int] = -largest_integer, largest_integer
        bounds[float] = -largest, largest
        if permits_rounding:
            bounds |= dict.fromkeys((np.float32, np.float64), bounds[float])
    dtypes, scalars = _fitting(column.dtype)
    return _Rule(column, dtypes, scalars, bounds, permits_rounding)


@functools.cache
def _fitting(target: DType) -> tuple[list[DType], set[type]]:
    """The dtypes, and the types of scalar, of which every value has an equal in the target."""
    dtypes = [dtype for dtype in NUMERIC_DTYPES if is_lossless(dtype, target)]
    # The target goes first, where `in` finds it by identity.
    dtypes.sort(key=target.__ne__)
    python_types = {scalar for scalar in (bool, float) if np.dtype(scalar) in dtypes}
    return dtypes, {dtype.type for dtype in dtypes} | python_types


def _put_plain(target: Array, value: Any, rule: _Rule) -> bool:
    """Put a common sort of value that needs only a glance, or return False if it needs more."""
    value_type = type(value)
    if bounds := rule.bounds.get(value_type):
        if target.shape or not bounds[0] <= value <= bounds[1]:
            return False
        target[()] = value
        return True
    if value_type is list:
        return _put_plain_list(target, value, rule)
    if value_type is _ARRAY and rule.permits_rounding and value.shape == target.shape:
        are_floats = value.dtype.kind == target.dtype.kind == "f" and value.dtype in NUMERIC_DTYPES
        return are_floats and _put_rounded(target, value)
    return False


def _put_plain_list(target: Array, values: list[Any], rule: _Rule) -> bool:
    shape = target.shape
    if not shape or len(values) != shape[0]:
        return False
    first = values[0]
    item_type = type(first)
    if item_type is _ARRAY:
        if len(values) > 1 or first.shape != shape[1:] or first.dtype not in rule.dtypes:
            return False
        target[0] = first
        return True
    # A mixture of types has a dtype of its own, which the general check has to judge.
    if len(shape) > 1 or (len(values) > 1 and len(set(map(type, values))) > 1):
        return False
    if item_type not in rule.scalars:
        bounds = rule.bounds.get(item_type)
        if not (bounds and all(bounds[0] <= value <= bounds[1] for value in values)):
            return False
    target[...] = values
    return True


@np.errstate(over="raise")
def _put_rounded(target: Array, values: Array) -> bool:
    """Round floats into the target, or return False if one overflows."""
    try:
        target[...] = values
    except FloatingPointError:
        return False
    return True


def _put_checked(target: Array, value: Any, rule: _Rule) -> bool:
    """Put any value that the general check accepts, which is slow. False if it does not."""
    if type(value) not in PLAIN_LEAVES and isinstance(value, Mapping | tuple):
        return False
    leading = target.ndim - len(rule.column.shape)
    try:
        checked = convert(rule.column, value, rounding=rule.permits_rounding, leading=leading)
    except SchemaError:
        return False  # The general path raises this again, unless it finds an earlier fault.
    if checked.shape != target.shape:
        return False
    target[...] = checked
    return True
