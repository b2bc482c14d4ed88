"""Gymnasium's spaces and specs, as columns and as plain data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from expstore.errors import UnsupportedError
from expstore.schema.arrays import VARIABLE
from expstore.schema.casting import as_value
from expstore.schema.columns import Column
from expstore.schema.envs import keyed_env
from expstore.schema.kinds.kind import STRING
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Path, name_of, split_key
from expstore.storage.records.documents import Document

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def columns_of(space: Space[Any], path: Path) -> Iterator[Column]:
    """A column for each leaf. Raises `UnsupportedError` for a space that no columns can hold."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from columns_of(child, split_key(key, path))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from columns_of(child, (*path, position))
    elif isinstance(space, spaces.Sequence):
        yield from _varying_columns(space.feature_space, path)
    elif isinstance(space, spaces.Graph):
        yield from _varying_columns(space.node_space, (*path, "nodes"))
        if space.edge_space is not None:
            yield from _varying_columns(space.edge_space, (*path, "edges"))
        # Edges that have no features may still have links.
        yield Column((*path, "edge_links"), DTYPES["int64"], (VARIABLE, 2))
    elif _is_text(space):
        yield Column(path, STRING)
    elif isinstance(space, _ARRAY_SPACES):
        dtype = as_value(name_of(path), np.empty(0, space.dtype)).array.dtype
        yield Column(path, dtype, tuple(map(int, space.shape or ())))
    else:
        raise UnsupportedError(
            f"cannot record {name_of(path)!r}: a {type(space).__name__} space has no fixed shape; "
            "wrap the env to pad it, or pass keep_steps=False"
        )


def _varying_columns(item_space: Space[Any], path: Path) -> Iterator[Column]:
    """The columns for any number of this space's values."""
    for column in columns_of(item_space, path):
        if column.is_variable or column.is_string:
            raise UnsupportedError(
                f"cannot record {column.name!r}: the items of a Sequence or a Graph must be "
                "numbers, and these have no fixed shape; wrap the env to pad them, or pass "
                "keep_steps=False"
            )
        yield replace(column, shape=(VARIABLE, *column.shape))


def _is_text(space: Space[Any]) -> bool:
    """Whether the values are strings, as those of a Text space and MiniGrid's missions are."""
    dtype = getattr(space, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "U" and not space.shape


def spec_of(env: Any) -> EnvSpec | None:
    """The env's spec, or that of the envs inside a vector env."""
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return shared_spec(inner.get_attr("spec"))
    spec = getattr(env, "spec", None)
    # EnvPool has a `spec` of its own kind.
    return spec if isinstance(spec, EnvSpec) else None


def shared_spec(specs: Sequence[EnvSpec | None]) -> EnvSpec | None:
    """The first of these specs, if they all have the same id."""
    return specs[0] if len({spec and spec.id for spec in specs}) == 1 else None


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
    if isinstance(space, spaces.Sequence):
        return description | {"feature_space": _describe(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        edge_space = None if space.edge_space is None else _describe(space.edge_space)
        return description | {"node_space": _describe(space.node_space), "edge_space": edge_space}
    if _is_text(space):
        return description | {"dtype": "string"}
    if isinstance(space, _ARRAY_SPACES):
        description |= {"dtype": str(space.dtype), "shape": space.shape}
        for name in ("low", "high", "n", "nvec", "start"):
            if hasattr(space, name):
                values = np.asarray(getattr(space, name))
                is_bound = name in ("low", "high")
                is_uniform = is_bound and values.size and (values == values.flat[0]).all()
                description[name] = values.flat[0] if is_uniform else values
    return description
