"""Reading a shard of an RLDS dataset, in which each record is an episode."""

import zlib
from contextlib import closing
from typing import Any

import numpy as np

from expstore.convert.containers import tfrecord
from expstore.convert.containers.cells import DescribedCells, child_path
from expstore.convert.formats.rlds.examples import Example, NoColumnError, as_text
from expstore.convert.formats.rlds.features import STEPS
from expstore.convert.formats.rlds.folders import Description
from expstore.convert.ingest.destination import Destination
from expstore.convert.names import OVER
from expstore.convert.options import Notes
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile, reading
from expstore.schema.episodes import as_scalar, is_reserved
from expstore.schema.nesting import name_of
from expstore.support.strict_json import to_json

_MARKS = ("is_first", "is_last", "is_terminal")
# An episode's own array is a tag, in JSON, if it has no more elements than this.
_MOST_IN_A_TAG = 64
_UNDESCRIBED = (
    "no features.json that can be used lies beside the shard, so arrays are flat, in float32 or "
    "int64, and packed ones stay bytes"
)


def is_shard(probe: Probe) -> bool:
    """Whether the file's first record has steps."""
    start = tfrecord.first_message(probe.file)
    if not start.startswith(tfrecord.EXAMPLE):
        return False
    if STEPS.encode() in start:
        return True
    # If the record is damaged, reading says so.
    with closing(tfrecord.messages(probe.file, "Example", lambda where, why: None)) as records:
        _, first = next(records, (0, None))
    return first is None or any(f.key.startswith(STEPS.encode()) for f in first.features.feature)


def read(file: SourceFile, destination: Destination) -> None:
    """Add the episodes of one shard."""
    notes = destination.notes
    steps = destination.steps
    description = Description(file)
    destination.cards.add(description.card())
    if not description.features:
        notes.add(_UNDESCRIBED)
    split = {"split": description.split} if description.split else {}
    number = 0
    for number, message in tfrecord.messages(file, "Example", notes.skip):
        where = tfrecord.place_of(file, number)
        with reading(where):
            example = Example(message, description.features, file.limit)
            if rows := _count_steps(example):
                columns = steps.as_steps(_columns(example, rows, notes))
                if columns.keys().isdisjoint(("done", "terminated", "truncated")):
                    columns[OVER] = np.arange(rows) == rows - 1
                facts = {**_tags(example, notes), **split, **destination.tags}
                # A robot's first action is often zero, and is a step all the same.
                steps.add(columns, facts, sign="with their records", is_rlds=True)
                steps.end()
            else:
                notes.skip(where, "it has no steps")
    description.note_what_is_absent(number, notes)


def _count_steps(example: Example) -> int:
    names = [name for name in example.names if name.startswith(STEPS)]
    marks = [name for name in names if name.removeprefix(STEPS) in _MARKS]
    return min(filter(None, map(example.count, marks or names)), default=0)


def _columns(example: Example, rows: int, notes: Notes) -> dict[str, Any]:
    """The features of the steps, under their own names."""
    columns = {
        name.removeprefix(STEPS): _decoded(example, name, rows, notes)
        for name in example.names
        if name.startswith(STEPS)
    }
    for mark in _MARKS:
        values = columns.get(mark)
        if not isinstance(values, np.ndarray) or values.shape != (rows,):
            continue
        if np.isin(values, (0, 1)).all():
            values = columns[mark] = values.astype(bool)
        is_its_row = np.arange(rows) == (0 if mark == "is_first" else rows - 1)
        # The record is the episode. Terminals before its end are for `StepImporter` to judge.
        if mark != "is_terminal" and values[~is_its_row].any():
            notes.add(f"# record(s) [has|have] {mark} inside the episode; see 'source_{mark}'")
            columns[f"source_{mark}"] = values
            columns[mark] = is_its_row
    return {name: cells for name, cells in columns.items() if cells is not None}


def _tags(example: Example, notes: Notes) -> dict[str, Any]:
    """The features of the episode itself."""
    tags = {}
    for name in example.names:
        cells = None if name.startswith(STEPS) else _decoded(example, name, 1, notes)
        if cells is None:
            continue
        value = _as_tag(cells)
        if value is None:
            notes.add(f"the episodes' {name!r:.80} is too much for a tag, and was left out")
            continue
        tag = name_of(child_path(name.removeprefix("episode_metadata/")))
        if is_reserved(tag) or tag == "split" or (tag != name and tag in example.names):
            tag = f"source_{tag}"
        tags[tag] = value
    return tags


def _as_tag(cells: Any) -> Any:
    """The only row of a column as a scalar, or None if it is large, a picture or bytes."""
    if isinstance(cells, DescribedCells) and not cells.column.is_variable:
        return None
    value = as_text(cells[0])
    if not isinstance(value, np.ndarray | np.generic | list):
        return as_scalar(value)
    if np.size(value) > _MOST_IN_A_TAG:
        return None
    plain = value if isinstance(value, list) else value.tolist()
    scalar = as_scalar(plain)
    return as_scalar(to_json(plain)) if scalar is None else scalar


def _decoded(example: Example, name: str, rows: int, notes: Notes) -> Any:
    """A feature's rows, or None if it has none or no column can hold them."""
    try:
        return example.column(name, rows)
    except NoColumnError as error:
        notes.add(f"{name!r:.80} was left out, as {error}")
        return None
    except (ValueError, zlib.error) as error:
        raise ValueError(f"feature {name!r:.80}: {error}") from error
