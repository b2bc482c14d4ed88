"""Naming the members of steps that are tuples, by what their values show."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise, permutations
from typing import Any

import numpy as np

from expstore.convert.containers.inert.values import loaded
from expstore.convert.formats.pickled.columns import are_same, shape_of

Steps = Sequence[Sequence[Any]]
LONGEST = 12
# The order is told from this many steps.
_SAMPLE = 2000


class UnknownOrderError(ValueError):
    """The values do not show what each member of the tuples is."""


def names_of(steps: Steps) -> list[str]:
    """Our name for each position. Raises `UnknownOrderError` with the option that gives them."""
    steps = steps[:_SAMPLE]
    positions = range(len(steps[0]))
    columns = [[step[position] for step in steps] for position in positions]
    named = _observations(columns)
    if named:
        obs, next_obs = (columns[position] for position in named)
        goes_on = np.array(list(map(are_same, next_obs, obs[1:])))
        named |= {n: "info" for n in positions if n not in named and type(columns[n][0]) is dict}
        named |= _flag({n: columns[n] for n in positions if n not in named}, goes_on)
        named |= _action_and_reward({n: columns[n] for n in positions if n not in named})
    if len(set(named.values())) == len(positions):
        return [named[position] for position in positions]

    flags = ("terminated", "truncated") if len(positions) > 5 else ("done",)
    usual = ("obs", "action", "reward", "next_obs", *flags)
    unused = (name for name in usual if name not in named.values())
    guess = [named.get(n) or next(unused, f"extra{n}") for n in positions]
    members = ", ".join(_described(column[0]) for column in columns)
    raise UnknownOrderError(
        f"its steps are tuples of ({members}), whose values do not show which is which; name "
        f"each position, as in {' '.join(f'--map {n}={name}' for n, name in enumerate(guess))}"
    )


def _described(cell: Any) -> str:
    return f"{cell.dtype}{list(cell.shape)}" if hasattr(cell, "dtype") else type(cell).__name__


def _observations(columns: list[list[Any]]) -> dict[int, str]:
    """The one pair of which the second is mostly the first of the following step, and changes."""
    pairs = []
    changes = [not all(are_same(*cells) for cells in pairwise(column)) for column in columns]
    for first, second in permutations(range(len(columns)), 2):
        obs = columns[first]
        next_obs = columns[second]
        if not (changes[first] and changes[second]) or _is_bool(obs[0]) or _is_bool(next_obs[0]):
            continue
        # Steps that change nothing would fit any two columns that are mostly zero.
        moves = [n for n in range(len(obs) - 1) if not are_same(obs[n], obs[n + 1])]
        matches = sum(are_same(next_obs[n], obs[n + 1]) for n in moves)
        pairs.append((matches / len(moves), first, second))
    pairs.sort(reverse=True)
    if not pairs or pairs[0][0] < 0.5 or (pairs[1:] and pairs[1][0] == pairs[0][0]):
        return {}
    _, first, second = pairs[0]
    return {first: "obs", second: "next_obs"}


def _flag(columns: dict[int, list[Any]], goes_on: Any) -> dict[int, str]:
    """The one column of truth values, if it is true where the observations start afresh."""
    numbers = {n: values for n, cells in columns.items() if (values := _numbers(cells)) is not None}
    candidates = [n for n in numbers if numbers[n].dtype == bool]
    if not candidates and len(columns) == 3:
        zeros_and_ones = (n for n in numbers if np.isin(numbers[n], (0, 1)).all())
        candidates = [n for n in zeros_and_ones if numbers[n].any()]
    fitting = []
    for position in candidates:
        is_set = numbers[position][:-1] != 0
        # In a small world, an episode may happen to start where the last one ended.
        if 2 * np.count_nonzero(is_set & goes_on) <= np.count_nonzero(is_set):
            fitting.append(position)
    return {fitting[0]: "done"} if len(fitting) == 1 else {}


def _action_and_reward(columns: dict[int, list[Any]]) -> dict[int, str]:
    if len(columns) != 2:
        return {}
    (low, action), (high, reward) = sorted((_like_reward(c), n) for n, c in columns.items())
    is_clear = 0 <= low < high
    return {action: "action", reward: "reward"} if is_clear else {}


def _like_reward(cells: list[Any]) -> int:
    """A rank: 0 cannot be a reward, and 3 is most like one. Truth values are neither, and -1."""
    values = _numbers(cells)
    if values is None:
        return 0
    if values.dtype == bool:
        return -1
    if values.dtype.kind in "iu" and values.min() >= 0:
        return 1
    if values.dtype.kind in "iu":
        return 2
    return 2 if shape_of(cells[0]) else 3


def _numbers(cells: list[Any]) -> Any:
    """The cells as a flat array, if each is one number."""
    shapes = set(map(shape_of, cells))
    if None in shapes or any(math.prod(shape or ()) != 1 for shape in shapes):
        return None
    values = np.concatenate([np.ravel(loaded(cell)) for cell in cells])
    return values if values.dtype.kind in "biuf" else None


def _is_bool(cell: Any) -> bool:
    return type(cell) is bool or (
        getattr(cell, "dtype", None) == np.bool_ and cell.shape[:1] <= (1,)
    )
