"""A whole selection as one batch."""

import numpy as np

from expstore.dataset.projection import Projection
from expstore.dataset.selection import Selection
from expstore.dataset.transitions import transitions
from expstore.schema.columns import EPISODE, T
from expstore.schema.nesting import Batch, nester


def read_batch(selection: Selection, projection: Projection) -> Batch:
    """Each block goes straight to its place, so the result is the only large allocation."""
    columns = projection.columns
    batch = {column.name: column.empty(selection.rows) for column in columns}
    offsets = np.cumsum(selection.stop) - selection.stop
    for block in transitions(selection, [EPISODE, T, *columns], verify=True):
        rows = offsets[selection.positions(block["episode"])] + block["t"]
        is_contiguous = (np.diff(rows) == 1).all()
        place = slice(rows[0], rows[-1] + 1) if is_contiguous else rows
        for column in columns:
            batch[column.name][place] = projection.dense(block, column)
    return nester(column.path for column in columns)(batch)
