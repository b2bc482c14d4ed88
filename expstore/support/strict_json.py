"""Results as JSON that every parser accepts."""

import base64
import json
import math
from collections.abc import Mapping
from datetime import date
from typing import Any


def to_json(value: Any) -> str:
    """Write a result as strictly valid JSON.

    Args:
        value: Plain data, NumPy values, tensors and Polars frames, nested in any way.

    Returns:
        ASCII text. NaN and the infinities become strings, bytes become base64, a frame becomes a
        list of its rows, and anything else becomes its text.
    """
    return json.dumps(_plain(value), allow_nan=False).replace("\x7f", "\\u007f")


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {_key(key): _plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, type):
        return str(value)  # A class such as `np.float32` has the methods below, but no value.
    if getattr(getattr(value, "dtype", None), "kind", "") == "M":
        return _plain(value.astype(str).tolist())  # `tolist` would give nanoseconds as integers.
    for method in ("collect", "to_dicts", "to_list", "tolist"):
        if hasattr(value, method):
            converted = getattr(value, method)()
            if type(converted) is not type(value):
                return _plain(converted)
            # Only NumPy's extended floats and complex numbers stay what they are.
            return _plain(float(value)) if value.dtype.kind == "f" else str(value)
    return value.isoformat() if isinstance(value, date) else str(value)


def _key(key: Any) -> str:
    plain = _plain(key)
    return plain if isinstance(plain, str) else json.dumps(plain)
