"""The description of an env that a store keeps: its spec and spaces, as plain data."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from expstore.schema.nesting import Path

_MAX_DEPTH = 64


def keyed_env(spec: Any, observation_space: Any, action_space: Any) -> tuple[str, dict[str, Any]]:
    """A key, which is a hash of the env's description, and that description as strict JSON."""
    description = _plain(
        {"spec": spec, "observation_space": observation_space, "action_space": action_space}
    )
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16], description


def leaves_of(space: Mapping[str, Any], path: Path) -> Iterator[tuple[Path, Any]]:
    """Each space inside a described Dict or Tuple space, with its path under `path`."""
    children = space.get("spaces")
    if children is None:
        yield path, space
    else:
        keyed = children.items() if isinstance(children, dict) else enumerate(children)
        for key, child in keyed:
            yield from leaves_of(child, (*path, key))


def _plain(value: Any, depth: int = 0) -> Any:
    """What JSON cannot hold is named by its type. Nothing in a store is ever imported or run."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value).__name__ == "WrapperSpec":
        value = vars(value)
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): _plain(child, depth + 1) for key, child in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [_plain(child, depth + 1) for child in value]
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<{named.__module__}.{named.__qualname__}>"
