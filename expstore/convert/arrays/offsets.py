"""Flat arrays whose episodes are given by row numbers, or by how many observations there are."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from expstore.convert.arrays.parts import Arrays, Part, Rows, Structure, flags_in, whole
from expstore.convert.names import ENDS, OVER
from expstore.schema.arrays import Array
from expstore.schema.nesting import root_of

_BOUNDARY_NAME = re.compile(
    r"(meta/)?((episode|ep|traj|trajectory|path|seq|sequence|demo|rollout)s?_?)?"
    r"((end|done|start|begin|length|len|offset|split)s?|boundaries|bounds)?"
    r"(_?(index|indexes|indices|ind|inds|idx|idxs|idxes|ids|rows))?",
    re.IGNORECASE,
)
_SURE_NAME = re.compile(r"(episode|ep|traj|trajectory)_(ends|starts|lengths)$", re.IGNORECASE)


def by_offsets(arrays: Arrays, rows: int) -> Structure | None:
    """The episodes, unless flags alone give them and every array has a row for each step."""
    flagged = np.flatnonzero(flags_in(arrays, rows)) + 1
    given = _given_edges(arrays, rows, flagged)
    obs_rows = {array.shape[0] for name, array in arrays.items() if root_of(name) == "obs"}
    longest = max(obs_rows or (array.shape[0] for array in arrays.values()))
    if not rows or not (given or longest > rows):
        return None
    if given:
        name, edges = next(iter(given.items()))
        if longest == rows and len(flagged) and np.isin(edges[1:-1], flagged).all():
            return None
        others = {name: array for name, array in arrays.items() if name not in given}
        return Structure(_cut(others, edges, OVER), len(edges) - 1, f"where {name!r} says")
    edges = np.unique([0, *flagged, rows])
    if longest not in (rows + 1, rows + len(edges) - 1):
        return None
    steps = {name: array for name, array in arrays.items() if array.shape[0] >= rows}
    return Structure(_cut(steps, edges, ENDS), len(edges) - 1)


def _given_edges(arrays: Arrays, rows: int, flagged: Array) -> dict[str, Array]:
    """For each array of boundaries, the first row of each episode and then the number of rows."""
    given = {}
    for name, array in arrays.items():
        is_short = array.shape[1:] in ((), (1,)) and array.shape[0] < rows
        if not (is_short and array.dtype.kind in "iuf" and _BOUNDARY_NAME.fullmatch(name)):
            continue
        numbers = whole(array)
        is_whole = (np.abs(numbers) <= rows).all() and (np.floor(numbers) == numbers).all()
        edges = _edges_of(name.lower(), numbers.astype(np.int64), rows) if is_whole else None
        is_sure = _SURE_NAME.search(name)
        # Another name may mean anything, so it cannot overrule the flags.
        if edges is not None and (is_sure or np.isin(flagged, edges).all()):
            given[name] = edges
        elif is_sure and not len(flagged):
            raise ValueError(
                f"{name!r} does not divide its {rows:,} steps into episodes; if it is not meant "
                f"to, leave it out with --map {name}="
            )
    if len({edges.tobytes() for edges in given.values()}) > 1:
        raise ValueError(
            f"its arrays {list(given)} give different episodes; leave out the wrong one with "
            "--map NAME="
        )
    return given


def _edges_of(name: str, numbers: Array, rows: int) -> Array | None:
    name = name.removeprefix("meta/")
    if "len" in name:
        edges = np.append(0, np.cumsum(numbers))
    elif "end" in name or "done" in name:
        # An end is the row after an episode's last or, if they all fall one short, that last row.
        edges = np.append(0, numbers + (numbers[-1:] == rows - 1).sum())
    elif "start" in name or "begin" in name:
        edges = np.append(numbers, rows)
    elif name in ("indices", "offsets", "boundaries", "splits") or name.startswith(("ep", "traj")):
        if len(numbers) > 1 and (np.diff(numbers) == 1).all():
            # These number the episodes.
            return None
        edges = np.concatenate([[0], numbers[(numbers != 0) & (numbers != rows)], [rows]])
    else:
        return None
    is_sound = edges[0] == 0 and edges[-1] == rows and (np.diff(edges) > 0).all()
    return edges if is_sound else None


def _cut(arrays: Arrays, edges: Array, mark: str) -> Iterator[Part]:
    """A part for each episode. An array may have one more row for each, or for the last alone."""
    rows = int(edges[-1])
    count = len(edges) - 1
    of_episodes = {
        name: whole(array)
        for name, array in arrays.items()
        if array.shape[0] == count != rows and root_of(name) != "obs"
    }
    obs_rows = {array.shape[0] for name, array in arrays.items() if root_of(name) == "obs"}
    for number, (start, stop) in enumerate(pairwise(edges.tolist())):
        part = Part({}, mark, {name: values[number] for name, values in of_episodes.items()})
        for name, array in arrays.items():
            if array.shape[0] == rows + count:
                part.arrays[name] = Rows(array, start + number, stop + number + 1)
            elif array.shape[0] in {rows} | (obs_rows & {rows + 1}):
                part.arrays[name] = Rows(array, start, stop if stop < rows else array.shape[0])
            elif root_of(name) in ("obs", "next_obs"):
                raise ValueError(
                    f"it has {rows:,} steps in {count:,} episodes, but {array.shape[0]:,} rows of "
                    f"{name!r}"
                )
            elif name not in of_episodes:
                part.scalars[name] = array
        yield part
