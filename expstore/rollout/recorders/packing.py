"""Snapshots of one step's values. As bytes, they are quicker to take than array copies."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from expstore.rollout.recorders.spaces import columns_of, parts_of
from expstore.schema.arrays import Array, DType
from expstore.schema.casting import as_value, check, column_for, convert
from expstore.schema.columns import Column, Schema
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Path, lookup, name_of
from expstore.schema.successors import same_bits

# Bytes, or an array for strings, or a list of those for a nested space.
Packed = Any
# What envs often give for a wider column, such as float32 rewards.
_NARROWER = {"float64": ["float32"], "int64": ["int32"]}


class Packer:
    """`pack(value)` checks and copies a column's value, or `lanes` of them for a vector env."""

    def __init__(self, column: Column, lanes: int | None, declared: Mapping[str, DType]) -> None:
        self.column = column
        self._whole = Column(column.path, column.dtype, (lanes, *column.shape)) if lanes else column
        self._rounding = lookup(declared, column.name) is not None
        self._has_fixed_size = column.kind.has_fixed_size
        self.pack = self._fastest()

    def unpack(self, packed: Sequence[Packed]) -> Array:
        column = self.column
        values = (
            np.frombuffer(b"".join(packed), column.dtype)
            if self._has_fixed_size
            else np.array(packed)
        )
        return values.reshape(-1, *column.shape)

    def _checked(self, value: Any) -> Packed:
        array = convert(self._whole, value, rounding=self._rounding, leading=0)
        return array.tobytes() if self._has_fixed_size else array.copy()

    def _fastest(self) -> Callable[[Any], Packed]:
        """What is plainly of the right type skips the checks."""
        dtype, shape, checked, ndarray = (
            self._whole.dtype,
            self._whole.shape,
            self._checked,
            np.ndarray,
        )

        narrower = {DTYPES[name] for name in _NARROWER.get(dtype.name, ())}

        def pack_array(value: Any) -> Packed:
            if type(value) is ndarray and value.shape == shape:
                if value.dtype is dtype:
                    return value.tobytes()
                if value.dtype in narrower:
                    return value.astype(dtype).tobytes()
            return checked(value)

        if not self._has_fixed_size:
            return checked
        if shape or dtype not in (np.int64, np.float64):
            return pack_array

        exact = (dtype.type, int) if dtype.kind == "i" else (dtype.type, float)
        to_bytes = struct.Struct("q" if dtype.kind == "i" else "d").pack

        def pack_number(value: Any) -> Packed:
            if type(value) in exact:
                try:
                    return to_bytes(value)
                except struct.error:
                    return checked(value)
            return checked(value)

        return pack_number


class SpacePacker:
    """A `Packer` for each leaf of a space."""

    def __init__(self, space: Space[Any], root: str, packers: Sequence[Packer]) -> None:
        self._space, self._root, self._packers = space, root, packers
        self._is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self.pack: Callable[[Any], Packed] = (
            self._pack_nested if self._is_nested else packers[0].pack
        )

    def unpack(self, packed: Sequence[Packed], root: str) -> dict[str, Array]:
        by_leaf = zip(*packed, strict=True) if self._is_nested else [packed]
        return {
            p.column.under(root).name: p.unpack(leaf)
            for p, leaf in zip(self._packers, by_leaf, strict=True)
        }

    def patched(self, batch: Any, lanes: Array, values: Sequence[Any]) -> Packed:
        """Pack a vector env's batch, with other values in some lanes."""
        leaves = [array.copy() for array in self.unpack([self.pack(batch)], self._root).values()]
        for lane, value in zip(lanes, values, strict=True):
            parts = parts_of(self._space, value, self._root)
            for packer, leaf, part in zip(self._packers, leaves, parts, strict=True):
                # The vector env casts every other observation to its space's dtype in this way.
                leaf[lane] = convert(packer.column, part, rounding=True, leading=0)
        packed = [packer.pack(leaf) for packer, leaf in zip(self._packers, leaves, strict=True)]
        return packed if self._is_nested else packed[0]

    def differs(self, left: Packed, right: Packed) -> Array:
        """The lanes in which two of a vector env's batches differ."""
        sides = (self.unpack([packed], self._root).values() for packed in (left, right))
        differs: Array = ~np.all(list(map(same_bits, *sides)), axis=0)
        return differs

    def _pack_nested(self, value: Any) -> Packed:
        parts = parts_of(self._space, value, self._root)
        return [packer.pack(part) for packer, part in zip(self._packers, parts, strict=True)]


def column_of_value(
    path: Path, given: Any, lanes: int | None, schema: Schema, declared: Mapping[str, DType]
) -> Column:
    """The column for this value. Raises `SchemaError` if the value does not fit it."""
    leading = 0 if lanes is None else 1
    value = as_value(name_of(path), given)
    column = column_for(path, value.array.dtype, value.array.shape[leading:], schema, declared)
    check(column, value, rounding=lookup(declared, column.name) is not None, leading=leading)
    return column


def observation_columns(
    space: Space[Any], first: Any, lanes: int | None, schema: Schema, declared: Mapping[str, DType]
) -> list[Column]:
    """Observations keep the dtype that they arrive in, which is not always their space's."""
    leaves = zip(columns_of(space, ("obs",)), parts_of(space, first, "obs"), strict=True)
    return [column_of_value(leaf.path, part, lanes, schema, declared) for leaf, part in leaves]


def integers_for_floats(space: Space[Any], first: Any) -> dict[str, DType]:
    """Envs often reset to integer zeros, and go on in floats. float64 holds whichever come."""
    leaves = zip(columns_of(space, ("obs",)), parts_of(space, first, "obs"), strict=True)
    return {
        leaf.name: DTYPES["float64"]
        for leaf, part in leaves
        if leaf.dtype.kind == "f" and as_value(leaf.name, part).array.dtype == np.int64
    }
