"""Translating between Minari's descriptions of spaces and env specs, and ours."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from expstore.schema.columns import Column
from expstore.schema.envs import leaves_of
from expstore.schema.nesting import name_of
from expstore.storage.records.documents import Document

_SPEC_KEYS = (
    *("id", "entry_point", "reward_threshold", "nondeterministic", "max_episode_steps"),
    *("order_enforce", "disable_env_checker", "kwargs", "additional_wrappers"),
    "vector_entry_point",
)
_PRINTABLE = "".join(map(chr, range(32, 127)))
_ANY_TEXT: Document = {"type": "Text", "min_length": 0, "max_length": 2**20, "charset": _PRINTABLE}


def _shape_of(space: Document) -> list[int]:
    if space["type"] == "MultiBinary":
        return list(np.atleast_1d(space["n"]).tolist())
    if space["type"] == "MultiDiscrete":
        return list(np.shape(space["nvec"]))
    return list(space.get("shape", ()))


def from_minari(space: Document) -> Document:
    """Our description of a space, which has one number for a bound that is the same all over."""
    ours = {key: value for key, value in space.items() if key != "subspaces"}
    children = space.get("subspaces")
    if isinstance(children, dict):
        return ours | {"spaces": {key: from_minari(child) for key, child in children.items()}}
    if children is not None:
        return ours | {"spaces": list(map(from_minari, children))}
    for bound in ("low", "high"):
        if bound in ours and len(values := np.unique(ours[bound])) == 1:
            ours[bound] = values.item()
    return ours if space["type"] == "Text" else ours | {"shape": _shape_of(space)}


def to_minari(space: Document) -> Document:
    """The inverse of `from_minari`. Minari knows no space of strings but Text."""
    if space.get("dtype") == "string":
        return _ANY_TEXT
    theirs = {key: value for key, value in space.items() if key != "spaces"}
    children = space.get("spaces")
    if isinstance(children, dict):
        return theirs | {"subspaces": {key: to_minari(child) for key, child in children.items()}}
    if children is not None:
        return theirs | {"subspaces": list(map(to_minari, children))}
    for bound in ("low", "high"):
        if bound in theirs:
            values = np.array(theirs[bound], object).astype(space["dtype"])
            theirs[bound] = np.broadcast_to(values, space["shape"]).tolist()
    return theirs


def nested_as_columns(space: Document) -> Document:
    """The space with a Dict for each slash in a key, which is how its columns are nested."""
    children = space.get("spaces")
    if children is None:
        return space
    if not isinstance(children, dict):
        return space | {"spaces": list(map(nested_as_columns, children))}
    merged: dict[str, Document] = {}
    for key, child in children.items():
        first, slash, rest = key.partition("/")
        member = {"type": "Dict", "spaces": {rest: child}} if slash else child
        if first in merged:
            member = member | {"spaces": merged[first]["spaces"] | member["spaces"]}
        merged[first] = member
    return space | {"spaces": {key: nested_as_columns(child) for key, child in merged.items()}}


def describes(space: Document, root: str, columns: list[Column]) -> bool:
    """Whether the space's parts are these columns. A writer's steps need not fit its env."""
    parts = {name_of(path): _shape_of(part) for path, part in leaves_of(space, (root,))}
    return parts == {column.name: list(column.shape) for column in columns}


def space_for(columns: list[Column], depth: int = 1) -> Document:
    """The widest space that holds these columns, for data whose env was not recorded."""
    column = columns[0]
    if len(column.path) > depth:
        keys = dict.fromkeys(c.path[depth] for c in columns)
        children = {
            k: space_for([c for c in columns if c.path[depth] == k], depth + 1) for k in keys
        }
        if isinstance(column.path[depth], int):
            return {"type": "Tuple", "spaces": [children[key] for key in sorted(keys)]}
        return {"type": "Dict", "spaces": children}
    if column.is_string:
        return _ANY_TEXT
    box = {"type": "Box", "dtype": column.dtype.name, "shape": list(column.shape)}
    if column.dtype.kind == "f":
        return box | {"low": -math.inf, "high": math.inf}
    if column.dtype.kind == "b":
        return box | {"low": 0, "high": 1}
    return box | {"low": np.iinfo(column.dtype).min, "high": np.iinfo(column.dtype).max}


def spec_text(spec: dict[str, Any] | None) -> str | None:
    """The spec as JSON, or None if it had parts that were not plain data, and so makes no env."""
    text = json.dumps({key: spec[key] for key in _SPEC_KEYS if key in spec}) if spec else None
    return None if text is None or '"<' in text else text
