"""Finding the steps in a pickle's value, and laying them out as arrays by path."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from expstore.convert.containers.inert.values import Attributes, Unread, loaded
from expstore.convert.containers.lazy import LazyArray
from expstore.convert.formats.pickled import buffers, tuples
from expstore.convert.formats.pickled.columns import (
    ARRAYS,
    column_of,
    columns_of,
    path_of,
    rank_of,
    rows_in,
    shape_of,
)
from expstore.convert.formats.pickled.dicts import are_steps, roles_of
from expstore.convert.names import ALL_FLAGS, CORE
from expstore.convert.options import Notes
from expstore.schema.limits import MAX_COLUMNS, MAX_NESTING

Named = Iterator[tuple[str, Any]]


class Search:
    """Goes through wrappers of any kind, down to where observations, actions or rewards are."""

    def __init__(self, rename: Mapping[str, str], notes: Notes, *, has_lanes: bool = False) -> None:
        self._has_lanes = has_lanes
        self._rename = rename
        self._notes = notes
        self._has_positions = any(name.isdecimal() for pair in rename.items() for name in pair)
        # These say why lists that may be steps could not be read as such.
        self.faults: list[str] = []

    def arrays(self, path: str, value: Any) -> Named:
        if path.count("/") > MAX_NESTING:
            yield path, np.array(None)
        elif buffers.is_sb3(value):
            yield from _flat(path, buffers.sb3_steps(value, self._notes))
        elif buffers.is_tianshou(value):
            for number, steps in enumerate(buffers.tianshou_steps(value, self._notes)):
                yield from _flat(_item_path(path, number), steps)
        elif isinstance(value, dict):
            yield from self._of_dict(path, value)
        elif isinstance(value, list | tuple) and value:
            yield from self._of_list(path, list(value))
        else:
            yield from _flat(path or "value", value)

    def _of_dict(self, path: str, members: dict[Any, Any]) -> Named:
        roles = roles_of(members, self._rename)
        core = {name: members[roles[name]] for name in CORE if name in roles}
        rows = {name: length for name in core if (length := rows_in(core[name])) is not None}
        if not rows:
            for key, member in members.items():
                yield from self.arrays(path_of(path, key), member)
            return
        _check_is_data(core)
        if _is_list_of_episodes(core.get("reward")):
            count = rows["reward"]
            lists = {k: v for k, v in members.items() if type(v) is list and len(v) == count}
            yield from _flat(path, {k: v for k, v in members.items() if k not in lists})
            for number in range(count):
                yield from _flat(_item_path(path, number), {k: v[number] for k, v in lists.items()})
            return
        steps = dict(members)
        if isinstance(members, Attributes):
            steps = dict(buffers.filled_rows(members, max(rows.values()), self._notes))
            if members.class_name.startswith("imitation.") and "terminal" in steps:
                # It says this of any episode that was over, even by a time limit.
                steps["done"] = steps.pop("terminal")
        if "episode_index_backwards" in steps:
            # This is how softlearning marks an episode's end.
            steps["done"] = np.asarray(loaded(steps.pop("episode_index_backwards"))) == 0
        yield from _flat(path, steps)

    def _of_list(self, path: str, items: list[Any]) -> Named:
        # A list that serves as a ring may have room that was never filled.
        while len(items) > 1 and items[-1] is None:
            items.pop()
        if all(map(_is_tuple_of_step, items)) and len(set(map(len, items))) == 1:
            items = self._named(items)
        elif all(type(item) is list for item in items):
            items = self._named_in_episodes(items)
        if all(isinstance(item, dict) for item in items) and are_steps(
            items, self._rename, has_lanes=self._has_lanes
        ):
            yield from self._of_steps(path, items)
        elif all(isinstance(item, dict | list | tuple) for item in items) and not shape_of(items):
            for number, item in enumerate(items):
                yield from self.arrays(_item_path(path, number), item)
        elif path or not self._has_positions:
            self._note_odd_item(items)
            yield path or "value", column_of(items)
        else:
            yield from self._of_dict(path, dict(enumerate(items)))

    def _note_odd_item(self, items: list[Any]) -> None:
        kinds = [type(item).__name__ for item in items]
        usual = max(set(kinds), key=kinds.count)
        if usual in ("dict", "Attributes", "tuple") and len(set(kinds)) > 1:
            odd = next(number for number, kind in enumerate(kinds) if kind != usual)
            self.faults.append(f"item {odd:,} of its list is unlike the others: a {kinds[odd]}")

    def _named_in_episodes(self, episodes: list[list[Any]]) -> list[Any]:
        """All episodes' tuples have one order, which a short episode alone would not show."""
        steps = [step for episode in episodes for step in episode]
        if not (all(map(_is_tuple_of_step, steps)) and len(set(map(len, steps))) == 1):
            return episodes
        named = iter(self._named(steps))
        return [[next(named) for _ in episode] for episode in episodes]

    def _named(self, steps: list[Any]) -> list[Any]:
        """The tuples as dicts. The keys are their positions if the user has named those."""
        keys: Iterable[Any] = range(len(steps[0]))
        if not self._has_positions:
            try:
                keys = tuples.names_of(steps)
                self._notes.add(
                    f"by their values, the tuples are ({', '.join(keys)}); if not, name each "
                    "position, as in --map 0=obs"
                )
            except tuples.UnknownOrderError as error:
                self.faults.append(str(error))
                return [None] * len(steps)
        return [dict(zip(keys, step, strict=True)) for step in steps]

    def _of_steps(self, path: str, steps: list[dict[Any, Any]]) -> Named:
        keys = dict.fromkeys(key for step in steps for key in step)
        if len(keys) > MAX_COLUMNS:
            raise ValueError(
                f"its steps have {len(keys):,} keys, and a store {MAX_COLUMNS:,} columns"
            )
        roles = roles_of(keys, self._rename)
        _check_is_data({name: steps[0].get(roles[name]) for name in CORE if name in roles})
        core = [steps[0].get(roles[name]) for name in CORE if name in roles]
        is_batch_of_one = len(core) > 1 and all(rows_in(cell) == 1 for cell in core)
        is_batch_of_one &= "obs" in roles and rank_of(steps[0].get(roles["obs"])) > 1
        columns = {key: [step.get(key) for step in steps] for key in keys}
        if "obs" in roles and "next_obs" in roles:
            following = columns[roles["next_obs"]]
            is_missing = np.array([cell is None for cell in following])
            if is_missing.any():
                pairs = zip(columns[roles["obs"]], following, strict=True)
                columns[roles["next_obs"]] = [obs if cell is None else cell for obs, cell in pairs]
                yield path_of(path, "has_next"), ~is_missing
            if is_missing.any() and roles.keys().isdisjoint(ALL_FLAGS):
                self._notes.add("steps whose next observation is None were taken as terminated")
                yield path_of(path, "terminated"), is_missing
        for key, cells in columns.items():
            cells = list(map(_only_row, cells)) if is_batch_of_one else cells
            yield from columns_of(path_of(path, key), cells)


def _flat(path: str, value: Any) -> Named:
    """The arrays of a dict of columns. What is no column is a scalar."""
    if isinstance(value, Attributes) and value.class_name.endswith(".DictObs"):
        yield from _flat(path, value["_d"])
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from _flat(path_of(path, key), member)
    elif isinstance(value, ARRAYS):
        yield path, value
    elif (
        type(value) is tuple and value and len(set(map(rows_in, value))) == 1 and rows_in(value[0])
    ):
        # These are the columns of a Tuple space.
        yield path, column_of(list(zip(*loaded(value), strict=True)))
    elif isinstance(value, list | tuple):
        yield from columns_of(path, list(value))
    elif value is not None:
        yield path, np.array(None if isinstance(value, Unread) else loaded(value), object)


def _item_path(path: str, number: int) -> str:
    """A bare number could be taken for a position that `--map` names."""
    return path_of(path, f"[{number}]")


def _check_is_data(core: Mapping[str, Any]) -> None:
    for name, value in core.items():
        first = value[0] if type(value) is list and value else value
        if isinstance(first, Unread):
            raise ValueError(f"its {name!r} is {first}, which holds no data that can be read")


def _only_row(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _only_row(member) for key, member in cell.items()}
    if not (isinstance(cell, ARRAYS) and cell.shape[:1] == (1,)):
        return cell
    if isinstance(cell, np.ndarray) or len(cell.shape) == 1:
        return cell[:][0]
    return LazyArray(cell.shape[1:], cell.dtype, lambda start, stop: cell[:][0, start:stop])


def _is_tuple_of_step(item: Any) -> bool:
    """A list may serve as a step's tuple too, but not one of steps, or of numbers alone."""
    if not (isinstance(item, list | tuple) and 2 <= len(item) <= tuples.LONGEST):
        return False
    return type(item) is tuple or not all(isinstance(cell, dict | list | tuple) for cell in item)


def _is_list_of_episodes(rewards: Any) -> bool:
    """Whether it holds an array for each episode. Those of one length have two axes to go by."""
    lengths = set(map(rows_in, rewards)) if type(rewards) is list else set()
    return len(lengths) > 1 and None not in lengths
