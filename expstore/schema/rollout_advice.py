"""Two mistakes in a rollout that its shapes cannot show, but its observations do."""

import numpy as np

from expstore.schema.arrays import Array, is_numeric
from expstore.schema.nesting import root_of, with_root
from expstore.schema.rollouts import Rollout
from expstore.schema.successors import same_bits
from expstore.support.notices import warn

# A few steps can match by chance, as in a grid world. So many, with no exception, do not.
_EVIDENCE = 8
# Of one rollout, at most so many steps are compared.
_SAMPLE = 64


class RolloutAdvice:
    """Warns once of swapped axes, and once of an env that resets itself. It changes no value."""

    def __init__(self) -> None:
        self._has_seen_axes = False
        self._has_seen_endings = False
        self._endings_with_resets = 0

    def look_at(self, rollout: Rollout) -> None:
        # The last step of each lane is left out, since its successor is not in the rollout.
        rows = (rollout.steps - 1) * rollout.lanes
        if rows <= 0 or self._has_seen_endings or "next_obs" not in map(root_of, rollout.arrays):
            return
        done = (_flag(rollout, "terminated", False) | _flag(rollout, "truncated", False))[:rows]
        if not self._has_seen_axes:
            self._has_seen_axes = True
            _look_at_axes(rollout, _telling_rows(rollout, ~done))
        if done.any():
            self._look_at_endings(rollout, _telling_rows(rollout, done))

    def _look_at_endings(self, rollout: Rollout, ended: Array) -> None:
        """A rollout may have few endings, so they are counted until one shows that all is well."""
        if not _lead_to(rollout, ended, rollout.lanes).all():
            self._has_seen_endings = True
            return
        self._endings_with_resets += len(ended)
        if self._endings_with_resets >= _EVIDENCE:
            self._has_seen_endings = True
            warn(
                "where an episode ends, 'next_obs' is the first 'obs' of the next one, and is kept "
                "as its final observation; if the env resets itself, give the observation from "
                "before the reset, or a column 'has_next' that is false where an episode ended"
            )


def _look_at_axes(rollout: Rollout, going_on: Array) -> None:
    rows = going_on[(going_on + 1) % rollout.lanes != 0]
    is_swapped = _lead_to(rollout, rows, 1) & ~_lead_to(rollout, rows, rollout.lanes)
    if len(rows) >= _EVIDENCE and is_swapped.all():
        warn(
            "each 'next_obs' is the 'obs' of the next lane and not of the next step, so the "
            "rollout seems to be (lanes, steps); give every array as array.swapaxes(0, 1)"
        )


def _flag(rollout: Rollout, name: str, default: bool) -> Array:
    """A flag for each row. One that is not a flag at all is refused later."""
    rows = rollout.steps * rollout.lanes
    given = rollout.arrays.get(name)
    if given is None or given.size != rows or not is_numeric(given.dtype):
        return np.full(rows, default)
    return given.reshape(rows).astype(bool, copy=False)


def _telling_rows(rollout: Rollout, chosen: Array) -> Array:
    """Some of the chosen rows that have a `next_obs`. One that repeats `obs` would tell nothing."""
    rows = np.flatnonzero(chosen & _flag(rollout, "has_next", True)[: len(chosen)])[:_SAMPLE]
    telling: Array = rows[~_lead_to(rollout, rows, 0)]
    return telling


def _lead_to(rollout: Rollout, rows: Array, distance: int) -> Array:
    """Whether the `next_obs` of each of these rows is the `obs` of the row so much further on.

    Parts whose bits cannot be compared count as the same.
    """
    is_same = np.ones(len(rows), bool)
    for name, obs in rollout.arrays.items():
        following = rollout.arrays.get(with_root(name, "next_obs"))
        if root_of(name) != "obs" or following is None:
            continue
        is_alike = following.dtype == obs.dtype and following.shape == obs.shape
        if is_alike and is_numeric(obs.dtype) and obs.size and len(rows):
            is_same &= same_bits(following[rows], obs[rows + distance])
    return is_same
