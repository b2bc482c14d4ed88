"""Gymnasium's spaces and specs, as columns and as plain data."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec

from expstore.errors import SchemaError, UnsupportedError
from expstore.schema.casting import as_value
from expstore.schema.columns import Column
from expstore.schema.envs import keyed_env
from expstore.schema.kinds.kind import STRING
from expstore.schema.nesting import Path, name_of, split_key
from expstore.storage.records.documents import Document

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def columns_of(space: Space[Any], path: Path) -> Iterator[Column]:
    """A column for each leaf. Raises `UnsupportedError` for a space with no fixed shape."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from columns_of(child, split_key(key, path))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from columns_of(child, (*path, position))
    elif isinstance(space, spaces.Text):
        yield Column(path, STRING)
    elif isinstance(space, _ARRAY_SPACES):
        dtype = as_value(name_of(path), np.empty(0, space.dtype)).array.dtype
        yield Column(path, dtype, tuple(map(int, space.shape or ())))
    else:
        raise UnsupportedError(
            f"cannot record {name_of(path)!r}: a {type(space).__name__} space has no fixed shape; "
            "wrap the env to pad it, or pass keep_steps=False"
        )


def parts_of(space: Space[Any], value: Any, name: str) -> list[Any]:
    """The leaves of one of the space's values, in the order of `columns_of`."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [value]
    children = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
    try:
        members = {key: value[key] for key in children} if len(value) == len(children) else None
    except (LookupError, TypeError):
        members = None
    if members is None:
        received = list(value) if isinstance(value, Mapping) else type(value).__name__
        raise SchemaError(
            f"column {name!r}: expected the parts {list(children)}, received {received}"
        )
    return [
        part
        for key, child in children.items()
        for part in parts_of(child, members[key], f"{name}/{key}")
    ]


def describe_env(
    spec: EnvSpec | None, observation_space: Space[Any], action_space: Space[Any]
) -> tuple[str, Document]:
    """The key and the description under which a store knows this env."""
    return keyed_env(spec and vars(spec), _describe(observation_space), _describe(action_space))


def _describe(space: Space[Any]) -> Document:
    description: Document = {"type": type(space).__name__}
    if isinstance(space, spaces.Dict):
        return description | {"spaces": {key: _describe(s) for key, s in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return description | {"spaces": list(map(_describe, space.spaces))}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return description | lengths | {"charset": space.characters}
    if isinstance(space, _ARRAY_SPACES):
        description |= {"dtype": str(space.dtype), "shape": space.shape}
        for name in ("low", "high", "n", "nvec", "start"):
            if hasattr(space, name):
                values = np.asarray(getattr(space, name))
                is_bound = name in ("low", "high")
                is_uniform = is_bound and values.size and (values == values.flat[0]).all()
                description[name] = values.flat[0] if is_uniform else values
    return description
