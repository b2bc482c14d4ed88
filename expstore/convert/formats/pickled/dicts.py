"""Telling whether the dicts of a list are steps or episodes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from expstore.convert import names
from expstore.convert.containers.chunks import CHUNK_BYTES
from expstore.convert.containers.inert.values import Attributes
from expstore.convert.formats.pickled.columns import (
    are_same,
    column_of,
    rank_of,
    rows_in,
    shape_of,
)
from expstore.convert.names import ALL_FLAGS, CORE
from expstore.schema.arrays import is_numeric
from expstore.schema.nesting import root_of

# This many dicts are compared.
_SAMPLE = 50


def roles_of(keys: Iterable[Any], rename: Mapping[str, str]) -> dict[str, Any]:
    """The key that has each of our names."""
    by_text = {str(key): key for key in keys}
    return {root_of(name): by_text[text] for text, name in names.for_steps(by_text, rename).items()}


def are_steps(items: list[dict[Any, Any]], rename: Mapping[str, str], *, has_lanes: bool) -> bool:
    """Whether each dict is one step. `has_lanes` says that a step is one of a vector env."""
    roles = roles_of(items[0], rename)
    cells = {name: [item.get(key) for item in items] for name, key in roles.items()}
    if cells.keys().isdisjoint(CORE) or any(map(_holds_dicts, items[0].values())):
        return False
    if has_lanes or _lead_into_each_other(cells):
        return True
    rewards = [shape_of(cell) or () for cell in cells.get("reward", [])]
    if any(math.prod(shape) > 1 for shape in rewards):
        return _look_like_lanes(cells)
    if not cells.keys() >= {"obs", "action"}:
        has_one_flag = any(shape_of(cells[name][0]) == () for name in ALL_FLAGS if name in cells)
        return bool(rewards) or has_one_flag

    # What remains is an episode only if it has as many observations as actions, or one more.
    lengths = set(zip(map(rows_in, cells["obs"]), map(rows_in, cells["action"]), strict=True))
    if not all(seen and taken and seen - taken in (0, 1) for seen, taken in lengths):
        return True
    if len(lengths) > 1:
        return False
    return bool(rewards) or lengths == {(1, 1)} or rank_of(cells["obs"][0]) == 1


def _lead_into_each_other(cells: Mapping[str, list[Any]]) -> bool:
    obs = cells.get("obs", [])
    if len(obs) < 2 or "next_obs" not in cells:
        return False
    return are_same(cells["next_obs"][0], obs[1]) and not are_same(obs[0], obs[1])


def _look_like_lanes(cells: Mapping[str, list[Any]]) -> bool:
    """Whether flags lie inside the arrays, and a row is most like the same row of the next dict."""
    flags = [column_of(cells[name]) for name in ALL_FLAGS if name in cells]
    if not any(len(flag.shape) > 1 and flag[:][:, :-1].any() for flag in flags):
        return False
    obs = column_of(cells.get("obs", [])[:_SAMPLE])
    if len(obs.shape) < 2 or min(obs.shape[:2]) < 2 or not is_numeric(obs.dtype):
        return False
    rows = max(2, CHUNK_BYTES * len(obs) // max(obs.nbytes, 1))
    values = np.nan_to_num(obs[:rows][:, :_SAMPLE].astype(np.float32))
    between, within = (np.abs(np.diff(values, axis=axis)).mean() for axis in (0, 1))
    return bool(2 * between < within)


def _holds_dicts(value: Any) -> bool:
    """Whether it is a list of several dicts or tuples, as an episode has of its steps."""
    return (
        type(value) is list
        and len(value) > 1
        and type(value[0]) in (dict, Attributes, tuple)
        and not shape_of(value)
    )
