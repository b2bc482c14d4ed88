"""softlearning's replay pools: a pickled dict of arrays, oldest first, for each checkpoint."""

from __future__ import annotations

import re

import numpy as np

from expstore.convert.containers import pickles
from expstore.convert.formats.declaration import Format, Reader
from expstore.convert.ingest.destination import Destination
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile


def _is_pool(probe: Probe) -> bool:
    # Checkpoints are pickles too, but only a pool is gzipped and names observations.
    return probe.is_alone or (probe.file.is_packed and b"observations" in probe.file.read())


def _series_of(file: SourceFile) -> tuple[str, int] | None:
    """Each of a trial's checkpoints has the steps since the one before."""
    trial = re.sub(r"(^|/)checkpoint[_-][0-9]+$", "", file.folder)
    return (trial, 0) if trial != file.folder or re.search("[0-9]", file.base) else None


def _read(file: SourceFile, destination: Destination) -> None:
    pool = pickles.load(file.read())
    # Its samplers hand out a list of such dicts, one for each episode.
    for part in pool if isinstance(pool, list) else [pool]:
        columns = destination.steps.as_steps(part) if isinstance(part, dict) else {}
        if not columns.keys() & {"obs", "action", "reward"}:
            raise ValueError("its pickle is not a dict of observations, actions and rewards")
        if "episode_index_backwards" in columns:
            columns["done"] = np.asarray(columns.pop("episode_index_backwards")) == 0
        destination.steps.add(columns, destination.tags)
        if isinstance(pool, list):
            destination.steps.end()


SOFTLEARNING = Format(
    "softlearning", readers=(Reader("pickle", _read, _is_pool),), series_of=_series_of
)
