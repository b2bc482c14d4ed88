"""What a source's rows show of their layout, and the layout that follows from it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from expstore.convert.ingest.layouts.edges import RLDS_MARKS, EdgeEvidence
from expstore.convert.ingest.layouts.lanes import LaneEvidence
from expstore.convert.ingest.layouts.layout import OF_ROWS, Layout
from expstore.convert.ingest.layouts.trajectories import (
    Grouped,
    Trajectories,
    jumps_in,
    marked_first,
)
from expstore.convert.names import DONE, ENDS, FLAGS_OR_NEGATIONS, OVER
from expstore.convert.options import Align, Boundaries, ImportOptions
from expstore.schema.arrays import Array
from expstore.schema.nesting import is_under

_SHORTEST_DOUBTFUL_RUN = 3
# In runs, a terminal is at least so much likelier after a terminal than after another row.
_LIKELIER = 1.25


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
        self._has_flags = not names.isdisjoint(FLAGS_OR_NEGATIONS)
        self._has_marks = not names.isdisjoint((OVER, ENDS))
        self._has_ids = not names.isdisjoint(("episode", "t"))
        self._has_next_obs = any(is_under(name, "next_obs") for name in names)
        self.edges = EdgeEvidence(names, has_flags=self._has_flags)
        self.lanes = LaneEvidence(has_next_obs=self._has_next_obs)

    def look_at(
        self, grouped: Grouped, trajectories: Trajectories, is_terminal: Array, has_other_end: Array
    ) -> None:
        """Count the signs in rows that are yet to go to `trajectories`.

        The last two arguments are flags as the source has them.
        """
        block = grouped.block
        has_successor = np.append(np.diff(grouped.trajectories) == 0, False)
        goes_on = has_successor & ~has_other_end
        is_inner = goes_on & is_terminal
        precedes_terminal = np.roll(is_terminal, -1)
        self._count("rows", block.rows)
        self._count("flags", is_terminal | block.done | block[DONE])
        self._count("timeouts", has_other_end)
        self._count("inner terminals", is_inner)
        self._count("repeated terminals", is_inner & precedes_terminal)
        self._count("plain rows", goes_on & ~is_terminal)
        self._count("first terminals", goes_on & ~is_terminal & precedes_terminal)
        if "is_first" in self._names and self._has_flags and not self._names >= RLDS_MARKS:
            is_marked = marked_first(block)
            precedes_mark = np.roll(is_marked, -1)
            # A first row must follow a flag, and an episode of one row must have one.
            is_odd = np.where(
                is_terminal | has_other_end, ~precedes_mark, is_marked & precedes_mark
            )
            self._count("odd firsts", is_odd & has_successor)
        jumps_into = trajectories.count_jumps_into(grouped)
        self._counts.update({"jumps": jumps_into, "resets": jumps_into})
        if (jumps := jumps_in(block)) is not None:
            self._count("jumps", jumps & (has_successor & ~block.done & ~block[DONE])[:-1])
            self._count("resets", jumps & has_successor[:-1])
            self._count("resets at terminals", jumps & is_inner[:-1])
        if block.names_under("action") and not self._has_next_obs:
            self.edges.look_at(block, trajectories.first_rows(grouped), block.done | block[DONE])

    def _count(self, sign: str, found: Array | int) -> None:
        self._counts[sign] += found if isinstance(found, int) else int(np.count_nonzero(found))

    def reading(self, lane: str | None) -> Reading:
        """The layout that the rows so far show. `lane` is one that was found before."""
        doubts: list[str] = []
        lane = lane or self.lanes.lane(doubts)
        given = self._options.align
        align, why_align = (given, "") if given else self.edges.align(doubts)
        boundaries, why_boundaries = self._boundaries(align, doubts)
        reasons = [why_align, why_boundaries]
        if lane:
            reasons.append(
                f"{lane!r} changes within episodes, so it tells envs apart and is the tag 'agent'; "
                f"if it does not, pass --map {lane}=source_{lane}"
            )
        heeds_first = boundaries == "timeouts" or not self._counts["odd firsts"]
        if not heeds_first:
            reasons.append("'is_first' disagrees with the flags, so it begins no episode")
        layout = Layout(align, boundaries, lane, heeds_first)
        return Reading(layout, list(filter(None, reasons)), next(iter(doubts), None))

    def _boundaries(self, align: Align, doubts: list[str]) -> tuple[Boundaries, str]:
        if self._options.boundaries is not None and self._options.boundaries in OF_ROWS:
            return self._options.boundaries, ""
        counts = self._counts
        has_runs = self._has_runs_of_terminals()
        has_other_ends = (
            counts["timeouts"]
            or counts["resets"]
            or self._options.time_limit
            or "is_first" in self._names
        )
        is_bounded = OVER in self._names or self._names >= RLDS_MARKS
        if (is_bounded and counts["inner terminals"]) or (has_runs and has_other_ends):
            return "timeouts", (
                "terminals are set before their episodes end, so those end no episode and are kept "
                "in 'source_terminal'; if they do end one, pass --boundaries flags"
            )
        if has_runs and counts["repeated terminals"] >= _SHORTEST_DOUBTFUL_RUN:
            doubts.append(
                "its terminals stay set for several rows, and there are no timeouts: pass "
                "--boundaries flags if each ends an episode, or else --time-limit STEPS, or "
                "--boundaries timeouts if only ids and the file's end do"
            )
        if self._has_marks or self._has_ids:
            return "flags", ""
        lacks_timeouts = self._options.time_limit and "truncated" not in self._names
        if 0 < 2 * counts["jumps"] < counts["rows"] and (lacks_timeouts or not counts["flags"]):
            return "jumps", (
                "only next_obs shows where the env was reset, so episodes end there; to keep "
                "those as jumps within an episode, pass --boundaries flags"
            )
        # Dreamer's files may have terminals, and nothing for an episode that ran out of time.
        lacks_flags = not self._has_flags or (
            "is_first" in self._names and self._names.isdisjoint(("done", "truncated"))
        )
        if align != "led" or not lacks_flags:
            return "flags", ""
        if self.edges.has_blanks_inside and not self._options.time_limit:
            doubts.append(
                "some later rows have no action or reward either, as if episodes began there: pass "
                "--time-limit STEPS if they have one length, or --boundaries files if each file is "
                "one episode"
            )
        return "files", ""

    def _has_runs_of_terminals(self) -> bool:
        """Whether terminals stay set, and do not just end episodes that are short."""
        counts = self._counts
        inner = counts["inner terminals"]
        if 2 * counts["repeated terminals"] <= inner or 2 * counts["resets at terminals"] > inner:
            return False
        after_others = (
            counts["first terminals"] / counts["plain rows"] if counts["plain rows"] else 1
        )
        return counts["repeated terminals"] / inner > _LIKELIER * after_others
