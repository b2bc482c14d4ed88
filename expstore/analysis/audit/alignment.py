"""How well each step explains the values of its own row, and those of the rows around it.

A step is an observation and the following one. So a sound action's own step holds both what the
policy saw and what the action did, and a sound reward's holds the states before and after it.
Predicting the observations from the actions instead would favour the next action, which the policy
made from the next observation.
"""

from dataclasses import dataclass

import numpy as np

from expstore.schema.arrays import Array

# A value is compared with the steps that lie so many rows after its own.
OFFSETS = (-2, -1, 0, 1, 2)
PARTS = 10
_RIDGE = 1e-4
# An input counts as at most this many deviations, so that a few jolts do not shape a model.
_MOST_DEVIATIONS = 5


@dataclass(frozen=True)
class Alignment:
    """What linear models of the steps at each offset leave unexplained of some values.

    Attributes:
        rows: The rows whose values were predicted.
        misses: By offset, the share of the values' variance that is unexplained in each of `PARTS`
            parts of those rows, by a model that was fitted to the other parts.
    """

    rows: Array
    misses: dict[int, Array]

    @staticmethod
    def of(values: Array, steps: Array, rows: Array) -> "Alignment | None":
        """Predict `values[rows]` from `steps[rows + offset]`. Constant values give None."""
        targets = _standardized(values[rows])
        if not targets.size:
            return None
        misses = {offset: _held_out_misses(steps[rows + offset], targets) for offset in OFFSETS}
        return Alignment(rows, misses)

    def unexplained(self, offset: int) -> float:
        """The share of the variance, from 0 to 1, that the steps at this offset do not explain."""
        return min(float(self.misses[offset].mean()), 1)

    def lead(self, offset: int, other: int, floor: float) -> float:
        """How many times as much the other offset leaves unexplained, with `floor` added to both.

        That must hold overall and in a typical part, as a model can fail wildly in a single part.
        """
        overall = (self.unexplained(other) + floor) / (self.unexplained(offset) + floor)
        by_part = (self.misses[other] + floor) / (self.misses[offset] + floor)
        return min(overall, float(np.median(by_part)))

    def wins(self, offset: int) -> int:
        """In how many parts the steps at this offset explain more than the values' own steps."""
        return int((self.misses[offset] < self.misses[0]).sum())


def _standardized(values: Array) -> Array:
    """The elements that vary, in deviations from their means."""
    deviations = values.std(axis=0)
    varies = (np.ptp(values, axis=0) > 0) & (deviations > 0)
    standardized: Array = (values - values.mean(axis=0))[:, varies] / deviations[varies]
    return standardized


def _held_out_misses(steps: Array, targets: Array) -> Array:
    inputs = _standardized(steps).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    inputs = np.hstack([inputs, np.ones((len(inputs), 1))])
    gram = inputs.T @ inputs + _RIDGE * len(inputs) * np.eye(inputs.shape[1])
    moments = inputs.T @ targets
    misses = []
    # Neighbouring steps are alike, so a part is a stretch of rows and not a random choice.
    for x, y in zip(np.array_split(inputs, PARTS), np.array_split(targets, PARTS), strict=True):
        weights = np.linalg.solve(gram - x.T @ x, moments - x.T @ y)
        misses.append(np.mean((y - x @ weights) ** 2))
    return np.array(misses)
