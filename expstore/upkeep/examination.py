"""Reading everything that a version rests on, and noting what is wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from expstore.dataset.reading.selection import Selection
from expstore.errors import DamageError
from expstore.schema.arrays import Array
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.parallel import fetch_ahead
from expstore.storage.log import spans
from expstore.storage.log.spans import Extent
from expstore.storage.log.state import State
from expstore.storage.paths import CHECKPOINTS, entry_path
from expstore.storage.records.checkouts import CheckoutError
from expstore.storage.records.files import AbsentError, File, Shard
from expstore.storage.runs.run_log import RunLog
from expstore.storage.runs.run_state import RunState
from expstore.storage.shards.reader import read_blocks
from expstore.storage.tables import episode_files, eval_files
from expstore.support.notices import warn
from expstore.support.progress import Advance, Progress, reporting

_NAMED = 20
# A wider range of ids spans the gap between two writers' own.
_WIDEST_RANGE = 10**7
_Read = TypeVar("_Read")


class Examination:
    """Only a `DamageError` is noted. Any other error proves nothing, and ends the examination."""

    def __init__(self, state: State, advance: Advance) -> None:
        self.state = state
        self._log = state.log
        self._folder = state.log.folder
        # The paths of all that was read, and of the files among it that are missing or cut short.
        self.examined: list[str] = []
        self.absent: list[str] = []
        # What is wrong with each damaged file, by its path.
        self.problems: dict[str, str] = {}
        # For each of those, how to read it again, and the message that reading it gave.
        self.rereads: dict[str, tuple[Callable[[], object], str]] = {}
        self.bad_entries: list[str] = []
        # Of the episodes table, the evals table and imported metrics.
        self.bad_episode_files: list[str] = []
        self.bad_checkpoints: list[Extent] = []
        self.bad_shards: list[Shard] = []
        self.bad_run_files: list[tuple[RunLog, str]] = []
        # The rows that only checkpoints still have.
        self.rescued: list[pa.Table] = []
        self.rescued_evals: list[pa.Table] = []
        self._incomplete: set[int] = set()  # Versions whose rows could not all be read.

        tables = list(self._read_log())
        if self._folder.can_list:
            self._read_runs()
            self._read_checkpoints()
        else:
            warn(
                f"{self._folder.uri} cannot be listed, so its runs and checkpoints were not "
                "checked, only its log and the files that the log names; to check those too, "
                "use a copy on a disk or a server that lists folders"
            )
        tables += self.rescued
        # From the sound files alone.
        self.episodes = episode_files.resolve(tables)
        self.deleted = episode_files.deleted(tables)
        runs = [np.empty((0, 3), np.int64)]
        for shard in state.shards:
            found = self._examine(shard.path, partial(self._runs_in, shard))
            if found is None:
                self.bad_shards.append(shard)
            else:
                runs += found
            advance(1)
        if self.bad_shards:
            state.latest().check_not_vacuumed(state.version)
        sound = np.concatenate(runs)
        self.broken, self.uncounted = self._compare(sound)
        self.broken = np.union1d(self.broken, self._untraceable())
        self.uncounted = {id: n for id, n in self.uncounted.items() if id not in self.broken}
        # The steps that go with the damaged shards, and with the broken episodes.
        _, first, last = sound[np.isin(sound[:, 0], self.broken)].T
        self.lost_steps = int((last - first + 1).sum()) + sum(s.rows for s in self.bad_shards)

    def raise_problems(self) -> None:
        problems = list(self.problems.values())
        if not problems and (len(self.broken) or self.uncounted):
            some = sorted([*self.broken.tolist(), *self.uncounted])[:_NAMED]
            problems = [f"the shards and the episodes table disagree about episodes {some}"]
        if problems:
            more = [f"and {len(problems) - _NAMED:,} more"] if len(problems) > _NAMED else []
            listed = "; ".join(problems[:_NAMED] + more)
            raise DamageError(f"{listed}; 'expstore repair' shows what can be done")

    def _examine(self, path: str, read: Callable[[], _Read]) -> _Read | None:
        """What `read` returns, or None if it proves the file damaged."""
        self.examined.append(path)
        try:
            return read()
        except CheckoutError:
            raise
        except DamageError as error:
            self.problems[path] = str(error)
            self.rereads[path] = read, str(error)
            if isinstance(error, AbsentError):
                self.absent.append(path)
            return None

    def _read_log(self) -> Iterator[pa.Table]:
        versions = range(self.state.version + 1)
        for tables in fetch_ahead(self._read_version, versions, overlap=self._folder.is_remote):
            yield from tables

    def _read_version(self, version: int) -> list[pa.Table]:
        entry = self._examine(entry_path(version), partial(self._log.entry, version))
        if entry is None:
            self.bad_entries.append(entry_path(version))
            self._incomplete.add(version)
            return []

        tables = []
        deletes = entry.operation in ("delete", "repair")
        for file in entry.episodes:
            loss = " (the episodes that it deleted may return)" if deletes else ""
            tables.append(self._read_table(file, episode_files.read, loss))
        for file in entry.evals:
            loss = f" (it held {file.rows:,} rows of an evaluation)"
            self._read_table(file, eval_files.read, loss)
        for file in entry.metrics:
            self._read_table(file, lambda folder, file: file.read(folder), "")
        if any(file.path in self.problems for file in (*entry.episodes, *entry.evals)):
            self._incomplete.add(version)
        return [table for table in tables if table is not None]

    def _read_table(
        self, file: File, read: Callable[[Folder, File], _Read], loss: str
    ) -> _Read | None:
        """None if the file is damaged, or an earlier repair has dropped it."""
        if file.path in self.state.dropped:
            return None
        table = self._examine(file.path, partial(read, self._folder, file))
        if table is None:
            self.bad_episode_files.append(file.path)
            self.problems[file.path] += loss
        return table

    def _read_runs(self) -> None:
        for run in RunLog.all(self._folder, self._log.timeout):
            state = self._examine(run.directory, run.poll)
            if state is None:
                self.bad_entries.append(run.directory)
                continue
            if state.number < 0 and self._folder.names(run.directory):
                warn(
                    f"run {run.name!r} has files but no state, so it reads as empty: its first "
                    "publication has not finished, or this is a copy that was made while the run "
                    f"published; if so, copy {run.directory} again, with the run paused"
                )
            for file in state.files:
                self._examine(file.path, partial(_check_run_file, run, file))
                if file.path in self.problems:
                    self.bad_run_files.append((run, file.path))
                    self.problems[file.path] += f" (it held {_contents(file, state)})"

    def _read_checkpoints(self) -> None:
        """They may hold the only sound copy of a damaged episodes file's rows."""
        for extent in spans.list_checkpoints(self._log):
            if extent.last > self.state.version:
                continue
            rows = self._examine(extent.path, partial(self._rows_of_checkpoint, extent))
            if rows is None:
                self.bad_checkpoints.append(extent)
            elif any(extent.first <= version <= extent.last for version in self._incomplete):
                episodes, evals = rows
                self.rescued += episodes
                self.rescued_evals += evals

    def _rows_of_checkpoint(self, extent: Extent) -> tuple[list[pa.Table], list[pa.Table]]:
        entry = spans.read_checkpoint(self._log, extent)
        if entry.manifest:
            entry.manifest.read(self._folder)
        episodes = [episode_files.read(self._folder, file) for file in _own(entry.episodes)]
        evals = [eval_files.read(self._folder, file) for file in _own(entry.evals)]
        return episodes, evals

    def _runs_in(self, shard: Shard) -> list[Array]:
        """(episode, first t, last t) for each run of consecutive steps, decoding every column."""
        schema = self.state.schema
        runs = []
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
                    f"{self._folder.locate(shard.path)} holds episodes that the log leaves out"
                )
            runs.append(np.stack([ids, t[opens], t[np.append(opens[1:], True)]], axis=1))
        return runs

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


def _check_run_file(run: RunLog, file: File) -> None:
    try:
        file.read(run.folder)
    except DamageError:
        # A live run may have replaced it since.
        if any(file.path == live.path for live in run.poll().files):
            raise


def _contents(file: File, state: RunState) -> str:
    slots = [slot for slot, held in state.weights.items() if file in held]
    return f"weights of slot {slots[0]!r}" if slots else f"{file.rows:,} rows of metrics"


def _own(files: list[File]) -> list[File]:
    return [file for file in files if file.path.startswith(CHECKPOINTS)]


def examine(state: State, progress: Progress, label: str) -> Examination:
    with reporting(progress, label, len(state.shards)) as advance:
        return Examination(state, advance)


def verify(state: State, progress: Progress) -> None:
    examine(state, progress, "verifying").raise_problems()
    _check_snapshots(state)


def _check_snapshots(state: State) -> None:
    """Check the shards that only snapshots still need."""
    checked = {shard.path for shard in state.shards}
    for name, version in state.snapshots.items():
        for shard in State.load(state.log, version).shards:
            if shard.path not in checked:
                checked.add(shard.path)
                try:
                    shard.read(state.log.folder)
                except CheckoutError:
                    raise
                except DamageError as error:
                    if name in state.latest().snapshots:
                        raise DamageError(
                            f"{error}; restore it, or drop the snapshot {name!r}"
                        ) from error
