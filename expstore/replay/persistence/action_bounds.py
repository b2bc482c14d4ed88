"""Rings whose actions are scaled to [-1, 1] for training, while stores have what the env got."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from expstore.errors import SchemaError
from expstore.schema.arrays import Array


class ActionBounds(NamedTuple):
    """The bounds of the env's actions.

    The arithmetic is Stable-Baselines3's, step for step, so that the results have the same bits.
    """

    low: Array
    high: Array

    def to_env(self, scaled: Array) -> Array:
        """The actions that the env got for these rows of a ring."""
        low, high = self._shaped_like(scaled)
        actions: Array = low + 0.5 * (scaled + 1.0) * (high - low)
        return actions.astype(scaled.dtype)

    def from_env(self, actions: Array) -> Array:
        """These rows of a store, scaled for a ring."""
        low, high = self._shaped_like(actions)
        scaled: Array = 2.0 * ((actions - low) / (high - low)) - 1.0
        return scaled

    def describe(self) -> dict[str, Any]:
        return {"dtype": self.low.dtype.name, "bounds": [self.low.tolist(), self.high.tolist()]}

    @staticmethod
    def described(description: dict[str, Any]) -> ActionBounds:
        return ActionBounds(*(np.array(b, description["dtype"]) for b in description["bounds"]))

    def _shaped_like(self, rows: Array) -> tuple[Array, Array]:
        shape = rows.shape[1:]
        if math.prod(shape) != self.low.size:
            raise SchemaError(
                f"these actions have the shape {shape}, and the env's have {self.low.shape}"
            )
        return self.low.reshape(shape), self.high.reshape(shape)
