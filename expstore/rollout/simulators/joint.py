"""PettingZoo's parallel envs as Gymnasium envs, in which one step is that of all the agents.

The env's dicts are keyed by the ids of the agents that are there. The bridge's are *joint*: they
are keyed by the names of all possible agents, with zeros for those that are not there.
"""

from collections import OrderedDict
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from expstore.errors import ArgumentError, SchemaError, UnsupportedError
from expstore.rollout.recorders.joint_rewards import MARKS, JointReward
from expstore.rollout.simulators.zoo import names_of_agents, spec_of
from expstore.schema.columns import Column, Schema
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import split_key

ByAgent = Mapping[Any, Any]

_NUMBERS = (float, int, np.number, np.bool_)


class JointAction(dict[str, Any]):
    """An action for each agent's name. `given` is the dict that the env gets."""

    given: ByAgent


class JointBridge(gym.Env[Any, Any]):
    """A parallel env as a Gymnasium Env.

    Attributes:
        names: The name that is stored for each agent's id.
        live: The agents that may act next.
        result: What the env's last `reset` or `step` returned.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.names = names_of_agents(env)
        _check_names(list(self.names.values()))
        self.spec = spec_of(env)
        self.observation_space: spaces.Dict = self._joint_space(env.observation_space)
        self.action_space: spaces.Dict = self._joint_space(env.action_space)
        self._no_obs = _zeros(self.observation_space)
        self._no_action = _zeros(self.action_space)
        # This has `terminated` and `truncated` for each agent, which stay set once it has ended.
        self._flags: dict[Any, tuple[bool, bool]] = {}
        self.live: list[Any] = []
        self.result: tuple[ByAgent, ...] = ()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.result = self.env.reset(seed=seed, options=options)
        self._flags = dict.fromkeys(self.names, (False, False))
        self.live = self._listed_agents()
        return self._joint_obs(observations, self.live), infos

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if isinstance(action, JointAction):
            actions = action.given
        else:
            # An action that was read from a store has only the names.
            actions = {agent: action[self.names[agent]] for agent in self.live}
        acting = self._acting(actions)
        were_live = self.live
        self.result = self.env.step(actions)
        observations, rewards, terminations, truncations, infos = self.result

        for agent in were_live:
            self._flags[agent] = bool(terminations.get(agent)), bool(truncations.get(agent))
        listed = self._listed_agents()
        # Some envs go on listing an agent that has ended.
        self.live = [a for a in listed if not (terminations.get(a) or truncations.get(a))]
        self._flags |= dict.fromkeys(self.live, (False, False))

        is_over = not self.live
        # The episode is terminated only if each agent of its last step is, and else truncated.
        terminated = is_over and all(self._flags[agent][0] for agent in acting or were_live)
        obs = self._joint_obs(observations, [*were_live, *self.live])
        reward = self._joint_reward(rewards, acting)
        return obs, reward, terminated, is_over and not terminated, infos

    def close(self) -> None:
        self.env.close()

    def joint_action(self, actions: ByAgent) -> JointAction:
        """What to step the bridge with, for the env to get these actions."""
        if not isinstance(actions, Mapping):
            raise ArgumentError(
                f"a parallel env takes a dict with an action for each of {self.live}, "
                f"got {actions!r}"
            )
        joint = JointAction(self._no_action)
        joint.update((self.names[agent], actions[agent]) for agent in self._acting(actions))
        joint.given = actions
        return joint

    def named(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """A user's further columns, in whose dicts the agents' ids have become their names."""
        if taken := [name for name in columns if name.partition("/")[0] in MARKS]:
            raise SchemaError(f"the recorder writes {taken[0]!r}; give the column another name")
        return {name: self._by_name(value) for name, value in columns.items()}

    def _by_name(self, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        named = {self.names.get(key, key): own for key, own in value.items()}
        of_live = [value.get(agent) for agent in self.live]
        if of_live and all(isinstance(own, _NUMBERS) for own in of_live):
            # A ring takes no column with nulls, which an agent that is not there would leave.
            number_type: Any = type(of_live[0])
            return dict.fromkeys(self.names.values(), number_type(0)) | named
        return named

    def _acting(self, actions: ByAgent) -> list[Any]:
        return [agent for agent in self.live if actions.get(agent) is not None]

    def _listed_agents(self) -> list[Any]:
        agents = list(self.env.agents)
        if unknown := [agent for agent in agents if agent not in self.names]:
            raise SchemaError(
                f"the agent {unknown[0]!r} has no columns; add it to the env's possible_agents"
            )
        return agents

    def _joint_space(self, space_of: Any) -> spaces.Dict:
        # A random policy seeds each of these, and agents or envs may share the original.
        pairs = ((name, deepcopy(space_of(agent))) for agent, name in self.names.items())
        return spaces.Dict(OrderedDict(pairs))

    def _joint_obs(self, observations: ByAgent, agents: list[Any]) -> dict[str, Any]:
        seen = {self.names[a]: observations[a] for a in agents if observations.get(a) is not None}
        return {**self._no_obs, **seen}

    def _joint_reward(self, rewards: ByAgent, acting: list[Any]) -> JointReward:
        # An env with several objectives gives each agent an array.
        any_reward = next(iter(rewards.values()), 0.0)
        zero = np.zeros(any_reward.shape) if isinstance(any_reward, np.ndarray) else 0.0
        joint = JointReward({name: rewards.get(agent, zero) for agent, name in self.names.items()})
        acted = set(acting)
        joint.marks = [mark for a in self.names for mark in (a in acted, *self._flags[a])]
        return joint


def _check_names(names: list[str]) -> None:
    try:
        Schema().extended(Column(split_key(name, ("reward",)), DTYPES["float64"]) for name in names)
    except SchemaError as error:
        raise UnsupportedError(
            f"these agents' names cannot name columns ({error}); wrap the env to rename them"
        ) from error


def _zeros(space: Space[Any], rows: tuple[int, ...] = ()) -> Any:
    """The value of an agent that is not there. With `rows` of (0,), it is a stack of no values."""
    if isinstance(space, spaces.Dict):
        return {key: _zeros(child, rows) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_zeros(child, rows) for child in space.spaces)
    if isinstance(space, spaces.Sequence):
        return _zeros(space.feature_space, (0,)) if space.stack else ()
    if isinstance(space, spaces.Graph):
        return spaces.GraphInstance(_zeros(space.node_space, (0,)), None, None)
    return np.zeros((*rows, *(space.shape or ())), space.dtype)[()]
