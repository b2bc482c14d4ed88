"""What Stable-Baselines3 and baselines log: a Monitor's episodes, and `evaluations.npz`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from expstore.convert import names
from expstore.convert.containers import chunks, npz, text
from expstore.convert.containers.cells import are_numbers
from expstore.convert.containers.chunks import Chunk, rows_of
from expstore.convert.containers.text_tables.delimited import Delimited
from expstore.convert.containers.text_tables.typed_rows import typed_chunks
from expstore.convert.formats.declaration import Format, Reader, pass_over
from expstore.convert.formats.gym_monitor import episode_times
from expstore.convert.formats.table import flat_tags
from expstore.convert.ingest.destination import Destination
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile, reading

# A monitor logs each episode's return, length, and seconds since the start, which are numbers.
_ROLES = {"r": "episode_return", "l": "episode_length", "t": "value"}
_EVALUATION_COLUMNS = {
    "results": "episode_return",
    "ep_lengths": "episode_length",
    "successes": "info/is_success",
}


def _is_monitor_csv(probe: Probe) -> bool:
    has_title = probe.start.startswith("#") and "t_start" in probe.start[:200]
    is_bare = probe.file.base.endswith("monitor.csv") and _is_row(probe.names)
    return has_title or is_bare or _ROLES.keys() <= {name.lower() for name in probe.names}


def _is_row(cells: Sequence[str]) -> bool:
    return len(cells) == len(_ROLES) and not any(map(names.is_word, cells))


def _mend_header(table: Delimited) -> None:
    """A monitor that appends writes no header, and some logs lack the line ending after it."""
    header = table.header
    if _is_row(header):
        table.use_header(list(_ROLES), header)
    elif header[:2] == ["r", "l"] and len(header) > 2:
        width = (len(header) + 1) // 2
        if glued := re.fullmatch(r"(.*?)(-?\d[\d.]*)", header[width - 1]):
            row = [glued[2], *header[width:]]
            if len(row) == width and _is_row(row[:3]):
                table.use_header([*header[: width - 1], glued[1]], row)
    else:
        names.check_is_header(header)


def _read_monitor_csv(file: SourceFile, destination: Destination) -> None:
    table = Delimited(file, {})
    _mend_header(table)
    roles = {name: _ROLES[name.lower()] for name in table.header if name.lower() in _ROLES}
    # A monitor that has only just started has written its title and no header.
    if roles:
        source = typed_chunks(table, roles, destination.options, destination.notes, is_lenient=True)
        _read_monitor(_parsed_title(table.title), source, destination, table.later_titles)


def _parsed_title(title: str) -> dict[str, Any]:
    # The line was JSON, but a spreadsheet cuts it at its commas and doubles its quotes.
    start = re.search(r"t_start\W+([0-9]+(?:\.[0-9]+)?)", title)
    env = re.search(r'env_id"*: *"+([^"]+)"', title)
    return {"t_start": start and float(start[1]), "env_id": env and env[1]}


def _read_monitor_json(file: SourceFile, destination: Destination) -> None:
    _, _, title = next(text.records(file, destination.notes.skip))
    if not isinstance(title["t_start"], int | float | None):
        raise ValueError(f"its 't_start' is {title['t_start']!r}, which is not a number")
    _read_monitor(title, chunks.json_chunks(file, destination.notes.skip), destination, {})


def _read_monitor(
    title: dict[str, Any], source: Iterable[Chunk], destination: Destination, titles: dict[int, str]
) -> None:
    """`titles` has, by line, the titles of any further files that were joined to this one."""
    notes = destination.notes
    origin = title.get("t_start")
    previous_t = 0.0
    for chunk in source:
        destination.last_row.may_be_cut = chunk.is_unended
        for number, row in enumerate(rows_of(chunk.columns)):
            if row.get("t_start") is not None:
                continue
            while titles and min(titles) < chunk.numbers[number]:
                title = _parsed_title(titles.pop(min(titles)))
                origin = title["t_start"]
                previous_t = 0.0
            where = chunk.where(number)
            total, length, t = (row.pop(name, None) for name in _ROLES)
            if not are_numbers([total, length, t]) or length % 1:
                notes.skip(where, "it lacks a number for one of r, l and t")
                continue
            if t < previous_t and origin:
                notes.add("'t' starts again in a file, so times from there on are not known")
                origin = None
            extras = {f"info/{name}": v for name, v in row.items() if name not in title}
            episode = flat_tags(extras) | {"episode_return": total, "episode_length": length}
            if origin:
                episode |= episode_times(origin + previous_t, origin + t, notes)
            episode["env_id"] = None if title.get("env_id") == "None" else title.get("env_id")
            with reading(where):
                destination.add_episode(where, episode)
            previous_t = t


def _repeats_progress(probe: Probe) -> bool:
    """Whether this is a `progress.json` beside a `progress.csv`, which has the same."""
    file = probe.file
    is_progress = file.base == "progress.json" and "time/total_timesteps" in probe.names
    return is_progress and file.name.removesuffix("json") + "csv" in file.others


def _is_evaluations(probe: Probe) -> bool:
    return {"timesteps", "results"} <= set(probe.names)


def _evaluations(file: SourceFile) -> Iterator[tuple[int, dict[str, list[Any]]]]:
    """Each evaluation's step, and its episodes' columns."""
    with npz.opened(file) as arrays:
        columns = {_EVALUATION_COLUMNS.get(n, f"info/{n}"): array[:] for n, array in arrays.items()}
    for at, step in enumerate(columns.pop("info/timesteps").tolist()):
        yield step, {name: values[at].ravel().tolist() for name, values in columns.items()}


def _read_evaluations(file: SourceFile, destination: Destination) -> None:
    is_usual = file.base == "evaluations.npz"
    run = destination.run_of_folder(file) if is_usual else destination.name_for(file)
    for step, columns in _evaluations(file):
        destination.add_evals(run, (row | {"step": step} for row in rows_of(columns)))
        place = {"run": run, "group": "evaluation", "step": step}
        for name, values in columns.items():
            destination.add_metric(place | {"name": f"{name}_mean", "value": fmean(values)})


SB3 = Format(
    "sb3",
    readers=(
        Reader("json", _read_monitor_json, lambda probe: "t_start" in probe.names),
        Reader("json", pass_over, _repeats_progress),
        Reader("delimited", _read_monitor_csv, _is_monitor_csv),
        Reader("npz", _read_evaluations, _is_evaluations, stable_rows=_evaluations),
    ),
)
