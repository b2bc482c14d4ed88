"""Two mistakes in a rollout that its shapes cannot show, but its observations do."""

import numpy as np

from expstore.schema.arrays import Array, is_numeric
from expstore.schema.nesting import root_of, with_root
from expstore.schema.rollouts import Rollout
from expstore.schema.successors import same_bits
from expstore.support.notices import warn

# A few steps can match by chance, as in a grid world. So many in a row, with no exception, do not.
_EVIDENCE = 8
# Of one rollout, at most so many steps are compared.
_SAMPLE = 64


class _Suspicion:
    """A mistake that is given up at the first step that speaks against it."""

    def __init__(self, message: str) -> None:
        self._message = message
        self._evidence = 0
        self.is_settled = False

    def weigh(self, supports: Array) -> None:
        """Take in whether each of some steps speaks for it, and warn once enough have."""
        self._evidence += len(supports)
        if not supports.all():
            self.is_settled = True
        elif self._evidence >= _EVIDENCE:
            self.is_settled = True
            warn(self._message)


class RolloutAdvice:
    """Warns once of swapped axes, and once of an env that resets itself. It changes no value."""

    def __init__(self) -> None:
        self._swapped = _Suspicion(
            "each 'next_obs' is the 'obs' of the next lane and not of the next step, so the "
            "rollout seems to be (lanes, steps); give every array as array.swapaxes(0, 1)"
        )
        self._resets = _Suspicion(
            "where an episode ends, 'next_obs' is the first 'obs' of the next one, and is kept as "
            "its final observation; if the env resets itself, give the observation from before "
            "the reset, or a column 'has_next' that is false where an episode ended"
        )

    def look_at(self, rollout: Rollout) -> None:
        if self._swapped.is_settled and self._resets.is_settled:
            return
        pairs = _observations(rollout)
        if not pairs:
            return
        # The last step of each lane is left out, since its successor is not in the rollout.
        rows = (rollout.steps - 1) * rollout.lanes
        done = (_flag(rollout, "terminated", False) | _flag(rollout, "truncated", False))[:rows]
        has_next = _flag(rollout, "has_next", True)[:rows]
        if not self._swapped.is_settled:
            going_on = _moving(pairs, has_next & ~done)
            going_on = going_on[(going_on + 1) % rollout.lanes != 0]
            is_next_step = _lead_to(pairs, going_on, rollout.lanes)
            self._swapped.weigh(_lead_to(pairs, going_on, 1) & ~is_next_step)
        if not self._resets.is_settled:
            self._resets.weigh(_lead_to(pairs, _moving(pairs, has_next & done), rollout.lanes))


def _observations(rollout: Rollout) -> list[tuple[Array, Array]]:
    """`obs` and `next_obs` for each part of the observation whose bits can be compared."""
    pairs = []
    for name, obs in rollout.arrays.items():
        following = rollout.arrays.get(with_root(name, "next_obs"))
        if root_of(name) != "obs" or following is None:
            continue
        is_alike = following.dtype == obs.dtype and following.shape == obs.shape
        if is_alike and obs.size and is_numeric(obs.dtype):
            pairs.append((obs, following))
    return pairs


def _flag(rollout: Rollout, name: str, default: bool) -> Array:
    """A flag for each row. One that is not a flag at all is refused later."""
    rows = rollout.steps * rollout.lanes
    given = rollout.arrays.get(name)
    if given is None or given.size != rows or not is_numeric(given.dtype):
        return np.full(rows, default)
    return given.reshape(rows).astype(bool, copy=False)


def _moving(pairs: list[tuple[Array, Array]], chosen: Array) -> Array:
    """Some of the chosen rows. Those that leave the observation as it was would prove nothing."""
    rows = np.flatnonzero(chosen)[:_SAMPLE]
    moving: Array = rows[~_lead_to(pairs, rows, 0)]
    return moving


def _lead_to(pairs: list[tuple[Array, Array]], rows: Array, distance: int) -> Array:
    """Whether the `next_obs` of each of these rows is the `obs` of the row so much further on."""
    is_same = np.ones(len(rows), bool)
    if len(rows):
        for obs, following in pairs:
            is_same &= same_bits(following[rows], obs[rows + distance])
    return is_same
