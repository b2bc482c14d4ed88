"""Noticing that most of a ring's rows lie in no window of the length that is being sampled."""

from __future__ import annotations

import numpy as np

from expstore.replay.kernels import walks
from expstore.replay.kernels.gather import PADDING
from expstore.replay.memory.rows import Rows
from expstore.support.notices import warn

# Looking at this many rows gives the share to within a few percent, however large the ring is.
_MOST_PROBES = 1024
# Each probe walks a window's length in both directions, so very long windows get fewer.
_MOST_WALKED = 2**20
_FEWEST_PROBES = 16


class Coverage:
    """Warns once for a ring. Until then it looks again whenever half of the rows are new."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._has_warned = False
        # For each length of window, the number of rows ever added at which to look again.
        self._next_look: dict[int, int] = {}

    def review(self, length: int, needs_next: bool) -> None:
        """Call this with the ring's lock, once windows of this length have been drawn."""
        rows = self._rows
        if self._has_warned or rows.stop < self._next_look.get(length, 0):
            return
        self._next_look[length] = rows.stop + len(rows) // 2 + 1
        share = _share_in_no_window(rows, length, needs_next)
        if share > 0.5:
            self._has_warned = True
            warn(
                f"about {share:.0%} of the ring's {len(rows):,} steps can never be drawn, since "
                f"they are not among {length} consecutive steps of one episode; "
                "use a shorter length, or pad='end'"
            )


def _share_in_no_window(rows: Rows, length: int, needs_next: bool) -> float:
    count = min(max(_MOST_WALKED // length, _FEWEST_PROBES), _MOST_PROBES, len(rows))
    # The ring's own generator is left alone, so that a seed gives the batches that it always gave.
    probes = rows.start + np.random.default_rng(0).choice(len(rows), count, replace=False)
    paths = np.empty((count, length), np.int64)
    # Both walks count the probe itself.
    consecutive = np.full(count, -1)
    for backwards in (False, True):
        walks.walk(rows.header, probes, backwards, needs_next, paths)
        consecutive += np.count_nonzero(paths != PADDING, axis=1)
    return float(np.mean(consecutive < length))
