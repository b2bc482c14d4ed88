"""Results as JSON that every parser accepts."""

import base64
import json
import math
from collections.abc import Mapping
from datetime import date
from typing import Any


def to_json(value: Any) -> str:
    """Strictly valid JSON, in ASCII, of plain data, NumPy values, tensors and Polars frames.

    NaN and the infinities become strings, bytes base64, a frame a list of its rows, and anything
    else its text.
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
    if getattr(getattr(value, "dtype", None), "kind", "") == "M":
        return _plain(value.astype(str).tolist())  # `tolist` would give nanoseconds as integers.
    for method in ("collect", "to_dicts", "to_list", "tolist"):
        if hasattr(value, method):
            converted = getattr(value, method)()
            # Only NumPy's extended floats stay what they are.
            is_same = type(converted) is type(value)
            return _plain(
                (float(value) if value.dtype.kind == "f" else str(value)) if is_same else converted
            )
    return value.isoformat() if isinstance(value, date) else str(value)


def _key(key: Any) -> str:
    plain = _plain(key)
    return plain if isinstance(plain, str) else json.dumps(plain)
