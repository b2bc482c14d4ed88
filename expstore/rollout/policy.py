"""Calling a user's policy, on one env or on several at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, cast

import numpy as np
from gymnasium import Env
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from expstore.errors import ArgumentError, SchemaError
from expstore.rollout.simulators.joint import JointBridge
from expstore.schema.arrays import Array
from expstore.schema.nesting import map_leaves

Policy = Callable[[Any], Any]
Outcome = tuple[Any, bool, bool]  # A step's reward, terminated and truncated.

_MASK = "action_mask"


def check_policy(policy: object) -> None:
    if policy is not None and not callable(policy):
        raise ArgumentError(
            f"policy must be a function from an observation to an action, got {policy!r}"
        )


class Act:
    """What a policy may return in place of an action, to store more columns with the step.

    Args:
        action: What the env is stepped with. With `num_envs`, one action for each env.
        **columns: A value for each column, such as `log_prob`. With `num_envs`, one for each env.
    """

    def __init__(self, action: Any, /, **columns: Any) -> None:
        self.action = action
        self.columns = columns

    def __repr__(self) -> str:
        return f"Act({self.action!r}, columns={list(self.columns)})"


class Actor:
    """Gives each env an `Act`. A policy that `is_batched` sees all their observations stacked."""

    def __init__(
        self, policy: Policy | None, envs: Sequence[Env[Any, Any]], *, is_batched: bool
    ) -> None:
        self._policy = policy
        self._envs = envs
        self._reset = getattr(policy, "reset", None)
        self._observe = getattr(policy, "observe", None)
        self._batch_space = batch_space(envs[0].action_space, len(envs)) if is_batched else None

    def act(self, observations: Sequence[Any]) -> list[Act]:
        if self._policy is None:
            return [Act(env.action_space.sample()) for env in self._envs]
        if self._batch_space is None:
            return [_as_act(self._policy(observations[0]))]

        num_envs = len(self._envs)
        space = self._envs[0].observation_space
        batch: Any = create_empty_array(space, num_envs)
        act = _as_act(self._policy(concatenate(space, observations, batch)))
        try:
            actions = list(iterate(self._batch_space, act.action))
            if len(actions) != num_envs:
                raise IndexError(f"it gave {len(actions)}")
            return [
                Act(actions[n], **map_leaves(itemgetter(n), act.columns)) for n in range(num_envs)
            ]
        except (TypeError, IndexError) as error:
            raise SchemaError(
                f"with num_envs={num_envs} the policy must return {num_envs} actions, and as many "
                f"values in each column: {error}"
            ) from error

    def reset(self, mask: Array) -> None:
        """Tell a policy with state which envs have started an episode."""
        if self._reset:
            self._reset(mask)

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        """Tell a policy with state what its actions led to."""
        if self._observe and self._batch_space is not None:
            self._observe(*map(np.array, zip(*outcomes, strict=True)))
        elif self._observe:
            self._observe(*outcomes[0])


class JointActor(Actor):
    """The actor for a parallel env, whose policy gets and returns dicts by agent."""

    def __init__(self, policy: Policy | None, env: Env[Any, Any]) -> None:
        super().__init__(policy, [env], is_batched=False)

    @property
    def _bridge(self) -> JointBridge:
        # An env that is made anew for each seed has a new bridge in each episode.
        return cast(JointBridge, self._envs[0].unwrapped)

    def act(self, observations: Sequence[Any]) -> list[Act]:
        bridge = self._bridge
        by_agent = {agent: observations[0][bridge.names[agent]] for agent in bridge.live}
        if self._policy is None:
            act = Act({agent: self._random(agent, obs) for agent, obs in by_agent.items()})
        else:
            act = _as_act(self._policy(by_agent))
        return [Act(bridge.joint_action(act.action), **bridge.named(act.columns))]

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        if self._observe:
            _, rewards, terminations, truncations, _ = self._bridge.result
            # A horizon truncates the agents that the env would let go on.
            cut_short = dict.fromkeys(self._bridge.live if outcomes[0][2] else (), True)
            self._observe(rewards, terminations, {**truncations, **cut_short})

    def _random(self, agent: Any, obs: Any) -> Any:
        """One of the actions that the agent's mask allows, in its observation or its info."""
        space = cast(Dict, self._envs[0].action_space)[self._bridge.names[agent]]
        for source in (obs, self._bridge.result[-1].get(agent)):
            if isinstance(space, Discrete) and isinstance(source, Mapping) and _MASK in source:
                return space.sample(np.asarray(source[_MASK], bool).astype(np.int8))
        return space.sample()


def actor_for(policy: Policy | None, envs: Sequence[Env[Any, Any]], *, is_batched: bool) -> Actor:
    if isinstance(envs[0].unwrapped, JointBridge):
        return JointActor(policy, envs[0])
    return Actor(policy, envs, is_batched=is_batched)


def check_num_envs(env: Env[Any, Any], num_envs: int | None) -> None:
    if num_envs is not None and isinstance(env.unwrapped, JointBridge):
        raise ArgumentError(
            "num_envs does not go with a parallel PettingZoo env, since each env would have other "
            "agents left to act; leave it out, and use workers to run more envs"
        )


def _as_act(result: Any) -> Act:
    return result if isinstance(result, Act) else Act(result)
