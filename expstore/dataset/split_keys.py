"""The key by which a split deals a value. Published splits depend on it, so it must never change.

A tag's column takes the widest type that it was ever given, so what reads as `True` today may read
as `1`, `1.0` or `"true"` tomorrow. All of these have the same key. Only an integer beyond 2**53 may
get another, when a float rounds it.
"""

import hashlib
import re

import numpy as np
import pyarrow as pa

from expstore.schema.arrays import Array

# This is how Arrow spells the values of a column that widens to text.
_TRUTHS = {"false": 0, "true": 1}
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_FLOAT = re.compile(r"-?([0-9]+\.[0-9]+(e[+-][0-9]+)?|[0-9]e[+-][0-9]+|inf|nan)")
_KEY_OF_NAN = 0x7FF8000000000000


def keys_of(values: pa.ChunkedArray) -> Array:
    """A uint64 for each of the values, none of which is null."""
    if pa.types.is_string(values.type):
        encoded = values.combine_chunks().dictionary_encode()
        keys = np.fromiter(map(_key_of_text, encoded.dictionary.to_pylist()), np.uint64)
        return np.asarray(keys[encoded.indices.to_numpy()])
    if pa.types.is_floating(values.type):
        return _keys_of_floats(values.to_numpy())
    return np.asarray(values.to_numpy().astype(np.uint64))


def _keys_of_floats(numbers: Array) -> Array:
    keys = numbers.view(np.uint64).copy()
    is_integer = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**63)
    keys[is_integer] = numbers[is_integer].astype(np.int64).view(np.uint64)
    # A NaN has many bit patterns.
    keys[np.isnan(numbers)] = _KEY_OF_NAN
    return keys


def _key_of_text(text: str) -> int:
    if text in _TRUTHS:
        return _TRUTHS[text]
    if _INTEGER.fullmatch(text):
        return int(text) % 2**64
    if _FLOAT.fullmatch(text):
        return int(_keys_of_floats(np.array([float(text)]))[0])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
