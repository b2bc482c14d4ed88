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

# The columns by which two rows of an evaluation are known to be the same.
_RESULT = ("index", "episode_return", "episode_length", "reset_seed", "started_at")


def copy_evals(source: State, origin: str, destination: Destination) -> None:
    """Copy each evaluation of the source that the destination does not hold already."""
    evals = source.evals
    for name, evaluation in source.evaluations.items():
        attempt = evaluation.shown
        rows = evals.filter(pc.field("name") == name).drop_columns(["name", "episode"]).to_pylist()
        if record := _record_for(source, origin, name, rows, destination):
            key, names = record
            destination.begin({"names": names})
            copy_name = destination.free_name(name)
            destination.add_evals(copy_name, rows)
            destination.copied_evals[copy_name] = rows
            description = f"evaluation {attempt.id} of {len(rows)} rows"
            destination.imports[key] = ImportRecord(name=description, imported=destination.end())
            destination.begin({})
        if not attempt.is_complete:
            destination.notes.add(
                f"the evaluation {name!r} is unfinished, and its copy cannot be resumed"
            )


def _record_for(
    source: State, origin: str, name: str, rows: list[Row], destination: Destination
) -> tuple[str, Document] | None:
    """The key of the import record to write, and the name to reuse if any.

    It is None if the destination has these rows. Stores that were copied from one folder may each
    have their own evaluation of this name, so an origin has a numbered record for each.
    """
    records = ChainMap(destination.imports, destination.earlier)
    shown = source.evaluations[name].shown.id
    superseded = None
    for number in count(1):
        label = f"{origin}/{name}" if number == 1 else f"{origin}/{name}\n{number}"
        key = checksum(label.encode())[:32]
        if key not in records:
            break
        # `copy_evals` names a record "evaluation ATTEMPT of N rows".
        attempt = records[key].name.split()[1]
        names = records[key].imported.get("names", {})
        held = _results(_rows_of_copy(names.get(name, name), destination))
        if attempt == shown and _results(rows) <= held:
            return None
        # A store keeps the rows of the attempts that it has overwritten.
        in_source = eval_files.resolve(source.eval_tables(), [attempt]).to_pylist()
        if held <= _results(in_source) or (destination.options.replaces and number == 1):
            superseded = key, names
    return superseded or (key, {})


def _rows_of_copy(name: str, destination: Destination) -> list[Row]:
    if name in destination.copied_evals:
        return destination.copied_evals[name]
    return list(destination.transaction.state.evals.filter(pc.field("name") == name).to_pylist())


def _results(rows: Iterable[Row]) -> set[str]:
    # They are compared as text, so that a return of NaN equals itself.
    return {repr([row.get(name) for name in _RESULT]) for row in rows}
