"""Where the readers of every format put what they find.

A source that has grown is read again from its start. Readers need not know: this leaves out as
many rows of each table as its earlier import had.
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from expstore.convert.ingest.lineage import Copies
from expstore.convert.ingest.steps import Steps
from expstore.convert.options import Notes, Options
from expstore.convert.sources.files import File
from expstore.schema.arrays import DType
from expstore.schema.episode_rows import Row, tables_of
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import ImportRecord
from expstore.storage.tables.metric_files import METRICS
from expstore.writer.evals.given_rows import checked_cell
from expstore.writer.transaction import Transaction

_BATCH_ROWS = 20_000
_REOPENED = 1000


class Destination:
    def __init__(
        self,
        transaction: Transaction,
        options: Options,
        notes: Notes,
        widened: Mapping[str, DType | None],
    ) -> None:
        self.transaction, self.options, self.notes = transaction, options, notes
        self.steps = Steps(transaction, options, notes, widened)
        # For every episode of the file that is being read.
        self.tags: Mapping[str, Any] = options.tags
        self.has_many_sources = False
        # The shapes of each RLlib policy's observations and actions, and which are tuples.
        self.policies: dict[str, str] = {}
        self.tuples: set[str] = set()
        self.added = {"steps": 0, "episodes": 0, "evals": 0, "metrics": 0}
        # The log's records of earlier imports, and those to add.
        self.earlier = {} if options.again else transaction.state.imports
        self.imports: dict[str, ImportRecord] = {}
        # What this import has copied from stores so far: episodes by origin, and evals by name.
        self.copied_episodes: dict[str, list[Copies]] = defaultdict(list)
        self.copied_evals: dict[str, list[Row]] = {}
        self.replaced_episodes: set[int] = set()
        # What cannot be part of the commit.
        self.afterwards: list[Callable[[], None]] = []
        self._episodes: list[Row] = []
        self._metrics: list[Row] = []
        state = transaction.state
        runs = (run for file in state.imported_metrics for run in file.runs)
        self._taken = {*runs, *state.evaluations} if not options.replaces else set()
        self.begin({})

    def begin(self, had: Document) -> None:
        """A source starts. `had` is what `end` returned when less of it was imported, if ever."""
        self._had, self._names = had, dict(had.get("names", {}))
        self._counts = {"episodes": 0, "metrics": 0}
        self._evals: dict[str, list[Row]] = defaultdict(list)
        # An episode that was unfinished may go on now, so it is replaced.
        reopened = dict(had.get("unfinished", ()))
        self.transaction.delete(np.array(list(reopened.values()), np.int64))
        self.steps.begin(had.get("trajectories", 0), reopened.keys())

    def end(self) -> Document:
        trajectories = self.steps.trajectories
        unfinished = trajectories.open_episodes()[-_REOPENED:]
        trajectories.end()
        for name, rows in self._evals.items():
            self.added["evals"] += len(rows) - self._had.get("evals", {}).get(name, 0)
            self.transaction.add_evals(name, self._indexed(name, rows))
        record = self._counts | {
            "trajectories": trajectories.count,
            "unfinished": unfinished,
            "evals": {name: len(rows) for name, rows in self._evals.items()},
            "names": self._names,
        }
        return {key: value for key, value in record.items() if value}

    def add_episode(self, where: str, row: Row) -> None:
        if not row.get("episode_length"):
            self.notes.skip(where, "the episode has no steps")
        elif self._is_new("episodes"):
            self._episodes.append(self._checked(row))
            if len(self._episodes) >= _BATCH_ROWS:
                self._store_episodes()

    def add_metric(self, row: Row) -> None:
        if self._is_new("metrics"):
            self._metrics.append(row)
            if len(self._metrics) >= _BATCH_ROWS:
                self._store_metrics()

    def add_evals(self, name: str, rows: Iterable[Row]) -> None:
        """Under a name from `free_name`, or one inside it."""
        for row in rows:
            self._evals[name].append(self._checked(row))

    def name_for(self, file: File, *, of_folder: bool = False) -> str:
        """For a file's evaluation or run. Tools that always use one file name vary the folder."""
        own = posixpath.splitext(file.name)[0]
        if of_folder:
            folders = (file.folder, posixpath.dirname(file.location))
            inner, outer = (
                [part for part in f.split("/") if "=" not in part or not file.partition]
                for f in folders
            )
            own = "/".join(inner) or outer[-1]
        if (given := self.options.name) is not None:
            own = f"{given}/{own}" if self.has_many_sources else given
        return self.free_name(own[-200:] or "imported", key="")

    def free_name(self, wanted: str, key: str | None = None) -> str:
        """One that no other source's results have. It is the same when the source has grown."""
        key = wanted if key is None else key
        if key not in self._names:
            names = (wanted if number == 1 else f"{wanted}-{number}" for number in count(1))
            name = next(
                n for n in names if self._taken.isdisjoint((n, f"{n}/train", f"{n}/evaluation"))
            )
            if name != wanted:
                self.notes.add(f"the name {wanted!r} is taken, so these results are {name!r}")
            self._names[key] = name
            self._taken.add(name)
        return str(self._names[key])

    def finish(self) -> None:
        self._store_episodes()
        self._store_metrics()
        self.added["steps"] += self.steps.rows
        self.added["episodes"] += self.steps.episodes

    def _is_new(self, table: str) -> bool:
        self._counts[table] += 1
        return bool(self._counts[table] > self._had.get(table, 0))

    def _indexed(self, name: str, rows: list[Row]) -> list[Row]:
        given = {row.get("index") for row in rows}
        if len(given - {None}) == len(rows):
            return rows
        if given != {None}:
            self.notes.add(f"'index' repeats in {name!r}, so it is kept as 'source_index'")
        return [row | {"index": n, "source_index": row.get("index")} for n, row in enumerate(rows)]

    def _checked(self, row: Row) -> Row:
        cells = {name: checked_cell(name, v) for name, v in row.items() if v is not None}
        if "outcome" not in cells:
            cells["outcome"] = self.options.outcome(cells.get("episode_length"))
            if cells["outcome"] == "done":
                self.notes.add(
                    "episodes whose source does not say how they ended have the outcome 'done'"
                )
        return {**cells, **self.tags}

    def _store_episodes(self) -> None:
        rows, self._episodes = self._episodes, []
        ids = iter(self.transaction.new_ids(len(rows)).tolist())
        self.transaction.add_episodes(tables_of(rows, ids))
        self.added["episodes"] += len(rows)

    def _store_metrics(self) -> None:
        rows, self._metrics = self._metrics, []
        if rows:
            self.transaction.add_metrics(pa.Table.from_pylist(rows, METRICS))
        self.added["metrics"] += len(rows)
