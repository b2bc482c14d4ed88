"""Importing the steps in a file's named arrays."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from expstore.convert import names
from expstore.convert.arrays import dialects
from expstore.convert.arrays.axes import by_axes
from expstore.convert.arrays.groups import grouped, is_named_as_episode, is_numbered
from expstore.convert.arrays.offsets import by_offsets
from expstore.convert.arrays.parts import Arrays, Part, Structure, mark_for, step_count
from expstore.convert.containers.chunks import CHUNK_BYTES, CHUNK_ROWS
from expstore.convert.ingest.destination import Destination
from expstore.convert.names import ALL_FLAGS, ENDS, OVER
from expstore.convert.sources.files import SourceFile
from expstore.schema.episodes import as_scalar, is_reserved
from expstore.schema.nesting import root_of, with_root
from expstore.support.notices import first_few, listed

_LONGEST_TAG = 1000
_SHOWING_LIMITS = ("truncated", "done", "discount", "next_obs", "is_first")


def read_arrays(arrays: Arrays, file: SourceFile, destination: Destination) -> None:
    """Find the episodes in a file's arrays, which are named by their paths, and add their steps."""
    groups, outside = grouped(arrays, destination.options.rename)
    if not groups:
        ours = names.canonical(arrays, "steps")
        if rowless := [name for name in arrays if names.is_core(ours[name])]:
            raise ValueError(
                f"it has no rows of {listed(rowless)}, but a single value or an object that is no "
                "data, such as a dict that holds itself; save an array or a list of steps"
            )
        raise ValueError(
            f"its arrays {listed(arrays) or '(none)'} include no observations, actions or rewards; "
            "name them with --map THEIRS=OURS"
        )
    left_out: set[str] = set()
    is_one = len(groups) == 1 and not is_numbered(next(iter(groups)))
    for number, (group, members) in enumerate(groups.items()):
        if is_one:
            # A folder such as `meta` may stand beside that of the steps, and say where they end.
            members = {path: array for path, array in outside.items() if array.shape} | members
        whole = _as_part(members, destination)
        structure = _structure(whole, destination, may_be_cut=not is_named_as_episode(group))
        for position, part in enumerate(structure.parts):
            part.sign = structure.sign
            if not is_one and part.mark is None:
                part.mark = _mark_of_group(group, part)
                part.sign = "with each group of arrays"
            if is_numbered(group):
                part.scalars["source_group"] = group
            done = (number + position / structure.total) / len(groups)
            share = 1 / structure.total / len(groups)
            for fraction in _add(part, left_out, file, destination):
                file.reached(int(file.size * (done + fraction * share)))
        if not is_one:
            destination.steps.end()
    note_left_out(
        [*left_out, *(n for n in outside if not (is_one and outside[n].shape))], destination
    )


def _mark_of_group(group: str, part: Part) -> str:
    if is_named_as_episode(group):
        return OVER
    return mark_for(part.arrays, step_count(part.arrays)) if is_numbered(group) else ENDS


def _as_part(members: Arrays, destination: Destination) -> Part:
    arrays = destination.steps.as_steps({name: a for name, a in members.items() if a.shape})
    scalars = {name: value for name, value in members.items() if not value.shape}
    flags = {
        ours: scalars.pop(name)
        for name, ours in names.canonical(scalars, "steps").items()
        if ours in ALL_FLAGS and ours not in arrays
    }
    return Part(arrays, scalars=scalars | flags)


def _structure(whole_part: Part, destination: Destination, *, may_be_cut: bool) -> Structure:
    arrays = {n: a for n, a in whole_part.arrays.items() if not n.startswith("metadata/")}
    scalars = whole_part.scalars | {n: a for n, a in whole_part.arrays.items() if n not in arrays}
    found = by_axes(arrays, destination.options.boundaries)
    if found is None and may_be_cut:
        rows = step_count(arrays)
        _find_observation(Part(arrays), rows, destination)
        found = by_offsets(arrays, rows)
    if found is None:
        return Structure([Part(arrays, scalars=scalars)])

    def with_scalars(part: Part) -> Part:
        part.scalars = scalars | part.scalars
        # One episode that its observations outnumber is not yet known to be over.
        part.mark = None if part.mark == ENDS and found.total == 1 else part.mark
        return part

    return found._replace(parts=map(with_scalars, found.parts))


def _add(
    part: Part, left_out: set[str], file: SourceFile, destination: Destination
) -> Iterator[float]:
    """Add the part's steps. Yields the share of them that is done."""
    rows = step_count(part.arrays)
    with_finals = _sort_by_length(part, rows, destination)
    layout = dialects.translate(part, destination)
    _check_is_not_one_step(part)
    tags = _tags_of(part, left_out) | dict(destination.tags)
    last_row = {name: _read(part.scalars[name]) for name in ALL_FLAGS if name in part.scalars}
    if part.mark:
        last_row[part.mark] = True
    has_limits = last_row or not part.arrays.keys().isdisjoint(_SHOWING_LIMITS)
    if rows and not (has_limits or destination.options.time_limit):
        advice = "there are no timeouts: if the env has a step limit, pass --time-limit"
        destination.notes.add(advice)

    for piece in pieces(part.arrays, rows, file):
        columns = {name: array[piece] for name, array in part.arrays.items()}
        for name in with_finals:
            # The slice that follows starts at this one's last row, which a stream can still give.
            following = part.arrays[name][piece.start + 1 : piece.stop + 1]
            columns[with_root(name, "next_obs")] = following
        for name, value in last_row.items():
            columns[name] = np.zeros(piece.stop - piece.start, np.asarray(value).dtype)
            columns[name][-1] = value if piece.stop == rows else 0
        destination.steps.add(columns, tags, layout=layout, sign=part.sign)
        yield piece.stop / rows


def _find_observation(part: Part, rows: int, destination: Destination) -> None:
    """If no array is named as the observation, take those with one row more than the steps."""
    arrays = part.arrays
    if not rows or any(root_of(name) == "obs" for name in arrays):
        return
    longer = [name for name, array in arrays.items() if array.shape[0] == rows + 1]
    # One number a row is as likely a value or a time, or has that length by chance.
    observed = [name for name in longer if len(arrays[name].shape) > 1 or name.startswith("obs")]
    dialects.as_observation(part, observed, destination)
    if longer and not observed:
        destination.notes.add(f"if {longer[0]!r} is the observation, pass --map {longer[0]}=obs")


def _sort_by_length(part: Part, rows: int, destination: Destination) -> list[str]:
    """Move arrays that are not of steps to `scalars`. Returns those with a final observation."""
    _find_observation(part, rows, destination)
    shapes = {name: array.shape for name, array in part.arrays.items()}
    with_finals = [
        name for name in shapes if root_of(name) == "obs" and shapes[name][0] == rows + 1
    ]
    for name, shape in shapes.items():
        if shape[0] == rows or name in with_finals:
            continue
        if root_of(name) == "obs":
            core = {name: shape for name, shape in shapes.items() if names.is_core(name)}
            raise ValueError(f"its arrays differ in length: {core}")
        if root_of(name) in ("next_obs", *ALL_FLAGS):
            raise ValueError(f"it has {rows:,} steps, but {shape[0]:,} rows of {name!r}")
        if shape[0] == rows + 1 and with_finals:
            destination.notes.add(
                f"the last row of {root_of(name)!r}, beside each final observation, was left out"
            )
        else:
            part.scalars[name] = part.arrays.pop(name)
    return [name for name in with_finals if with_root(name, "next_obs") not in shapes]


def _check_is_not_one_step(part: Part) -> None:
    """Refuse a file of one step, in which the numbers of the action would pass for steps."""
    action = part.arrays.get("action")
    has_more = any(root_of(name) in ("obs", "reward") for name in part.arrays)
    if action is None or len(action.shape) > 1 or has_more:
        return
    shapes = {name: getattr(value, "shape", ()) for name, value in part.scalars.items()}
    if larger := [name for name, shape in shapes.items() if math.prod(shape) > action.shape[0]]:
        raise ValueError(
            f"only its action has {action.shape[0]:,} rows, and {listed(larger)} would be left "
            "out; if it holds one step, as CALVIN's files do, stack the steps of each episode into "
            f"one file, or else pass --map {larger[0]}= and so on"
        )


def _tags_of(part: Part, left_out: set[str]) -> dict[str, Any]:
    """The scalars of a part that is an episode are its tags. Any others go into `left_out`."""
    tags = {}
    for name, given in part.scalars.items():
        if name in ALL_FLAGS:
            continue
        value = as_scalar(_read(given)) if part.mark else None
        if value is not None and len(str(value)) <= _LONGEST_TAG and name.isprintable():
            tags[f"source_{name}" if is_reserved(name) else name] = value
        else:
            left_out.add(name)
    return tags


def _read(scalar: Any) -> Any:
    """The value of a scalar that may still be in its file. Anything else stays as it is."""
    is_unread = getattr(scalar, "shape", None) == () and not isinstance(scalar, np.generic)
    value = scalar[()] if is_unread else scalar
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def note_left_out(paths: Iterable[str], destination: Destination) -> None:
    if roots := sorted(set(map(root_of, paths))):
        shown = first_few(roots, 20)
        destination.notes.add(f"these arrays were left out, as they are not steps: {shown}")


def pieces(arrays: Arrays, rows: int, file: SourceFile) -> Iterator[slice]:
    """Slices of the rows, each of a bounded size."""
    row_bytes = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in arrays.values())
    file.limit.check(row_bytes)
    if any(array.dtype.hasobject for array in arrays.values()):
        # Rows of no fixed size are not compressed, so the file's size tells how large they are.
        row_bytes = max(row_bytes, file.size // max(rows, 1))
    stride = min(max(1, CHUNK_BYTES // max(row_bytes, 1)), CHUNK_ROWS)
    return (slice(start, min(start + stride, rows)) for start in range(0, rows, stride))
