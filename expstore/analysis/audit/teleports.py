"""The check `teleport`: observations that cannot have followed the one before them."""

import numpy as np
import polars as pl

from expstore.analysis.audit.absences import absent_rows
from expstore.analysis.audit.findings import Findings
from expstore.analysis.audit.values import any_in_row
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import Column, Schema
from expstore.schema.nesting import with_root
from expstore.schema.successors import same_bits

_FEWEST_STEPS = 50
_MOST_STEPS = 50_000
_MOST_ELEMENTS = 1024
# A step is a teleport if most elements miss their prediction by `_MISS` times the usual, and by
# `_ALONE` times as much as in the steps around it.
_MISS = 12
_ALONE = 5
# It is also one if any element moves this many times as far as its values lie apart.
_LEAP = 10
# "The usual" is this percentile, which leaves room for a fault in every episode.
_USUAL = 80


def check_jumps(block: Block, obs: Column, findings: Findings) -> None:
    """Find the certain teleports in whole episodes, where a step itself says where it led."""
    next_obs = with_root(obs.name, "next_obs")
    if block.rows > 1 and block.is_full(obs.name) and block.is_full(next_obs):
        differs = ~same_bits(block[next_obs][:-1], block[obs.name][1:]) & (block["t"][1:] > 0)
        message = "next_obs is not the following step's obs"
        findings.add_rows("teleport", block, np.flatnonzero(differs), obs.name, message)


class Dynamics:
    """Learns from a sample what usually happens to one part of `obs`, and finds what deviates.

    A stack of frames usually shifts by one frame. For floats, a linear model of the observation and
    the action predicts each element's *move*, which is its change in one step.
    """

    def __init__(self, obs: Column, sample: Block, schema: Schema) -> None:
        self._obs = obs.name
        self._next_obs = with_root(obs.name, "next_obs")
        self._actions = [
            name
            for name in sample.names_under("action")
            if sample.is_full(name) and schema[name].size <= 64 and schema[name].kind.is_numeric
        ]
        self._stack_axis: int | None = None
        self._weights: Array | None = None
        # If the flags are a row late, the step before an end is the reset, and if they are early,
        # the step after. These rows have the surprise of such a step, and that `across` the end.
        self._beside_ends: dict[str, list[pl.DataFrame]] = {"late": [], "early": []}
        sample = sample.filter(self._has_next_obs(sample))
        if sample.rows < _FEWEST_STEPS:
            return
        if obs.kind.is_packed:
            self._find_stacking(sample.slice(0, 500))
        elif obs.dtype.kind == "f" and obs.size <= _MOST_ELEMENTS:
            self._fit(sample.take(np.arange(0, sample.rows, sample.rows // _MOST_STEPS + 1)))

    def check(self, block: Block, findings: Findings) -> None:
        """Report the steps of these whole episodes that deviate plainly."""
        if self._stack_axis is None and self._weights is None:
            return
        has_next_obs = self._has_next_obs(block)
        if not has_next_obs.any():
            return
        if self._weights is not None:
            self._compare_ends(block, has_next_obs)
        block = block.filter(has_next_obs)
        if self._stack_axis is not None:
            message = "the next stack of frames does not continue this one"
            is_teleport = ~self._is_shifted(block, self._stack_axis)
        else:
            message = "the next observation is far from any that such a step leads to"
            is_teleport = self._is_outlier(block)
        findings.add_rows("teleport", block, np.flatnonzero(is_teleport), self._obs, message)

    def finish(self, findings: Findings) -> None:
        """Report flags that are a row off. A mild reset shows only over several episodes."""
        sides = {side: pl.concat(parts) for side, parts in self._beside_ends.items() if parts}
        if not sides:
            return
        side, steps = max(sides.items(), key=lambda item: item[1]["beside"].fill_nan(0).sum())
        odd = steps.filter(pl.col("beside").fill_nan(0) > pl.col("across"))
        # By chance at most a half would be odd, and this is four deviations above that.
        is_common = len(odd) > max(len(steps) / 2 + 2 * len(steps) ** 0.5, 0.7 * len(steps))
        # A few will do if they lead clearly: a first step can be as sudden as the reset before it.
        is_clear = (odd["beside"] > 1.2 * odd["across"]) & (odd["beside"] > self._rare_surprise)
        is_plain = is_clear.sum() >= max(3, 0.6 * len(steps))
        if is_common or is_plain:
            message = f"the env seems to reset here, so the flags are a row too {side}"
            findings.add("teleport", odd["episode"], odd["t"], self._obs, message)

    def _compare_ends(self, block: Block, has_next_obs: Array) -> None:
        ends = np.flatnonzero(block.done[:-1] & ~has_next_obs[:-1])
        for side, shift in (("late", -1), ("early", 1)):
            rows = ends[has_next_obs[ends + shift]]
            if len(rows):
                beside = block.take(rows + shift)
                across = block.take(rows)
                across.values[self._next_obs] = block[self._obs][rows + 1]
                surprises = {"beside": self._surprise(beside), "across": self._surprise(across)}
                keys = beside.select(["episode", "t"]).values
                self._beside_ends[side].append(pl.DataFrame(keys | surprises))

    @np.errstate(invalid="ignore", over="ignore")
    def _surprise(self, block: Block) -> Array:
        """How badly the model predicts each step, on a log scale."""
        inputs, moves = self._inputs_and_moves(block)
        misses = np.abs(moves[:, self._is_smooth] - inputs @ self._weights) / self._usual_miss
        surprise: Array = np.log1p(misses).mean(axis=1)
        return surprise

    def _has_next_obs(self, block: Block) -> Array:
        """Which steps have a real one. A terminated step without one repeats its `obs`."""
        if not all(map(block.is_full, (self._obs, self._next_obs, *self._actions))):
            return np.zeros(block.rows, bool)
        is_known = block["has_next"].copy()
        ends = np.flatnonzero(block["terminated"])
        if len(ends):
            is_known[ends] = ~same_bits(block[self._obs][ends], block[self._next_obs][ends])
        is_known[absent_rows(block, self._obs)] = False
        return is_known

    def _find_stacking(self, sample: Block) -> None:
        shape = sample[self._obs].shape
        is_changed = ~same_bits(sample[self._obs], sample[self._next_obs])
        if len(shape) <= 3 or not is_changed.any():
            return
        for axis in (1, len(shape) - 1):
            if 1 < shape[axis] <= 16 and self._is_shifted(sample, axis)[is_changed].mean() > 0.7:
                self._stack_axis = axis

    def _is_shifted(self, block: Block, axis: int) -> Array:
        before, after = (np.moveaxis(block[n], axis, 1) for n in (self._obs, self._next_obs))
        return same_bits(before[:, 1:], after[:, :-1])

    @np.errstate(invalid="ignore", over="ignore")
    def _inputs_and_moves(self, block: Block) -> tuple[Array, Array]:
        """What each step is predicted from, and how far each element moved."""
        before, after, *actions = (
            block[name].reshape(block.rows, -1).astype(np.float64)
            for name in (self._obs, self._next_obs, *self._actions)
        )
        return np.hstack([before, *actions, np.ones((block.rows, 1))]), after - before

    def _fit(self, sample: Block) -> None:
        inputs, moves = self._inputs_and_moves(sample)
        is_finite = (np.abs(inputs) < 1e30).all(axis=1) & (np.abs(moves) < 1e30).all(axis=1)
        inputs = inputs[is_finite]
        moves = moves[is_finite]
        if len(inputs) < max(_FEWEST_STEPS, 10 * inputs.shape[1]):
            return
        # Contacts and counters mostly rest, so any move is sudden. The model leaves them out.
        self._is_smooth = np.percentile(np.abs(moves), 100 - _USUAL, axis=0) > 0
        if not self._is_smooth.any():
            return
        moves = moves[:, self._is_smooth]
        self._usual_move = np.percentile(np.abs(moves), _USUAL, axis=0)
        values = inputs[:, : len(self._is_smooth)][:, self._is_smooth]
        self._spread = np.ptp(np.percentile(values, [1, 99], axis=0), axis=0) + self._usual_move
        # Each round fits only the steps that fitted best, so that faults do not shape the model.
        misses = np.abs(moves)
        scale = self._usual_move
        for _ in range(4):
            badness = (misses / scale).mean(axis=1)
            kept = badness <= np.percentile(badness, _USUAL)
            self._weights = np.linalg.lstsq(inputs[kept], moves[kept])[0]
            misses = np.abs(moves - inputs @ self._weights)
            # No model is trusted to within less than a fiftieth of the usual move.
            scale = np.maximum(np.percentile(misses, _USUAL, axis=0), self._usual_move / 50)
        self._usual_miss = scale
        self._rare_surprise = np.nanpercentile(self._surprise(sample)[is_finite], 90)

    @np.errstate(invalid="ignore", over="ignore")
    def _is_outlier(self, block: Block) -> Array:
        inputs, moves = self._inputs_and_moves(block)
        moves = moves[:, self._is_smooth]
        misses = np.abs(moves - inputs @ self._weights)
        lengths = np.abs(moves)
        is_far = misses > _MISS * self._usual_miss
        # Few steps stand out from the usual, and only those need comparing with their neighbours.
        rows = np.flatnonzero(any_in_row(is_far | (lengths > _LEAP * self._spread)))
        # Where the model is merely wrong, as for a policy's rare violent phase, it is so for long.
        is_missed = is_far[rows] & (misses[rows] > _ALONE * _nearby(misses, rows))
        around = _nearby(lengths, rows)
        is_long = lengths[rows] > np.maximum(self._usual_move, around)
        is_strange = (is_missed.mean(axis=1) > 0.5) & (is_long.mean(axis=1) > 0.5)
        leaps = (lengths[rows] > _LEAP * np.maximum(self._spread, around)).any(axis=1)
        is_outlier = np.zeros(block.rows, bool)
        is_outlier[rows] = (is_strange | leaps) & np.isfinite(moves[rows]).all(axis=1)
        return is_outlier


def _nearby(values: Array, rows: Array) -> Array:
    """For these rows, the second greatest of the six around. One wrong `obs` spoils two steps."""
    greatest = second = np.zeros_like(values[rows])
    for shift in (-3, -2, -1, 1, 2, 3):
        beside = rows + shift
        neighbours = np.nan_to_num(values[beside.clip(0, len(values) - 1)])
        neighbours[(beside < 0) | (beside >= len(values))] = 0
        second = np.clip(neighbours, second, greatest)
        greatest = np.maximum(greatest, neighbours)
    return second
