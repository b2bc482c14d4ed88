"""Reading the metrics that runs have published, and merging their files as they pile up."""

from collections.abc import Sequence

import pyarrow as pa

from expstore.storage.folders.folder import Folder
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.log.state import State
from expstore.storage.runs.run_log import RunLog
from expstore.storage.runs.run_state import RunMetricFile, RunState
from expstore.storage.tables import metric_files

_FEWEST_MERGED = 4


def read_since(folder: Folder, first: int, state: RunState) -> tuple[pa.Table, int]:
    """A run's rows from number `first` on, and the number of the next."""
    files = [file for file in state.metrics if file.first + file.rows > first]
    skipped = max(0, first - files[0].first) if files else 0
    return metric_files.read(folder, files).slice(skipped), state.logged


def read_all(state: State) -> pa.Table:
    """What was imported up to this version, and what runs have published up to now."""
    folder = state.log.folder

    def of_run(log: RunLog) -> pa.Table:
        return log.read(lambda run: metric_files.read(folder, run.metrics))

    tables = fetch_ahead(of_run, RunLog.all(folder, state.log.timeout), overlap=folder.is_remote)
    return pa.concat_tables([metric_files.read(folder, state.imported_metrics), *tables])


def due_to_merge(files: Sequence[RunMetricFile]) -> Sequence[RunMetricFile]:
    """The newest files, from the oldest one that those after it have outgrown.

    Sizes then fall off geometrically, so files are few, and a row is rewritten only a few times.
    """
    due = len(files)
    later = 0  # The files after the one at `position` hold this many numbers.
    for position in reversed(range(len(files))):
        file = files[position]
        ends_at = file.first + file.rows
        follows = position + 1 == len(files) or ends_at == files[position + 1].first
        if not follows or later + file.numbers > metric_files.MOST_NUMBERS:
            break
        if file.numbers <= later and len(files) - position >= _FEWEST_MERGED:
            due = position
        later += file.numbers
    return files[due:]
