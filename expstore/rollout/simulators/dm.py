"""Envs with DeepMind's `dm_env` interface, such as those of dm_control."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import dm_env
import gymnasium as gym
import numpy as np
from dm_env import specs
from gymnasium import Space, spaces

from expstore.errors import UnsupportedError, UsageError
from expstore.rollout.recorders.recorder import Recorder
from expstore.rollout.recorders.seeds import IGNORES_SEEDS
from expstore.rollout.simulators.foreign import ForeignRecorder
from expstore.schema.nesting import leaves
from expstore.writer.pipeline.live import LivePipeline

# A spec does not bound the length of its strings, and a Text space must.
_LONGEST_TEXT = 2**20


class DmBridge(gym.Env[Any, Any]):
    """A dm_env as a Gymnasium Env. `time_step` is the last that the env gave."""

    def __init__(self, env: Any) -> None:
        if isinstance(env.reward_spec(), Mapping):
            raise UnsupportedError(
                "cannot record a dict of rewards; wrap the env to give a number or an array"
            )
        self.env = env
        self.metadata = {IGNORES_SEEDS: True}
        self.observation_space = _space_of(env.observation_spec())
        self.action_space = _space_of(env.action_spec())
        self.time_step: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise UsageError(f"a dm_env's reset takes no options, got {options!r}")
        self.time_step = self.env.reset()
        return self.time_step.observation, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self.time_step = self.env.step(action)
        if step.first():
            raise UsageError("the env began an episode, though its last one had no LAST step")
        info = {"discount": step.discount}
        is_last = bool(step.last())
        # A discount of zero says that nothing follows. Any other end cuts the episode short.
        terminated = is_last and not any(np.any(part) for _, part in leaves(info))
        truncated = is_last and not terminated
        return step.observation, step.reward, terminated, truncated, info

    def close(self) -> None:
        self.env.close()


class DmSpecs(ForeignRecorder, dm_env.Environment):  # type: ignore[misc]
    """A recorder that is a dm_env, and has the specs of the one that it wraps."""

    def observation_spec(self) -> Any:
        return self._wrapped.observation_spec()

    def action_spec(self) -> Any:
        return self._wrapped.action_spec()

    def reward_spec(self) -> Any:
        return self._wrapped.reward_spec()

    def discount_spec(self) -> Any:
        return self._wrapped.discount_spec()


class DmRecorder(DmSpecs):
    """A dm_env that stores each step, and returns the wrapped env's own time steps."""

    def __init__(self, bridge: DmBridge, recorder: Recorder) -> None:
        super().__init__(bridge.env, recorder)
        self._bridge = bridge

    def reset(self) -> Any:
        """Start an episode. One that has not ended is left unfinished."""
        self._recorder.reset()
        return self._bridge.time_step

    def step(self, action: Any) -> Any:
        """Step the env and record the transition, or start an episode if none is running."""
        before = self._bridge.time_step
        if before is None or before.last():
            return self.reset()
        self._recorder.step(action)
        return self._bridge.time_step


def bridge(env: Any) -> DmBridge:
    return DmBridge(env)


def record(bridge: DmBridge, pipeline: LivePipeline, infos: bool) -> DmRecorder:
    return DmRecorder(bridge, Recorder(bridge, pipeline, infos=infos))


def _space_of(spec: Any) -> Space[Any]:
    if isinstance(spec, Mapping):
        return spaces.Dict(OrderedDict((key, _space_of(child)) for key, child in spec.items()))
    if isinstance(spec, list | tuple):
        return spaces.Tuple(map(_space_of, spec))
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values, dtype=spec.dtype)
    if isinstance(spec, specs.StringArray) and not spec.shape:
        return spaces.Text(_LONGEST_TEXT, min_length=0)
    if not isinstance(spec, specs.Array) or spec.dtype.kind not in "biuf":
        raise UnsupportedError(
            f"cannot record {spec!r}, which is neither an array of numbers nor one string; "
            "wrap the env to leave it out"
        )
    low, high = (np.broadcast_to(bound, spec.shape).astype(spec.dtype) for bound in _bounds(spec))
    return spaces.Box(low, high, spec.shape, spec.dtype)


def _bounds(spec: Any) -> tuple[Any, Any]:
    if isinstance(spec, specs.BoundedArray):
        return spec.minimum, spec.maximum
    if spec.dtype.kind == "f":
        return -np.inf, np.inf
    if spec.dtype.kind == "b":
        return False, True
    return np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
