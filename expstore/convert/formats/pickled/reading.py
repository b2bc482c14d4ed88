"""Importing a pickle, or saying what it holds in place of steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from expstore.convert import names
from expstore.convert.arrays.groups import grouped
from expstore.convert.arrays.reading import read_arrays
from expstore.convert.containers.inert import files
from expstore.convert.containers.inert.unpickler import UnreadablePickleError
from expstore.convert.containers.inert.values import Attributes, Unread
from expstore.convert.formats.pickled.search import Search
from expstore.convert.ingest.destination import Destination
from expstore.convert.names import CORE
from expstore.convert.options import Notes
from expstore.convert.sources.files import SourceFile
from expstore.schema.nesting import root_of


def read(file: SourceFile, destination: Destination) -> None:
    rename = destination.options.rename
    with files.opened(file) as value:
        has_lanes = destination.options.boundaries == "lane-axis"
        search = Search(rename, destination.notes, has_lanes=has_lanes)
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
            return _has_steps(dict(Search(rename, Notes()).arrays("", value)), rename)
    except UnreadablePickleError:
        return False


def _has_steps(arrays: Mapping[str, Any], rename: Mapping[str, str]) -> bool:
    """Whether two of observations, actions and rewards have lengths that fit each other.

    Names are not enough: rewards alone may be a curve, an optimiser has a `state`, and a model
    keeps spaces or statistics under `obs` and `action`.
    """
    for group in grouped(arrays, rename)[0].values():
        ours = names.for_steps((name for name in group if group[name].shape), rename)
        rows = {name: group[theirs].shape[0] for theirs, name in ours.items()}
        seen, taken, paid = ({rows[n] for n in rows if root_of(n) == root} for root in CORE)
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
