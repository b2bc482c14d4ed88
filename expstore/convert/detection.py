"""Telling from a file's content what it is, and so how to read it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, NamedTuple

from expstore.convert import names, own_exports
from expstore.convert.containers import chunks, hdf5, text
from expstore.convert.containers.delimited import Delimited
from expstore.convert.formats import monitors, results, softlearning
from expstore.convert.formats import table as tables
from expstore.convert.formats.d4rl import reading as d4rl
from expstore.convert.formats.minari import reading as minari
from expstore.convert.formats.rllib import reading as rllib
from expstore.convert.formats.store import copying as stores
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import Notes, Options
from expstore.convert.sources.files import ZIP, File, natural_order, reading
from expstore.errors import SourceError

FORMATS = (
    *("rllib", "softlearning", "minari", "d4rl", "gym-monitor", "sb3", "tune", "scores"),
    *("table", "expstore"),
)
OTHER_NAMES = dict.fromkeys(("hdf5", "npz"), "d4rl")
OTHER_NAMES |= dict.fromkeys(("csv", "tsv", "json", "jsonl", "parquet"), "table")
# Files that are written anew as they grow, and the rows by which they are recognised.
REWRITTEN: dict[object, Callable[[File], Iterable[object]]] = {
    monitors.read_gym: monitors.gym_rows,
    results.read_evaluations: results.evaluation_rows,
}
Reader = Callable[[File, Destination], None]


class Part(NamedTuple):
    """What is imported, or recognised as imported before, as a whole."""

    format: str
    read: Reader
    file: File
    # The other files of the same dataset.
    others: tuple[File, ...] = ()


class _ForeignError(ValueError):
    """It is sound, but nothing that we import."""


def find_parts(files: list[File], options: Options, notes: Notes) -> list[Part]:
    """A file that is alone must be readable. Among others, it may be there for another purpose."""
    parts = _datasets(files)
    taken = {file.name for part in parts for file in (part.file, *part.others)}
    ignored: list[str] = []
    for file in (file for file in files if file.name not in taken):
        try:
            with reading(file.location):
                found = _detect(file, options, is_alone=len(files) == 1)
        except SourceError as error:
            if len(files) == 1:
                raise
            if isinstance(error.__cause__, _ForeignError):
                ignored.append(file.name)
            else:
                notes.skip(file.location, f"it cannot be read ({error.__cause__})")
        else:
            parts += [Part(*found, file)] if found else []
    if any(part.format != "scores" for part in parts):
        # Beside a run's logs, lists of numbers are more likely its settings.
        ignored += [part.file.name for part in parts if part.format == "scores"]
        parts = [part for part in parts if part.format != "scores"]
    listed = ", ".join(ignored[:5]) + (", ..." if ignored[5:] else "")
    if not parts:
        reasons = "; ".join(notes.warnings[:3] + [f"of no known format: {listed}"] * bool(ignored))
        raise SourceError(
            f"none of the {len(files):,} files can be imported ({reasons}); "
            "import one of them alone to see why"
        )
    notes.add(f"# file(s) of no known format [was|were] ignored: {listed}", len(ignored))
    return sorted(parts, key=_order)


def series_of(part: Part) -> tuple[str, str, int]:
    """Equal for files whose episodes may continue from one into the next."""
    file = part.file
    if part.format == "rllib":
        return file.folder, part.format, rllib.worker_of(file)[0]
    if part.format == "softlearning" and (trial := softlearning.trial_of(file)) is not None:
        return trial, part.format, 0
    if part.format == "table" and tables.is_part(file):
        return re.sub("(^|/)[^/]*=.*", "", file.folder), part.format, 0
    return file.name, part.format, 0


def _order(part: Part) -> tuple[Any, ...]:
    place, format, number = series_of(part)
    return natural_order(place), format, number, natural_order(part.file.name)


def _datasets(files: Iterable[File]) -> list[Part]:
    parts = []
    for file in files:
        if stores.is_first_entry(file):
            parts.append(Part("expstore", stores.read, file, tuple(stores.files_of(file))))
        elif file.base == minari.METADATA and b'"total_episodes"' in file.read():
            with reading(file.location):
                if minari.is_metadata(text.document(file)):
                    parts.append(Part("minari", minari.read, file, tuple(minari.files_of(file))))
    return parts


def _detect(file: File, options: Options, *, is_alone: bool) -> tuple[str, Reader] | None:
    """None for a file that only accompanies another."""
    head = file.head
    if head.startswith(b"PAR1"):
        columns, described = chunks.parquet_columns(file)
        if "episode" in own_exports.parquet_paths(columns, described) or own_exports.table_of(
            columns
        ):
            return "table", tables.read_parquet
        if rllib.is_record(columns):
            return "rllib", rllib.read_parquet
        _check_table([*columns, *file.partition], options)
        return "table", tables.read_parquet
    if hdf5.MAGIC in (head[:8], head[512:520]):
        with hdf5.opened(file) as root:
            if own_exports.d4rl_paths(list(root)):
                return "d4rl", d4rl.read_hdf5
            if any(map(minari.EPISODE_NAME.fullmatch, root)):
                return "minari", minari.read
            _check_table(list(root), options)
            return "d4rl", d4rl.read_hdf5
    if head.startswith(ZIP):
        with d4rl.npz_arrays(file) as arrays:
            if own_exports.d4rl_paths(arrays):
                return "d4rl", d4rl.read_npz
            if results.is_evaluations(arrays):
                return "sb3", results.read_evaluations
            _check_table(list(arrays), options)
            return "d4rl", d4rl.read_npz
    if head.startswith(b"\x80") or (file.base.endswith((".pkl", ".pkl.gz")) and head):
        # Checkpoints are pickles too, but only a pool is gzipped and has this name.
        if is_alone or (file.is_packed and b"observations" in file.read()):
            return "softlearning", softlearning.read
        raise _ForeignError
    if head[257:262] == b"ustar":
        raise _ForeignError("it is a tar archive; unpack it first, or zip it")
    start = head.decode(text.encoding_of(file), "replace").lstrip()
    if not start or re.search("[\0-\x08]", start) or start.count("\ufffd") > len(start) / 10:
        raise _ForeignError("it is of no format that can be imported" if start else "it is empty")
    if start.startswith(("{", "[")) or '}\n{"' in start:
        return _detect_json(file, options, is_alone)
    return _detect_delimited(file, options, start, is_alone)


def _detect_json(file: File, options: Options, is_alone: bool) -> tuple[str, Reader] | None:
    faults: list[str] = []
    with closing(text.records(file, lambda where, why: faults.append(why))) as records:
        first = next((record for _, _, record in records), None)
    if first is None and faults:
        raise ValueError(f"{faults[0]}; it may have been cut short")
    if not isinstance(first, dict):
        raise _ForeignError("it is JSON, but has no records")
    if monitors.is_gym_manifest(first) and not is_alone:
        return None
    if monitors.is_gym_stats(first):
        return "gym-monitor", monitors.read_gym
    if "t_start" in first:
        return "sb3", monitors.read_monitor_json
    if rllib.is_record(first):
        return "rllib", rllib.read_json
    if results.is_result(first):
        return "tune", results.read_tune
    if results.is_scores(first) and not names.recognised(first):
        return "scores", results.read_scores
    _check_table(list(first), options)
    return "table", tables.read_json


def _detect_delimited(
    file: File, options: Options, start: str, is_alone: bool
) -> tuple[str, Reader] | None:
    try:
        table = Delimited(file, options.rename)
    except UnicodeError as error:
        if is_alone or file.base.lower().endswith((".csv", ".tsv")):
            raise
        raise _ForeignError from error
    if own_exports.table_of(table.header):
        return "table", tables.read_delimited
    if monitors.is_monitor_csv(table) or (start.startswith("#") and "t_start" in start[:200]):
        return "sb3", monitors.read_monitor_csv
    if "training_iteration" in table.header:
        return (
            None
            if file.name.replace(file.base, "result.json") in file.others
            else ("tune", results.read_progress)
        )
    _check_table(table.header, options)
    return "table", tables.read_delimited


def _check_table(columns: list[str], options: Options) -> None:
    try:
        given = list(names.mapped(columns, options.rename).values())
        if not (options.table and names.recognised(given)):
            names.table_for(given)
    except ValueError as error:
        raise _ForeignError(error) from error
