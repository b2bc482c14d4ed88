"""How a store is growing, for somebody who looks at it again and again."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import polars as pl

from expstore.dataset.view import View
from expstore.storage.log.log import Log

# This spans several commits of a writer that commits once a minute.
RATE_WINDOW = timedelta(minutes=5)
_RECENT_EPISODES = 100
_ENTRIES_AT_ONCE = 16
_COLUMNS = ["episode", "episode_length", "episode_return", "ended_at", "_has_steps"]


class _Commit(NamedTuple):
    time: datetime
    # The steps that a writer added. Those of an import or a compaction are not new experience.
    steps: int
    # A writer begins with such a commit, to claim its episode ids.
    is_claim: bool


class Activity:
    """Sums up ever later versions of one store. It reads the log, and never a shard."""

    def __init__(self) -> None:
        self._version = -1
        # These are the commits of the last `RATE_WINDOW`, and the one before them.
        self._commits: deque[_Commit] = deque()

    def summary(self, view: View) -> dict[str, Any]:
        """The view's counts and recent returns, and the rate of the whole store."""
        self._follow(view.log, view.state.version)
        episodes = pl.DataFrame(view.episodes.select(_COLUMNS))
        return {
            "store": view.log.folder.uri,
            "version": view.state.version,
            "committed_at": self._commits[-1].time,
            "steps": episodes["episode_length"].filter(episodes["_has_steps"]).sum(),
            "episodes": len(episodes),
            "steps_per_second": self._rate(),
            "recent_returns": _recent_returns(episodes),
        }

    def _follow(self, log: Log, version: int) -> None:
        new: list[_Commit] = []
        for commit in _newest_first(log, range(self._version + 1, version + 1)):
            new.append(commit)
            if commit.time <= new[0].time - RATE_WINDOW:
                break
        self._version = version
        commits = self._commits
        commits.extend(reversed(new))
        start = commits[-1].time - RATE_WINDOW
        while len(commits) > 1 and commits[1].time <= start:
            commits.popleft()

    def _rate(self) -> float | None:
        """Steps a second by the commits' own times, so that it does not matter when we look."""
        before, *recent = self._commits
        writes = [commit for commit in recent if commit.steps]
        if not writes:
            return None
        # If the first of the writers began within the window, the idle time before does not count.
        first = next(commit for commit in recent if commit.steps or commit.is_claim)
        start = first.time if first.is_claim else before.time
        seconds = (writes[-1].time - start).total_seconds()
        return sum(commit.steps for commit in writes) / seconds if seconds > 0 else None


def _newest_first(log: Log, versions: range) -> Iterator[_Commit]:
    backwards = versions[::-1]
    for at in range(0, len(backwards), _ENTRIES_AT_ONCE):
        for entry in log.entries(backwards[at : at + _ENTRIES_AT_ONCE]):
            shards = entry.steps if entry.operation == "append" else []
            steps = sum(shard.rows for shard in shards)
            yield _Commit(entry.made_at, steps, is_claim=entry.operation == "define")


def _recent_returns(episodes: pl.DataFrame) -> dict[str, Any]:
    finished = episodes.lazy().drop_nulls("episode_return").select("ended_at", "episode_return")
    # Rows are in the order of their ids, and only a recorder says when an episode ended.
    recent = finished.tail(_RECENT_EPISODES).collect()
    if not recent["ended_at"].tail(1).has_nulls():
        recent = finished.top_k(_RECENT_EPISODES, by="ended_at").collect()
    returns = recent["episode_return"]
    return {
        "count": len(returns),
        "mean": returns.mean(),
        "min": returns.min(),
        "max": returns.max(),
    }
