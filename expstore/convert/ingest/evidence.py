"""What a source's rows show of their layout, and the layout that follows from it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from expstore.convert.ingest.edges import RLDS_MARKS, EdgeEvidence
from expstore.convert.ingest.flags import NEGATED
from expstore.convert.ingest.lanes import LaneEvidence
from expstore.convert.ingest.layouts import OF_ROWS, Layout
from expstore.convert.ingest.trajectories import Grouped, jumps_in
from expstore.convert.names import DONE, ENDS, OVER
from expstore.convert.options import Align, Boundaries, ImportOptions
from expstore.schema.arrays import Array
from expstore.schema.columns import FLAGS


class Reading(NamedTuple):
    """A layout, why it differs from the usual one, and a question if another fits as well."""

    layout: Layout
    reasons: list[str]
    doubt: str | None


class Evidence:
    """Counts what speaks for each layout, over all the sources that have the same columns."""

    def __init__(self, names: frozenset[str], options: ImportOptions) -> None:
        self._names = names
        self._options = options
        self._counts: Counter[str] = Counter()
        self._has_flags = not names.isdisjoint((*FLAGS, "done", *NEGATED))
        self._has_marks = not names.isdisjoint((OVER, ENDS))
        self._has_ids = not names.isdisjoint(("episode", "t"))
        self._has_next_obs = any(name.startswith("next_obs") for name in names)
        self.edges = EdgeEvidence(names, has_flags=self._has_flags)
        self.lanes = LaneEvidence(has_next_obs=self._has_next_obs)

    def look_at(self, grouped: Grouped, is_first: Array, source_flags: Array) -> None:
        """Count the other signs. `source_flags` are the rows' terminals as the source has them."""
        block = grouped.block
        has_successor = np.append(np.diff(grouped.trajectories) == 0, False)
        is_marked = block["truncated"] | block[OVER] | block[ENDS]
        is_inner = source_flags & ~is_marked & has_successor
        self._count("rows", block.rows)
        self._count("flags", source_flags | block.done | block[DONE])
        self._count("timeouts", is_marked)
        self._count("inner terminals", is_inner)
        self._count("repeated terminals", is_inner & np.roll(source_flags, -1))
        if (jumps := jumps_in(block)) is not None:
            self._count("jumps", jumps & (has_successor & ~block.done & ~block[DONE])[:-1])
        if block.names_under("action") and not self._has_next_obs:
            self.edges.look_at(block, is_first, block.done | block[DONE])

    def _count(self, sign: str, found: Array | int) -> None:
        self._counts[sign] += found if isinstance(found, int) else int(np.count_nonzero(found))

    def reading(self, lane: str | None) -> Reading:
        """The layout that the rows so far show. `lane` is one that was found before."""
        doubts: list[str] = []
        lane = lane or self.lanes.lane(doubts)
        given = self._options.align
        align, why_align = (given, "") if given else self.edges.align(doubts)
        boundaries, why_boundaries = self._boundaries(align)
        reasons = [why_align, why_boundaries]
        if lane:
            reasons.append(
                f"{lane!r} changes within episodes, so it tells envs apart and is the tag 'agent'; "
                f"if it does not, pass --map {lane}=source_{lane}"
            )
        layout = Layout(align, boundaries, lane)
        return Reading(layout, list(filter(None, reasons)), next(iter(doubts), None))

    def _boundaries(self, align: Align) -> tuple[Boundaries, str]:
        if self._options.boundaries is not None and self._options.boundaries in OF_ROWS:
            return self._options.boundaries, ""
        counts = self._counts
        inner = counts["inner terminals"]
        has_runs = 2 * counts["repeated terminals"] >= inner
        is_bounded = OVER in self._names or self._names >= RLDS_MARKS
        if inner and (is_bounded or (counts["timeouts"] and has_runs)):
            return "timeouts", (
                "terminals are set before their episodes end, so those end no episode and are kept "
                "in 'source_terminal'; if they do end one, pass --boundaries flags"
            )
        if self._has_marks or self._has_ids:
            return "flags", ""
        lacks_timeouts = self._options.time_limit and "truncated" not in self._names
        if 0 < 2 * counts["jumps"] < counts["rows"] and (lacks_timeouts or not counts["flags"]):
            return "jumps", (
                "only next_obs shows where the env was reset, so episodes end there; to keep "
                "those as jumps within an episode, pass --boundaries flags"
            )
        return ("files" if align == "led" and not self._has_flags else "flags"), ""
