"""The kinds of env that are not Gymnasium's, and how each is recognised."""

import importlib
import sys
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import VectorEnv

from expstore.errors import ArgumentError
from expstore.rollout.simulators.foreign import ForeignRecorder
from expstore.writer.pipeline.live import LivePipeline

GymnasiumEnv = gym.Env[Any, Any] | VectorEnv[Any, Any, Any]


class Simulator(NamedTuple):
    """A kind of env. Its module, beside this one, has the functions `bridge` and `record`."""

    library: str  # This module defines the class that all such envs derive from.
    base: str
    module: str
    can_be_played: bool = False  # Whether `collect` and `evaluate` can run its bridge.

    def has(self, env: object) -> bool:
        # No such env exists before its library is imported, so nothing need be imported here.
        library = sys.modules.get(self.library)
        return library is not None and isinstance(env, getattr(library, self.base))

    def bridge(self, env: Any) -> GymnasiumEnv:
        """Show the env as Gymnasium's, without moving it. Raises if it cannot be recorded."""
        bridge: GymnasiumEnv = self._module().bridge(env)
        return bridge

    def record(self, bridge: GymnasiumEnv, pipeline: LivePipeline, infos: bool) -> ForeignRecorder:
        """An env of this kind, which records the steps of the one behind the bridge."""
        recorder: ForeignRecorder = self._module().record(bridge, pipeline, infos)
        return recorder

    def _module(self) -> Any:
        return importlib.import_module(f"{__package__}.{self.module}")


# The first that has an env counts.
SIMULATORS = (
    Simulator("envpool.python.envpool", "EnvPoolMixin", "pool"),
    Simulator("stable_baselines3.common.vec_env", "VecEnv", "sb3"),
    Simulator("dm_env", "Environment", "dm", can_be_played=True),
    Simulator("pettingzoo", "ParallelEnv", "zoo_parallel", can_be_played=True),
    Simulator("pettingzoo", "AECEnv", "zoo_turns"),
)


def simulator_of(env: object) -> Simulator | None:
    return next((simulator for simulator in SIMULATORS if simulator.has(env)), None)


def as_gymnasium(env: object) -> GymnasiumEnv:
    """The env's bridge, or the env itself if it is Gymnasium's."""
    if simulator := simulator_of(env):
        return simulator.bridge(env)
    if not isinstance(env, gym.Env | VectorEnv):
        raise ArgumentError(
            "expected a Gymnasium Env or VectorEnv, as from gym.make(...), or an env of "
            f"Stable-Baselines3, EnvPool, dm_env or PettingZoo; got {env!r}"
        )
    return env
