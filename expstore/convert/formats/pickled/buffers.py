"""Replay buffers: objects whose arrays are filled up to a cursor, and then from the start again."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from expstore.convert.arrays.parts import Merged
from expstore.convert.containers.inert.values import Attributes, loaded
from expstore.convert.containers.lazy import LazyArray
from expstore.convert.formats.pickled.columns import ARRAYS
from expstore.convert.options import Notes
from expstore.schema.arrays import Array

_BUFFER_CLASS = re.compile(r"(buffer|memory|replay|pool|storage)[^.]*$", re.IGNORECASE)
_CURSORS = ("pos", "ptr", "idx", "index", "position", "cursor", "pointer", "top", "mem_cntr")
_SIZES = ("size", "current_size", "cur_size", "crt_size", "count", "num_entries")
_OF_SB3 = frozenset({"pos", "full", "n_envs", "observations", "actions", "rewards"})
_WRAPPED = "the buffer had overwritten its oldest steps, so its first episodes may lack their start"


def is_sb3(value: Any) -> bool:
    return isinstance(value, Attributes) and value.keys() >= _OF_SB3


def is_tianshou(value: Any) -> bool:
    return isinstance(value, Attributes) and value.keys() >= {"_meta", "maxsize", "last_index"}


def sb3_steps(buffer: Attributes, notes: Notes) -> dict[str, Any]:
    """The steps of Stable-Baselines3's arrays of (row, env), oldest first."""
    if "dones" not in buffer:
        raise ValueError(
            "it is Stable-Baselines3's RolloutBuffer, which training reorders, and which has no "
            "flags; record the env with expstore.record instead"
        )
    capacity, lanes = buffer["dones"].shape
    cursor = int(buffer["pos"])
    # To save memory it may keep each next observation in the following row, over the oldest step.
    shares_rows = buffer.get("next_observations") is None
    first = cursor + shares_rows if buffer["full"] else 0
    count = capacity - shares_rows if buffer["full"] else cursor
    notes.add(_WRAPPED, buffer["full"] and first)

    def steps(array: Any, space: Any = None, shift: int = 0) -> Any:
        if isinstance(array, dict):
            spaces = space.get("spaces", {}) if isinstance(space, dict) else {}
            return {key: steps(array[key], spaces.get(key), shift) for key in array}
        is_discrete = isinstance(space, Attributes) and space.class_name.endswith(".Discrete")
        rows = _from_ring(array, 0, capacity, first + shift, count)
        return _interleaved(rows, () if is_discrete else array.shape[2:])

    done = steps(buffer["dones"])[:] != 0
    obs_space = buffer.get("observation_space")
    following = buffer["observations" if shares_rows else "next_observations"]
    columns = {
        "obs": steps(buffer["observations"], obs_space),
        "next_obs": steps(following, obs_space, shift=shares_rows),
        "action": steps(buffer["actions"], buffer.get("action_space")),
        "reward": steps(buffer["rewards"]),
    }
    if buffer.get("handle_timeout_termination"):
        timeouts = steps(buffer["timeouts"])[:] != 0
        columns |= {"terminated": done & ~timeouts, "truncated": done & timeouts}
    else:
        columns["done"] = done
    if shares_rows:
        is_lost = done & (np.arange(len(done)) < len(done) - lanes)
        columns["has_next"] = ~is_lost
        note = (
            "# episode(s) [has|have] no final observation, as optimize_memory_usage overwrites it"
        )
        notes.add(note, np.count_nonzero(is_lost))
    if lanes > 1:
        columns["agent"] = np.arange(len(done)) % lanes
    if _is_rescaled(buffer.get("action_space")):
        notes.add("Stable-Baselines3 keeps actions scaled to [-1, 1], and they are stored so")
    return columns


def _is_rescaled(space: Any) -> bool:
    if not (isinstance(space, dict) and space.keys() >= {"low", "high"}):
        return False
    return bool(np.any(loaded(space["low"]) != -1) or np.any(loaded(space["high"]) != 1))


def tianshou_steps(buffer: Attributes, notes: Notes) -> Iterator[dict[str, Any]]:
    """The steps of each env. In a vector buffer each has its own stretch of the arrays."""
    start = 0
    for ring in buffer.get("buffers", [buffer]):
        capacity = int(ring["maxsize"])
        count = int(ring["_size"])
        cursor = int(ring["_insertion_idx" if "_insertion_idx" in ring else "_index"])
        first = cursor if count == capacity else 0
        notes.add(_WRAPPED, first)
        if count:
            yield _from_ring(buffer["_meta"], start, capacity, first, count)
        start += capacity


def filled_rows(buffer: Attributes, capacity: int, notes: Notes) -> Mapping[Any, Any]:
    """The attributes of somebody's own buffer, with only the rows that were written, in order."""
    if not _BUFFER_CLASS.search(buffer.class_name):
        return buffer
    numbers = {
        str(name).strip("_"): int(value)
        for name, value in buffer.items()
        if isinstance(value, int | np.integer | np.bool_)
    }
    name = next((name for name in (*_CURSORS, *_SIZES) if name in numbers), None)
    rings = {
        k: v for k, v in buffer.items() if isinstance(v, (*ARRAYS, dict)) and _has(v, capacity)
    }
    if not rings or not capacity:
        return buffer
    # Some count `size` up as they fill, and some call their capacity that.
    is_unwritten = not any(_is_written(array, capacity - 1) for array in rings.values())
    if name is None or (is_unwritten and numbers[name] >= capacity):
        if is_unwritten:
            raise ValueError(
                f"the last rows of its {buffer.class_name} are blank, and no attribute says how "
                "many were written; save its arrays cut to that length"
            )
        return buffer
    cursor = numbers[name]
    is_short = any(numbers.get(size, capacity) < capacity for size in _SIZES)
    is_full = cursor >= capacity or numbers.get("full", not (is_short or is_unwritten))
    first, count = (cursor % capacity, capacity) if is_full else (0, cursor)
    notes.add(f"by its {name!r}, the buffer has {count:,} steps in {capacity:,} rows")
    notes.add(_WRAPPED, first)
    return {**buffer, **_from_ring(rings, 0, capacity, first, count)}


def _has(value: Any, rows: int) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(_has(member, rows) for member in value.values())
    return isinstance(value, ARRAYS) and value.shape[:1] == (rows,)


def _is_written(value: Any, row: int) -> bool:
    if isinstance(value, dict):
        return any(_is_written(member, row) for member in value.values())
    return bool(np.any(value[row : row + 1]))


def _from_ring(value: Any, start: int, capacity: int, first: int, count: int) -> Any:
    """`count` rows from the ring's `first`, where the ring is `capacity` rows from `start`."""
    if isinstance(value, dict):
        return {key: _from_ring(value[key], start, capacity, first, count) for key in value}
    if not (
        0 <= count <= capacity
        and 0 <= first <= capacity + 1
        and 0 <= start <= len(value) - capacity
    ):
        raise ValueError("its buffer's cursor does not fit its arrays")

    def slices(begin: int, end: int) -> tuple[slice, slice]:
        at = (first + begin) % max(capacity, 1)
        before_wrap = min(end - begin, capacity - at)
        after_wrap = end - begin - before_wrap
        return slice(start + at, start + at + before_wrap), slice(start, start + after_wrap)

    if isinstance(value, list):
        return [cell for rows in slices(0, count) for cell in value[rows]]

    def read(begin: int, end: int) -> Array:
        return np.concatenate([value[rows] for rows in slices(begin, end)])

    return LazyArray((count, *value.shape[1:]), value.dtype, read)


def _interleaved(array: LazyArray, row_shape: tuple[int, ...]) -> LazyArray:
    merged = Merged(array)

    def read(start: int, stop: int) -> Array:
        return np.reshape(merged[start:stop], (stop - start, *row_shape))

    return LazyArray((merged.shape[0], *row_shape), array.dtype, read)
