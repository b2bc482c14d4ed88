"""What a plan must provide, and what it is given to work with."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from expstore.errors import SchemaError
from expstore.replay.memory.rows import Rows
from expstore.replay.sampling.outputs import IS_PADDING, Flat, Outputs
from expstore.schema.columns import Column
from expstore.schema.nesting import Batch


class Plan(ABC):
    """What to fetch around the *anchors*, which are the rows that a sampler has chosen.

    A plan's constructor takes the user's options, and raises `ArgumentError` for a bad value. It
    knows no ring and no sampler, so one plan serves all the parts of a mixture.
    """

    # The options that `prepare` depends on. Plans of one class with equal keys share a workspace.
    key: Hashable

    @abstractmethod
    def prepare(self, request: Request) -> Workspace:
        """Check the columns and allocate. This is done once, for many batches."""

    @abstractmethod
    def fill(self, work: Workspace, out: Batch | None) -> Flat:
        """Fetch a batch around `work.anchors`. Pass `out` on to `work.outputs.fill`."""


class Request(NamedTuple):
    """Batches of these `columns`, around `size` anchors among `rows`."""

    rows: Rows
    size: int
    columns: Sequence[Column]
    # These have a value for each anchor. They are allocated with the rest, but not filled.
    extra: Sequence[Column]

    def adding(self, column: Column) -> Request:
        """The same with one more extra column, which the plan will fill."""
        return self._replace(extra=[column, *self.extra])


class Workspace:
    """The memory in which a plan makes one batch after another.

    The batch's columns have the axes (size, *window, ...). Before each batch the sampler sets
    `anchors` to rows at which `span` consecutive steps start. `scratch` is the plan's own.
    """

    def __init__(self, request: Request, window: tuple[int, ...] = (), span: int = 1) -> None:
        rows, size, columns, extra = request
        names = {column.path[0] for column in columns if column is not IS_PADDING}
        for added in (*(column for column in columns if column is IS_PADDING), *extra):
            if added.path[0] in names:
                raise SchemaError(
                    f"this batch adds a column {added.path[0]!r}, and the ring has one of that "
                    "name; leave that out with columns=[...]"
                )
        self.rows = rows
        self.outputs = Outputs(rows, columns, (size, *window), extra)
        self.anchors = np.empty(size, np.int64)
        self.span = span
        # If this is true, the last of those steps must have a successor.
        self.needs_next = any(column.path[0] == "next_obs" for column in columns)
        self.scratch = SimpleNamespace()
