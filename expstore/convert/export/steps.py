"""The steps of a selection, as every export takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from expstore.convert.export.request import ExportRequest
from expstore.convert.names import CORE
from expstore.dataset.dataset import frozen, view_of
from expstore.dataset.reading.transitions import whole_episodes
from expstore.errors import SchemaError
from expstore.schema.block import Block
from expstore.schema.cells.pixels import decoded_slices
from expstore.schema.columns import HAS_NEXT, Column, is_uneven
from expstore.schema.episodes import tags_among
from expstore.schema.nesting import root_of
from expstore.support.caching import cached_property

_PIECE_BYTES = 256 * 2**20


class ExportSteps:
    """The steps to export, as the store had them when the export began."""

    def __init__(self, request: ExportRequest) -> None:
        self.dataset = frozen(request.dataset)
        self.target = request.target
        self.notes = request.notes
        self.codecs = request.codecs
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
        """The columns that have any values, and `next_obs` and `has_next` if there is an `obs`."""
        held = self.selection.with_values() if self.rows else list(self.selection.schema.values())
        following = [column.under("next_obs") for column in held if column.path[0] == "obs"]
        return [*held, *following, HAS_NEXT] if following else held

    @cached_property
    def tag_names(self) -> list[str]:
        return tags_among(self.episodes.column_names)

    def full_columns(self, columns: Sequence[Column]) -> list[Column]:
        """Those of the columns that the store holds, and that have no nulls."""
        stored = [column for column in columns if column.name in self.selection.schema]
        return self.selection.without_nulls(stored)

    def without_nulls(self, columns: Sequence[Column], *, needed_by: str = "") -> list[Column]:
        """The columns that a format with no nulls can take. It notes the others.

        Raises `SchemaError` if `obs`, `action` or `reward` has nulls, or if one is absent though
        `needed_by` names a format that cannot do without them.
        """
        full = self.full_columns(columns)
        with_nulls = [c.name for c in columns if c.name in self.selection.schema and c not in full]
        for name in with_nulls:
            if root_of(name) in CORE:
                raise SchemaError(
                    f"column {name!r} has nulls, which this format cannot hold; "
                    "select the episodes that have it, or export to Parquet"
                )
        if with_nulls:
            listed = ", ".join(with_nulls)
            self.notes.add(f"this format has no nulls, so these were left out: {listed}")
        kept = [column for column in columns if column.source not in with_nulls]
        missing = set(CORE) - {column.path[0] for column in kept}
        if needed_by and missing:
            listed = ", ".join(sorted(missing))
            raise SchemaError(f"{needed_by} needs {listed}, which these steps lack")
        return kept

    def without_uneven(self, columns: Sequence[Column], format: str) -> list[Column]:
        """The columns, less those of bytes or of variable length. It notes those.

        Raises `SchemaError` if one is part of `obs`, `action` or `reward`.
        """
        uneven = list(filter(is_uneven, columns))
        for column in uneven:
            if column.path[0] in CORE:
                raise SchemaError(
                    f"column {column.name!r} is {column}, and {format} cannot hold rows that "
                    "differ in size; export to Parquet or d4rl"
                )
        if uneven:
            listed = ", ".join(column.name for column in uneven)
            self.notes.add(
                f"this format has no rows that differ in size, so these were left out: {listed}"
            )
        return [column for column in columns if column not in uneven]

    def blocks(self, columns: Sequence[Column]) -> Iterator[Block]:
        """Blocks of whole episodes, not in the order of their ids. It reports the progress.

        Encoded pictures are still packets, since one episode's pixels may not fit in memory.
        """
        done = 0
        for block in whole_episodes(self.selection, columns):
            yield block
            done += block.rows
            self._report(done, self.rows)

    def pieces(
        self, columns: Sequence[Column], *, stays_encoded: Callable[[Column], bool] | None = None
    ) -> Iterator[Block]:
        """`blocks` with pixels, cut small enough for memory and for Arrow's 32-bit offsets."""
        to_decode = [c for c in columns if not (stays_encoded and stays_encoded(c))]
        for block in self.blocks(columns):
            for start, stop in pairwise(_cuts(block, columns)):
                yield from decoded_slices(block.slice(start, stop), to_decode)

    def note_repeated_obs(self, block: Block) -> None:
        """For a format that must give every step a next observation."""
        if "has_next" in block.values:
            self.notes.add(
                "# step(s) with no next observation [repeats|repeat] obs in its place",
                np.count_nonzero(~block["has_next"]),
            )

    def note_lost_tags(self) -> None:
        """For a format that has no place for an episode's tags."""
        if tags := self.tag_names:
            self.notes.add(
                f"this format has no tags ({', '.join(tags)}); export the episodes table too, "
                "or make a tag a step column with with_columns"
            )


def _cuts(block: Block, columns: Sequence[Column]) -> list[int]:
    """The bounds of slices that take about `_PIECE_BYTES` each, from 0 to the block's end."""
    sizes = np.zeros(block.rows, np.int64)
    for column in columns:
        if not column.kind.holds_cells:
            sizes += column.row_bytes
        elif column.name in block.values:
            sizes[block.mask(column.name)] += column.kind.bytes_beside(block[column.name])
    pieces = np.cumsum(sizes) // _PIECE_BYTES
    return [*np.flatnonzero(np.diff(pieces, prepend=-1)).tolist(), block.rows]
