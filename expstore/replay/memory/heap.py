"""The memory that one picture column's frames live in."""

from __future__ import annotations

from typing import Any

import numpy as np

from expstore.replay.kernels.diffs import HEADER_BYTES, STRETCH
from expstore.replay.kernels.frames import FRAMES_PER_PAGE, HEAP
from expstore.replay.memory.layout import Layout
from expstore.replay.memory.mapped import MappedRows
from expstore.schema.arrays import Array

_UNUSED = -1


class Heap:
    """Frames are written to one page after another.

    Each page knows the last row that needs any of its frames, and is free once that row is
    evicted. So eviction itself does no work, and a long-lived keyframe holds on to one page only.
    """

    def __init__(self, layout: Layout, name: str, directory: str | None) -> None:
        column, planes = layout.fields[name], layout.pictures[name]
        frame_bytes = column.row_bytes // planes.number
        record_bytes = HEADER_BYTES + frame_bytes + -frame_bytes % 4
        self.planes = planes.number
        self.pages = MappedRows(FRAMES_PER_PAGE * record_bytes, directory)
        self._needed_until: Array = np.empty(0, np.int64)
        self._free: Array = np.empty(0, np.int64)
        self._scratch = np.zeros((1 + 4 * self.planes, frame_bytes + -frame_bytes % STRETCH), "u1")
        self._recent = np.zeros(2 * self.planes, np.int64)

        self.header = np.zeros(1, HEAP).view(np.int64)
        state = self._state = self.header.view(HEAP)[0]
        state["offset"], state["has_finals"] = layout.offsets[name], name in layout.observations
        state["planes"], state["frame_bytes"] = self.planes, frame_bytes
        state["item_bytes"] = column.dtype.itemsize if planes.are_interleaved else 0
        state["record_bytes"], state["page_bytes"] = record_bytes, self.pages.stride
        state["scratch"], state["scratch_bytes"] = self._scratch.ctypes.data, self._scratch.shape[1]
        state["canvas"], state["recent"] = self._scratch[-1].ctypes.data, self._recent.ctypes.data

    def move_to(self, offset: int) -> None:
        """The references have a new place in each row."""
        self._state["offset"] = offset

    def nbytes(self, start: int) -> int:
        unwritten = self._state["page_end"] - self._state["cursor"]
        return int(self._in_use(start).sum() * self.pages.stride - unwritten)

    def pages_used(self, start: int) -> int:
        return int(np.flatnonzero(self._in_use(start)).max(initial=-1)) + 1

    def make_private(self) -> None:
        self.pages.reserve(0)
        self._state["address"] = self.pages.address

    def replenish(self, start: int) -> None:
        """Find the pages that no row from `start` on needs, and add more if those are few."""
        used = int(self._in_use(start).sum())
        self.pages.reserve(used + used // 16 + 2 * self.planes // FRAMES_PER_PAGE + 2)
        self._stock(self._needed_until, start)

    def describe(self, start: int) -> dict[str, Any]:
        return {
            "needed_until": self._needed_until[: self.pages_used(start)].tolist(),
            **{name: int(self._state[name]) for name in ("cursor", "page_end")},
        }

    def restore(self, description: dict[str, Any], start: int) -> None:
        """Call this once `pages` has its contents."""
        for name in ("cursor", "page_end"):
            self._state[name] = description[name]
        self._stock(np.array(description["needed_until"], np.int64), start)

    def _stock(self, needed_until: Array, start: int) -> None:
        state, new = self._state, len(self.pages) - len(needed_until)
        state["free_pages"], state["address"] = 0, self.pages.address
        self._needed_until = np.append(needed_until, np.full(new, _UNUSED))
        # The stack gives out the lowest first, which keeps the used part of the file short.
        self._free = np.flatnonzero(~self._in_use(start))[::-1].copy()
        state["needed_until"], state["free"] = (
            self._needed_until.ctypes.data,
            self._free.ctypes.data,
        )
        state["free_pages"] = len(self._free)

    def _in_use(self, start: int) -> Array:
        in_use: Array = self._needed_until >= start
        if page_end := self._state["page_end"]:
            in_use[page_end // self.pages.stride - 1] = True
        return in_use
