"""Writing metrics as TensorBoard's event files, in a folder for each run.

TensorBoard has no groups, keeps scalars in float32, and has only the buckets of an array. What it
would lose goes in a field of our own, from which an import gets the same rows back.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from expstore.convert.containers.protobuf import message_class
from expstore.convert.containers.tfrecord import as_record
from expstore.convert.formats.tensorboard.reading import DEFAULT_GROUP
from expstore.convert.options import Notes
from expstore.storage.records.documents import checksum

_FILE_NAME = "events.out.tfevents.0.expstore"
WRITTEN_FILES = rf"(.+/)?{re.escape(_FILE_NAME)}"
_PLAIN_FOLDER = re.compile(r"(?!__MACOSX)\w([\w .,=+@()-]*[\w=+@)-])?")
_MOST_PATH_BYTES = 200
_BUCKETS = 30


def write(metrics: pl.DataFrame, root: Path, notes: Notes) -> None:
    """Write each run's rows, in their order, as one event file."""
    taken: set[str] = set()
    for (run,), rows in metrics.group_by("run", maintain_order=True):
        name = _folder_for(run, taken)
        if name != run:
            notes.add(f"the run {run!r:.80} is no name for a folder here, so it is in {name!r}")
        # Some file systems do not tell capitals from small letters.
        taken.add(name.casefold())
        folder = root / name
        folder.mkdir(parents=True, exist_ok=True)
        _write_run(rows, folder / _FILE_NAME)
    notes.add("# value(s) without a step [was|were] numbered from 0", metrics["step"].null_count())
    notes.add("# array(s) [is|are] shown as histograms", metrics["values"].count())


def _folder_for(run: str, taken: set[str]) -> str:
    """A relative path that stays in the target, is not hidden, and is no other run's."""
    is_plain = all(map(_PLAIN_FOLDER.fullmatch, run.split("/"))) and "tfevents" not in run.lower()
    if is_plain and len(run.encode()) <= _MOST_PATH_BYTES and run.casefold() not in taken:
        return run
    # No plain name has a tilde.
    readable = "_".join(re.findall("[A-Za-z0-9]+", run.replace("tfevents", "")))[:80]
    return f"{readable or 'run'}~{checksum(run.encode())[:12]}"


def _write_run(rows: pl.DataFrame, path: Path) -> None:
    new_event = message_class("Event")
    without_step: Counter[str] = Counter()
    time = pl.col("time").dt.epoch("us").fill_null(0)
    columns = rows.select("group", "name", "step", time, "value", "values")
    with path.open("xb") as file:
        started = columns["time"][0] / 1e6
        file.write(as_record(new_event(wall_time=started, file_version=b"brain.Event:2")))
        for group, name, step, microseconds, number, numbers in columns.iter_rows():
            event = new_event(wall_time=microseconds / 1e6, step=step)
            tag = name if group == DEFAULT_GROUP else f"{group}/{name}"
            value = event.summary.value.add(tag=tag.encode())
            if group != DEFAULT_GROUP:
                value.metric.group = group.encode()
                value.metric.name = name.encode()
            if step is None:
                value.metric.lacks_step = True
                event.step = without_step[tag]
                without_step[tag] += 1
            _fill(value, number, numbers)
            file.write(as_record(event))


def _fill(value: Any, number: float | None, numbers: list[float | None] | None) -> None:
    if numbers is not None:
        array = np.array(numbers, np.float64)
        value.metric.values.SetInParent()
        value.metric.values.value.extend(array.tolist())
        value.histo.MergeFrom(_histogram(array[np.isfinite(array)]))
    elif number is not None:
        value.simple_value = number
    else:
        value.metric.SetInParent()
    if number is not None and (numbers is not None or value.simple_value != number):
        value.metric.value = number


def _histogram(numbers: Any) -> Any:
    new_histogram = message_class("Histogram")
    if not len(numbers):
        return new_histogram(num=0)
    low, high = numbers.min(), numbers.max()
    shares = np.linspace(0, 1, _BUCKETS + 1)[1:]
    with np.errstate(all="ignore"):  # A sum of very large numbers may be infinite.
        # Unlike `np.histogram`, this takes any range, however wide or narrow.
        limits = np.unique([*np.clip(low * (1 - shares) + high * shares, low, high), high])
        return new_histogram(
            min=low,
            max=high,
            num=len(numbers),
            sum=numbers.sum(),
            sum_squares=np.square(numbers).sum(),
            bucket_limit=limits,
            bucket=np.bincount(np.searchsorted(limits, numbers), minlength=len(limits)).tolist(),
        )
