"""What the first and last rows of episodes show of how a source's rows align.

A row is *blank* if its action and its reward are, as `blank_rows` has it. Its action is *absent* if
it is null or NaN, which no step's can be.
"""

from collections import Counter

import numpy as np

from expstore.convert.ingest.layouts.alignment import blank_rows
from expstore.convert.options import Align
from expstore.schema.arrays import Array, is_numeric
from expstore.schema.block import Block

# RLDS and Dreamer have these three, as `is_first`, `is_last` and `is_terminal`.
RLDS_MARKS = frozenset(("is_first", "done", "terminated"))
_NEARLY_EVERY = 0.9
# Zeros at the edges count if chance would give as many less often than this.
_BY_CHANCE = 0.01


class EdgeEvidence:
    """Counts the signs of rows that are no steps, in sources with these names of columns."""

    def __init__(self, names: frozenset[str], *, has_flags: bool) -> None:
        self._names = names
        self._has_flags = has_flags
        self._counts: Counter[str] = Counter()
        # RLDS's format promises that first rows are steps, and allows for last ones that are not.
        self.is_rlds = False

    def look_at(self, block: Block, is_first: Array, is_last: Array) -> None:
        no_action = _is_blank(block, "action")
        no_reward = _is_blank(block, "reward")
        is_blank = no_action & no_reward
        is_absent = _is_absent(block, "action")
        signs = {
            "rows": np.ones(block.rows, bool),
            "firsts": is_first,
            "blank firsts": is_first & is_blank,
            "absent firsts": is_first & is_absent,
            "undiscounted firsts": is_first & (_first_numbers(block, "discount") == 1),
            "firsts of ramps": is_first & _begins_ramp(block),
            "blank seconds": is_first[:-1] & is_blank[1:],
            "blank others": ~is_first & is_blank,
            "absent others": ~is_first & is_absent,
            "lasts": is_last,
            "lasts with no action": is_last & no_action,
            "others with no action": ~is_last & no_action,
            "rewards": ~no_reward,
            "rewards in firsts": is_first & ~no_reward,
            "rewards in lasts": is_last & ~no_reward,
            "fractions": [_has_fractions(block[name]) for name in block.names_under("action")],
        }
        self._counts.update({sign: int(np.count_nonzero(rows)) for sign, rows in signs.items()})

    @property
    def has_blanks_inside(self) -> bool:
        """Whether rows look like first ones, though nothing says that an episode begins there."""
        counts = self._counts
        has_blanks = counts["absent others"] or (counts["fractions"] and counts["blank others"])
        return bool(has_blanks) and "is_first" not in self._names

    def align(self, doubts: list[str]) -> tuple[Align, str]:
        """The alignment, and why if it is not plain. A question goes into `doubts`."""
        counts = self._counts
        has_spare_firsts = not self.is_rlds and self._has_spare_firsts()
        marks_lasts = "is_first" in self._names and 0 < counts["lasts"] < counts["rows"]
        lacks_last_actions = marks_lasts and counts["lasts with no action"] == counts["lasts"]
        if has_spare_firsts is None or (has_spare_firsts and lacks_last_actions):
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
        if not self._has_spare_lasts():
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
        nearly_all = _NEARLY_EVERY * firsts
        # Where blank rows go on after the first, somebody was waiting to start.
        is_idle = counts["blank seconds"] >= nearly_all
        if counts["blank firsts"] < nearly_all or not (firsts and others) or is_idle:
            return False
        if counts["absent firsts"] >= nearly_all and 2 * counts["absent others"] < others:
            return True

        # Writers of such rows mark them with `is_first`, or give them a discount of one.
        has_marks = "is_first" in self._names
        has_discount = counts["undiscounted firsts"] >= nearly_all
        is_beyond_chance = (counts["blank others"] / others) ** firsts < _BY_CHANCE
        if (has_marks or has_discount) and counts["fractions"]:
            return True
        if self._names >= RLDS_MARKS or (has_discount and (has_marks or not self._has_flags)):
            return is_beyond_chance or None
        if counts["firsts of ramps"]:
            return False
        if has_marks or has_discount:
            return None if is_beyond_chance else False
        is_striking = counts["fractions"] and counts["rewards"] and not counts["blank others"]
        return None if is_striking else False

    def _has_spare_lasts(self) -> bool:
        counts = self._counts
        lasts = counts["lasts"]
        lack_actions = counts["lasts with no action"] == lasts
        lack_rewards = not counts["rewards in lasts"] and 2 * counts["rewards"] > counts["rows"]
        if self.is_rlds or self._names >= RLDS_MARKS:
            return lack_actions or lack_rewards
        by_chance = (counts["others with no action"] / (counts["rows"] - lasts)) ** lasts
        return lack_actions and (lack_rewards or by_chance < _BY_CHANCE)


def _is_blank(block: Block, root: str) -> Array:
    is_blank = np.ones(block.rows, bool)
    for name in block.names_under(root):
        is_blank[block.mask(name)] &= blank_rows(block[name])
    return is_blank


def _is_absent(block: Block, root: str) -> Array:
    is_absent = np.ones(block.rows, bool)
    for name in block.names_under(root):
        values = block[name]
        is_nan = np.isnan(values) if values.dtype.kind == "f" else np.zeros(len(values), bool)
        is_absent[block.mask(name)] &= is_nan.all(axis=tuple(range(1, is_nan.ndim)))
    return is_absent


def _has_fractions(values: Array) -> bool:
    return values.dtype.kind == "f" and bool((np.floor(values) < values).any())


def _first_numbers(block: Block, name: str) -> Array:
    """The first number of each row, or zeros if the column does not have one in every row."""
    if block.is_full(name) and is_numeric(block[name].dtype) and block[name].size:
        numbers = block[name].reshape(block.rows, -1)[:, 0].astype(np.float64)
        return np.nan_to_num(numbers, posinf=0, neginf=0)
    return np.zeros(block.rows)


def _begins_ramp(block: Block) -> Array:
    """Rows whose action or reward rises evenly over the next two, so that a zero is no filler."""
    begins = np.zeros(block.rows, bool)
    for name in (*block.names_under("action"), "reward"):
        rises = np.diff(_first_numbers(block, name))
        begins[:-2] |= (rises[:-1] != 0) & np.isclose(rises[:-1], rises[1:], rtol=1e-4, atol=0)
    return begins
