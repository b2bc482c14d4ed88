"""Episode statistics from gym's Monitor, and from that of baselines and Stable-Baselines3."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import repeat
from typing import Any

from expstore.convert.containers import chunks, text
from expstore.convert.containers.chunks import Chunk
from expstore.convert.containers.delimited import Delimited
from expstore.convert.formats import table as tables
from expstore.convert.ingest.destination import Destination
from expstore.convert.sources.files import File, reading

_TYPES = {"t": "train", "e": "eval"}
# gym 0.21 and 0.22 wrote a clock that starts anywhere. This is 2001.
_EARLIEST = 10**9
_ROLES = {"r": "episode_return", "l": "episode_length", "t": "value"}


def is_gym_stats(document: Any) -> bool:
    return isinstance(document, dict) and {"episode_lengths", "episode_rewards"} <= document.keys()


def is_gym_manifest(document: Any) -> bool:
    return isinstance(document, dict) and {"stats", "env_info"} <= document.keys()


def read_gym(file: File, to: Destination) -> None:
    stats = text.document(file)
    lengths, returns = stats["episode_lengths"], stats["episode_rewards"]
    ends = stats.get("timestamps") or [None] * len(lengths)
    if not len(lengths) == len(returns) == len(ends):
        raise ValueError("its lists of lengths, rewards and timestamps differ in length")
    common, types = _from_manifest(file, to), _episode_types(stats, to)
    start = stats.get("initial_reset_timestamp")
    for number, (length, total, end) in enumerate(zip(lengths, returns, ends, strict=True)):
        row = {"episode_length": length, "episode_return": total, "source_episode": number}
        row |= {"episode_type": types[number], **common, **_times(start, end, to)}
        to.add_episode(f"{file.location}, episode {number}", row)
        start = end


def gym_rows(file: File) -> Iterable[object]:
    stats = text.document(file)
    return zip(
        *(stats.get(name) or repeat(0) for name in ("timestamps", "episode_rewards")),
        stats["episode_lengths"],
        strict=False,
    )


def _from_manifest(file: File, to: Destination) -> dict[str, Any]:
    name = file.base.replace("episode_batch", "manifest").replace(".stats.", ".manifest.")
    beside = file.beside(name)
    if beside is None or beside is file:
        to.notes.add("# gym Monitor file(s) came without a manifest, so env_id is null")
        return {}
    with reading(beside.location):
        manifest = text.document(beside)
        seeds = manifest.get("seeds")
        # They seed the env once and not each episode, and may exceed int64.
        seed = " ".join(map(str, seeds)) if seeds else None
        return {"env_id": manifest["env_info"].get("env_id"), "env_seed": seed}


def _episode_types(stats: dict[str, Any], to: Destination) -> list[str | None]:
    """There is one for each reset, which need not have led to an episode."""
    given, episodes = stats.get("episode_types") or [], len(stats["episode_lengths"])
    if len(set(given)) == 1:
        given = given[:1] * episodes
    if len(given) - episodes in (0, 1):
        return [_TYPES.get(kind, kind) for kind in given]
    if given:
        to.notes.add("episode_types cannot be matched with the episodes, and was left out")
    return [None] * episodes


def _times(start: float | None, end: float | None, to: Destination) -> dict[str, Any]:
    if end is not None and end < _EARLIEST:
        to.notes.add("the timestamps are not dates, so only each episode's 'seconds' are kept")
        return {"seconds": None if start is None else end - start}
    times = {"started_at": start, "ended_at": end}
    return {name: datetime.fromtimestamp(time, UTC) for name, time in times.items() if time}


def is_monitor_csv(table: Delimited) -> bool:
    return {"r", "l", "t"} <= {name.lower() for name in table.header}


def read_monitor_csv(file: File, to: Destination) -> None:
    table = Delimited(file, {})
    roles = {name: _ROLES[name.lower()] for name in table.header if name.lower() in _ROLES}
    found = tables.typed_chunks(table, roles, to, is_lenient=True) if roles else ()
    _read_monitor(_header(table.title), found, to, table.later_titles)


def _header(title: str) -> dict[str, Any]:
    # A spreadsheet cuts this line at its commas, and doubles its quotes.
    start = re.search(r"t_start\W+([0-9]+(?:\.[0-9]+)?)", title)
    env = re.search(r'env_id"*: *"+([^"]+)"', title)
    return {"t_start": start and float(start[1]), "env_id": env and env[1]}


def read_monitor_json(file: File, to: Destination) -> None:
    _, _, header = next(text.records(file, to.notes.skip))
    _read_monitor(header, chunks.json_chunks(file, to.notes.skip), to, {})


def _read_monitor(
    header: dict[str, Any], found: Iterable[Chunk], to: Destination, titles: dict[int, str]
) -> None:
    """`titles` has the first lines of any further files that were joined to this one."""
    origin, env_id, before = header.get("t_start"), header.get("env_id"), 0.0
    for chunk in found:
        for number, row in enumerate(tables.rows_of(chunk.columns)):
            if row.get("t_start") is not None:
                continue
            while titles and min(titles) < chunk.numbers[number]:
                header = _header(titles.pop(min(titles)))
                origin, env_id, before = header["t_start"], header["env_id"], 0.0
            where = chunk.where(number)
            total, length, t = (row.pop(name, None) for name in _ROLES)
            if total is None or length is None or t is None or length % 1:
                to.notes.skip(where, "it lacks one of r, l and t")
                continue
            if t < before and origin:
                to.notes.add("'t' starts again in a file, so times from there on are not known")
                origin = None
            extras = {f"info/{name}": v for name, v in row.items() if name not in header}
            episode = tables.flat_tags(extras) | {"episode_return": total, "episode_length": length}
            if origin:
                episode |= _times(origin + before, origin + t, to)
            with reading(where):
                to.add_episode(where, episode | {"env_id": None if env_id == "None" else env_id})
            before = t
