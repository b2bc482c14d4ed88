"""Numbers in strictly valid JSON, with every bit kept.

JSON has no NaN and no infinities, so those are the strings "NaN", "Infinity" and "-Infinity". Any
NaN other than NumPy's own is "NaN:" followed by its bits in hexadecimal.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from expstore.schema.arrays import Array, DType
from expstore.schema.kinds import arrow as pa
from expstore.schema.kinds.kind import MisfitError

_NOT_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}
_NAN_WITH_BITS = re.compile("NaN:([0-9a-fA-F]+)")
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float, str}}


def spell(values: Array) -> pa.Array:
    """The JSON text of each number in a flat array."""
    # Arrow's compute kernels are slow to load, and only writers of JSONL need them.
    import pyarrow.compute as pc

    if values.dtype.kind != "f":
        return pa.array(values).cast(pa.string())
    # Floats are printed as float64, because JSON readers parse as float64 and must not round twice.
    finite = np.isfinite(values)
    texts = pa.array(np.where(finite, values, 0).astype(np.float64)).cast(pa.string())
    # Arrow prints whole numbers as integers, which would lose the sign of -0.0.
    with_point = pc.binary_join_element_wise(texts, ".0", "")
    texts = pc.if_else(pc.match_substring_regex(texts, "[.e]"), texts, with_point)
    if finite.all():
        return texts
    patterns, which = np.unique(values[~finite].view(f"u{values.itemsize}"), return_inverse=True)
    tokens = pa.array([f'"{_token(bits, values.dtype)}"' for bits in patterns])
    return pc.replace_with_mask(texts, pa.array(~finite), tokens.take(which))


def parse(parsed: Array, dtype: DType) -> Array:
    """The numbers in an object array of parsed JSON. Raises `MisfitError` if one does not fit."""
    types = set(map(type, parsed.flat))
    if not types <= _JSON_TYPES[dtype.kind]:
        raise MisfitError
    if str not in types:
        return _cast(parsed, dtype)
    flat = parsed.reshape(-1)
    tokens = {position: cell for position, cell in enumerate(flat) if type(cell) is str}
    flat[list(tokens)] = 0.0
    values = _cast(flat, dtype)
    for position, token in tokens.items():
        nan = _NAN_WITH_BITS.fullmatch(token)
        if token in _NOT_FINITE:
            values[position] = _NOT_FINITE[token]
        elif nan and int(nan[1], 16) < 256**values.itemsize:
            values.view(f"u{values.itemsize}")[position] = int(nan[1], 16)
        else:
            raise MisfitError
    return values.reshape(parsed.shape)


def _token(bits: Any, dtype: DType) -> str:
    for token, value in _NOT_FINITE.items():
        if bits == np.array(value, dtype).view(bits.dtype):
            return token
    return f"NaN:{int(bits):x}"


def _cast(parsed: Array, dtype: DType) -> Array:
    try:
        with np.errstate(over="raise"):
            return parsed.astype(dtype)
    except (OverflowError, FloatingPointError) as error:
        raise MisfitError from error
