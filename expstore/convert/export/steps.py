"""The steps of a selection, as every export takes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from expstore.convert.export.request import ExportRequest
from expstore.dataset.dataset import frozen, view_of
from expstore.dataset.reading.transitions import whole_episodes
from expstore.errors import SchemaError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import HAS_NEXT, Column
from expstore.schema.episodes import BUILT_IN
from expstore.support.caching import cached_property

_PIECE_BYTES = 256 * 2**20


class ExportSteps:
    """The steps to export, as the store had them when the export began."""

    def __init__(self, request: ExportRequest) -> None:
        self.dataset = frozen(request.dataset)
        self.target = request.target
        self.notes = request.notes
        self._report = request.report
        view = view_of(self.dataset)
        self.selection = view.selection
        self.rows = self.selection.rows
        # These rows are in the order of the selection's ids.
        self.episodes = view.episodes.filter(view.episodes["_has_steps"])
        without_steps = len(view.episodes) - len(self.episodes)
        self.notes.add("# episode(s) without steps [was|were] left out", without_steps)

    @cached_property
    def columns(self) -> list[Column]:
        """Those that have any values, and `next_obs` and `has_next` if there is an `obs`."""
        held = self.selection.with_values() if self.rows else list(self.selection.schema.values())
        following = [column.under("next_obs") for column in held if column.path[0] == "obs"]
        return [*held, *following, *([HAS_NEXT] if following else [])]

    def without_nulls(self) -> list[Column]:
        """For formats that cannot hold nulls."""
        stored = [column for column in self.columns if column.name in self.selection.schema]
        full = {column.name for column in self.selection.without_nulls(stored)}
        partial = [column.name for column in stored if column.name not in full]
        if core := [name for name in partial if name.split("/")[0] in ("obs", "action", "reward")]:
            raise SchemaError(
                f"column {core[0]!r} has nulls, which this format cannot hold; "
                "select the episodes that have it, or export to Parquet"
            )
        if partial:
            self.notes.add(
                f"this format has no nulls, so these were left out: {', '.join(partial)}"
            )
        return [column for column in self.columns if column.source not in partial]

    def blocks(self, columns: Sequence[Column]) -> Iterator[Block]:
        """Whole episodes, though not in the order of their ids."""
        done = 0
        for block in whole_episodes(self.selection, columns):
            yield block
            done += block.rows
            self._report(done, self.rows)

    def pieces(self, columns: Sequence[Column]) -> Iterator[Block]:
        """`blocks`, cut small enough for Arrow's 32-bit offsets, however long an episode is."""
        rows = max(1, _PIECE_BYTES // sum(column.row_bytes for column in columns))
        for block in self.blocks(columns):
            for start in range(0, block.rows, rows):
                yield block.slice(start, start + rows)

    def positions(self, block: Block) -> Array:
        return self.selection.positions(block["episode"])

    def note_repeated_obs(self, block: Block) -> None:
        if "has_next" in block.values:
            self.notes.add(
                "# step(s) with no next observation [repeats|repeat] obs in its place",
                np.count_nonzero(~block["has_next"]),
            )

    def note_lost_tags(self) -> None:
        names = self.episodes.column_names
        if tags := [n for n in names if n not in BUILT_IN.names and not n.startswith("info/")]:
            self.notes.add(
                f"this format has no tags ({', '.join(tags)}); export the episodes table too, "
                "or make a tag a step column with with_columns"
            )
