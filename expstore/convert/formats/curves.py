"""Metrics from a table: one that has a row for each value, or a wide one with a column for each.

The logs of Stable-Baselines3, Spinning Up and Lightning are wide, as is what W&B and TensorBoard
export. They differ only in what they call the step, and in where they name the run.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from expstore.convert import curve_names, names
from expstore.convert.containers.cells import are_numbers
from expstore.convert.containers.chunks import rows_of
from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.times import as_time
from expstore.convert.sources.files import SourceFile, reading
from expstore.schema.episode_rows import Row
from expstore.schema.nesting import flat_dict
from expstore.storage.tables.metric_files import METRICS
from expstore.support.notices import listed

# TensorBoard names a download so. Older versions have "_" and ",", and a browser may add " (1)".
_DOWNLOAD = re.compile(r"run[-_](.*?)[-,]tag[-_](.+?)(?: ?\(\d+\))?\.\w+(?:\.gz)?")
# Tools give every run's log one of these names, so the folder names the run.
_USUAL_FILES = ("progress", "metrics", "history", "wandb-history", "log", "logs")
# These are the seconds since 1970 of the years 2001 to 2286. A smaller time is a duration.
_DATES = (10**9, 10**10)
# JSON has no such numbers, so W&B writes them as text.
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_GOES_BACK = "# time(s) the step goes back; if that starts another run, pass --map THEIRS=run"


class Curves:
    """Adds the metrics of one file, a chunk at a time."""

    def __init__(self, file: SourceFile, destination: Destination) -> None:
        self._file = file
        self._destination = destination
        self._notes = destination.notes
        self._is_wide: bool | None = None
        self._rows = 0
        # The first chunk that has a run's step decides which column that is.
        self._step_names: dict[str | None, str] = {}
        self._left_out: dict[str, None] = {}
        self._last_steps: dict[str, float] = {}
        self._runs: dict[str | None, str] = {}

    def add(self, columns: Mapping[str, Any], places: Sequence[str]) -> None:
        """`columns` have the user's names, and `places` say where each row is."""
        if self._is_wide is None:
            self._is_wide = names.are_wide(columns)
        if not self._is_wide:
            columns = self._destination.steps.with_our_names(columns, "metrics")
            for where, row in zip(places, rows_of(columns), strict=True):
                with reading(where):
                    self._add_value(row)
            return
        rows = [self._flat(row) for row in rows_of(columns)]
        header = dict.fromkeys(name for row in rows for name in row)
        curves = list(self._curves(header))
        for where, row in zip(places, rows, strict=True):
            with reading(where):
                for curve in curves:
                    self._add_point(curve, row, where)
            self._rows += 1

    def finish(self) -> None:
        if self._left_out:
            self._notes.add(f"what is no number in {listed(self._left_out)} was left out")

    def _add_value(self, row: Row) -> None:
        if others := row.keys() - set(METRICS.names):
            raise ValueError(
                f"the metrics table has no {min(others)!r}; leave it out with --map {min(others)}="
            )
        numbers = [row.get("step"), row.get("value"), *(row.get("values") or ())]
        if not all(isinstance(n, int | float | None) for n in numbers) or (numbers[0] or 0) % 1:
            raise ValueError("a metric's step must be a whole number, and its values numbers")
        cells = {name: value for name, value in row.items() if value is not None}
        if "run" not in cells:
            cells["run"] = self._destination.name_for(self._file)
        cells.setdefault("group", "train")
        texts = {name: str(cells[name]) for name in ("run", "group", "name")}
        time = as_time("time", cells.get("time"), self._notes)
        self._destination.add_metric(cells | texts | {"time": time})

    def _flat(self, row: Row) -> Row:
        """The row with a name for each value in its dicts, except for W&B's videos and the like."""
        if dict not in set(map(type, row.values())):
            return row
        media = {name: "" for name, cell in row.items() if type(cell) is dict and "_type" in cell}
        return flat_dict(row | media)

    def _curves(self, header: Collection[str]) -> Iterator["_Curve"]:
        if not curve_names.is_chart(header):
            yield self._curve(None, {name: name for name in header}, {})
            return
        of_runs = defaultdict[str, dict[str, str]](dict)
        for column in header:
            run, _, name = column.rpartition(curve_names.CHART_SEPARATOR)
            of_runs[run][name] = column
        axis = of_runs.pop("", {})
        for run, own in of_runs.items():
            yield self._curve(run, own, axis)

    def _curve(self, run: str | None, own: dict[str, str], shared: dict[str, str]) -> "_Curve":
        columns = shared | own
        step = self._step_names.get(run) or curve_names.step_among(shared)
        step = step or curve_names.step_among(own)
        if step and run not in self._step_names:
            self._step_names[run] = step
            advice = f"the steps are those of {step!r}; choose others with --map THEIRS=step"
            self._notes.add(advice, names.tidy(step) != "step")
        elif not step:
            self._notes.add("the steps are the rows' numbers; name a column with --map THEIRS=step")
        curve = _Curve(run, columns, set(own.values()), step)
        if curve_names.is_from_tensorboard(own):
            curve.run, tag = self._downloaded()
            curve.metrics = {
                tag if names.tidy(name) == "value" else name: column
                for name, column in curve.metrics.items()
            }
        return curve

    def _downloaded(self) -> tuple[str | None, str]:
        """The run and the tag of a file from TensorBoard, which are only in its name."""
        if match := _DOWNLOAD.fullmatch(self._file.base):
            return match[1].strip(".") or None, match[2]
        tag = self._destination.options.name
        self._notes.add("the file's name has no tag, so the metric is 'value'; see --name", not tag)
        return None, tag or "value"

    def _add_point(self, curve: "_Curve", row: Mapping[Any, Any], where: str) -> None:
        """Add what one row has for one run."""
        if all(row.get(column) is None for column in curve.own):
            return
        step = row.get(curve.step) if curve.step else self._rows
        if not (step is None or (isinstance(step, int | float) and step % 1 == 0)):
            self._notes.skip(where, f"its step {step!r} is not a whole number; see --map")
            return
        self._notes.add(f"# row(s) [has|have] metrics but no {curve.step!r}", step is None)
        time = self._date(row.get(curve.time))
        run = self._run_for(curve.run)
        if (inner := row.get(curve.run_column)) is not None:
            run = f"{run}/{inner}"
        if step is not None:
            self._notes.add(_GOES_BACK, step < self._last_steps.get(run, step))
            self._last_steps[run] = step
        group = str(row.get(curve.group_column) or "train")
        point = {"run": run, "group": group, "step": step, "time": time}
        for name, column in curve.metrics.items():
            value = row.get(column)
            if value is None or (time and column == curve.time):
                continue
            is_bound = column.endswith(curve_names.BOUNDS)
            if is_bound and _are_same(row.get(column.rpartition("__")[0]), value):
                self._notes.add("# __MIN or __MAX that only repeated the value [was|were] left out")
            elif isinstance(value, int | float) or value in _NOT_FINITE:
                self._destination.add_metric(point | {"name": name, "value": value})
            elif are_numbers(value):
                self._destination.add_metric(point | {"name": name, "values": value})
            else:
                self._left_out[name] = None

    def _date(self, value: Any) -> datetime | None:
        """The time, if it is one. Otherwise its column is a metric like any other."""
        if isinstance(value, int | float):
            # Some loggers count milliseconds.
            dates = (time for time in (value, value / 1000) if _DATES[0] <= time < _DATES[1])
            value = next(dates, None)
        with suppress(ValueError):
            return as_time("time", value, self._notes)
        return None

    def _run_for(self, named: str | None) -> str:
        """The run for a name in the file. That is kept, since a run's curves come in many files."""
        if named not in self._runs:
            file = self._file
            destination = self._destination
            if named is None and file.base == "progress.csv":
                run = destination.run_of_folder(file)
            elif named is None:
                is_usual = file.base.partition(".")[0] in _USUAL_FILES
                run = destination.name_for(file, of_folder=is_usual)
            else:
                run = posixpath.join(destination.options.name or "", file.folder, named.lstrip("/"))
                stored = destination.transaction.state.imported_metrics
                is_known = any(run in each.runs for each in stored)
                self._notes.add(f"these metrics join the stored run {run!r}; see --name", is_known)
            self._runs[named] = run
        return self._runs[named]


def _are_same(one: Any, other: Any) -> bool:
    # NaN equals nothing, and 1 is not printed as 1.0 is.
    return bool(one == other or repr(one) == repr(other))


class _Curve:
    """Which of a wide table's columns hold what, for one run. `columns` has them by name."""

    def __init__(
        self, run: str | None, columns: dict[str, str], own: set[str], step: str | None
    ) -> None:
        self.run = run
        # A row has nothing of this run unless it has a value in one of these.
        self.own = own
        self.metrics = dict(columns)
        by_tidy_name = {names.tidy(name): name for name in columns}
        # Each of these is None if the table has no such column.
        self.step = step and self.metrics.pop(step, step)
        self.run_column = self._taken(by_tidy_name.get("run"))
        self.group_column = self._taken(by_tidy_name.get("group"))
        time = curve_names.time_among(columns)
        self.time = time and columns[time]

    def _taken(self, name: str | None) -> str | None:
        return name and self.metrics.pop(name)
