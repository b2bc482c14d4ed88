"""A *rollout* is a batch of arrays of shape (T, N, ...): T steps of each of N *lanes*."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from expstore.errors import SchemaError
from expstore.schema.arrays import CELLS, Array
from expstore.schema.casting import as_value
from expstore.schema.containers import BatchLike, as_dicts
from expstore.schema.nesting import leaves, map_leaves, name_of, root_of


class Rollout:
    """A rollout as `rows`: T * N of them, step by step, which may share the caller's memory.

    Raises `SchemaError` unless every array starts with the same two axes.
    """

    def __init__(self, batch: BatchLike) -> None:
        _check_names_of_axes(batch)
        nested = as_dicts(batch, "a rollout")
        if "episode" in nested:
            raise SchemaError(
                "a rollout's lanes are its streams, so leave out its 'episode' column"
            )
        shapes = {}
        columns = []
        # This has those of the columns that are arrays, by their flat names.
        self.arrays: dict[str, Array] = {}
        for path, given in leaves(nested):
            name = name_of(path)
            shapes[name], rows = _as_rows(name, given)
            columns.append(rows)
            if isinstance(rows, np.ndarray):
                self.arrays[name] = rows
        self.steps, self.lanes = _common_shape(shapes)
        # `map_leaves` visits the leaves in the order in which `leaves` lists them.
        remaining = iter(columns)
        self.rows: dict[str, Any] = map_leaves(lambda _: next(remaining), nested)


def _check_names_of_axes(batch: object) -> None:
    """Refuse a TensorDict from TorchRL, which puts time last, and says so."""
    names = getattr(batch, "names", []) if hasattr(batch, "batch_dims") else []
    if names[1:2] == ["time"]:
        raise SchemaError(
            "the rollout's second axis is named 'time', and a rollout is (steps, lanes); "
            "call .transpose(0, 1) on it"
        )


def _as_rows(name: str, given: Any) -> tuple[tuple[int, ...], Any]:
    """The first two axes of a column, and its values with those two joined."""
    if type(given) is list and set(map(type, given)) == {list}:
        # The members may be cells, such as bytes, of which no regular array can be made.
        if len(set(map(len, given))) > 1:
            raise SchemaError(f"column {name!r} is not a regular array: its steps differ in lanes")
        return (len(given), len(given[0])), list(chain.from_iterable(given))
    is_cells = type(given) is np.ndarray and given.dtype == CELLS
    array, is_python = (given, False) if is_cells else as_value(name, given)
    if array.ndim < 2:
        raise SchemaError(
            f"column {name!r}: expected the leading axes (steps, lanes), received the shape "
            f"{array.shape}; for a single env, add an axis as in array[:, None]"
        )
    # Taking rows from an array that is not contiguous would copy all of it for each block.
    rows = np.ascontiguousarray(array).reshape(array.shape[0] * array.shape[1], *array.shape[2:])
    # Python's numbers must stay so, since they take their column's dtype and an array does not.
    return array.shape[:2], rows.tolist() if is_python else rows


def _common_shape(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    if not shapes:
        raise SchemaError("the rollout has no columns")
    if len(set(shapes.values())) == 1:
        return next(iter(shapes.values()))
    message = f"columns must have the same leading axes (steps, lanes), received {shapes}"
    without_last_obs = {
        (steps - (root_of(name) == "obs"), lanes) for name, (steps, lanes) in shapes.items()
    }
    if len(without_last_obs) == 1:
        # Only the caller knows whether the row after an episode's end is its final observation.
        message += (
            "; give obs[:-1] as 'obs' and obs[1:] as 'next_obs', and if the env resets itself, "
            "a column 'has_next' that is false where an episode ended"
        )
    raise SchemaError(message)
