"""A sample of a dataset's episodes, for work that need not read them all."""

import numpy as np

from expstore.dataset.dataset import Dataset, narrowed, view_of
from expstore.dataset.filters import Keep

_MOST_STEPS = 200_000
_MOST_BYTES = 128 * 2**20
# Neighbours share a shard, so a few stretches are far cheaper to read than as many single episodes.
_STRETCHES = 16


def sample_of(dataset: Dataset) -> Dataset:
    """Whole episodes from evenly spaced places, or the dataset itself if it is small."""
    selection = view_of(dataset).selection
    row_bytes = sum(column.row_bytes for column in selection.schema.readable.values())
    steps = min(_MOST_STEPS, _MOST_BYTES // row_bytes + 1)
    if selection.rows <= steps:
        return dataset
    stretches = int(np.clip(steps * len(selection.ids) // selection.rows, 1, _STRETCHES))
    starts = np.arange(stretches) * (selection.rows // stretches)
    firsts = np.searchsorted(selection.offsets, starts, "right") - 1
    stops = np.searchsorted(selection.offsets, selection.offsets[firsts] + steps // stretches + 1)
    chosen = np.concatenate([selection.ids[a:b] for a, b in zip(firsts, stops, strict=True)])
    return narrowed(dataset, Keep(chosen))
