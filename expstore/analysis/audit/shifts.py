"""The check `shift`: actions or rewards that are stored a row away from their step."""

from typing import NamedTuple

import numpy as np

from expstore.analysis.audit.absences import without_absent
from expstore.analysis.audit.alignment import OFFSETS, PARTS, Alignment
from expstore.analysis.audit.findings import Findings
from expstore.analysis.sample import evenly_spaced, is_large, steps_at
from expstore.dataset.reading.selection import Selection
from expstore.schema.agents import ACTIVE
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import Column
from expstore.schema.nesting import root_of

# A value that is stored a row late belongs to the step before its row.
_LATE = -1
_EARLY = 1

# These bound the cost.
_STRETCHES = 40
_STRETCH_STEPS = 125
_MOST_ELEMENTS = 64
_MOST_COLUMNS = 8

_FEWEST_STEPS = 80
_STEPS_PER_INPUT = 4


class _Evidence(NamedTuple):
    """What it takes to believe that values belong to another step."""

    # Their own step must leave this many times as much unexplained.
    over_own: float
    # So must all others, since a slow robot or a policy's memory is spread over several steps.
    over_others: float
    # No model is trusted to within less than this share of the variance.
    floor: float


_FOR_ACTIONS = _Evidence(over_own=2, over_others=1.3, floor=0.01)
# Less will do for late actions that earlier steps do not explain, as no policy's memory made those.
_FOR_RANDOM_ACTIONS = _FOR_ACTIONS._replace(over_own=1.3)
_FOR_REWARDS = _Evidence(over_own=3, over_others=3, floor=0.003)


class _Verdict(NamedTuple):
    alignment: Alignment
    # This is 0 if the values are plainly not late, and None if the data does not tell.
    offset: int | None


def check_shifts(selection: Selection, columns: list[Column], findings: Findings) -> None:
    """Report each column of actions or rewards that the neighbouring steps explain far better."""
    # A row is compared only if its episode has a step at each offset.
    if not (selection.stop > len(OFFSETS)).any():
        return
    numeric = [column for column in columns if column.kind.is_numeric and not is_large(column)]
    sample = _Sample(selection, numeric)
    obs = _side_by_side(list(sample.under("obs").values()), sample.block.rows)
    if not obs.size:
        return
    steps = np.hstack([obs, sample.moved(obs, 1) - obs])

    actions = {}
    realigned = []
    for name, values in sample.under("action", _MOST_COLUMNS).items():
        offset = None
        if alignment := sample.alignment(values, steps):
            offset = _offset_of_actions(alignment, values, obs)
            actions[name] = _Verdict(alignment, offset)
        realigned.append(sample.moved(values, -(offset or 0)))

    # Many rewards are costs, which grow with the square of a distance or of an effort.
    steps = np.hstack([steps, _side_by_side(realigned, len(steps))])
    steps = np.hstack([steps, steps**2])
    rewards = {}
    for name, values in sample.under("reward", _MOST_COLUMNS).items():
        if alignment := sample.alignment(values, steps):
            rewards[name] = _Verdict(alignment, _offset(alignment, _FOR_REWARDS))

    for name, (alignment, offset) in (actions | rewards).items():
        if offset:
            others = rewards if name in actions else actions
            advice = _advice(name, offset, {verdict.offset for verdict in others.values()})
            message = f"{_describe(alignment, offset)}. {advice}"
            first = sample.block.take(alignment.rows[:1])
            findings.add("shift", first["episode"], first["t"], name, message, len(alignment.rows))


class _Sample:
    """Evenly spaced stretches of steps, as matrices of floats with NaN where a value is unknown."""

    def __init__(self, selection: Selection, columns: list[Column]) -> None:
        starts = evenly_spaced(max(1, selection.rows - _STRETCH_STEPS + 1), _STRETCHES)
        places = np.unique(starts[:, None] + np.arange(_STRETCH_STEPS))
        wanted = [c for c in columns if c.path[0] in ("obs", "action", "reward", ACTIVE)]
        blocks = steps_at(selection, wanted, places[places < selection.rows])
        self.block = without_absent(Block.concat([Block(0), *blocks]).in_runs())

    def under(self, root: str, most: int = _MOST_ELEMENTS) -> dict[str, Array]:
        """The first columns under this root that most steps have."""
        names = sorted(self.block.names_under(root))
        common = [name for name in names if self.block.mask(name).mean() > 0.5]
        return {name: self._matrix(name) for name in common[:most]}

    def _matrix(self, name: str) -> Array:
        values = self.block[name].reshape(len(self.block[name]), -1)
        values = values[:, (values != values[0]).any(axis=0)][:, :_MOST_ELEMENTS]
        if values.dtype.kind in "iu" and values.shape[1] == 1:
            # A whole number may be an amount, or may name a choice.
            choices = np.unique(values)
            if len(choices) < _MOST_ELEMENTS:
                values = np.hstack([values, values == choices])
        matrix = np.full((self.block.rows, values.shape[1]), np.nan)
        matrix[self.block.mask(name)] = values
        return np.where(np.abs(matrix) < 1e30, matrix, np.nan)

    def moved(self, matrix: Array, offset: int) -> Array:
        """For each row, the values that lie so many steps on in its episode."""
        episode, t = (self.block[name] for name in ("episode", "t"))
        is_known = (np.roll(episode, -offset) == episode) & (np.roll(t, -offset) == t + offset)
        return np.where(is_known[:, None], np.roll(matrix, -offset, axis=0), np.nan)

    def alignment(self, values: Array, steps: Array) -> Alignment | None:
        """How the values align with the steps, or None if too little is known to tell."""
        # A sum is NaN if any of its terms is.
        sums = steps.sum(axis=1, keepdims=True)
        needed = np.hstack([values, *(self.moved(sums, offset) for offset in OFFSETS)])
        rows = np.flatnonzero(np.isfinite(needed).all(axis=1))
        if len(rows) < max(_FEWEST_STEPS, _STEPS_PER_INPUT * steps.shape[1]):
            return None
        return Alignment.of(values, steps, rows)


def _side_by_side(matrices: list[Array], rows: int) -> Array:
    return np.hstack([np.empty((rows, 0)), *matrices])[:, :_MOST_ELEMENTS]


def _offset(alignment: Alignment, evidence: _Evidence) -> int | None:
    """The offset of the step that the values plainly belong to, if there is one."""
    best = min(OFFSETS, key=alignment.unexplained)
    leads = {other: alignment.lead(best, other, evidence.floor) for other in OFFSETS}
    del leads[best]
    if best == 0:
        return 0 if leads[_LATE] >= evidence.over_own else None
    is_plain = leads[0] >= evidence.over_own and min(leads.values()) >= evidence.over_others
    is_steady = alignment.wins(best) >= PARTS - 1
    return best if best in (_LATE, _EARLY) and is_plain and is_steady else None


def _offset_of_actions(alignment: Alignment, actions: Array, obs: Array) -> int | None:
    is_random = alignment.unexplained(-2) > 0.95
    if is_random and _offset(alignment, _FOR_RANDOM_ACTIONS) == _LATE:
        return _LATE
    offset = _offset(alignment, _FOR_ACTIONS)
    if offset == _EARLY and _are_like_a_robots(actions, obs, alignment.rows):
        return None
    return offset


def _are_like_a_robots(actions: Array, obs: Array, rows: Array) -> bool:
    """Whether the actions are smooth, or are targets that elements of `obs` then approach.

    A robot often answers such commands a step late, which looks the same as an early action.
    """
    now = actions[rows]
    variances = now.var(axis=0)
    is_smooth = np.mean((now - actions[rows + 1]) ** 2, axis=0) < 0.8 * variances
    reached = obs[rows + 2]
    distances = [np.mean((reached - element[:, None]) ** 2, axis=0).min() for element in now.T]
    is_target = np.array(distances) < 0.45 * variances
    return bool(np.mean(is_smooth | is_target) >= 0.5)


def _describe(alignment: Alignment, offset: int) -> str:
    side, neighbour = ("late", "previous") if offset == _LATE else ("early", "next")
    best, own = (1 - alignment.unexplained(at) for at in (offset, 0))
    return (
        f"it seems a row too {side}: the {neighbour} step explains {best:.1%} of it and its own "
        f"{own:.1%}, and does better in {alignment.wins(offset)} of {PARTS} held-out parts"
    )


def _advice(name: str, offset: int, others: set[int | None]) -> str:
    """What to do about actions, given the offsets of the rewards, or the other way round."""
    move = f"move it with with_columns(pl.col({name!r}).shift({offset}))"
    are_others_not_late = bool(others & {0, _EARLY})
    if offset == _LATE and _LATE in others:
        return "Import it again with --align led"
    if root_of(name) == "action":
        if offset == _EARLY:
            return f"Unless the env acts a step late, {move}"
        if are_others_not_late:
            return f"The rewards are not late, so {move}"
        return f"Import it again with --align led, which moves the rewards too, or {move}"
    if offset == _EARLY:
        # A reward is explained by actions too, so it may be they that are out of place.
        is_sure = are_others_not_late or _LATE in others
        return f"To mend that, {move}" if is_sure else f"Unless the actions are a row late, {move}"
    advice = "Unless the env pays a step late, import it again with --align reward-led"
    return advice if are_others_not_late else f"{advice}, or --align led if actions are late too"
