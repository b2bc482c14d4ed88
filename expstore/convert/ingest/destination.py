"""Where the readers of every format put what they find.

A source that has grown is read again from its start. Readers need not know: the log keeps a *tally*
of what its earlier import had, and as many rows of each table are left out here.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from itertools import count
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from expstore.convert.ingest.cards import SourceCards
from expstore.convert.ingest.last_row import LastRow
from expstore.convert.ingest.layouts.choosing import Layouts
from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.ingest.lineage import Copies
from expstore.convert.ingest.steps import StepImporter
from expstore.convert.options import ImportOptions, Notes
from expstore.convert.sources.files import SourceFile
from expstore.schema.arrays import DType
from expstore.schema.episode_rows import Row, tables_of
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import ImportRecord
from expstore.storage.tables.metric_files import METRICS, MOST_NUMBERS
from expstore.support.notices import listed
from expstore.writer.evals.given_rows import checked_cell
from expstore.writer.transaction import Transaction

_BATCH_ROWS = 20_000
# A tally lists at most this many unfinished episodes, for a later import to continue.
_MOST_REOPENED = 1000


class Destination:
    """One try at an import, of any number of sources. `widened` is as in `Fitter`."""

    def __init__(
        self,
        transaction: Transaction,
        options: ImportOptions,
        notes: Notes,
        widened: Mapping[str, DType | None],
        layouts: Layouts,
    ) -> None:
        self.transaction = transaction
        self.options = options
        self.notes = notes
        self.steps = StepImporter(transaction, options, notes, widened, layouts)
        self.cards = SourceCards(notes)
        # Every episode of the file that is being read gets these.
        self.tags: Mapping[str, Any] = options.tags
        self.has_many_sources = False
        # A reader names a source here that has sound data of a kind that no table holds.
        self.passed_over: str | None = None
        # RLlib's reader keeps here the shapes of each policy's columns, which are "" until it has
        # read some, and the names of the columns that are tuples.
        self.shapes_by_policy: dict[str, str] = {}
        self.tuples: set[str] = set()
        # TensorBoard's reader keeps here the highest step so far of each run's tags.
        self.highest_steps: dict[str, dict[bytes, int]] = defaultdict(dict)
        self.added = {"steps": 0, "episodes": 0, "evals": 0, "metrics": 0}
        # The log has the `earlier` records of imports, and the commit adds `imports`.
        self.earlier = {} if options.again else transaction.state.imports
        self.imports: dict[str, ImportRecord] = {}
        # This import has copied these from stores so far: episodes by origin, and evals by name.
        self.copied_episodes: dict[str, list[Copies]] = defaultdict(list)
        self.copied_evals: dict[str, list[Row]] = {}
        self.replaced_episodes: set[int] = set()
        # These are called after the commit, for what cannot be part of it.
        self.afterwards: list[Callable[[], None]] = []
        self._episodes: list[Row] = []
        self._metrics: list[Row] = []
        self._array_numbers = 0
        state = transaction.state
        runs = (run for file in state.imported_metrics for run in file.runs)
        self._taken_names = set() if options.replaces else {*runs, *state.evaluations}
        tallies = (record.imported for record in self.earlier.values())
        self._earlier_names = dict(pair for had in tallies for pair in had.get("names", {}).items())
        self._names_of_folders: dict[str, str] = {}
        self.begin({})

    def begin(self, tally: Document) -> None:
        """Start a source. `tally` is that of its earlier import, or empty if there was none."""
        self._tally = tally
        self.last_row = LastRow(tally.get("last_row", {}))
        self._given_names = dict(tally.get("names", {}))
        self._rows_read = {"episodes": 0, "metrics": 0}
        self._evals: dict[str, list[Row]] = defaultdict(list)
        # An episode that was unfinished may go on now, so it is replaced.
        reopened = dict(tally.get("unfinished", ()))
        self.transaction.delete(np.array(list(reopened.values()), np.int64))
        known = tally.get("trajectories", 0)
        # The episodes that stay are known by their numbers, which another layout would change.
        earlier = Layout(**tally.get("layout", {})) if known > len(reopened) else None
        self._steps_before = self.steps.rows
        self.steps.begin(known, reopened.keys(), earlier)

    @property
    def has_taken_rows(self) -> bool:
        """Whether the source has given any row, now or to an earlier import."""
        has_steps = self.steps.rows > self._steps_before
        return bool(has_steps or self._tally or self._evals or any(self._rows_read.values()))

    def end(self) -> Document:
        """End the source, and return its tally."""
        trajectories = self.steps.trajectories
        may_be_cut = self.last_row.may_be_cut
        unfinished = trajectories.open_episodes(with_latest=may_be_cut)[-_MOST_REOPENED:]
        if may_be_cut:
            self._store_episodes()
        self.steps.end()
        for name, rows in self._evals.items():
            self.added["evals"] += len(rows) - self._tally.get("evals", {}).get(name, 0)
            self.transaction.add_evals(name, self._indexed(name, rows))
        tally = self._rows_read | {
            "trajectories": trajectories.episode_count,
            "unfinished": unfinished,
            "layout": self.steps.layout != Layout() and asdict(self.steps.layout),
            "evals": {name: len(rows) for name, rows in self._evals.items()},
            "names": self._given_names,
            "last_row": self.last_row.tally(),
        }
        return {key: value for key, value in tally.items() if value}

    def add_episode(self, where: str, row: Row) -> None:
        """Add an episode of which the source has no steps. `where` places it in a warning."""
        if not row.get("episode_length"):
            self.notes.skip(where, "the episode has no steps")
        elif self._is_new("episodes", row):
            self._episodes.append(self._checked(row))
            if len(self._episodes) >= _BATCH_ROWS:
                self._store_episodes()

    def add_metric(self, row: Row) -> None:
        """Add a row of the metrics table. Its values become floats, as those of `Run.log` do."""
        step = row.get("step")
        if step is not None and not abs(step) < 2**63:
            raise ValueError(f"the step {step} of {row['name']!r} does not fit 64 bits")
        if type(row.get("value")) not in (float, NoneType):
            row = row | {"value": float(row["value"])}
        if isinstance(row.get("values"), list):
            row = row | {"values": list(map(float, row["values"]))}
        if self._is_new("metrics", row):
            self._metrics.append(row)
            self._array_numbers += 0 if row.get("values") is None else len(row["values"])
            if len(self._metrics) >= _BATCH_ROWS or self._array_numbers >= MOST_NUMBERS:
                self._store_metrics()

    def add_evals(self, name: str, rows: Iterable[Row]) -> None:
        """Add rows to an evaluation, whose name is from `free_name` or lies inside one that is."""
        for row in rows:
            self._evals[name].append(self._checked(row))

    def name_for(self, file: SourceFile, *, of_folder: bool = False) -> str:
        """A free name for a file's results. Use `of_folder` if the tool always writes one name."""
        name = posixpath.splitext(file.name)[0]
        if of_folder:
            inner = _folder_names(file.folder, file)
            name = "/".join(inner) or _folder_names(posixpath.dirname(file.location), file)[-1]
        if (given := self.options.name) is not None:
            name = f"{given}/{name}" if self.has_many_sources else given
        return self.free_name(name[-200:] or "imported", key="")

    def run_of_folder(self, file: SourceFile, key: str = "", *, is_first: bool = True) -> str:
        """As `name_for` with `of_folder`, for files of a folder that together log one run.

        A tool that adds files to a folder as it goes on gives the folder a `key`. Each file after
        the first then gets the name that an earlier import had for that key.
        """
        # The slash keeps it apart from the names that `free_name` has for keys.
        key = key and f"/{key}"
        shared = None if is_first else self._earlier_names.get(key)
        if shared := shared or self._names_of_folders.get(file.folder):
            self._given_names.setdefault("", shared)
        elif key and self.options.name and len(file.siblings()) >= len(file.others):
            self.free_name(self.options.name, key="")
        name = self._given_names[key] = self.name_for(file, of_folder=True)
        self._names_of_folders[file.folder] = name
        return name

    def free_name(self, wanted: str, key: str | None = None) -> str:
        """A name that no other source's results have. The tally keeps it, under `key`."""
        key = wanted if key is None else key
        if key not in self._given_names:
            names = (wanted if number == 1 else f"{wanted}-{number}" for number in count(1))
            is_free = self._taken_names.isdisjoint
            name = next(n for n in names if is_free((n, f"{n}/train", f"{n}/evaluation")))
            if name != wanted:
                self.notes.add(f"the name {wanted!r} is taken, so these results are {name!r}")
            self._given_names[key] = name
            self._taken_names.add(name)
        return str(self._given_names[key])

    def finish(self) -> None:
        """Store what is buffered and complete `added`, once every source has ended."""
        self._store_episodes()
        self._store_metrics()
        self.added["steps"] += self.steps.rows
        self.added["episodes"] += self.steps.episodes

    def card_for(self, newest: State) -> Document:
        """The card that the store has after this import, if that follows on this state."""
        if self.options.replaces:
            return self.cards.laid_over(newest.card)
        card = self.cards.joined_to(newest.card)
        gained = [key for key in card if key not in newest.card]
        if gained and len(self.transaction.state.episode_table):
            self.notes.add(f"the card of the whole store now has the source's {listed(gained)}")
        return card

    def _is_new(self, table: str, row: Row) -> bool:
        """Count a row, and tell whether the earlier import lacks it, or has it only cut short."""
        self._rows_read[table] += 1
        beyond = self._rows_read[table] - self._tally.get(table, 0)
        if beyond == 0 and self.last_row.was_cut(row):
            if table == "episodes":
                self.transaction.delete(np.array([self.last_row.earlier_id], np.int64))
            else:
                self.notes.add(
                    f"an earlier import has {row['name']!r} at step {row.get('step')} cut short, "
                    "and that row stays beside the right one"
                )
        elif beyond <= 0:
            return False
        self.last_row.row = row
        return True

    def _indexed(self, name: str, rows: list[Row]) -> list[Row]:
        """The rows, numbered afresh unless each has an `index` of its own."""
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
        ids = self.transaction.new_ids(len(rows)).tolist()
        self.transaction.add_episodes(tables_of(rows, iter(ids)))
        if ids:
            self.last_row.id = ids[-1]
        self.added["episodes"] += len(rows)

    def _store_metrics(self) -> None:
        rows, self._metrics = self._metrics, []
        self._array_numbers = 0
        if rows:
            self.transaction.add_metrics(pa.Table.from_pylist(rows, METRICS))
        self.added["metrics"] += len(rows)


def _folder_names(folder: str, file: SourceFile) -> list[str]:
    """The parts of a folder's path, less any `column=value` of a partitioned file."""
    return [part for part in folder.split("/") if "=" not in part or not file.partition]
