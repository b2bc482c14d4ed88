"""Numbers and weights as users have them: in Python, NumPy, PyTorch or JAX."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from expstore.errors import ArgumentError, SchemaError, UnsupportedError, require
from expstore.schema.arrays import Array, DType
from expstore.schema.limits import MAX_FILE_BYTES, MAX_NESTING, MAX_ROW_BYTES
from expstore.schema.nesting import Path, flatten, name_of
from expstore.storage.records.documents import MalformedError, as_damage

_LONGEST_NAME = 256
# By their codes in a safetensors file: NumPy's own dtypes, and those that `ml_dtypes` adds.
_NUMPY_DTYPES = {
    "BOOL": "bool",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_ADDED_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def checked_name(kind: str, name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ArgumentError(f"{kind} is named by short printable text, got {name!r}")
    return name


def named(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The leaves of nested dicts, with their keys joined by slashes."""
    found = flatten(values, child_path=_child_path, nests=Mapping)
    for path, value in found:
        if not path or (len(path) > MAX_NESTING and isinstance(value, Mapping)):
            raise ArgumentError(f"expected a dict of names to values, got {type(value).__name__}")
    return [(name_of(path), value) for path, value in found]


def _child_path(key: object, path: Path) -> Path:
    return (*path, checked_name("a value", key))


def number_or_array(name: str, value: Any) -> float | Array:
    """A float, or a flat copy in float64."""
    if isinstance(value, float | np.floating | np.integer):
        return float(value)
    array = _array(name, value.detach().cpu().double() if _is_torch(value) else value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise SchemaError(f"{name!r} must be a number or an array of them, got {value!r}")
    if array.size * 8 > MAX_ROW_BYTES:
        raise SchemaError(f"{name!r} has more than {MAX_ROW_BYTES // 8:,} numbers")
    return array.astype(np.float64).reshape(-1) if array.ndim else float(array)


def integer(name: str, value: Any) -> int:
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(plain, int) or not -(2**63) <= plain < 2**63:
        raise ArgumentError(f"{name} must be an integer, got {value!r}")
    return int(plain)


def encode_weights(arrays: Mapping[str, Any]) -> bytes:
    """As a safetensors file, which takes for granted that arrays are contiguous and distinct."""
    import safetensors.numpy

    pairs = named(arrays)
    if len(flat := dict(pairs)) < len(pairs) or "__metadata__" in flat:
        raise SchemaError("weights need different names, and none may be '__metadata__'")
    try:
        if flat and all(map(_is_torch, flat.values())):
            tensors = {
                name: value.detach().cpu().contiguous().clone() for name, value in flat.items()
            }
            data: bytes = require("safetensors.torch", extra="torch").save(tensors)
        else:
            data = safetensors.numpy.save(
                {name: _array(name, value) for name, value in flat.items()}
            )
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise SchemaError(f"weights must be arrays of numbers: {error}") from error
    if len(data) > MAX_FILE_BYTES:
        raise SchemaError(f"a slot holds at most {MAX_FILE_BYTES:,} bytes; use several")
    return data


def decode_weights(data: bytes, framework: str, location: str) -> dict[str, Any]:
    import safetensors

    load = _load_numpy if framework == "numpy" else require("safetensors.torch", extra="torch").load
    with as_damage(location):
        try:
            return dict(load(data))
        except safetensors.SafetensorError as error:
            raise MalformedError(error) from error
        except KeyError as error:
            raise UnsupportedError(
                f"{framework} has no dtype {error}; pass the other framework"
            ) from error


def _load_numpy(data: bytes) -> dict[str, Array]:
    """Safetensors saves the dtypes that JAX adds to NumPy, but its own loader refuses them."""
    import safetensors

    tensors = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    return {
        name: np.frombuffer(tensor["data"], _numpy_dtype(tensor["dtype"])).reshape(tensor["shape"])
        for name, tensor in tensors
    }


def _numpy_dtype(code: str) -> DType:
    if code in _NUMPY_DTYPES:
        return np.dtype(_NUMPY_DTYPES[code])
    name = _ADDED_DTYPES[code]
    try:
        importlib.import_module("ml_dtypes")  # This makes its names known to NumPy.
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"NumPy alone has no {name}; pip install ml_dtypes, or pass framework='torch'"
        ) from error
    return np.dtype(name)


def _is_torch(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def _array(name: str, value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise SchemaError(
            f"{name!r} is a masked array; call .compressed() or .filled() on it first"
        )
    try:
        return np.asarray(value.detach().cpu() if _is_torch(value) else value, order="C")
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(f"{name!r} is not a regular array: {error}") from error
