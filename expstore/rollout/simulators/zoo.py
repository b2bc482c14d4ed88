"""What the recorders of PettingZoo's envs need, and can have without importing PettingZoo."""

import re
from typing import Any

import gymnasium as gym
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from expstore.errors import UnsupportedError
from expstore.rollout.recorders.turn_recorder import check_tags
from expstore.rollout.simulators.foreign import ForeignRecorder
from expstore.writer.options import WriterOptions


def names_of_agents(env: Any) -> dict[Any, str]:
    """The name under which each possible agent is stored. An agent's id may be any hashable."""
    agents = list(getattr(env, "possible_agents", None) or ())
    if not agents:
        raise UnsupportedError(
            f"cannot record {env}, which does not list its possible_agents; set that attribute to "
            "every agent that may appear, or write each agent's steps with store.writer()"
        )
    names = {agent: str(agent) for agent in agents}
    if len(set(names.values())) < len(names):
        raise UnsupportedError(
            f"cannot record the agents {agents}, since some are the same as text; wrap the env to "
            "rename them"
        )
    return names


def spec_of(env: Any) -> EnvSpec:
    """A spec that gives the env's episodes its name as their `env_id`."""
    name = getattr(env, "metadata", {}).get("name") or type(env.unwrapped).__name__
    # Gymnasium allows only these characters in an id.
    return EnvSpec(re.sub(r"[^\w.-]", "_", str(name)))


class Seats(gym.Env[Any, Any]):
    """The spec and the spaces of an AEC env's agents. Turns have no Gymnasium form to step."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.names = names_of_agents(env)
        self.spec = spec_of(env)
        first = next(iter(self.names))
        self.observation_space = env.observation_space(first)
        self.action_space = env.action_space(first)

    def check_options(self, options: WriterOptions, keep_steps: bool) -> None:
        """Raise for a tag that the recorder sets, and for agents that cannot share columns."""
        check_tags(options.tags)
        if not keep_steps:
            return
        first, *others = self.names
        for agent in others:
            for space_of in (self.env.observation_space, self.env.action_space):
                if space_of(agent) != space_of(first):
                    raise UnsupportedError(
                        f"the agents of an AEC env share their columns, but {first!r} has "
                        f"{space_of(first)} where {agent!r} has {space_of(agent)}; record the "
                        "parallel env, wrap this one to pad its spaces, or pass keep_steps=False"
                    )

    def close(self) -> None:
        self.env.close()


class ZooRecorder(ForeignRecorder):
    """Passes on the methods that PettingZoo's base classes would otherwise answer themselves."""

    @property
    def unwrapped(self) -> Any:
        return self._wrapped.unwrapped

    def observation_space(self, agent: Any) -> Space[Any]:
        space: Space[Any] = self._wrapped.observation_space(agent)
        return space

    def action_space(self, agent: Any) -> Space[Any]:
        space: Space[Any] = self._wrapped.action_space(agent)
        return space

    def render(self) -> Any:
        return self._wrapped.render()

    def state(self) -> Any:
        return self._wrapped.state()

    def __str__(self) -> str:
        return str(self._wrapped)
