"""A user's own table of steps, episodes, scores or metrics."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import polars as pl

from expstore.convert import names, own_exports
from expstore.convert.containers import chunks
from expstore.convert.containers.chunks import Chunk, rows_of
from expstore.convert.containers.column_types import typed_chunks
from expstore.convert.containers.delimited import Delimited
from expstore.convert.formats.declaration import Format, Reader
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import ImportOptions, Notes
from expstore.convert.sources.files import SourceFile, reading
from expstore.schema.columns import FLAGS
from expstore.schema.episode_rows import Row
from expstore.schema.episodes import EPISODE_SCHEMA, as_scalar
from expstore.schema.nesting import flat_dict, root_of
from expstore.storage.tables.metric_files import METRICS
from expstore.support.strict_json import to_json

_SUMMARIES = ("total", "sum", "mean", "median", "average")
_STEP_FLAGS = ("done", "has_next")
_TIMES = ("started_at", "ended_at")


def _read_parquet(file: SourceFile, destination: Destination) -> None:
    _read(chunks.parquet_chunks(file), file, destination)


def _read_json(file: SourceFile, destination: Destination) -> None:
    _read(chunks.json_chunks(file, destination.notes.skip), file, destination)


def _read_delimited(file: SourceFile, destination: Destination) -> None:
    notes = destination.notes
    table = Delimited(file, destination.options.rename)
    roles = _roles(table, destination.options)
    if table.title:
        notes.add(f"the lines above the header were left out: {table.title[:60]!r}")
    source = typed_chunks(table, roles, destination.options, notes, is_lenient=False)
    _read(source, file, destination)
    if table.has_unnamed_values:
        notes.add("a column with no name was left out")


def _roles(table: Delimited, options: ImportOptions) -> dict[str, str]:
    """Our name for each header. The elements of a vector have the vector's."""
    renamed = names.mapped(table.header, options.rename)
    kind = options.table or names.table_for(list(renamed.values()))
    ours = names.canonical(renamed.values(), kind)
    if kind != "steps" and table.is_own_export:
        # All its other columns are tags, whatever their names suggest.
        ours = {name: role for name, role in ours.items() if role in EPISODE_SCHEMA.names}
    else:
        for base, members in names.vectors(renamed.values()).items():
            ours |= dict.fromkeys(members, names.canonical([base], kind)[base])
    if kind != "steps":
        ours = {name: role for name, role in ours.items() if role not in _STEP_FLAGS}
    return {header: ours[name] for header, name in renamed.items() if name in ours}


def _is_part(file: SourceFile) -> bool:
    """Whether this is one of many files that make a table."""
    return file.base.startswith("part-") or bool(file.partition)


def _series_of(file: SourceFile) -> tuple[str, int] | None:
    # The parts of one table share the folder above their partitions.
    return (re.sub("(^|/)[^/]*=.*", "", file.folder), 0) if _is_part(file) else None


def _read(source: Iterable[Chunk], file: SourceFile, destination: Destination) -> None:
    """Add the rows to the table that the user chose, or else that the first chunk's names show."""
    steps = destination.steps
    kind = destination.options.table
    for chunk in source:
        if chunk.follows_gap:
            steps.trajectories.note_missing_rows()
        if not any(map(len, chunk.columns.values())):
            continue
        partition = {name: [value] * len(chunk.numbers) for name, value in file.partition.items()}
        if chunk.own_paths and kind in (None, "steps"):
            exported, others = steps.split_exported(partition | chunk.columns, chunk.own_paths)
            steps.add_exported(exported, _with_vectors(others), destination.tags)
            continue
        columns = steps.renamed(partition | chunk.columns)
        kind = kind or names.table_for(list(columns))
        if kind != "steps":
            for number, row in enumerate(rows_of(steps.with_our_names(columns, kind))):
                with reading(chunk.where(number)):
                    _add_row(row, kind, chunk.where(number), file, destination)
            continue
        columns = steps.with_our_names(_with_vectors(columns), kind)
        if not {root_of(name) for name in columns} & {"obs", "action", "reward"}:
            raise ValueError(f"it has no obs, action or reward among {list(columns)}")
        steps.add(columns, destination.tags)
        if chunk.is_whole:
            steps.end()


def _add_row(row: Row, kind: str, where: str, file: SourceFile, destination: Destination) -> None:
    notes = destination.notes
    if any(str(row.get(name)).lower() in _SUMMARIES for name in ("env_id", "episode")):
        notes.skip(where, "it sums up the other rows")
    elif kind == "episodes":
        destination.add_episode(where, _episode(row, notes, needed="episode_length"))
    elif kind == "metrics":
        destination.add_metric(_metric(row, row.get("run") or destination.name_for(file), notes))
    else:
        if (name := row.pop("name", None)) is None:
            name = destination.name_for(file, of_folder=_is_part(file))
        else:
            name = destination.free_name(str(name))
        destination.add_evals(name, [_episode(row, notes, needed="episode_return")])


def _with_vectors(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns, with numbers such as `obs_0` and `obs_1` joined into `obs`."""
    for base, members in names.vectors(columns).items():
        frame = pl.DataFrame([pl.Series(name, columns[name], strict=False) for name in members])
        if all(dtype.is_numeric() or dtype in (pl.Boolean, pl.Null) for dtype in frame.dtypes):
            is_empty = frame.select(pl.all_horizontal(pl.all().is_null())).to_series()
            frame = _in_one_dtype(frame, has_holes=any(frame.filter(~is_empty).null_count().row(0)))
            columns = {name: cells for name, cells in columns.items() if name not in members}
            if not is_empty.all():
                vector = pl.when(~is_empty).then(pl.concat_arr(pl.all()))
                columns[base] = frame.select(vector).to_series().to_arrow()
    return columns


def _in_one_dtype(frame: pl.DataFrame, *, has_holes: bool) -> pl.DataFrame:
    if len(set(frame.dtypes)) == 1 and not has_holes:
        return frame
    if not (has_holes or any(dtype.is_float() for dtype in frame.dtypes)):
        return frame.cast(pl.Int64)
    for cells in frame:
        if cells.dtype.is_integer() and (cells.cast(pl.Int128).abs() > 2**53).any():
            raise ValueError(
                f"column {cells.name!r} has integers that its vector of floats would round; "
                "give it another name with --map"
            )
    # An empty cell is how spreadsheets and pandas save NaN.
    return frame.cast(pl.Float64).fill_null(float("nan"))


def _episode(row: Row, notes: Notes, needed: str) -> Row:
    if needed not in row:
        raise ValueError(
            f"it has no {needed} among {list(row)}; name it with --map THEIRS={needed}"
        )
    # In our own export, a column with a flag's name is a tag.
    flags = () if own_exports.table_of(row) else FLAGS
    if "episode" in row:
        episode = row.pop("episode")
        row.setdefault("source_episode", episode)
    for flag in flags:
        value = row.pop(flag, None)
        if value not in (None, 0, 1):
            raise ValueError(f"column {flag!r} must be true or false, and has {value!r}")
        if value and row.get("outcome") is None:
            row["outcome"] = flag
    for name in _TIMES:
        row[name] = _time(name, row.get(name), notes)
    if isinstance(row.get("reset_seed"), str):
        row["reset_seed"] = int(row["reset_seed"])
    if row.get("env_id") is not None:
        row["env_id"] = str(row["env_id"])
    return flat_tags(row)


def flat_tags(row: Mapping[str, Any]) -> Row:
    """Dicts become columns of their own, and what no tag can hold becomes JSON."""
    flat = flat_dict(dict(row))
    for name, value in flat.items():
        if name not in (*_TIMES, "reset_seed") and value is not None and as_scalar(value) is None:
            flat[name] = to_json(value).strip('"')
    return flat


def _metric(row: Row, run: str, notes: Notes) -> Row:
    defaults = {"run": run, "group": "train"}
    if others := row.keys() - set(METRICS.names):
        raise ValueError(
            f"the metrics table has no {min(others)!r}; leave it out with --map {min(others)}="
        )
    numbers = [row.get("step"), row.get("value"), *(row.get("values") or ())]
    if not all(isinstance(n, int | float | None) for n in numbers) or (row.get("step") or 0) % 1:
        raise ValueError("a metric's step must be a whole number, and its values numbers")
    cells = defaults | {name: value for name, value in row.items() if value is not None}
    texts = {name: str(cells[name]) for name in ("run", "group", "name")}
    return cells | texts | {"time": _time("time", cells.get("time"), notes)}


def _time(name: str, value: Any, notes: Notes) -> datetime | None:
    if value is None:
        return None
    try:
        if isinstance(value, int | float):
            return datetime.fromtimestamp(value, UTC)
        time = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
    except (ValueError, OverflowError, OSError) as error:
        raise ValueError(
            f"column {name!r} has {value!r}, which is neither an ISO 8601 time nor seconds since "
            f"1970; keep it as it is with --map {name}=source_{name}"
        ) from error
    if time.tzinfo is None:
        notes.add("times with no zone were taken as UTC")
        return time.replace(tzinfo=UTC)
    return time


TABLE = Format(
    "table",
    other_names=("csv", "tsv", "json", "jsonl", "parquet"),
    readers=(
        Reader("parquet", _read_parquet),
        Reader("json", _read_json),
        Reader("delimited", _read_delimited),
    ),
    series_of=_series_of,
)
