"""Files that keep each episode in a group of its own, such as `data/demo_3/` or a list's item."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from expstore.convert import names
from expstore.convert.arrays.parts import Arrays
from expstore.convert.sources.files import natural_order

_EPISODE = r"(?i:demo|traj|trajectory|episode|ep)[ _-]?[0-9]+"
# d3rlpy 2 numbers each array in place of a group, and each member of a tuple again.
_NUMBERED = re.compile(r"([a-z_]*[a-z])_([0-9]+)(?:_([0-9]+))?")
# Some files have a group for each kind of array, and an array for each episode in it.
_EPISODE_INSIDE = re.compile(rf"(.+)/({_EPISODE})")


def grouped(arrays: Arrays, rename: Mapping[str, str]) -> tuple[dict[str, dict[str, Any]], Arrays]:
    """The groups that hold steps, in natural order, and the arrays that are in none of them.

    Such a group has an observation, an action or a reward directly in it. The whole file is the
    group "".
    """
    if "num_episodes" in arrays:
        arrays = {_as_in_a_group(path): array for path, array in arrays.items()}

    @cache
    def is_core(name: str) -> bool:
        return any(map(names.is_core, names.for_steps([name], rename).values()))

    if any(match and is_core(match[1]) for match in map(_EPISODE_INSIDE.fullmatch, arrays)):
        arrays = {_with_episode_first(path): array for path, array in arrays.items()}
    holders = set()
    for path, array in arrays.items():
        parts = path.split("/")
        depths = (n for n in range(len(parts)) if is_core(parts[n]) or is_core("/".join(parts[n:])))
        if array.shape and (depth := next(depths, None)) is not None:
            holders.add("/".join(parts[:depth]))

    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    outside = {}
    for path, array in arrays.items():
        parts = path.split("/")
        depths = (n for n in range(len(parts)) if "/".join(parts[:n]) in holders)
        if (depth := next(depths, None)) is None:
            outside[path] = array
        else:
            groups["/".join(parts[:depth])]["/".join(parts[depth:])] = array
    return {name: groups[name] for name in sorted(groups, key=natural_order)}, outside


def with_episodes_apart(arrays: Arrays, rename: Mapping[str, str]) -> Arrays:
    """Make a group of each row if the arrays hold objects, with a list of rewards in each."""
    ours = names.for_steps(arrays, rename)
    rewards = next((arrays[path] for path in ours if ours[path] == "reward"), None)
    if rewards is None or not rewards.dtype.hasobject or len(rewards.shape) != 1:
        return arrays
    if not all(isinstance(cell, list | np.ndarray) for cell in rewards[:]):
        return arrays
    apart = {path: array for path, array in arrays.items() if array.shape[:1] != rewards.shape}
    for path in arrays.keys() - apart.keys():
        for number, cell in enumerate(arrays[path][:]):
            apart[f"episode_{number}/{path}"] = np.asarray(cell)
    return dict(sorted(apart.items()))


def is_numbered(group: str) -> bool:
    """Whether the name is like `demo_3` or `task_3`. An item of a list has only its number."""
    return bool(re.search(r"[^0-9/][0-9]+(/|$)", group))


def is_named_as_episode(group: str) -> bool:
    """Whether the name rules out that the group holds several episodes."""
    return bool(re.search(rf"(?<![A-Za-z]){_EPISODE}(/|$)", group))


def _as_in_a_group(path: str) -> str:
    match = _NUMBERED.fullmatch(path)
    if match is None:
        return path
    name, episode, member = match.groups()
    return f"episode_{episode}/{name}" + ("" if member is None else f"/{member}")


def _with_episode_first(path: str) -> str:
    match = _EPISODE_INSIDE.fullmatch(path)
    return f"{match[2]}/{match[1]}" if match else path
