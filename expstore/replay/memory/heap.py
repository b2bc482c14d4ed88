"""The memory for the frames of one picture column. `layout` defines pictures and frames."""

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
    Kernels write the frames, through `header`. Each `start` here is the ring's oldest row.
    """

    def __init__(self, layout: Layout, name: str, directory: str | None) -> None:
        column = layout.fields[name]
        planes = layout.pictures[name]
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
        state["offset"] = layout.offsets[name]
        state["has_finals"] = name in layout.observations
        state["planes"] = self.planes
        state["frame_bytes"] = frame_bytes
        state["item_bytes"] = column.dtype.itemsize if planes.are_interleaved else 0
        state["record_bytes"] = record_bytes
        state["page_bytes"] = self.pages.stride
        state["scratch"] = self._scratch.ctypes.data
        state["scratch_bytes"] = self._scratch.shape[1]
        state["canvas"] = self._scratch[-1].ctypes.data
        state["recent"] = self._recent.ctypes.data

    def move_to(self, offset: int) -> None:
        """Tell the kernels where in each row the references to the frames now are."""
        self._state["offset"] = offset

    def nbytes(self, start: int) -> int:
        unwritten = self._state["page_end"] - self._state["cursor"]
        return int(self._in_use(start).sum() * self.pages.stride - unwritten)

    def pages_used(self, start: int) -> int:
        return int(np.flatnonzero(self._in_use(start)).max(initial=-1)) + 1

    def make_private(self) -> None:
        """Copy the pages, if another process may be mapping them."""
        self.pages.reserve(0)
        self._state["address"] = self.pages.address

    def replenish(self, start: int) -> None:
        """Find the pages that no row from `start` on needs, and add more if those are few."""
        used = int(self._in_use(start).sum())
        self.pages.reserve(used + used // 16 + 2 * self.planes // FRAMES_PER_PAGE + 2)
        self._list_free_pages(self._needed_until, start)

    def describe(self, start: int) -> dict[str, Any]:
        return {
            "needed_until": self._needed_until[: self.pages_used(start)].tolist(),
            "cursor": int(self._state["cursor"]),
            "page_end": int(self._state["page_end"]),
        }

    def restore(self, description: dict[str, Any], start: int) -> None:
        """Take up what `describe` gave. `pages` must have its contents already."""
        self._state["cursor"] = description["cursor"]
        self._state["page_end"] = description["page_end"]
        self._list_free_pages(np.array(description["needed_until"], np.int64), start)

    def _list_free_pages(self, needed_until: Array, start: int) -> None:
        state = self._state
        state["free_pages"] = 0
        state["address"] = self.pages.address
        new_pages = len(self.pages) - len(needed_until)
        self._needed_until = np.append(needed_until, np.full(new_pages, _UNUSED))
        # The stack gives out the lowest first, which keeps the used part of the file short.
        self._free = np.flatnonzero(~self._in_use(start))[::-1].copy()
        state["needed_until"] = self._needed_until.ctypes.data
        state["free"] = self._free.ctypes.data
        state["free_pages"] = len(self._free)

    def _in_use(self, start: int) -> Array:
        in_use: Array = self._needed_until >= start
        if page_end := self._state["page_end"]:
            in_use[page_end // self.pages.stride - 1] = True
        return in_use
