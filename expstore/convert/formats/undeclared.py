"""The declarations of the formats that `table`, `monitors` and `results` read."""

from __future__ import annotations

import re

from expstore.convert import names
from expstore.convert.formats import monitors, results, table
from expstore.convert.formats.declaration import Format, Reader, pass_over
from expstore.convert.probe import Probe
from expstore.convert.sources.files import File


def _is_manifest(probe: Probe) -> bool:
    return monitors.is_gym_manifest(probe.first_record) and not probe.is_alone


def _is_gym_stats(probe: Probe) -> bool:
    return monitors.is_gym_stats(probe.first_record)


def _is_monitor_csv(probe: Probe) -> bool:
    has_title = probe.start.startswith("#") and "t_start" in probe.start[:200]
    return has_title or {"r", "l", "t"} <= {name.lower() for name in probe.names}


def _is_evaluations(probe: Probe) -> bool:
    return results.is_evaluations(probe.names)


def _is_progress(probe: Probe) -> bool:
    return "training_iteration" in probe.names


def _repeats_results(probe: Probe) -> bool:
    file = probe.file
    return _is_progress(probe) and file.name.replace(file.base, "result.json") in file.others


def _is_scores(probe: Probe) -> bool:
    return results.is_scores(probe.first_record) and not names.recognised(probe.names)


def _table_series(file: File) -> tuple[str, int] | None:
    return (re.sub("(^|/)[^/]*=.*", "", file.folder), 0) if table.is_part(file) else None


GYM_MONITOR = Format(
    "gym-monitor",
    readers=(
        Reader("json", pass_over, _is_manifest),
        Reader("json", monitors.read_gym, _is_gym_stats, stable_rows=monitors.gym_rows),
    ),
)
SB3 = Format(
    "sb3",
    readers=(
        Reader("json", monitors.read_monitor_json, lambda probe: "t_start" in probe.names),
        Reader("delimited", monitors.read_monitor_csv, _is_monitor_csv),
        Reader(
            "npz", results.read_evaluations, _is_evaluations, stable_rows=results.evaluation_rows
        ),
    ),
)
TUNE = Format(
    "tune",
    readers=(
        Reader("json", results.read_tune, lambda probe: results.is_result(probe.first_record)),
        Reader("delimited", pass_over, _repeats_results),
        Reader("delimited", results.read_progress, _is_progress),
    ),
)
SCORES = Format(
    "scores",
    readers=(Reader("json", results.read_scores, _is_scores),),
    # Beside a run's logs, lists of numbers are more likely its settings.
    yields_to_others=True,
)
TABLE = Format(
    "table",
    other_names=("csv", "tsv", "json", "jsonl", "parquet"),
    readers=(
        Reader("parquet", table.read_parquet),
        Reader("json", table.read_json),
        Reader("delimited", table.read_delimited),
    ),
    series_of=_table_series,
)
