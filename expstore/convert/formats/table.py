"""A user's own table of steps, episodes, scores or metrics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import polars as pl

from expstore.convert import names, own_exports
from expstore.convert.containers import chunks
from expstore.convert.containers.chunks import Chunk, as_list
from expstore.convert.containers.column_types import ColumnTypes, is_missing
from expstore.convert.containers.delimited import Delimited
from expstore.convert.ingest.destination import Destination
from expstore.convert.sources.files import File, reading
from expstore.schema.columns import FLAGS
from expstore.schema.episode_rows import Row
from expstore.schema.episodes import BUILT_IN, as_scalar
from expstore.schema.nesting import flat_dict, root_of
from expstore.storage.tables.metric_files import METRICS
from expstore.support.strict_json import to_json

_SUMMARIES = ("total", "sum", "mean", "median", "average")
_STEP_FLAGS = ("done", "has_next")
_FLAGS = (*FLAGS, *_STEP_FLAGS)
_VECTORS = ("obs", "next_obs", "action")
_NUMBERS = (*_VECTORS, "reward", "episode_return", "episode_length", "value")
# NumPy prints only the ends of a long array.
_ABRIDGED = r"(?s)^(array\()?\[.*[\d.\]]\s*,?\s+\.\.\.,?\s+[-\d\[]"


def read_parquet(file: File, to: Destination) -> None:
    _read(chunks.parquet_chunks(file), file, to)


def read_json(file: File, to: Destination) -> None:
    _read(chunks.json_chunks(file, to.notes.skip), file, to)


def read_delimited(file: File, to: Destination) -> None:
    table = Delimited(file, to.options.rename)
    given = names.mapped(table.header, to.options.rename)
    kind = to.options.table or names.table_for(list(given.values()))
    ours = names.canonical(given.values(), kind)
    if table.title:
        to.notes.add(f"the lines above the header were left out: {table.title[:60]!r}")
    roles = {header: ours[name] for header, name in given.items()}
    if kind != "steps" and table.is_own_export:
        # All its other columns are tags, whatever their names suggest.
        roles = {header: role for header, role in roles.items() if role in BUILT_IN.names}
    else:
        for base, members in names.vectors(given.values()).items():
            role = names.canonical([base], kind)[base]
            roles |= {header: role for header, name in given.items() if name in members}
    if kind != "steps":
        roles = {header: role for header, role in roles.items() if role not in _STEP_FLAGS}
    _read(typed_chunks(table, roles, to, is_lenient=False), file, to)
    if table.has_unnamed_values:
        to.notes.add("a column with no name was left out")


def typed_chunks(
    table: Delimited, roles: Mapping[str, str], to: Destination, *, is_lenient: bool
) -> Iterator[Chunk]:
    """`roles` gives our name for each header. Text where a number belongs is an error.

    If `is_lenient`, it is taken for a torn row instead.
    """
    types = ColumnTypes(table, to.options.decimal)
    for numbers, frame, follows_gap in table.pieces(to.notes.skip):
        columns, is_torn = {}, pl.repeat(False, len(frame), eager=True)
        for cells in frame:
            role = roles.get(cells.name)
            if role in _VECTORS:
                _check_not_abridged(cells, numbers)
            # An observation or an action may be a word, unless most are numbers.
            is_number = role in _NUMBERS and not types.is_numeric(cells.name)
            if is_number and role in _VECTORS:
                is_number = 2 * types.floats(cells).count() >= cells.count()
            if role not in _FLAGS and not is_number:
                columns[cells.name] = types.values(cells)
                continue
            values = types.flags(cells) if role in _FLAGS else types.floats(cells)
            columns[cells.name] = values.to_arrow()
            for row in (values.is_null() & ~is_missing(cells) & ~is_torn).arg_true():
                expected = "true or false" if role in _FLAGS else "a number"
                reason = f"{cells.name!r} is {cells[row]!r}, which is not {expected}"
                is_cut = numbers[row] == types.last_line and cells.name == frame.columns[-1]
                if not (is_lenient or (is_cut and table.ends_abruptly())):
                    raise ValueError(f"line {numbers[row]}: {reason}")
                to.notes.skip(f"{table.file.location}, line {numbers[row]}", reason)
                is_torn[row] = True
        if is_torn.any():
            kept = (~is_torn).arg_true().to_list()
            columns = {name: _take(as_list(cells), kept) for name, cells in columns.items()}
            numbers = _take(numbers, kept)
        tidy = {table.name_of(name): cells for name, cells in columns.items()}
        yield Chunk(tidy, f"{table.file.location}, line", numbers, follows_gap)


def _check_not_abridged(cells: pl.Series, numbers: list[int]) -> None:
    if rows := cells.str.contains(_ABRIDGED).arg_true().to_list():
        raise ValueError(
            f"line {numbers[rows[0]]}: {cells.name!r} was saved with '...' in place of some of its "
            "values; save the table again with .tolist() on each array"
        )


def _take(values: list[Any], rows: list[int]) -> list[Any]:
    return [values[row] for row in rows]


def is_part(file: File) -> bool:
    """Of a table that is in many files."""
    return file.base.startswith("part-") or bool(file.partition)


def _read(source: Iterable[Chunk], file: File, to: Destination) -> None:
    kind = to.options.table
    for chunk in source:
        if chunk.follows_gap:
            to.steps.trajectories.doubt()
        if not any(map(len, chunk.columns.values())):
            continue
        partition = {name: [value] * len(chunk.numbers) for name, value in file.partition.items()}
        if chunk.own_paths and kind in (None, "steps"):
            own, others = to.steps.split_own(partition | chunk.columns, chunk.own_paths)
            to.steps.add_own(own, _with_vectors(others), to.tags)
            continue
        columns = to.steps.mapped(partition | chunk.columns)
        kind = kind or names.table_for(list(columns))
        columns = to.steps.ours(_with_vectors(columns) if kind == "steps" else columns, kind)
        if kind != "steps":
            for number, row in enumerate(rows_of(columns)):
                with reading(chunk.where(number)):
                    _add_row(row, kind, chunk.where(number), file, to)
            continue
        if not {root_of(name) for name in columns} & {"obs", "action", "reward"}:
            raise ValueError(f"it has no obs, action or reward among {list(columns)}")
        to.steps.add(columns, to.tags)
        if chunk.is_whole:
            to.steps.trajectories.end()


def _add_row(row: Row, kind: str, where: str, file: File, to: Destination) -> None:
    if any(str(row.get(name)).lower() in _SUMMARIES for name in ("env_id", "episode")):
        to.notes.skip(where, "it sums up the other rows")
    elif kind == "episodes":
        to.add_episode(where, _episode(row, to, "episode_length"))
    elif kind == "metrics":
        to.add_metric(_metric(row, row.get("run") or to.name_for(file), to))
    else:
        given = row.pop("name", None)
        name = (
            to.name_for(file, of_folder=is_part(file))
            if given is None
            else to.free_name(str(given))
        )
        to.add_evals(name, [_episode(row, to, "episode_return")])


def _with_vectors(columns: dict[str, Any]) -> dict[str, Any]:
    for base, members in names.vectors(columns).items():
        frame = pl.DataFrame([pl.Series(name, columns[name], strict=False) for name in members])
        if all(dtype.is_numeric() or dtype in (pl.Boolean, pl.Null) for dtype in frame.dtypes):
            is_empty = frame.select(pl.all_horizontal(pl.all().is_null())).to_series()
            frame = _in_one_dtype(frame, frame.filter(~is_empty).null_count().row(0))
            columns = {name: cells for name, cells in columns.items() if name not in members}
            if not is_empty.all():
                vector = pl.when(~is_empty).then(pl.concat_arr(pl.all()))
                columns[base] = frame.select(vector).to_series().to_arrow()
    return columns


def _in_one_dtype(frame: pl.DataFrame, holes: tuple[int, ...]) -> pl.DataFrame:
    if len(set(frame.dtypes)) == 1 and not any(holes):
        return frame
    if not (any(holes) or any(dtype.is_float() for dtype in frame.dtypes)):
        return frame.cast(pl.Int64)
    for cells in frame:
        if cells.dtype.is_integer() and (cells.cast(pl.Int128).abs() > 2**53).any():
            raise ValueError(
                f"column {cells.name!r} has integers that its vector of floats would round; "
                "give it another name with --map"
            )
    # An empty cell is how spreadsheets and pandas save NaN.
    return frame.cast(pl.Float64).fill_null(float("nan"))


def rows_of(columns: Mapping[str, Any]) -> Iterator[Row]:
    for cells in zip(*map(as_list, columns.values()), strict=True):
        yield dict(zip(columns, cells, strict=True))


def _episode(row: Row, to: Destination, needed: str) -> Row:
    if needed not in row:
        raise ValueError(
            f"it has no {needed} among {list(row)}; name it with --map THEIRS={needed}"
        )
    flags = () if own_exports.table_of(row) else FLAGS
    if "episode" in row:
        episode = row.pop("episode")
        row.setdefault("source_episode", episode)
    for flag in flags:
        if _is_set(flag, row.pop(flag, None)) and row.get("outcome") is None:
            row["outcome"] = flag
    for name in ("started_at", "ended_at"):
        row[name] = _time(name, row.get(name), to)
    if isinstance(row.get("reset_seed"), str):
        row["reset_seed"] = int(row["reset_seed"])
    if row.get("env_id") is not None:
        row["env_id"] = str(row["env_id"])
    return flat_tags(row)


def _is_set(flag: str, value: Any) -> bool:
    if value not in (None, 0, 1):
        raise ValueError(f"column {flag!r} must be true or false, and has {value!r}")
    return bool(value)


def flat_tags(row: Mapping[str, Any]) -> Row:
    """Dicts become columns of their own, and what no tag can hold becomes JSON."""
    flat: Row = {}
    for name, value in flat_dict(dict(row)).items():
        if name in ("started_at", "ended_at", "reset_seed") or value is None:
            flat[name] = value
        else:
            flat[name] = to_json(value).strip('"') if as_scalar(value) is None else value
    return flat


def _metric(row: Row, run: str, to: Destination) -> Row:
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
    return cells | texts | {"time": _time("time", cells.get("time"), to)}


def _time(name: str, value: Any, to: Destination) -> datetime | None:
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
        to.notes.add("times with no zone were taken as UTC")
        return time.replace(tzinfo=UTC)
    return time
