"""A user's own table of steps, episodes, scores or metrics."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from expstore.convert import curve_names, names, own_exports
from expstore.convert.containers import chunks
from expstore.convert.containers.chunks import Chunk, as_list, rows_of
from expstore.convert.containers.text_tables.delimited import Delimited
from expstore.convert.containers.text_tables.summary_rows import SUMS_UP
from expstore.convert.containers.text_tables.typed_rows import typed_chunks
from expstore.convert.formats.curves import Curves
from expstore.convert.formats.declaration import Format, Reader
from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.times import as_time
from expstore.convert.ingest.vectors import with_vectors
from expstore.convert.options import Notes
from expstore.convert.sources.files import SourceFile, reading
from expstore.schema.columns import FLAGS
from expstore.schema.episode_rows import Row
from expstore.schema.episodes import EPISODE_SCHEMA, as_scalar
from expstore.schema.nesting import flat_dict
from expstore.storage.tables.metric_files import METRICS
from expstore.support.notices import listed
from expstore.support.strict_json import to_json

_SUMMARIES = ("total", "sum", "mean", "median", "average")
_STEP_FLAGS = ("done", *names.NEGATED, "has_next")
_TIMES = ("started_at", "ended_at")


def _read_parquet(file: SourceFile, destination: Destination) -> None:
    _read(chunks.parquet_chunks(file), file, destination)


def _read_json(file: SourceFile, destination: Destination) -> None:
    _read(chunks.json_chunks(file, destination.notes.skip), file, destination)


def _read_delimited(file: SourceFile, destination: Destination) -> None:
    notes = destination.notes
    options = destination.options
    table = Delimited(file, options.rename)
    table.is_own_export |= table.header == METRICS.names
    renamed = names.mapped(table.header, options.rename)
    kind = options.table or names.table_for(list(renamed.values()))
    is_curve = kind == "metrics" and names.are_wide(renamed.values())
    table.has_exact_names |= is_curve
    if table.title:
        notes.add(f"the lines above the header were left out: {table.title[:60]!r}")
    roles = _roles(table, renamed, kind)
    # An import can add metrics but never correct one, so a line that may be cut short has to wait.
    is_live = is_curve and not curve_names.LIVE_STEPS.isdisjoint(table.header)
    source = typed_chunks(table, roles, options, notes, is_lenient=False, needs_line_ending=is_live)
    _read(source, file, destination, kind)
    if table.has_unnamed_values:
        notes.add("a column with no name was left out")


def _roles(table: Delimited, renamed: Mapping[str, str], kind: str) -> dict[str, str]:
    """Our name for each header. The elements of a vector have the vector's."""
    if kind == "metrics" and names.are_wide(renamed.values()):
        labels = ("run", "group")
        return {old: "metric" for old, new in renamed.items() if names.tidy(new) not in labels}
    ours = names.canonical(renamed.values(), kind)
    if kind in ("episodes", "evals") and table.is_own_export:
        # All its other columns are tags, whatever their names suggest.
        ours = {name: role for name, role in ours.items() if role in EPISODE_SCHEMA.names}
    else:
        for base, members in names.vectors(renamed.values()).items():
            ours |= dict.fromkeys(members, names.canonical([base], kind)[base])
    if kind != "steps":
        ours = {name: role for name, role in ours.items() if role not in _STEP_FLAGS}
    if kind in ("episodes", "evals"):
        built_in = (*EPISODE_SCHEMA.names, *FLAGS, "index")
        ours |= {name: "tag" for name in renamed.values() if ours.get(name) not in built_in}
    return {header: ours[name] for header, name in renamed.items() if name in ours}


def _is_part(file: SourceFile) -> bool:
    """Whether this is one of many files that make a table."""
    return file.base.startswith("part-") or bool(file.partition)


def _series_of(file: SourceFile) -> tuple[str, int] | None:
    # The parts of one table share the folder above their partitions.
    return (re.sub("(^|/)[^/]*=.*", "", file.folder), 0) if _is_part(file) else None


def _read(
    source: Iterable[Chunk], file: SourceFile, destination: Destination, kind: str | None = None
) -> None:
    """Add the rows to the table that the user chose, or else that the first chunk shows."""
    steps = destination.steps
    notes = destination.notes
    kind = kind or destination.options.table
    may_be_returns = destination.options.table is None
    curves = Curves(file, destination)
    for chunk in source:
        destination.last_row.may_be_cut = chunk.is_unended
        if chunk.follows_gap:
            steps.trajectories.note_missing_rows()
        if not any(map(len, chunk.columns.values())):
            continue
        partition = {name: [value] * len(chunk.numbers) for name, value in file.partition.items()}
        if chunk.own_paths and kind in (None, "steps"):
            exported, others = steps.split_exported(partition | chunk.columns, chunk.own_paths)
            steps.add_exported(exported, with_vectors(others), destination.tags)
            continue
        columns = steps.renamed(partition | chunk.columns)
        kind = kind or names.table_for(list(columns))
        if kind == "steps" and may_be_returns and _are_returns(columns):
            kind = "evals"
            notes.add(
                "no row follows on another in an episode, so each 'reward' was taken for a return; "
                "see --table"
            )
        may_be_returns = False
        if kind == "metrics":
            curves.add(columns, list(map(chunk.where, range(len(chunk.numbers)))))
        elif kind == "steps":
            _add_steps(columns, destination)
            if chunk.is_whole:
                steps.end()
        else:
            for number, row in enumerate(rows_of(steps.with_our_names(columns, kind))):
                with reading(chunk.where(number)):
                    _add_row(row, kind, chunk.where(number), file, destination)
    curves.finish()


def _are_returns(columns: Mapping[str, Any]) -> bool:
    """Whether columns such as `episode,timestep,reward` are a learning curve, and not steps."""
    if names.show_steps(columns):
        return False
    ours = {role: name for name, role in names.canonical(columns, "steps").items()}
    if not {"episode", "t"} <= ours.keys():
        return False
    episodes = list(map(str, as_list(columns[ours["episode"]])))
    times = as_list(columns[ours["t"]])
    if not all(isinstance(t, int | float) for t in times):
        return False
    rows = set(zip(episodes, times, strict=True))
    if any((episode, t + 1) in rows for episode, t in rows):
        return False
    # Episodes of one step have a `t` of 0 or 1, or share a counter. Longer ones may be strided.
    is_counter = len(times) > 1 and all(b - a == 1 for a, b in pairwise(times))
    begin_anew = 2 * len({episode for episode, t in rows if t <= 1}) > len(set(episodes))
    are_strided = 2 * sum(a == b for a, b in pairwise(episodes)) >= len(episodes)
    return not (is_counter or begin_anew or are_strided)


def _add_steps(columns: dict[str, Any], destination: Destination) -> None:
    columns = destination.steps.with_our_names(with_vectors(columns), "steps")
    if not any(map(names.is_core, columns)):
        raise ValueError(f"it has no obs, action or reward among {listed(columns)}")
    rewards = columns.get("reward", [])
    blanks = rewards.count(None) if isinstance(rewards, list) else getattr(rewards, "null_count", 0)
    destination.notes.add("# step(s) [has|have] a blank reward, which returns leave out", blanks)
    destination.steps.add(columns, destination.tags)


def _add_row(row: Row, kind: str, where: str, file: SourceFile, destination: Destination) -> None:
    notes = destination.notes
    if any(str(row.get(name)).lower() in _SUMMARIES for name in ("env_id", "episode")):
        notes.skip(where, SUMS_UP)
    elif kind == "episodes":
        destination.add_episode(where, _episode(row, notes, needed="episode_length"))
    else:
        if (name := row.pop("name", None)) is None:
            name = destination.name_for(file, of_folder=_is_part(file))
        else:
            name = destination.free_name(str(name))
        destination.add_evals(name, [_episode(row, notes, needed="episode_return")])


def _episode(row: Row, notes: Notes, needed: str) -> Row:
    if needed not in row:
        raise ValueError(
            f"it has no {needed} among {listed(row)}; name it with --map THEIRS={needed}"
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
        row[name] = as_time(name, row.get(name), notes)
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
