"""Adding one step in a few microseconds, where checking it as a batch would take a hundred."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from expstore.replay.kernels.links import OPEN, TERMINAL
from expstore.replay.memory.layout import batch_dtype
from expstore.replay.memory.rows import Parcel, Rows
from expstore.schema.arrays import Array, DType, has_fixed_size, is_numeric
from expstore.schema.casting import convert, is_lossless
from expstore.schema.columns import FLAGS, Column, Schema
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Path, lookup, name_of, split_key, with_root

_NUMERIC = [dtype for dtype in DTYPES.values() if is_numeric(dtype)]
_ARRAY = np.ndarray


class _Slot(NamedTuple):
    """Where one value goes, and what may be put there without a closer look."""

    key: str | int
    target: Array
    shape: tuple[int, ...]
    dtypes: Collection[DType]
    scalars: Collection[type]
    column: Column


class _Branch(NamedTuple):
    """A dict with exactly these keys, or a tuple of this many."""

    kind: type
    keys: tuple[Any, ...]
    slots: list[tuple[Any, ...]]  # Of `_Slot`, as plain tuples, which unpack faster.
    branches: list[tuple[str | int, _Branch]]


class StepForm:
    """A parcel of one row, for steps that are nested like an `example` that was accepted."""

    def __init__(
        self,
        rows: Rows,
        schema: Schema,
        declared: Mapping[str, DType],
        defaults: Mapping[str, Array],
        example: Mapping[str, Any],
    ) -> None:
        self._rows, self._schema, self._declared = rows, schema, declared
        self._values = {name: _one_row(column) for name, column in schema.items()}
        self._finals: dict[str, Array] = {}
        for name, default in defaults.items():
            if not has_fixed_size(default.dtype):
                # This form holds on to their numbers, even while no row does.
                rows.vocabulary.keep(default)
            self._values[name][0] = rows.as_held(default).reshape(default.shape)
        root = self._branch(example, ())
        self._top = root.slots, root.branches
        if self._finals:
            self._finals = {
                name: self._values[name] for name in rows.layout.observations
            } | self._finals

        places = np.zeros((2, 1), np.int64)
        self.parcel = Parcel(rows, self._values, self._finals, places)
        # These take and give Python's own integers, at half the cost of an array.
        self._places = places.reshape(-1).data
        self._episode, self._t = self._values["episode"].data, self._values["t"].data
        self.terminated, self.truncated = (_readable(self._values[flag]) for flag in FLAGS)

    def fill(self, step: Any, branch: _Branch | None = None) -> bool:
        """False if the step is nested differently. Raises `SchemaError` if a value does not fit."""
        slots, branches = self._top if branch is None else (branch.slots, branch.branches)
        for key, target, shape, dtypes, scalars, column in slots:
            value = step[key]
            kind = type(value)
            if kind in scalars:
                target[()] = value
            elif kind is _ARRAY and value.shape == shape and value.dtype in dtypes:
                target[...] = value
            elif isinstance(value, dict | tuple):
                return False
            else:
                self._convert(target, value, column)
        for key, child in branches:
            value = step[key]
            if not isinstance(value, child.kind) or _keys(value) != child.keys:
                return False
            if not self.fill(value, child):
                return False
        return True

    def place(self, episode: int, t: int, previous: int) -> None:
        self._episode[0], self._t[0], self._places[0] = episode, t, previous
        if not self._finals:
            self._places[1] = TERMINAL if self.terminated[0] else OPEN

    def _convert(self, target: Array, value: Any, column: Column) -> None:
        kind, to = type(value), column.dtype.kind
        rounding = lookup(self._declared, column.source) is not None
        if kind is np.ndarray or isinstance(value, np.generic):
            is_plain = rounding and value.shape == column.shape and value.dtype.kind == to == "f"
        else:
            is_plain = not column.shape and (
                (kind is float and to == "f")
                or (kind is int and to in "iuf" and abs(value) < 2**53)
            )
        if not (is_plain and _fits(target, value)):
            checked = convert(column, value, rounding=rounding, leading=0)
            target[...] = self._rows.as_held(checked).reshape(column.shape)

    def _branch(self, example: Any, path: Path) -> _Branch:
        branch = _Branch(tuple if isinstance(example, tuple) else dict, _keys(example), [], [])
        for key in branch.keys:
            inner = (*path, key) if branch.kind is tuple else split_key(key, path)
            if isinstance(example[key], Mapping | tuple):
                branch.branches.append((key, self._branch(example[key], inner)))
            else:
                branch.slots.append(tuple(self._slot(key, name_of(inner))))
        return branch

    def _slot(self, key: str | int, name: str) -> _Slot:
        column = self._schema.readable[name]
        if column.path[0] == "next_obs":
            target = self._finals[with_root(name, "obs")] = _one_row(column)
        else:
            target = self._values[name]
        # Its own comes first, where it is found by identity.
        dtypes = sorted(
            (d for d in _NUMERIC if is_lossless(d, column.dtype)), key=column.dtype.__ne__
        )
        python = {kind for kind in (bool, float) if np.dtype(kind) in dtypes}
        scalars = () if column.shape else {dtype.type for dtype in dtypes} | python
        return _Slot(key, target[0, ...], column.shape, dtypes, scalars, column)


def _keys(container: Any) -> tuple[Any, ...]:
    return tuple(range(len(container)) if isinstance(container, tuple) else container)


def _readable(flag: Array) -> Any:
    return flag.data if flag.dtype == bool else flag


def _one_row(column: Column) -> Array:
    return np.zeros((1, *column.shape), batch_dtype(column))


@np.errstate(over="raise")
def _fits(target: Array, value: Any) -> bool:
    """Assign a number or round an array, unless that overflows."""
    try:
        target[()] = value
    except (FloatingPointError, OverflowError):
        return False
    return True
