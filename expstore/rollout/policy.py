"""Calling a user's policy, on one env or on several at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from expstore.errors import ArgumentError, SchemaError
from expstore.schema.arrays import Array
from expstore.schema.nesting import map_leaves

Policy = Callable[[Any], Any]


def check_policy(policy: object) -> None:
    if policy is not None and not callable(policy):
        raise ArgumentError(
            f"policy must be a function from an observation to an action, got {policy!r}"
        )


class Act:
    """What a policy may return in place of an action, to store more columns with the step."""

    def __init__(self, action: Any, /, **columns: Any) -> None:
        self.action, self.columns = action, columns

    def __repr__(self) -> str:
        return f"Act({self.action!r}, columns={list(self.columns)})"


class Actor:
    """Gives each env an `Act`. With `batched`, the policy sees all their observations stacked."""

    def __init__(
        self, policy: Policy | None, envs: Sequence[Env[Any, Any]], *, batched: bool
    ) -> None:
        self._policy, self._envs, self._batched = policy, envs, batched
        self._reset, self._observe = (getattr(policy, name, None) for name in ("reset", "observe"))
        self._actions = batch_space(envs[0].action_space, len(envs)) if batched else None

    def act(self, observations: Sequence[Any]) -> list[Act]:
        if self._policy is None:
            return [Act(env.action_space.sample()) for env in self._envs]
        if self._actions is None:
            return [_as_act(self._policy(observations[0]))]

        lanes, space = len(self._envs), self._envs[0].observation_space
        batch: Any = create_empty_array(space, lanes)
        act = _as_act(self._policy(concatenate(space, observations, batch)))
        try:
            actions = list(iterate(self._actions, act.action))
            if len(actions) != lanes:
                raise IndexError(f"it gave {len(actions)}")
            return [Act(actions[lane], **_lane_of(act.columns, lane)) for lane in range(lanes)]
        except (TypeError, IndexError) as error:
            raise SchemaError(
                f"with num_envs={lanes} the policy must return {lanes} actions, and as many values "
                f"in each column: {error}"
            ) from error

    def reset(self, mask: Array) -> None:
        if self._reset:
            self._reset(mask)

    def observe(self, outcomes: Sequence[tuple[Any, bool, bool]]) -> None:
        if self._observe and self._batched:
            self._observe(*map(np.array, zip(*outcomes, strict=True)))
        elif self._observe:
            self._observe(*outcomes[0])


def _as_act(result: Any) -> Act:
    return result if isinstance(result, Act) else Act(result)


def _lane_of(values: Any, lane: int) -> Any:
    return map_leaves(lambda batch: batch[lane], values)
