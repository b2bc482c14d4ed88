"""Stable-Baselines3's `VecEnv`, which resets an env in the step that ends its episode."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from expstore.errors import UnsupportedError, UsageError, require
from expstore.rollout.recorders.seeds import IGNORES_SEEDS
from expstore.rollout.recorders.vector_recorder import VectorRecorder
from expstore.rollout.simulators.foreign import ForeignRecorder
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.spaces import shared_spec

vec_env: Any = require("stable_baselines3.common.vec_env", extra="torch")

_FINAL_OBS = "terminal_observation"
_TRUNCATED = "TimeLimit.truncated"
# These wrappers change no step, so an env that is made without them replays the same.
_WATCHERS = ("Monitor", "VecMonitor", "VecCheckNan", "VecVideoRecorder")


class VecEnvBridge(VectorEnv[Any, Any, Any]):
    """A VecEnv as a Gymnasium VectorEnv. `result` is what the VecEnv's last step returned."""

    def __init__(self, env: Any) -> None:
        if isinstance(env.action_space, spaces.Dict | spaces.Tuple):
            raise UnsupportedError(
                "a VecEnv does not batch the actions of a Dict or Tuple space; call record() on "
                "each env inside it"
            )
        self.env = env
        self.num_envs = env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        # Other VecEnvs may have no envs inside them, and do what they like with seeds.
        has_envs = isinstance(env.unwrapped, vec_env.DummyVecEnv | vec_env.SubprocVecEnv)
        self.spec = _spec_of(env) if has_envs else None
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, IGNORES_SEEDS: not has_envs}
        self.result: Any = None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # The VecEnv already holds the seeds and the options for its next reset.
        return self.env.reset(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        self.result = obs, rewards, dones, infos = self.env.step(actions)
        done = np.asarray(dones, bool)
        truncated = done & [bool(info.get(_TRUNCATED)) for info in infos]
        return obs, rewards, done & ~truncated, truncated, list(map(_as_gymnasiums, infos, done))

    def close_extras(self, **options: Any) -> None:
        self.env.close()

    def __del__(self) -> None:
        """Leave the user's env open. Gymnasium 1.2 closes a vector env that is dropped."""


class VecEnvRecorder(ForeignRecorder, vec_env.VecEnvWrapper):  # type: ignore[misc]
    """A VecEnv that stores each step, and returns the wrapped one's own results."""

    def __init__(self, bridge: VecEnvBridge, recorder: VectorRecorder) -> None:
        vec_env.VecEnvWrapper.__init__(self, bridge.env)
        ForeignRecorder.__init__(self, bridge.env, recorder)
        self._bridge = bridge
        self._actions: Any = None

    def reset(self) -> Any:
        """Start an episode in every env. Those that have not ended are left unfinished."""
        self._actions = None
        # `make_vec_env` seeds the env before it is wrapped, and no public name has those seeds.
        seeds = getattr(self.unwrapped, "_seeds", None)
        obs, _ = self._recorder.reset(seed=seeds)
        return obs

    def step_async(self, actions: Any) -> None:
        """Keep the actions for `step_wait`, which checks them before any env moves."""
        self._actions = copy.deepcopy(actions)

    def step_wait(self) -> Any:
        """Step every env, and record the transitions."""
        actions, self._actions = self._actions, None
        if actions is None:
            raise UsageError("there is no step to wait for; call step_async() first")
        self._recorder.step(actions)
        return self._bridge.result


def bridge(env: Any) -> VecEnvBridge:
    return VecEnvBridge(env)


def record(bridge: VecEnvBridge, pipeline: LivePipeline, infos: bool) -> VecEnvRecorder:
    return VecEnvRecorder(bridge, VectorRecorder(bridge, pipeline, infos=infos))


def _as_gymnasiums(info: dict[str, Any], is_done: bool) -> dict[str, Any]:
    """One env's info, as a vector env that resets in the same step gives it."""
    own = {key: value for key, value in info.items() if key not in (_FINAL_OBS, _TRUNCATED)}
    if not is_done:
        return own
    return {"final_info": own} | ({"final_obs": info[_FINAL_OBS]} if _FINAL_OBS in info else {})


def _spec_of(env: Any) -> EnvSpec | None:
    """The spec of the envs inside, which also names each wrapper that may change their steps."""
    try:
        spec = shared_spec(env.get_attr("spec"))
    except EOFError as error:
        raise UnsupportedError(
            "a process of this SubprocVecEnv ended when it was asked for its env's spec, as it "
            "does if that cannot be pickled; give gym.register and wrappers like TransformReward a "
            "function of a module in place of a lambda, or call record() on each env inside"
        ) from error
    if spec is None:
        return None
    outer: list[WrapperSpec] = []
    while isinstance(env, vec_env.VecEnvWrapper):
        name = type(env).__name__
        outer.insert(0, WrapperSpec(name, f"{type(env).__module__}:{name}", None))
        env = env.venv
    wrappers = (*spec.additional_wrappers, *outer)
    return replace(spec, additional_wrappers=tuple(w for w in wrappers if w.name not in _WATCHERS))
