"""Reading everything that a version rests on, and noting what is wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import pyarrow as pa

from expstore.dataset.selection import Selection
from expstore.errors import DamageError
from expstore.schema.columns import Array
from expstore.storage import episode_files, eval_files, spans
from expstore.storage.entry import Entry, Shard
from expstore.storage.files import File
from expstore.storage.log import entry_path
from expstore.storage.parallel import fetch_ahead
from expstore.storage.run_log import RunLog, RunState
from expstore.storage.shard_reader import read_blocks
from expstore.storage.spans import Extent
from expstore.storage.state import State

_NAMED = 20
# A wider range of ids spans the gap between two writers' own.
_WIDEST_RANGE = 10**7
_Item = TypeVar("_Item")


class Examination:
    def __init__(self, state: State, progress: Callable[[int], None] | None = None) -> None:
        self.state, self._log, self._folder = state, state.log, state.log.folder
        # What is wrong with each damaged file, by its path.
        self.problems: dict[str, str] = {}
        self.bad_entries: list[str] = []
        # Of the episodes table, the evals table and imported metrics.
        self.bad_episode_files: list[str] = []
        self.bad_checkpoints: list[Extent] = []
        self.bad_shards: list[Shard] = []
        self.bad_run_files: list[tuple[RunLog, str]] = []
        self.rescued_evals: list[pa.Table] = []
        self._incomplete: set[int] = set()  # Versions whose rows could not all be read.

        for run in RunLog.all(self._folder, self._log.timeout):
            with self._noting(run.directory, self.bad_entries, run.directory):
                self._read_run(run, run.poll())

        tables = list(self._read_log())
        self.rescued = list(self._read_checkpoints())
        tables += self.rescued
        # From the sound files alone.
        self.episodes = episode_files.resolve(tables)
        self.deleted = episode_files.deleted(tables)
        runs = [np.empty((0, 3), np.int64)]
        for shard in state.shards:
            with self._noting(shard.file.path, self.bad_shards, shard):
                runs += list(self._runs_in(shard))
            if progress:
                progress(1)
        if self.bad_shards:
            state.latest().check_not_vacuumed(state.version)
        sound = np.concatenate(runs)
        self.broken, self.uncounted = self._compare(sound)
        self.broken = np.union1d(self.broken, self._untraceable())
        self.uncounted = {id: n for id, n in self.uncounted.items() if id not in self.broken}
        # The steps that go with the damaged shards, and with the broken episodes.
        _, first, last = sound[np.isin(sound[:, 0], self.broken)].T
        self.lost_steps = int((last - first + 1).sum()) + sum(s.file.rows for s in self.bad_shards)

    def raise_problems(self) -> None:
        problems = list(self.problems.values())
        if not problems and (len(self.broken) or self.uncounted):
            some = sorted([*self.broken.tolist(), *self.uncounted])[:_NAMED]
            problems = [f"the shards and the episodes table disagree about episodes {some}"]
        if problems:
            more = [f"and {len(problems) - _NAMED:,} more"] if len(problems) > _NAMED else []
            listed = "; ".join(problems[:_NAMED] + more)
            raise DamageError(f"{listed}; 'expstore repair' shows what can be done")

    @contextmanager
    def _noting(self, path: str, found: list[_Item], item: _Item) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            self.problems[path] = str(error)
            found.append(item)

    def _read_log(self) -> Iterator[pa.Table]:
        def read(version: int) -> list[pa.Table]:
            tables: list[pa.Table] = []
            with self._noting(entry_path(version), self.bad_entries, entry_path(version)):
                entry = self._log.entry(version)
                tables = self._read_episodes(entry)
                if not any(file.path in self.problems for file in (*entry.episodes, *entry.evals)):
                    return tables
            self._incomplete.add(version)
            return tables

        versions = range(self.state.version + 1)
        for tables in fetch_ahead(read, versions, overlap=self._folder.is_remote):
            yield from tables

    def _read_episodes(self, entry: Entry) -> list[pa.Table]:
        tables = []
        for file in entry.episodes:
            if file.path not in self.state.dropped:
                with self._noting(file.path, self.bad_episode_files, file.path):
                    tables.append(episode_files.read(self._folder, file))
                if file.path in self.problems and entry.operation in ("delete", "repair"):
                    self.problems[file.path] += " (the episodes that it deleted may return)"
        for file in entry.evals:
            if file.path not in self.state.dropped:
                with self._noting(file.path, self.bad_episode_files, file.path):
                    eval_files.read(self._folder, file)
                if file.path in self.problems:
                    self.problems[file.path] += f" (it held {file.rows:,} rows of an evaluation)"
        for file in entry.metrics:
            if file.path not in self.state.dropped:
                with self._noting(file.path, self.bad_episode_files, file.path):
                    file.read(self._folder)
        return tables

    def _read_run(self, run: RunLog, state: RunState) -> None:
        for file in state.files:
            with self._noting(file.path, self.bad_run_files, (run, file.path)):
                try:
                    file.read(self._folder)
                except DamageError:
                    # A live run may have replaced it since.
                    if any(file.path == live.path for live in run.poll().files):
                        raise
            if file.path in self.problems:
                slots = [
                    f"weights of slot {s!r}" for s, held in state.weights.items() if file in held
                ]
                what = slots[0] if slots else f"{file.rows:,} rows of metrics"
                self.problems[file.path] += f" (it held {what})"

    def _read_checkpoints(self) -> Iterator[pa.Table]:
        """They may hold the only sound copy of a damaged episodes file's rows."""
        for extent in spans.list_checkpoints(self._log):
            if extent.last <= self.state.version:
                with self._noting(extent.path, self.bad_checkpoints, extent):
                    entry = spans.read_checkpoint(self._log, extent)
                    if entry.manifest:
                        entry.manifest.read(self._folder)
                    tables = [episode_files.read(self._folder, f) for f in _own(entry.episodes)]
                    evals = [eval_files.read(self._folder, f) for f in _own(entry.evals)]
                    if any(extent.first <= v <= extent.last for v in self._incomplete):
                        self.rescued_evals += evals
                        yield from tables

    def _runs_in(self, shard: Shard) -> Iterator[Array]:
        """(episode, first t, last t) for each run of consecutive steps, decoding every column."""
        schema = self.state.schema
        for block in read_blocks(
            self._folder, schema, [shard], list(schema.stored.values()), verify=True
        ):
            episode, t = block["episode"], block["t"]
            opens = np.append(True, (np.diff(episode) != 0) | (np.diff(t) != 1))
            ids = episode[opens]
            if not np.any(
                [(first <= ids) & (ids <= last) for first, last in shard.episodes], axis=0
            ).all():
                raise DamageError(
                    f"{self._folder.locate(shard.file.path)} holds episodes that the log leaves out"
                )
            yield np.stack([ids, t[opens], t[np.append(opens[1:], True)]], axis=1)

    def _untraceable(self) -> Array:
        """The episodes that may have had steps in a shard whose episode rows are lost as well."""
        lost = [shard for shard in self.bad_shards if shard.commit in self._incomplete]
        ranges = [
            np.arange(a, b + 1)
            for shard in lost
            for a, b in shard.episodes
            if b - a < _WIDEST_RANGE
        ]
        is_finished = self.episodes["outcome"].to_numpy() != "unfinished"
        settled = np.append(self.episodes["episode"].to_numpy()[is_finished], self.deleted)
        return np.setdiff1d(np.concatenate([np.empty(0, np.int64), *ranges]), settled)

    def _compare(self, runs: Array) -> tuple[Array, dict[int, int]]:
        """The episodes with steps missing, and the lengths of those that the table cuts short."""
        runs = runs[~np.isin(runs[:, 0], self.deleted)]
        episode, first, last = runs[np.argsort(runs[:, 0], kind="stable")].T
        opens = np.diff(episode, prepend=-1) != 0
        has_gap = first != np.where(opens, 0, np.roll(last, 1) + 1)
        ids, lengths = episode[opens], last[np.roll(opens, -1)] + 1

        listed = Selection.of(self.state, self.episodes)
        expected = np.zeros_like(lengths)
        expected[np.isin(ids, listed.ids)] = listed.stop[np.isin(listed.ids, ids)]
        broken = np.union1d(
            np.union1d(episode[has_gap], ids[lengths < expected]), np.setdiff1d(listed.ids, ids)
        )
        is_uncounted = (lengths > expected) & ~np.isin(ids, broken)
        return broken, dict(
            zip(ids[is_uncounted].tolist(), lengths[is_uncounted].tolist(), strict=True)
        )


def _own(files: list[File]) -> list[File]:
    return [file for file in files if file.path.startswith(spans.CHECKPOINTS)]


def check_snapshots(state: State) -> None:
    """Check the shards that only snapshots still need."""
    checked = {shard.file.path for shard in state.shards}
    for name, version in state.snapshots.items():
        for shard in State.load(state.log, version).shards:
            if shard.file.path not in checked:
                checked.add(shard.file.path)
                try:
                    shard.file.read(state.log.folder)
                except DamageError as error:
                    if name in state.latest().snapshots:
                        raise DamageError(
                            f"{error}; restore it, or drop the snapshot {name!r}"
                        ) from error
