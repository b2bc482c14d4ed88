"""Finding the steps in a pickle's value, and laying them out as arrays by path."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from expstore.convert import names
from expstore.convert.arrays.groups import grouped
from expstore.convert.arrays.parts import ALL_FLAGS
from expstore.convert.arrays.reading import read_arrays
from expstore.convert.containers.inert import files
from expstore.convert.containers.inert.unpickler import UnreadablePickleError
from expstore.convert.containers.inert.values import Attributes, Unread, loaded
from expstore.convert.containers.lazy import LazyArray
from expstore.convert.formats.pickled import buffers, tuples
from expstore.convert.formats.pickled.columns import (
    ARRAYS,
    are_same,
    column_of,
    columns_of,
    path_of,
    shape_of,
)
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import Notes
from expstore.convert.sources.files import SourceFile
from expstore.schema.limits import MAX_COLUMNS, MAX_NESTING
from expstore.schema.nesting import root_of

Named = Iterator[tuple[str, Any]]
_CORE = ("obs", "action", "reward")


def read(file: SourceFile, destination: Destination) -> None:
    rename = destination.options.rename
    with files.opened(file) as value:
        search = _Search(rename, destination.notes)
        arrays = dict(search.arrays("", value))
        if not _has_steps(arrays, rename):
            _explain(value, arrays, search.faults)
        for fault in search.faults:
            destination.notes.skip(f"{file.location}, a list in it", fault)
        read_arrays(arrays, file, destination)
    if not isinstance(value, dict):
        destination.steps.end()


def holds_steps(file: SourceFile, rename: Mapping[str, str]) -> bool:
    try:
        with files.opened(file) as value:
            return _has_steps(dict(_Search(rename, Notes()).arrays("", value)), rename)
    except UnreadablePickleError:
        return False


def _has_steps(arrays: Mapping[str, Any], rename: Mapping[str, str]) -> bool:
    """Whether two of observations, actions and rewards have lengths that fit each other.

    Names are not enough: rewards alone may be a curve, an optimiser has a `state`, and a model
    keeps spaces or statistics under `obs` and `action`.
    """
    for group in grouped(arrays, rename)[0].values():
        given = names.mapped((name for name in group if group[name].shape), rename)
        ours = names.canonical(set(given.values()), "steps")
        rows = {ours[name]: group[theirs].shape[0] for theirs, name in given.items()}
        seen, taken, paid = ({rows[n] for n in rows if root_of(n) == root} for root in _CORE)
        if len(taken | paid) != 1 or len(seen) > 1 or not (seen or (taken and paid)):
            continue
        spare_rows = max(seen | taken | paid) - min(seen | taken | paid)
        if spare_rows <= 1 or "reward" in rows:
            return True
    return False


def _explain(value: Any, arrays: Mapping[str, Any], faults: list[str]) -> None:
    """Raise `ValueError` for a pickle with no steps, if more can be said than its arrays' names."""
    class_name = value.class_name if isinstance(value, Attributes) else ""
    if class_name.startswith("pandas."):
        raise ValueError("it is a pickle of pandas; save it with to_parquet, and import that")
    if any(path.endswith((".weight", "/weight", "/kernel")) for path in arrays):
        raise ValueError("it is a model's checkpoint, with weights and no steps")
    if faults:
        raise ValueError(faults[0])
    if isinstance(value, Unread):
        raise ValueError(
            f"its pickle is of {value}, which cannot be read; save its arrays in a dict"
        )


def _roles(keys: Iterable[Any], rename: Mapping[str, str]) -> dict[str, Any]:
    """The key that has each of our names."""
    by_text = {str(key): key for key in keys}
    given = names.mapped(by_text, rename)
    ours = names.canonical(set(given.values()), "steps")
    return {ours[name].partition("/")[0]: by_text[text] for text, name in given.items()}


class _Search:
    """Goes through wrappers of any kind, down to where observations, actions or rewards are."""

    def __init__(self, rename: Mapping[str, str], notes: Notes) -> None:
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
        roles = _roles(members, self._rename)
        core = {name: members[roles[name]] for name in _CORE if name in roles}
        rows = {name: length for name in core if (length := _rows(core[name])) is not None}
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
        if all(isinstance(item, dict) for item in items) and self._are_steps(items):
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
        """The tuples as dicts. If their order is unknown, the keys are their positions."""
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

    def _are_steps(self, items: list[dict[Any, Any]]) -> bool:
        """Whether each dict is one step, and not an episode or something else."""
        roles = _roles(items[0], self._rename)
        cells = {name: [item.get(key) for item in items] for name, key in roles.items()}
        if cells.keys().isdisjoint(_CORE) or any(map(_holds_dicts, items[0].values())):
            return False
        obs = cells.get("obs", [])
        if len(items) > 1 and are_same(
            cells.get("next_obs", [None])[0], items[1].get(roles.get("obs"))
        ):
            # This may be a step of a vector env, whose rewards look like an episode's.
            return True
        actions = {_rows(cell) for cell in cells.get("action", [])}
        obs_rows = {_rows(cell) for cell in obs}
        if "reward" in cells and any(math.prod(shape_of(c) or ()) > 1 for c in cells["reward"]):
            return False
        if "reward" in cells and shape_of(cells["reward"][0]):
            return not obs or len(obs_rows) > 1 or _rows(obs[0]) != 2 or _rank(obs[0]) < 2
        if not (obs and actions):
            return "reward" in cells or any(
                shape_of(cells[n][0]) == () for n in ALL_FLAGS if n in cells
            )
        # With no reward for each step, an episode shows by as many observations as actions.
        pairs = zip(map(_rows, obs), map(_rows, cells["action"]), strict=True)
        have_rows = all(seen and taken and seen - taken in (0, 1) for seen, taken in pairs)
        return not (have_rows and actions != {1} and (len(actions) > 1 or _rank(obs[0]) > 1))

    def _of_steps(self, path: str, steps: list[dict[Any, Any]]) -> Named:
        keys = dict.fromkeys(key for step in steps for key in step)
        if len(keys) > MAX_COLUMNS:
            raise ValueError(
                f"its steps have {len(keys):,} keys, and a store {MAX_COLUMNS:,} columns"
            )
        roles = _roles(keys, self._rename)
        _check_is_data({name: steps[0].get(roles[name]) for name in _CORE if name in roles})
        core = [steps[0].get(roles[name]) for name in _CORE if name in roles]
        is_batch_of_one = len(core) > 1 and all(_rows(cell) == 1 for cell in core)
        is_batch_of_one &= "obs" in roles and _rank(steps[0].get(roles["obs"])) > 1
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
    elif type(value) is tuple and value and len(set(map(_rows, value))) == 1 and _rows(value[0]):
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


def _first_leaf(value: Any) -> Any:
    while isinstance(value, dict) and value:
        value = next(iter(value.values()))
    return value


def _rows(value: Any) -> int | None:
    """The length of a list or an array, or of the first in a dict. None for anything else."""
    value = _first_leaf(value)
    has_rows = isinstance(value, list | tuple) or (isinstance(value, ARRAYS) and value.shape)
    return len(value) if has_rows else None


def _rank(value: Any) -> int:
    return len(shape_of(_first_leaf(value)) or ())


def _only_row(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _only_row(member) for key, member in cell.items()}
    if not (isinstance(cell, ARRAYS) and cell.shape[:1] == (1,)):
        return cell
    if isinstance(cell, np.ndarray) or len(cell.shape) == 1:
        return cell[:][0]
    return LazyArray(cell.shape[1:], cell.dtype, lambda start, stop: cell[:][0, start:stop])


def _holds_dicts(value: Any) -> bool:
    """Whether it is a list of several dicts or tuples, as an episode has of its steps."""
    return (
        type(value) is list
        and len(value) > 1
        and type(value[0]) in (dict, Attributes, tuple)
        and not shape_of(value)
    )


def _is_tuple_of_step(item: Any) -> bool:
    """A list may serve as a step's tuple too, but not one of steps, or of numbers alone."""
    if not (isinstance(item, list | tuple) and 2 <= len(item) <= tuples.LONGEST):
        return False
    return type(item) is tuple or not all(isinstance(cell, dict | list | tuple) for cell in item)


def _is_list_of_episodes(rewards: Any) -> bool:
    """Whether it holds an array for each episode. Those of one length have two axes to go by."""
    lengths = set(map(_rows, rewards)) if type(rewards) is list else set()
    return len(lengths) > 1 and None not in lengths
