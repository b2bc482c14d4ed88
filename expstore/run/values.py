"""Checking the names and numbers that users give a run, from Python, NumPy, PyTorch or JAX."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from expstore.errors import ArgumentError, SchemaError
from expstore.schema.arrays import Array, is_torch
from expstore.schema.limits import MAX_NESTING, MAX_ROW_BYTES
from expstore.schema.nesting import PLAIN_LEAVES, Path, flatten, name_of

_LONGEST_NAME = 256


def checked_name(kind: str, name: object) -> str:
    """The name, if it is fit for one. `kind` says what it names, such as "a counter"."""
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ArgumentError(f"{kind} is named by short printable text, got {name!r}")
    return name


def named_leaves(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The leaves of nested dicts, with their keys joined by slashes."""
    if not isinstance(values, Mapping):
        raise ArgumentError(f"expected a dict of names to values, got {type(values).__name__}")
    named = []
    for key, value in values.items():
        name = checked_name("a value", key)
        # Most values are not nested, and giving each a path would nearly double a `log`'s time.
        if type(value) in PLAIN_LEAVES:
            named.append((name, value))
        else:
            leaves = flatten(value, (name,), child_path=_child_path, nests=Mapping, depth=math.inf)
            named += [(name_of(path), leaf) for path, leaf in leaves]
    return named


def _child_path(key: object, path: Path) -> Path:
    if len(path) > MAX_NESTING:
        raise ArgumentError(f"{path[0]!r} is nested deeper than {MAX_NESTING} levels")
    return (*path, checked_name("a value", key))


def number_or_array(name: str, value: Any) -> float | Array:
    """A logged value as a float, or as a flat copy in float64. Raises `SchemaError`."""
    if isinstance(value, float | np.floating | np.integer):
        return float(value)
    array = to_numpy(name, value.detach().cpu().double() if is_torch(value) else value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise SchemaError(f"{name!r} must be a number or an array of them, got {value!r}")
    if array.size * 8 > MAX_ROW_BYTES:
        raise SchemaError(f"{name!r} has more than {MAX_ROW_BYTES // 8:,} numbers")
    return array.astype(np.float64).reshape(-1) if array.ndim else float(array)


def integer(name: str, value: Any) -> int:
    """An integer of any library as a Python one that fits int64. Raises `ArgumentError`."""
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(plain, int) or not -(2**63) <= plain < 2**63:
        raise ArgumentError(f"{name} must be an integer, got {value!r}")
    return int(plain)


def to_numpy(name: str, value: Any) -> Array:
    """An array of any library as a contiguous NumPy one. Raises `SchemaError`."""
    if isinstance(value, np.ma.MaskedArray):
        raise SchemaError(
            f"{name!r} is a masked array; call .compressed() or .filled() on it first"
        )
    try:
        return np.asarray(value.detach().cpu() if is_torch(value) else value, order="C")
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(f"{name!r} is not a regular array: {error}") from error
