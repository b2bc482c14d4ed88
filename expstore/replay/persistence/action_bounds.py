"""Rings whose actions are scaled to [-1, 1] for training, while stores have what the env got.

The first release saved the scaled actions, and loaded any actions as they were. So the episodes
that are saved now get a tag, and only those with that tag are scaled when they are loaded.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from expstore.errors import SchemaError
from expstore.schema.block import Block
from expstore.schema.columns import Array
from expstore.support.notices import warn

if TYPE_CHECKING:
    import pyarrow as pa

    from expstore.dataset.dataset import Dataset

ENV_ACTIONS = "has_env_actions"
# Rounding may take a scaled action a little beyond 1.
_LARGEST_SCALED = 1.001


class ActionBounds:
    """The bounds of the env's actions.

    The arithmetic is Stable-Baselines3's, step for step, so that the results have the same bits.
    """

    def __init__(self, low: Array, high: Array) -> None:
        self._low = low
        self._high = high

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
        return {"dtype": self._low.dtype.name, "bounds": [self._low.tolist(), self._high.tolist()]}

    @staticmethod
    def described(description: dict[str, Any]) -> ActionBounds:
        return ActionBounds(*(np.array(b, description["dtype"]) for b in description["bounds"]))

    def _shaped_like(self, rows: Array) -> tuple[Array, Array]:
        shape = rows.shape[1:]
        if math.prod(shape) != self._low.size:
            raise SchemaError(
                f"these actions have the shape {shape}, and the env's have {self._low.shape}"
            )
        return self._low.reshape(shape), self._high.reshape(shape)


class ActionScaler:
    """Scales the actions of a dataset's tagged episodes, for one `load`."""

    def __init__(self, bounds: ActionBounds, dataset: Dataset) -> None:
        episodes, selection = dataset._resolved()
        ids = episodes["episode"].to_numpy()
        is_derived = selection.derivation and "action" in selection.derivation.columns
        self._bounds = bounds
        self._tagged = ids[_is_tagged(episodes)]
        self._as_recorded = ids[:0] if is_derived else ids[_is_recorded(episodes)]
        self._has_warned = False

    def scale(self, block: Block) -> None:
        """Warns once if actions that are left as they are seem to be the env's."""
        if "action" not in block.values:
            return
        actions = block["action"]
        is_tagged = np.isin(block["episode"], self._tagged)
        if is_tagged.any():
            scaled = actions.astype(np.result_type(actions, np.float32))
            scaled[is_tagged] = self._bounds.from_env(actions[is_tagged])
            block.put("action", scaled)
        is_recorded = np.isin(block["episode"][~is_tagged], self._as_recorded).any()
        is_too_large = (np.abs(actions[~is_tagged]) > _LARGEST_SCALED).any()
        if (is_recorded or is_too_large) and not self._has_warned:
            self._has_warned = True
            warn(
                "these actions seem to be the env's, and are loaded as they are, but training "
                "needs them scaled to [-1, 1]; scale 'action' with with_columns(), or store the "
                f"steps with tags={{{ENV_ACTIONS!r}: True}}, and load() will scale them"
            )


def warn_of_mixed_actions(store: Dataset) -> None:
    """Say that the env's actions are about to join others that may be scaled."""
    episodes, _ = store._resolved()
    count = np.count_nonzero(~(_is_tagged(episodes) | _is_recorded(episodes)))
    if count and "action" in store.schema:
        warn(
            f"new steps are saved with the env's actions, but {count:,} episodes of {store.uri} "
            "may have actions scaled to [-1, 1], as the first release saved them. load() tells "
            f"them apart by the tag {ENV_ACTIONS!r}; select by it to read one kind, or save to "
            "another store"
        )


def _is_tagged(episodes: pa.Table) -> Array:
    if ENV_ACTIONS not in episodes.column_names:
        return np.zeros(len(episodes), bool)
    return np.asarray(episodes[ENV_ACTIONS].cast("bool").fill_null(False))


def _is_recorded(episodes: pa.Table) -> Array:
    return np.asarray(episodes["_env"].is_valid())
