"""Telling the env's actions from scaled ones, for rings that hold them scaled to [-1, 1].

The first release saved the scaled actions, and loaded any actions as they were. So the episodes
that are saved now get a tag, and only those with that tag are scaled when they are loaded.
"""

import numpy as np
import pyarrow as pa

from expstore.dataset.dataset import Dataset, view_of
from expstore.replay.persistence.action_bounds import ActionBounds
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.support.notices import warn

ENV_ACTIONS = "has_env_actions"
# Rounding may take a scaled action a little beyond 1.
_LARGEST_SCALED = 1.001


class ActionScaler:
    """Scales the actions of a dataset's tagged episodes, for one `load`."""

    def __init__(self, bounds: ActionBounds, dataset: Dataset) -> None:
        view = view_of(dataset)
        episodes = view.episodes
        derivation = view.selection.derivation
        ids = episodes["episode"].to_numpy()
        is_derived = derivation and "action" in derivation.columns
        self._bounds = bounds
        self._tagged = ids[_is_tagged(episodes)]
        self._as_recorded = ids[:0] if is_derived else ids[_is_recorded(episodes)]
        self._has_warned = False

    def scale(self, block: Block) -> None:
        """Scale the tagged episodes' actions. Warn once if any others seem to be the env's."""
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
    episodes = view_of(store).episodes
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
    """Whether each episode names its env, in which case its actions are the env's."""
    return np.asarray(episodes["_env"].is_valid())
