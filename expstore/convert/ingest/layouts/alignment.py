"""Making steps of an episode's rows, where that takes a look at the row that follows.

The newest row of each open episode is held back, as it may turn out to be only a final observation,
or to need a flag because the next row begins another episode. A *spare* row is one that gives no
step of its own: an episode's last, if it holds only the final observation, or the values in its
first that only fill the row.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.options import Notes
from expstore.schema.arrays import Array, is_numeric
from expstore.schema.block import Block
from expstore.schema.columns import FLAGS
from expstore.schema.episodes import END_FACTS
from expstore.schema.nesting import root_of
from expstore.schema.successors import filter_with_finals, successors
from expstore.support.notices import listed

# In place of a flag's name, this leaves it to the row: a discount of zero is a termination.
BY_DISCOUNT = "/by_discount"
_OF_THE_OUTCOME = ("reward", "discount", "info")
# In each alignment, a step has these columns of the row after its observation's.
_FROM_NEXT_ROW = {
    "led": ("action", "logprob", "log_prob", *_OF_THE_OUTCOME),
    "reward-led": _OF_THE_OUTCOME,
    "final": (),
}
_ENDINGS = (*FLAGS, END_FACTS)
# Nothing is lost if a spare row has these. The empty name is the root of the marks and the facts.
_IMPLIED = ("obs", "final_obs", "episode", "t", "is_first", "discount", "source_terminal", "")


class Aligner:
    """Takes blocks of one layout that have their `episode` and `t`, and gives back steps."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._held = Block(0)
        # Some spare row had a value in these columns, which no step has.
        self._left_out: set[str] = set()

    def steps_of(
        self, block: Block, layout: Layout, closed: Mapping[int, str], unfinished: Collection[int]
    ) -> Block:
        """The steps that are complete with these rows.

        The `closed` episodes get the flag that is named on their last row. They and the
        `unfinished` ones have no more rows to come.
        """
        block = Block.concat([part for part in (self._held, block) if part.rows] or [block])
        if not block.rows:
            return block
        block = block.in_runs()
        following = successors(block)
        is_last = following < 0
        put_flags(block, closed)
        is_open = is_last & ~block.done & ~np.isin(block["episode"], list(unfinished))
        # The step before a spare row gets that row's flag, and so waits with it.
        waits = is_open | (~is_last & is_open[following]) if layout.spare_rows else is_open
        self._held = block.take(np.flatnonzero(waits))
        if not layout.spare_rows:
            return filter_with_finals(block, ~waits)

        moved = [name for name in block.values if root_of(name) in _FROM_NEXT_ROW[layout.align]]
        is_step = ~is_last & ~waits
        steps = filter_with_finals(block, is_step)
        later = block.select([*moved, *_ENDINGS]).take(following[is_step])
        for name in (*moved, *_ENDINGS):
            steps.put(name, later.values.get(name, np.empty(0)), later.present.get(name))
        is_final = is_last & ~is_open
        if layout.align == "final":
            self._keep_last_rewards(steps, block, following[is_step], is_last)
        self._look_at_spare(block.select(moved).filter(block["t"] == 0))
        kept = {*moved, *_ENDINGS, "reward"}
        self._look_at_spare(block.select(block.values.keys() - kept).filter(is_final))
        self._notes.add(
            "# episode(s) had only an observation, and no step",
            np.count_nonzero(is_final & (block["t"] == 0)),
        )
        return steps

    def note_left_out(self) -> None:
        if self._left_out:
            self._notes.add(
                f"the rows that are no steps also had {listed(sorted(self._left_out))}, which "
                "was left out; only what is mapped into obs has a place for a final value"
            )
            self._left_out = set()

    def _keep_last_rewards(
        self, steps: Block, block: Block, following: Array, is_last: Array
    ) -> None:
        """A reward beside a final observation goes to the last step, so that no return changes."""
        if not (steps.rows and "reward" in block.values and is_numeric(block["reward"].dtype)):
            return
        spare = np.nan_to_num(
            _rewards(block, block["reward"])[following], posinf=np.inf, neginf=-np.inf
        )
        is_paid = is_last[following] & ~blank_rows(spare)
        rewards = _rewards(steps, block["reward"])
        rewards[is_paid] += spare[is_paid]
        has_reward = steps.mask("reward") | is_paid
        steps.put("reward", rewards[has_reward], has_reward)
        self._notes.add(
            "# reward(s) beside a final observation [was|were] added to the last step's",
            np.count_nonzero(is_paid),
        )

    def _look_at_spare(self, rows: Block) -> None:
        for name, values in rows.values.items():
            if root_of(name) not in _IMPLIED and not blank_rows(values).all():
                self._left_out.add(name)


def _rewards(block: Block, like: Array) -> Array:
    """A reward for every row, with zeros for nulls."""
    rewards = np.zeros((block.rows, *like.shape[1:]), like.dtype)
    if "reward" in block.values:
        rewards[block.mask("reward")] = block["reward"]
    return rewards


def put_flags(block: Block, closed: Mapping[int, str]) -> None:
    """Set the named flag in the last row of each of the `closed` episodes."""
    if not (block.rows and closed):
        return
    lasts = np.flatnonzero(successors(block) < 0)
    for row in lasts[np.isin(block["episode"][lasts], list(closed))].tolist():
        flag = closed[int(block["episode"][row])]
        if flag == BY_DISCOUNT:
            is_terminal = block.is_full("discount") and blank_rows(block["discount"][[row]])[0]
            flag = "terminated" if is_terminal else "truncated"
        block[flag][row] = True


def blank_rows(values: Array) -> Array:
    """Which rows are all zeros or NaN, as writers make the values that a row does not have."""
    if not is_numeric(values.dtype):
        return np.zeros(len(values), bool)
    numbers = values.reshape(len(values), math.prod(values.shape[1:]))
    is_blank: Array = ((numbers == 0) | np.isnan(numbers)).all(axis=1)
    return is_blank
