"""Arrays that have an axis of episodes before that of the steps, or one of lanes after it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from expstore.convert.arrays.parts import (
    ALL_FLAGS,
    Arrays,
    Merged,
    Part,
    Rows,
    Structure,
    flags_in,
    mark_for,
)
from expstore.convert.containers.chunks import CHUNK_BYTES
from expstore.convert.ingest.alignment import blank_rows
from expstore.convert.options import Boundaries
from expstore.schema.arrays import Array, is_numeric
from expstore.schema.nesting import root_of

_LENGTHS = ("length", "lengths", "lens", "episode_lengths", "traj_lengths", "seq_len", "seq_lens")
_MASKS = ("mask", "masks", "valid", "valids", "filled")
# Observations change at most this much along the steps, against their change along the other axis.
_SMOOTHER = 0.5
_CORNER = 16


def by_axes(arrays: Arrays, boundaries: Boundaries | None) -> Structure | None:
    """The episodes or the lanes, or None if the first axis alone counts the steps."""
    is_given = boundaries in ("episode-axis", "lane-axis")
    shape = _two_axes(arrays, is_given)
    if shape is None and is_given:
        raise ValueError(f"--boundaries {boundaries} needs arrays that share their first two axes")
    if shape is None or (boundaries and not is_given):
        return None
    chosen = boundaries or _axis_shown(arrays, shape)
    if chosen == "lane-axis":
        return Structure([_lanes(arrays, shape)], sign="within each lane of the second axis")
    if chosen == "episode-axis":
        return Structure(_episodes(arrays, shape), shape[0], "with each row of the first axis")
    raise ValueError(
        f"its arrays start with the axes {shape}: pass --boundaries episode-axis if those are "
        "(episode, step), --boundaries lane-axis if they are (step, env), or --boundaries flags "
        "if only the first counts steps"
    )


def _two_axes(arrays: Arrays, is_given: bool) -> tuple[int, int] | None:
    """The two leading axes, if even what is one number a step has both."""
    shapes = {name: array.shape for name, array in arrays.items()}
    scalars = [shapes[name] for name in ("reward", *ALL_FLAGS) if name in shapes]
    actions = [shape for name, shape in shapes.items() if root_of(name) == "action"]
    observations = [shape for name, shape in shapes.items() if root_of(name) == "obs"]
    stepwise = scalars + actions
    if not stepwise or any(len(shape) < 2 for shape in stepwise + observations):
        return None
    first, second = stepwise[0][:2]
    fits = all(shape[:2] == (first, second) for shape in stepwise) and all(
        shape[:2] in ((first, second), (first + 1, second), (first, second + 1))
        for shape in observations
    )
    # Actions and observations of one size are common, and show nothing by themselves.
    is_striking = second > 1 and (scalars or min(map(len, actions)) > 2)
    return (first, second) if fits and first and (is_given or is_striking) else None


def _axis_shown(arrays: Arrays, shape: tuple[int, int]) -> Boundaries | None:
    name = next((name for name in arrays if root_of(name) == "obs"), None)
    if shape[0] == 1 or (name and arrays[name].shape[1] > shape[1]):
        return "episode-axis"
    if name and arrays[name].shape[0] > shape[0]:
        return "lane-axis"
    if any(length in arrays and arrays[length].shape == shape[:1] for length in _LENGTHS):
        return "episode-axis"

    flag_names = [flag for flag in ALL_FLAGS if flag in arrays]
    flags = flags_in({flag: Merged(arrays[flag]) for flag in flag_names}, shape[0] * shape[1])
    flags = flags.reshape(shape)
    if flags[:, -1].all() and not flags[:, 0].any():
        return "episode-axis"
    if flags[-1].all() and not flags[0].any():
        return "lane-axis"
    if not name or not is_numeric(arrays[name].dtype):
        return None
    obs = _corner(arrays[name])
    next_name = f"next_{name}"
    after = _corner(arrays[next_name]) if next_name in arrays else obs
    along_lanes = np.abs(after[:-1] - obs[1:]).mean()
    along_episodes = np.abs(after[:, :-1] - obs[:, 1:]).mean()
    if along_episodes < _SMOOTHER * along_lanes:
        return "episode-axis"
    # Without flags for each, the second axis may as well count the agents of one env.
    return "lane-axis" if flag_names and along_lanes < _SMOOTHER * along_episodes else None


def _corner(array: Any) -> Array:
    row_bytes = np.prod(array.shape[1:]) * array.dtype.itemsize
    rows = int(np.clip(CHUNK_BYTES // max(row_bytes, 1), 2, _CORNER))
    return np.nan_to_num(np.asarray(array[:rows])[:, :_CORNER].astype(np.float64))


def _lanes(arrays: Arrays, shape: tuple[int, int]) -> Part:
    steps, lanes = shape
    part = Part({})
    for name, array in arrays.items():
        if array.shape[:2] in (shape, (steps + 1, lanes)):
            part.arrays[name] = Merged(Rows(array, 0, steps))
        else:
            part.scalars[name] = array
        if root_of(name) == "obs" and array.shape[0] > steps and f"next_{name}" not in arrays:
            part.arrays[f"next_{name}"] = Merged(Rows(array, 1, steps + 1))
    part.arrays["agent"] = Merged(np.broadcast_to(np.arange(lanes), shape))
    return part


def _episodes(arrays: Arrays, shape: tuple[int, int]) -> Iterator[Part]:
    count, most_steps = shape
    for number in range(count):
        part = Part({})
        for name, array in arrays.items():
            value = array[number : number + 1][0] if array.shape[0] == count else array
            is_steps = array.shape[:2] in (shape, (count, most_steps + 1))
            (part.arrays if is_steps else part.scalars)[name] = value
        length = _length(part, most_steps)
        for name, array in part.arrays.items():
            part.arrays[name] = array[: length + len(array) - most_steps]
        part.mark = mark_for(part.arrays, length)
        yield part


def _length(part: Part, most_steps: int) -> int:
    """How many of the part's rows are steps. The rest only pad it to the longest."""
    for name in _LENGTHS:
        if name in part.scalars and not part.scalars[name].shape:
            length = part.scalars.pop(name)
            if not 0 <= length <= most_steps or length % 1:
                raise ValueError(f"{name!r} has {length}, and the arrays have {most_steps} steps")
            return int(length)
    filled = np.zeros(most_steps, bool)
    for name, array in part.arrays.items():
        if root_of(name) in ("obs", "action", "reward") and is_numeric(array.dtype):
            # The observation after a step counts for that step, as it may be the final one.
            rows = array[1:] if root_of(name) == "obs" else array
            filled[: len(rows)] |= ~blank_rows(rows)
    for name in _MASKS:
        mask = np.ravel(part.arrays.get(name, []))
        length = int(np.count_nonzero(mask))
        # Elsewhere a mask is zero at an episode's last step, which has values all the same.
        if len(mask) == most_steps and mask[:length].all() and not filled[length + 1 :].any():
            return length + bool(filled[length:].any() and name != "filled")
    flagged = np.flatnonzero(flags_in(part.arrays, most_steps))
    if len(flagged) and not filled[flagged[0] + 1 :].any():
        return int(flagged[0]) + 1
    return most_steps
