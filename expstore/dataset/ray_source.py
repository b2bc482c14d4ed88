"""A dataset as Ray Data reads it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from expstore.dataset.filters import IdRange
from expstore.dataset.reading.projection import Projection
from expstore.dataset.reading.transitions import transitions
from expstore.dataset.view import View
from expstore.schema.arrays import portable
from expstore.storage.folders.ray_access import check_reachable, ray


def read_with_ray(view: View, projection: Projection) -> Any:
    """A Ray Dataset of the view's steps, if the cluster's workers can reach the store."""
    check_reachable(view.log.folder, to_write=False)
    return ray().data.read_datasource(_Datasource(view, projection))


class _Datasource(ray().data.Datasource):  # type: ignore[misc]
    def __init__(self, view: View, projection: Projection) -> None:
        super().__init__()
        self._view = view
        self._projection = projection
        # Ray sets this to the columns that a `select_columns` keeps.
        self._projection_map = None

    def get_name(self) -> str:
        return "Expstore"

    def supports_projection_pushdown(self) -> bool:
        return True

    def estimate_inmemory_data_size(self) -> int:
        return self._view.selection.rows * self._row_bytes()

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        """Divide the episodes into ranges of about equal steps, with no more ranges than shards."""
        selection = self._view.selection
        projection = self._pruned()
        parts = min(parallelism, len(selection.shards))
        first_rows = np.arange(parts) * (selection.rows // max(parts, 1))
        cuts = np.searchsorted(selection.offsets, first_rows)
        tasks = []
        for first, stop in pairwise(np.unique([*cuts, len(selection.ids)]).tolist()):
            ids = range(selection.ids[first], selection.ids[stop - 1] + 1)
            rows = int(selection.stop[first:stop].sum())
            metadata = ray().data.block.BlockMetadata(rows, rows * self._row_bytes(), None)
            read = partial(_read, self._view.narrowed(IdRange(ids)), projection)
            tasks.append(ray().data.ReadTask(read, metadata))
        return tasks

    def _row_bytes(self) -> int:
        return sum(column.row_bytes for column in self._pruned().columns)

    def _pruned(self) -> Projection:
        wanted = self.get_projection_map()
        columns = [c for c in self._projection.columns if not wanted or c.name in wanted]
        return replace(self._projection, columns=columns)


def _read(view: View, projection: Projection) -> Iterator[Any]:
    for block in transitions(view.selection, projection.columns, verify=True):
        arrays = {c.name: portable(projection.dense(block, c)) for c in projection.columns}
        yield ray().data.block.BlockAccessor.batch_to_block(arrays)
