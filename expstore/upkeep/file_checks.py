"""Reading every file that a version rests on, and noting which are damaged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from expstore.errors import DamageError
from expstore.schema.arrays import Array
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.log import spans
from expstore.storage.log.state import State
from expstore.storage.paths import CHECKPOINTS, entry_path
from expstore.storage.records.checkouts import CheckoutError
from expstore.storage.records.files import AbsentError, File, FileType, Shard
from expstore.storage.runs.run_log import RunLog
from expstore.storage.shards.pieces import Part
from expstore.storage.shards.reader import Check, ShardReader
from expstore.storage.tables import episode_files, eval_files, label_files
from expstore.support.notices import listed, warn
from expstore.support.progress import Advance

_Read = TypeVar("_Read")


@dataclass(frozen=True)
class Damage:
    """What is wrong with one file. `is_absent` means that it is missing or cut short."""

    message: str
    # These words follow the message, and say what is lost with the file.
    loss: str
    is_absent: bool
    read_again: Callable[[], object]

    def __str__(self) -> str:
        return self.message + self.loss


class FileChecks:
    """Each `read_` method reads one kind of file, and notes the damage that it finds.

    Only a `DamageError` is noted. Any other error proves nothing, and is raised.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self._log = state.log
        self._folder = state.log.folder
        # These have the path of every file that was read, and of each damaged one.
        self.checked: list[str] = []
        self.damage: dict[str, Damage] = {}
        # The damaged files are also listed by kind, since each kind has its own repair. Entries
        # include the states of runs. Tables are files of episodes, evals, labels or metrics.
        self.bad_entries: list[str] = []
        self.bad_tables: list[str] = []
        self.bad_checkpoints: list[spans.Extent] = []
        self.bad_shards: list[Shard] = []
        self.bad_run_files: list[tuple[RunLog, str]] = []
        # Some rows of these versions could not be read, but a checkpoint may have rescued them.
        self.incomplete_versions: set[int] = set()
        self.rescued_episodes: list[pa.Table] = []
        self.rescued_evals: list[pa.Table] = []
        self.rescued_labels: list[pa.Table] = []

    def read_log(self) -> list[pa.Table]:
        """Read each entry and the tables that it lists. Returns the sound episodes files."""
        versions = range(self.state.version + 1)
        read = fetch_ahead(self._read_version, versions, overlap=self._folder.is_remote)
        return [table for tables in read for table in tables if table is not None]

    def read_runs(self) -> None:
        """Read each run's newest state, and its metrics and weights."""
        for run in RunLog.all(self._folder, self._log.timeout):
            state = self._check(run.directory, run.poll)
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
                slots = [slot for slot, files in state.weights.items() if file in files]
                held = (
                    f"weights of slot {slots[0]!r}" if slots else f"{file.rows:,} rows of metrics"
                )
                self._check(file.path, partial(_read_run_file, run, file), f" (it held {held})")
                if file.path in self.damage:
                    self.bad_run_files.append((run, file.path))

    def read_checkpoints(self) -> None:
        """Call this after `read_log`. A checkpoint may hold the only copy of damaged rows."""
        for extent in spans.list_checkpoints(self._log):
            if extent.last > self.state.version:
                continue
            rows = self._check(extent.path, partial(self._rows_of_checkpoint, extent))
            if rows is None:
                self.bad_checkpoints.append(extent)
            elif any(extent.first <= v <= extent.last for v in self.incomplete_versions):
                episodes, evals, labels = rows
                self.rescued_episodes += episodes
                self.rescued_evals += evals
                self.rescued_labels += labels

    def read_shards(self, advance: Advance) -> Array:
        """Decode every column of every shard.

        Returns a row (episode, first t, last t) for each stretch of steps in the sound shards.
        """
        stretches = [np.empty((0, 3), np.int64)]
        for shard in self.state.shards:
            in_shard = self._check(shard.path, partial(self._stretches_in, shard))
            if in_shard is None:
                self.bad_shards.append(shard)
            else:
                stretches += in_shard
            advance(1)
        if self.bad_shards:
            self.state.latest().check_not_vacuumed(self.state.version)
        return np.concatenate(stretches)

    def _check(self, path: str, read: Callable[[], _Read], loss: str = "") -> _Read | None:
        """What `read` returns, or None if it proves the file damaged."""
        self.checked.append(path)
        try:
            return read()
        except CheckoutError:
            raise
        except DamageError as error:
            self.damage[path] = Damage(str(error), loss, isinstance(error, AbsentError), read)
            return None

    def _read_version(self, version: int) -> list[pa.Table | None]:
        entry = self._check(entry_path(version), partial(self._log.entry, version))
        if entry is None:
            self.bad_entries.append(entry_path(version))
            self.incomplete_versions.add(version)
            return []

        deletes = entry.operation in ("delete", "repair")
        loss = " (the episodes that it deleted may return)" if deletes else ""
        tables = [self._read_table(file, episode_files.read, loss) for file in entry.episodes]
        for file in entry.evals:
            loss = f" (it held {file.rows:,} rows of an evaluation)"
            self._read_table(file, eval_files.read, loss)
        for file in entry.metrics:
            self._read_table(file, lambda folder, file: file.read(folder), "")
        for file in entry.labels:
            loss = f" (it set {listed(file.tags)} of {file.rows:,} episodes)"
            self._read_table(file, partial(label_files.read, version=version), loss)
        rescuable = (*entry.episodes, *entry.evals, *entry.labels)
        if any(file.path in self.damage for file in rescuable):
            self.incomplete_versions.add(version)
        return tables

    def _read_table(
        self, file: FileType, read: Callable[[Folder, FileType], _Read], loss: str
    ) -> _Read | None:
        """The table, or None if the file is damaged or an earlier repair has dropped it."""
        if file.path in self.state.dropped:
            return None
        table = self._check(file.path, partial(read, self._folder, file), loss)
        if table is None:
            self.bad_tables.append(file.path)
        return table

    def _rows_of_checkpoint(self, extent: spans.Extent) -> list[list[pa.Table]]:
        """The episodes, the evals and the labels in the files that a checkpoint wrote."""
        entry = spans.read_checkpoint(self._log, extent)
        if entry.manifest:
            entry.manifest.read(self._folder)
        episodes = [episode_files.read(self._folder, f) for f in entry.episodes if _is_merged(f)]
        evals = [eval_files.read(self._folder, f) for f in entry.evals if _is_merged(f)]
        merged_labels = filter(_is_merged, entry.labels)
        labels = [label_files.read(self._folder, file, extent.last) for file in merged_labels]
        return [episodes, evals, labels]

    def _stretches_in(self, shard: Shard) -> list[Array]:
        schema = self.state.schema
        reader = ShardReader(self._folder, schema, list(schema.stored.values()), Check.FILES)
        stretches = []
        for block in reader.blocks([Part(shard)]):
            t = block["t"]
            opens = np.append(True, (np.diff(block["episode"]) != 0) | (np.diff(t) != 1))
            closes = np.append(opens[1:], True)
            ids = block["episode"][opens]
            in_ranges = [(first <= ids) & (ids <= last) for first, last in shard.episodes]
            if not np.any(in_ranges, axis=0).all():
                location = self._folder.locate(shard.path)
                raise DamageError(f"{location} holds episodes that the log leaves out")
            stretches.append(np.stack([ids, t[opens], t[closes]], axis=1))
        return stretches


def _read_run_file(run: RunLog, file: File) -> None:
    try:
        file.read(run.folder)
    except DamageError:
        # A live run may have replaced the file since its state was read.
        if any(file.path == live.path for live in run.poll().files):
            raise


def _is_merged(file: File) -> bool:
    """Whether a checkpoint wrote this file. The others that it lists are read with the log."""
    return file.path.startswith(CHECKPOINTS)
