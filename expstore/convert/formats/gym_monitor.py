"""The episodes that gym's Monitor logs in `stats.json`, with their env from its manifest."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import repeat
from typing import Any

from expstore.convert.containers import text
from expstore.convert.formats.declaration import Format, Reader, pass_over
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import Notes
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile, reading

_TYPES = {"t": "train", "e": "eval"}
# gym 0.21 and 0.22 wrote a clock that starts anywhere. No real date is before this, in 2001.
_EARLIEST = 10**9


def _is_stats(probe: Probe) -> bool:
    return {"episode_lengths", "episode_rewards"} <= set(probe.names)


def _is_manifest(probe: Probe) -> bool:
    return {"stats", "env_info"} <= set(probe.names) and not probe.is_alone


def _read(file: SourceFile, destination: Destination) -> None:
    stats = text.document(file)
    lengths = stats["episode_lengths"]
    returns = stats["episode_rewards"]
    ends = stats.get("timestamps") or [None] * len(lengths)
    if not len(lengths) == len(returns) == len(ends):
        raise ValueError("its lists of lengths, rewards and timestamps differ in length")
    common = _from_manifest(file, destination.notes)
    types = _episode_types(stats, destination.notes)
    start = stats.get("initial_reset_timestamp")
    for number, (length, total, end) in enumerate(zip(lengths, returns, ends, strict=True)):
        row = {"episode_length": length, "episode_return": total, "source_episode": number}
        row |= {"episode_type": types[number], **common}
        row |= episode_times(start, end, destination.notes)
        destination.add_episode(f"{file.location}, episode {number}", row)
        start = end


def _stable_rows(file: SourceFile) -> Iterable[object]:
    stats = text.document(file)
    ends = stats.get("timestamps") or repeat(0)
    returns = stats.get("episode_rewards") or repeat(0)
    return zip(ends, returns, stats["episode_lengths"], strict=False)


def _from_manifest(file: SourceFile, notes: Notes) -> dict[str, Any]:
    name = file.base.replace("episode_batch", "manifest").replace(".stats.", ".manifest.")
    beside = file.beside(name)
    if beside is None or beside is file:
        notes.add("# gym Monitor file(s) came without a manifest, so env_id is null")
        return {}
    with reading(beside.location):
        manifest = text.document(beside)
        seeds = manifest.get("seeds")
        # They seed the env once and not each episode, and may exceed int64.
        seed = " ".join(map(str, seeds)) if seeds else None
        return {"env_id": manifest["env_info"].get("env_id"), "env_seed": seed}


def _episode_types(stats: dict[str, Any], notes: Notes) -> list[str | None]:
    """The type of each episode. Gym logs one for each reset, which need not have led to one."""
    given = stats.get("episode_types") or []
    episodes = len(stats["episode_lengths"])
    if len(set(given)) == 1:
        given = given[:1] * episodes
    if len(given) - episodes in (0, 1):
        return [_TYPES.get(kind, kind) for kind in given]
    if given:
        notes.add("episode_types cannot be matched with the episodes, and was left out")
    return [None] * episodes


def episode_times(start: float | None, end: float | None, notes: Notes) -> dict[str, Any]:
    """The columns for an episode's start and end, which are given in seconds since 1970."""
    if end is not None and end < _EARLIEST:
        notes.add("the timestamps are not dates, so only each episode's 'seconds' are kept")
        return {"seconds": None if start is None else end - start}
    times = {"started_at": start, "ended_at": end}
    try:
        return {name: datetime.fromtimestamp(time, UTC) for name, time in times.items() if time}
    except (ValueError, OverflowError, OSError) as error:
        raise ValueError(f"the time {end!r} is no number of seconds since 1970") from error


GYM_MONITOR = Format(
    "gym-monitor",
    readers=(
        Reader("json", pass_over, _is_manifest),
        Reader("json", _read, _is_stats, stable_rows=_stable_rows),
    ),
)
