"""Finding observations that cannot have followed the one before them in their episode."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import polars as pl

from expstore.analysis.audit.findings import Findings
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import Column, Schema
from expstore.schema.nesting import with_root
from expstore.schema.successors import same_bits

_FEWEST_STEPS, _MOST_STEPS, _MOST_ELEMENTS = 50, 50_000, 1024
# A step is a teleport if most elements miss their prediction by this many times the usual.
_MISS = 12
# And by this many times as much as in the steps around it.
_ALONE = 5
# Or if any one moves this many times as far as its values lie apart.
_LEAP = 10
_USUAL = 80  # A percentile that leaves room for a fault in every episode.


def find_jumps(block: Block, obs: Column, findings: Findings) -> None:
    """These are certain: the step itself says where it led. The block has whole episodes."""
    following = with_root(obs.name, "next_obs")
    if block.rows > 1 and block.is_full(obs.name) and block.is_full(following):
        differs = ~same_bits(block[following][:-1], block[obs.name][1:]) & (block["t"][1:] > 0)
        message = "next_obs is not the following step's obs"
        findings.add_rows("teleport", block, np.append(differs, False), obs.name, message)


class Dynamics:
    """What usually happens to one part of `obs`, learnt from a sample, and who deviates from it."""

    def __init__(self, obs: Column, sample: Block, schema: Schema) -> None:
        self._obs, self._following = obs.name, with_root(obs.name, "next_obs")
        self._actions = [
            name
            for name in sample.names_under("action")
            if sample.is_full(name) and schema[name].size <= 64 and schema[name].kind.is_numeric
        ]
        self._stack_axis: int | None = None
        self._weights: Array | None = None
        # The steps just before an episode's end, and just after: how much each looks like a reset,
        # and how much the end itself does.
        self._beside_ends: dict[str, list[pl.DataFrame]] = {"late": [], "early": []}
        sample = sample.filter(self._has_moved(sample))
        if sample.rows < _FEWEST_STEPS:
            return
        if obs.kind.is_packed:
            self._find_stacking(sample.slice(0, 500))
        elif obs.dtype.kind == "f" and obs.size <= _MOST_ELEMENTS:
            self._fit(sample.take(np.arange(0, sample.rows, sample.rows // _MOST_STEPS + 1)))

    def check(self, block: Block, findings: Findings) -> None:
        if self._stack_axis is None and self._weights is None:
            return
        has_moved = self._has_moved(block)
        if not has_moved.any():
            return
        if self._weights is not None:
            self._compare_ends(block, has_moved)
        block = block.filter(has_moved)
        if self._stack_axis is not None:
            message = "the next stack of frames does not continue this one"
            rows = ~self._is_shifted(block, self._stack_axis)
        else:
            message = "the next observation is far from any that such a step leads to"
            rows = self._is_outlier(block)
        findings.add_rows("teleport", block, rows, self._obs, message)

    def finish(self, findings: Findings) -> None:
        """Where a reset is no larger than a violent step, it shows only over several episodes."""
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

    def _compare_ends(self, block: Block, has_moved: Array) -> None:
        ends = np.flatnonzero(block.done[:-1] & ~has_moved[:-1])
        for side, shift in (("late", -1), ("early", 1)):
            rows = ends[has_moved[ends + shift]]
            if len(rows):
                beside, across = block.take(rows + shift), block.take(rows)
                across.values[self._following] = block[self._obs][rows + 1]
                surprises = {"beside": self._surprise(beside), "across": self._surprise(across)}
                keys = beside.select(["episode", "t"]).values
                self._beside_ends[side].append(pl.DataFrame(keys | surprises))

    @np.errstate(invalid="ignore", over="ignore")
    def _surprise(self, block: Block) -> Array:
        inputs, moves = self._pairs(block)
        misses = np.abs(moves[:, self._smooth] - inputs @ self._weights) / self._miss
        surprise: Array = np.log1p(misses).mean(axis=1)
        return surprise

    def _has_moved(self, block: Block) -> Array:
        """A terminated step that was stored with no next observation repeats its own."""
        if not all(map(block.is_full, (self._obs, self._following, *self._actions))):
            return np.zeros(block.rows, bool)
        is_known, ends = block["has_next"].copy(), np.flatnonzero(block["terminated"])
        if len(ends):
            is_known[ends] = ~same_bits(block[self._obs][ends], block[self._following][ends])
        return is_known

    def _find_stacking(self, sample: Block) -> None:
        shape = sample[self._obs].shape
        is_changed = ~same_bits(sample[self._obs], sample[self._following])
        for axis in (1, len(shape) - 1) if len(shape) > 3 and is_changed.any() else ():
            if 1 < shape[axis] <= 16 and self._is_shifted(sample, axis)[is_changed].mean() > 0.7:
                self._stack_axis = axis

    def _is_shifted(self, block: Block, axis: int) -> Array:
        before, after = (np.moveaxis(block[n], axis, 1) for n in (self._obs, self._following))
        return same_bits(before[:, 1:], after[:, :-1])

    def _pairs(self, block: Block) -> tuple[Array, Array]:
        """What a step is predicted from, and how far each element moved."""

        def flat(names: list[str]) -> Iterator[Array]:
            return (block[name].reshape(block.rows, -1).astype(np.float64) for name in names)

        before, after = flat([self._obs, self._following])
        with np.errstate(invalid="ignore", over="ignore"):
            moves = after - before
        return np.hstack([before, *flat(self._actions), np.ones((block.rows, 1))]), moves

    def _fit(self, sample: Block) -> None:
        inputs, moves = self._pairs(sample)
        is_finite = (np.abs(inputs) < 1e30).all(axis=1) & (np.abs(moves) < 1e30).all(axis=1)
        inputs, moves = inputs[is_finite], moves[is_finite]
        if len(inputs) < max(_FEWEST_STEPS, 10 * inputs.shape[1]):
            return
        stride = np.percentile(np.abs(moves), _USUAL, axis=0)
        # Contacts and counters mostly rest, and then any move is sudden.
        self._smooth = np.percentile(np.abs(moves), 100 - _USUAL, axis=0) > 0
        if not self._smooth.any():
            return
        moves, self._stride = moves[:, self._smooth], stride[self._smooth]
        values = inputs[:, : len(self._smooth)][:, self._smooth]
        self._spread = np.ptp(np.percentile(values, [1, 99], axis=0), axis=0) + self._stride
        # Least squares on the steps that fit best, so that the faults do not shape the model.
        misses, scale = np.abs(moves), self._stride
        for _ in range(4):
            badness = (misses / scale).mean(axis=1)
            kept = badness <= np.percentile(badness, _USUAL)
            self._weights = np.linalg.lstsq(inputs[kept], moves[kept])[0]
            misses = np.abs(moves - inputs @ self._weights)
            # No model is trusted with more than a fiftieth of a stride.
            scale = np.maximum(np.percentile(misses, _USUAL, axis=0), self._stride / 50)
        self._miss = scale
        self._rare_surprise = np.nanpercentile(self._surprise(sample)[is_finite], 90)

    @np.errstate(invalid="ignore", over="ignore")
    def _is_outlier(self, block: Block) -> Array:
        inputs, moves = self._pairs(block)
        moves = moves[:, self._smooth]
        misses = np.abs(moves - inputs @ self._weights)
        # Where the model is merely wrong, as for a policy's rare violent phase, it is so for long.
        is_missed = (misses > _MISS * self._miss) & (misses > _ALONE * _nearby(misses))
        lengths, around = np.abs(moves), _nearby(np.abs(moves))
        is_long = lengths > np.maximum(self._stride, around)
        is_strange = (is_missed.mean(axis=1) > 0.5) & (is_long.mean(axis=1) > 0.5)
        leaps = (lengths > _LEAP * np.maximum(self._spread, around)).any(axis=1)
        found: Array = (is_strange | leaps) & np.isfinite(moves).all(axis=1)
        return found


def _nearby(values: Array) -> Array:
    """For each row, the second greatest of the six around it. One wrong `obs` spoils two steps."""
    padded = np.pad(np.nan_to_num(values), [(3, 3), (0, 0)])
    greatest = second = np.zeros_like(values)
    for at in (0, 1, 2, 4, 5, 6):
        rows = padded[at : at + len(values)]
        greatest, second = np.maximum(greatest, rows), np.clip(rows, second, greatest)
    return second
