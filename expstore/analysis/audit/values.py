"""The checks of single values: `not_finite`, `done`, `out_of_space` and `constant`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from expstore.analysis.audit.findings import Findings
from expstore.schema.agents import ACTIVE, AGENT_FLAGS, agents_among
from expstore.schema.arrays import CELLS, Array, is_numeric, is_same_cell
from expstore.schema.block import Block
from expstore.schema.columns import FLAGS
from expstore.schema.envs import leaves_of
from expstore.schema.flags import named_like_flags
from expstore.schema.nesting import name_of, root_of
from expstore.storage.records.documents import Document

_SPACES = {"obs": "observation_space", "next_obs": "observation_space", "action": "action_space"}


def check_finite(block: Block, findings: Findings) -> None:
    for name, values in block.values.items():
        is_variable = values.dtype == CELLS and isinstance(values[0], np.ndarray)
        if (values[0] if is_variable else values).dtype.kind == "f":
            for is_bad, what in ((np.isnan, "NaN"), (np.isinf, "infinite")):
                test = partial(_in_cells, is_bad) if is_variable else is_bad
                rows = _bad_rows(block, name, test)
                findings.add_rows("not_finite", block, rows, name, f"a value is {what}")


def _in_cells(is_bad: Callable[[Array], Array], cells: Array) -> Array:
    """Whether each variable-length cell has a bad element."""
    marks = np.zeros(len(cells), bool)
    if len(cells):
        bad_entries = np.flatnonzero(any_in_row(is_bad(np.concatenate(cells))))
        marks[np.searchsorted(np.cumsum(list(map(len, cells))), bad_entries, "right")] = True
    return marks


def check_flags(block: Block, findings: Findings) -> None:
    """Find steps at which a column such as `done` is true, and the episode runs on."""
    for name in named_like_flags(block.values):
        values = block[name]
        is_one_number = is_numeric(values.dtype) and values.size == len(values)
        # A column with other values than 0 and 1, such as a timeout in seconds, is no flag.
        if is_one_number and np.isin(values, (0, 1)).all():
            rows = np.flatnonzero(block.mask(name))[values.ravel() != 0]
            message = "it is true in a step that is neither terminated nor truncated"
            findings.add_rows("done", block, rows[~block.done[rows]], name, message)


def check_spaces(block: Block, env: Document, findings: Findings) -> None:
    """Find observations and actions outside the spaces of the env that recorded the block."""
    for root, key in _SPACES.items():
        for path, space in leaves_of(env[key], (root,)):
            name = name_of(path)
            bounds = _bounds(space)
            # Lossy coding can take a picture outside its space, so cells are not looked into.
            is_plain = name in block.values and block[name].dtype != CELLS
            if bounds and is_plain and list(block[name].shape[1:]) == space["shape"]:
                rows = _bad_rows(block, name, partial(_is_outside, *bounds, space["type"] != "Box"))
                message = f"a value is outside the recorded {space['type']} space"
                findings.add_rows("out_of_space", block, rows, name, message)


def _bad_rows(block: Block, name: str, is_bad: Callable[[Array], Array]) -> Array:
    """The positions of the rows in which any element of this column is bad."""
    rows = np.flatnonzero(block.mask(name))
    values = block[name]
    if root_of(name) == "next_obs":
        # Except at an episode's end, it is the following `obs`, which is checked in its own row.
        is_checked = (np.append(block["t"][1:] == 0, True) & block["has_next"])[rows]
        rows = rows[is_checked]
        values = values[is_checked]
    return rows[any_in_row(is_bad(values))]


def any_in_row(marks: Array) -> Array:
    """Whether each row has a true element."""
    # Reducing short rows one by one is slow, and in sound data there is nothing to find.
    if not marks.any():
        return np.zeros(len(marks), bool)
    return np.asarray(marks.any(axis=tuple(range(1, marks.ndim))))


def _is_outside(low: Array, high: Array, is_discrete: bool, values: Array) -> Array:
    outside: Array = (values < low) | (values > high)
    return outside | (np.floor(values) < values) if is_discrete else outside


def _bounds(space: Document) -> tuple[Array, Array] | None:
    def values(key: str) -> Array:
        return np.array(space.get(key, 0), object).astype(space.get("dtype", "int64"))

    if space["type"] == "Box":
        return values("low"), values("high")
    if space["type"] in ("Discrete", "MultiDiscrete"):
        count = values("n" if "n" in space else "nvec")
        return values("start"), values("start") + (count - 1)
    return (np.zeros(()), np.ones(())) if space["type"] == "MultiBinary" else None


class Constants:
    """Finds the columns, and the elements of vectors, that never change."""

    def __init__(self) -> None:
        # These hold each column's first episode, step and value, and which elements have changed.
        self._firsts: dict[str, tuple[int, int, Array]] = {}
        self._varies: dict[str, Array] = {}

    def add(self, block: Block) -> None:
        for name, values in block.values.items():
            if name in ("episode", "t", "has_next", *FLAGS) or root_of(name) == "next_obs":
                continue
            if name not in self._firsts:
                row = block.mask(name).argmax()
                self._firsts[name] = block["episode"][row], block["t"][row], values[:1].copy()
                self._varies[name] = np.zeros(values.shape[1:], bool)
            varies = self._varies[name]
            first = self._firsts[name][2]
            # Only a vector's elements are reported, so one change settles any larger array.
            if varies.all() or (varies.ndim > 1 and varies.any()):
                continue
            if values.dtype == CELLS:
                varies |= not all(is_same_cell(cell, first[0]) for cell in values)
            else:
                varies |= (values != first).any(axis=0)

    def finish(self, steps: int, findings: Findings, *, by_element: bool) -> None:
        """Report what never changed. Without `by_element`, only whole columns are reported."""
        agents = agents_among(self._firsts)
        # An agent may well act in every step, never be truncated, or leave the scoring to others.
        usual = {f"{root}/{agent}" for agent in agents for root in (ACTIVE, *AGENT_FLAGS)}
        rewards = [f"reward/{agent}" for agent in agents]
        if any(self._varies[name].any() or np.any(self._firsts[name][2]) for name in rewards):
            usual.update(rewards)
        for name, varies in self._varies.items():
            if name in usual:
                continue
            episode, t, first = self._firsts[name]
            if name == "reward" and not varies.any() and np.any(first[0]):
                continue  # Many a sound env pays the same at each step.
            if not varies.any():
                is_brief = first.size == 1 and first.dtype != CELLS
                message = f"it is always {first.item()!r}" if is_brief else "it never changes"
            elif by_element and varies.ndim == 1 and not varies.all():
                message = f"its elements {np.flatnonzero(~varies).tolist()} never change"
            else:
                continue
            findings.add("constant", [episode], t, name, message, steps)
