"""Copying another store's evaluations. An earlier copy gives way only to what came after it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from itertools import count

import pyarrow.compute as pc

from expstore.convert.ingest.destination import Destination
from expstore.schema.episode_rows import Row
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document, checksum
from expstore.storage.records.entry import ImportRecord
from expstore.storage.tables import eval_files

_RESULT = ("index", "episode_return", "episode_length", "reset_seed", "started_at")


def copy_evals(source: State, origin: str, to: Destination) -> None:
    evals = source.evals
    for name, evaluation in source.evaluations.items():
        attempt = evaluation.shown
        rows = evals.filter(pc.field("name") == name).drop_columns(["name", "episode"]).to_pylist()
        if place := _place_for(source, origin, name, rows, to):
            key, names = place
            to.begin({"names": names})
            copy_name = to.free_name(name)
            to.add_evals(copy_name, rows)
            to.copied_evals[copy_name] = rows
            description = f"evaluation {attempt.id} of {len(rows)} rows"
            to.imports[key] = ImportRecord(name=description, had=to.end())
            to.begin({})
        if not attempt.is_complete:
            to.notes.add(f"the evaluation {name!r} is unfinished, and its copy cannot be resumed")


def _place_for(
    source: State, origin: str, name: str, rows: list[Row], to: Destination
) -> tuple[str, Document] | None:
    """The key of the import record to write, and the name to reuse if any. None if it is held.

    Stores that were copied from one folder may each have their own evaluation of this name, so an
    origin has a numbered record for each.
    """
    records = ChainMap(to.imports, to.earlier)
    shown = source.evaluations[name].shown.id
    superseded = None
    for number in count(1):
        label = f"{origin}/{name}" if number == 1 else f"{origin}/{name}\n{number}"
        key = checksum(label.encode())[:32]
        if key not in records:
            break
        attempt = records[key].name.split()[1]
        names = records[key].had.get("names", {})
        held = _results(_rows_of_copy(names.get(name, name), to))
        if attempt == shown and _results(rows) <= held:
            return None
        # A store keeps the rows of the attempts that it has overwritten.
        in_source = eval_files.resolve(source.eval_tables(), [attempt]).to_pylist()
        if held <= _results(in_source) or (to.options.replaces and number == 1):
            superseded = key, names
    return superseded or (key, {})


def _rows_of_copy(name: str, to: Destination) -> list[Row]:
    if name in to.copied_evals:
        return to.copied_evals[name]
    rows: list[Row] = to.transaction.state.evals.filter(pc.field("name") == name).to_pylist()
    return rows


def _results(rows: Iterable[Row]) -> set[str]:
    # As text, so that a return of NaN equals itself.
    return {repr([row.get(name) for name in _RESULT]) for row in rows}
