"""EnvPool's synchronous pools, with either of their interfaces, which are recorded alike."""

import re
from typing import Any, NoReturn

import dm_env
import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from expstore.errors import UnsupportedError
from expstore.rollout.recorders.vector_recorder import VectorRecorder
from expstore.rollout.simulators.dm import DmSpecs
from expstore.rollout.simulators.foreign import ForeignRecorder
from expstore.schema.arrays import Array
from expstore.schema.nesting import name_of, nester
from expstore.support.notices import warn
from expstore.writer.pipeline.live import LivePipeline

_BY_HAND = "write its steps with store.writer().write(batch, stream=env_id)"


class PoolBridge(VectorEnv[Any, Any, Any]):
    """A pool as a Gymnasium VectorEnv. `result` is what the pool's own last call would return.

    It reads the pool's *state*, the arrays that both interfaces are made from, because the dm
    interface gives a discount of zero at a time limit too.
    """

    def __init__(self, pool: Any) -> None:
        if pool.is_async:
            raise UnsupportedError(
                f"cannot record an asynchronous pool; make it without batch_size, or {_BY_HAND}"
            )
        if pool.config["max_num_players"] > 1:
            raise UnsupportedError(f"cannot record a pool with several players; {_BY_HAND}")
        self.pool = pool
        self.num_envs = len(pool)
        self.single_observation_space = _with_true_bounds(pool.spec.observation_space)
        self.single_action_space = pool.spec.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.result: Any = None
        # A name in the state is like "obs", "obs:image" or "info:players.env_id".
        paths = [tuple(re.split("[:.]", name)) for name in pool.spec.state_array_spec]
        self._names = list(map(name_of, paths))
        self._nest = nester(paths)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.pool.async_reset()
        return self._obs_in(self._receive(is_reset=True)), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.pool.send(actions)
        state = self._receive(is_reset=False)
        terminated = state["done"] & ~state["trunc"]
        info = state["info"] | {"elapsed_step": state["elapsed_step"]}
        return self._obs_in(state), state["reward"], terminated, state["trunc"], info

    def close_extras(self, **options: Any) -> None:
        self.pool.close()

    def __del__(self) -> None:
        """Leave the user's env open. Gymnasium 1.2 closes a vector env that is dropped."""

    def _receive(self, is_reset: bool) -> dict[str, Any]:
        arrays: list[Array] = self.pool._recv()
        self.result = self.pool._to(arrays, is_reset, True)
        return self._nest(dict(zip(self._names, arrays, strict=True)))

    def _obs_in(self, state: dict[str, Any]) -> Any:
        obs = state["obs"]
        has_one_part = not isinstance(self.single_observation_space, gym.spaces.Dict)
        # The space of an observation with one part is the space of that part.
        while has_one_part and isinstance(obs, dict):
            [obs] = obs.values()
        return obs


class _PoolRecorder(ForeignRecorder):
    """A pool that stores each step, and returns what the wrapped one would."""

    def __init__(self, bridge: PoolBridge, recorder: VectorRecorder) -> None:
        ForeignRecorder.__init__(self, bridge.pool, recorder)
        self._bridge = bridge

    def reset(self, env_id: Any = None, *, seed: Any = None, options: Any = None) -> Any:
        """Start an episode in every env. Those that have not ended are left unfinished."""
        self._check_all(env_id)
        if options:
            self._refuse(f"reset with the options {list(options)}")
        if seed is not None:
            warn("a pool ignores the seed of a reset; pass it to envpool.make")
        self._recorder.reset()
        return self._bridge.result

    def step(self, action: Any, env_id: Any = None) -> Any:
        """Step every env, and record the true transitions among them."""
        self._check_all(env_id)
        self._recorder.step(action)
        return self._bridge.result

    def send(self, *arguments: Any, **options: Any) -> NoReturn:
        self._refuse("send")

    def recv(self, *arguments: Any, **options: Any) -> NoReturn:
        self._refuse("recv")

    def async_reset(self) -> NoReturn:
        self._refuse("async_reset")

    def xla(self) -> NoReturn:
        self._refuse("xla")

    def render(self, *arguments: Any, **options: Any) -> Any:
        return self._wrapped.render(*arguments, **options)

    def __len__(self) -> int:
        return self._bridge.num_envs

    def _check_all(self, env_id: Any) -> None:
        if env_id is not None and not np.array_equal(env_id, np.arange(len(self))):
            self._refuse(f"env_id={env_id}")

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"cannot record {what}; call reset() and step(action) for all envs together, as each "
            f"resets itself after its episode, or leave the pool unwrapped and {_BY_HAND}"
        )


class GymnasiumPoolRecorder(_PoolRecorder, VectorWrapper, gym.Env[Any, Any]):  # type: ignore[misc, override]
    """It is both a VectorEnv and an Env, as the pool is."""

    def __init__(self, bridge: PoolBridge, recorder: VectorRecorder) -> None:
        VectorWrapper.__init__(self, bridge.pool)
        _PoolRecorder.__init__(self, bridge, recorder)


class DmPoolRecorder(_PoolRecorder, DmSpecs):
    """It is a dm_env whose time steps are batches, as the pool is."""


def bridge(pool: Any) -> PoolBridge:
    return PoolBridge(pool)


def record(bridge: PoolBridge, pipeline: LivePipeline, infos: bool) -> ForeignRecorder:
    kind = DmPoolRecorder if isinstance(bridge.pool, dm_env.Environment) else GymnasiumPoolRecorder
    return kind(bridge, VectorRecorder(bridge, pipeline, infos=infos))


def _with_true_bounds(space: gym.Space[Any]) -> gym.Space[Any]:
    """EnvPool writes the least positive float where it means that there is no lower bound."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _with_true_bounds(child)) for key, child in space.items()])
    if not isinstance(space, gym.spaces.Box) or space.low.dtype.kind != "f":
        return space
    low = np.where(space.low == np.finfo(space.low.dtype).tiny, -np.inf, space.low)
    return gym.spaces.Box(low, space.high, dtype=space.low.dtype.type)
