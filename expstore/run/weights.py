"""Weights as the bytes of a safetensors file, and back."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from expstore.errors import SchemaError, UnsupportedError, require
from expstore.run.values import named_leaves, to_numpy
from expstore.schema.arrays import Array, DType, is_torch
from expstore.schema.limits import MAX_FILE_BYTES
from expstore.storage.records.documents import MalformedError, as_damage

# These are NumPy's own dtypes and those that `ml_dtypes` adds, by their codes in such a file.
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


def encode_weights(arrays: Mapping[str, Any]) -> bytes:
    """The bytes of a file with these arrays. Raises `SchemaError`."""
    import safetensors.numpy

    leaves = named_leaves(arrays)
    flat = dict(leaves)
    if len(flat) < len(leaves) or "__metadata__" in flat:
        raise SchemaError("weights need different names, and none may be '__metadata__'")
    try:
        # Safetensors takes for granted that arrays are contiguous, and tensors share no memory.
        if flat and all(map(is_torch, flat.values())):
            tensors = {name: t.detach().cpu().contiguous().clone() for name, t in flat.items()}
            data: bytes = require("safetensors.torch", extra="torch").save(tensors)
        else:
            data = safetensors.numpy.save({name: to_numpy(name, a) for name, a in flat.items()})
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise SchemaError(f"weights must be arrays of numbers: {error}") from error
    if len(data) > MAX_FILE_BYTES:
        raise SchemaError(f"a slot holds at most {MAX_FILE_BYTES:,} bytes; use several")
    return data


def decode_weights(data: bytes, framework: str, location: str) -> dict[str, Any]:
    """The arrays in a file's bytes. A `DamageError` names the file by `location`."""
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
