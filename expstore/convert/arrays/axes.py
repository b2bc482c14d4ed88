"""Arrays that have an axis of episodes before that of the steps, or one of lanes after it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from expstore.convert.arrays.parts import (
    Arrays,
    Merged,
    Part,
    Rows,
    Structure,
    flags_in,
    mark_for,
    whole,
)
from expstore.convert.containers.chunks import CHUNK_BYTES
from expstore.convert.ingest.layouts.alignment import blank_rows
from expstore.convert.names import ALL_FLAGS, CORE
from expstore.convert.options import Boundaries
from expstore.schema.arrays import Array, is_numeric
from expstore.schema.nesting import root_of

_LENGTHS = ("length", "lengths", "lens", "episode_lengths", "traj_lengths", "seq_len", "seq_lens")
_STARTS_AND_FLAGS = ("episode_starts", *ALL_FLAGS)
_OF_EPISODES = "with each row of the first axis, less any padding"
_MASKS = ("mask", "masks", "valid", "valids", "filled")
# Observations change at most this much along the steps, against their change along the other axis.
_SMOOTHER = 0.5
_CORNER = 16
# A second axis of up to this size may well count agents, or the parts of a reward.
_FEW = 16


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
        return Structure(_episodes(arrays, shape), shape[0], _OF_EPISODES)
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
    if not (fits and first):
        return None
    if is_given:
        return first, second
    has_flags = any(shapes.get(name, ())[:2] == (first, second) for name in _STARTS_AND_FLAGS)
    has_more_axes = any(len(shape) > 2 for shape in stepwise + observations)
    if "reward" in shapes or has_flags:
        is_striking = has_flags or has_more_axes or second > _FEW
    else:
        # Actions and observations of one size are common, and show nothing by themselves.
        is_striking = min(map(len, actions)) > 2 or (has_more_axes and second > _FEW)
    return (first, second) if second > 1 and is_striking and not _has_ids_of_steps(arrays) else None


def _has_ids_of_steps(arrays: Arrays) -> bool:
    """Whether an episode's id spans several rows of the first axis."""
    ids = whole(arrays["episode"]) if "episode" in arrays else np.empty(0)
    return ids.ndim == 1 and bool((ids[1:] == ids[:-1]).any())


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
        # The agents of one env may see much the same, and there are few of them.
        may_be_agents = after is obs and shape[1] <= min(shape[0], _FEW)
        return None if may_be_agents else "episode-axis"
    # Without flags for each, the second axis may as well count the agents of one env.
    has_flags = not arrays.keys().isdisjoint(_STARTS_AND_FLAGS)
    return "lane-axis" if has_flags and along_lanes < _SMOOTHER * along_episodes else None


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
        if root_of(name) in CORE and is_numeric(array.dtype):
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
    return most_steps if len(flagged) else _length_before_zeros(part, filled)


def _length_before_zeros(part: Part, filled: Array) -> int:
    """Where nothing else tells, padding begins when even the observations are all zeros."""
    observed = [array for name, array in part.arrays.items() if root_of(name) == "obs"]
    if filled[-1:].all() or not observed or not all(is_numeric(a.dtype) for a in observed):
        return len(filled)
    is_seen = ~np.all([blank_rows(array[: len(filled)]) for array in observed], axis=0)
    # Without a row for a final observation, each that is there is a step's.
    has_finals = len(observed[0]) > len(filled)
    length = int(np.flatnonzero(filled if has_finals else filled | is_seen).max(initial=-1)) + 1
    return length if length and is_seen[length - 1] else len(filled)
