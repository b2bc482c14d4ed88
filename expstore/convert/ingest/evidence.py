"""What a source's rows show of their layout, and the layout that follows from it.

A row is *blank* if its action and its reward are, as `blank_rows` has it.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from expstore.convert.ingest.alignment import blank_rows
from expstore.convert.ingest.flags import NEGATED
from expstore.convert.ingest.lanes import LaneEvidence
from expstore.convert.ingest.layouts import OF_ROWS, Layout
from expstore.convert.ingest.trajectories import Grouped, jumps_in
from expstore.convert.names import DONE, ENDS, OVER
from expstore.convert.options import Align, Boundaries, ImportOptions
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import FLAGS

_EVERY = 0.9
# Blank first rows count if chance would give as many less often than this.
_BY_CHANCE = 0.25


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
        # A format may promise that blank first rows are steps all the same.
        self.is_never_led = False
        self._has_flags = not names.isdisjoint((*FLAGS, "done", *NEGATED))
        self._has_marks = not names.isdisjoint((OVER, ENDS))
        self._has_ids = not names.isdisjoint(("episode", "t"))
        self._has_next_obs = any(name.startswith("next_obs") for name in names)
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
        elif block.names_under("action") and not self._has_next_obs:
            self._look_at_edges(block, is_first, block.done | block[DONE])

    def _look_at_edges(self, block: Block, is_first: Array, is_last: Array) -> None:
        no_action = _is_blank(block, "action")
        no_reward = _is_blank(block, "reward")
        is_blank = no_action & no_reward
        self._count("firsts", is_first)
        self._count("blank firsts", is_first & is_blank)
        self._count("blank seconds", is_first[:-1] & is_blank[1:])
        self._count("blank others", ~is_first & is_blank)
        self._count("lasts", is_last)
        self._count("lasts with no action", is_last & no_action)
        self._count("rewards", ~no_reward)
        self._count("rewards in firsts", is_first & ~no_reward)
        self._count("rewards in lasts", is_last & ~no_reward)
        actions = (block[name] for name in block.names_under("action"))
        self._count(
            "fractions", any(a.dtype.kind == "f" and (a != a.round()).any() for a in actions)
        )

    def _count(self, sign: str, found: Array | int) -> None:
        self._counts[sign] += found if isinstance(found, int) else int(np.count_nonzero(found))

    def reading(self, lane: str | None) -> Reading:
        """The layout that the rows so far show. `lane` is one that was found before."""
        doubts: list[str] = []
        lane = lane or self.lanes.lane(doubts)
        align, why_align = (self._options.align, "") if self._options.align else self._align(doubts)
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
        is_bounded = OVER in self._names or {"is_first", "done", "terminated"} <= self._names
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

    def _align(self, doubts: list[str]) -> tuple[Align, str]:
        counts = self._counts
        has_spare_firsts = not self.is_never_led and self._has_spare_firsts()
        marks_lasts = "is_first" in self._names and counts["lasts"] > 0
        has_spare_lasts = marks_lasts and counts["lasts with no action"] == counts["lasts"]
        if has_spare_firsts is None or (has_spare_firsts and has_spare_lasts):
            doubts.append(
                "every episode starts with an action and a reward of zero, which may only fill the "
                "row: pass --align led if each action and reward led to its row's observation, "
                "--align taken if each action was taken in it, or --align final if also each last "
                "row is only a final observation"
            )
            return "taken", ""
        if has_spare_firsts:
            return "led", (
                "first rows have no action or reward, so each action and reward was moved to the "
                "observation before it; to keep the rows as they are, pass --align taken"
            )
        if not marks_lasts:
            return "taken", ""
        is_dense = 2 * counts["rewards"] > counts["rows"]
        if not has_spare_lasts and (counts["rewards in lasts"] or not is_dense):
            return "taken", (
                "last rows have actions, so they are steps, though with no next observation; if "
                "they are only final observations, pass --align final"
            )
        advice = "if they are steps, pass --align taken"
        if counts["rewards in lasts"] and not counts["rewards in firsts"]:
            return "reward-led", (
                "last rows have a reward but no action, so they are final observations, and each "
                f"reward was moved to the step before it; {advice}"
            )
        return "final", f"last rows only hold final observations, and are no steps; {advice}"

    def _has_spare_firsts(self) -> bool | None:
        """Whether first rows hold only an observation. None if that is as likely as not."""
        counts = self._counts
        firsts = counts["firsts"]
        others = counts["rows"] - firsts
        # Where blank rows go on after the first, somebody was waiting to start.
        is_idle = counts["blank seconds"] >= _EVERY * firsts
        if counts["blank firsts"] < _EVERY * firsts or not (firsts and others) or is_idle:
            return False
        if not self._names.isdisjoint(("discount", "is_first")):
            return (counts["blank others"] / others) ** firsts < _BY_CHANCE or None
        is_striking = counts["fractions"] and counts["rewards"] and not counts["blank others"]
        return None if is_striking else False


def _is_blank(block: Block, root: str) -> Array:
    is_blank = np.ones(block.rows, bool)
    for name in block.names_under(root):
        is_blank[block.mask(name)] &= blank_rows(block[name])
    return is_blank
