"""Turning the `env` that a user names into a way to make it in any process."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from expstore.errors import ArgumentError, MissingExtraError
from expstore.rollout.recorders.seeds import IGNORES_SEEDS
from expstore.rollout.simulators.table import simulator_of

# A user's function makes an env of any kind that can be played, and may ask for a `seed`.
MakeEnv = Callable[..., Any]
MakeGymnasiumEnv = Callable[[], gym.Env[Any, Any]]


def env_maker(env: str | MakeEnv, check: Callable[[gym.Env[Any, Any]], object]) -> MakeGymnasiumEnv:
    """Return a function that makes the env, after making one here for `check` to look at."""
    if not isinstance(env, str) and not callable(env):
        raise ArgumentError(
            f"env must be a Gymnasium id or a function that makes an env, got {env!r}"
        )
    if isinstance(env, str):
        with closing(_make(env)) as made:
            check(made)
            # A spec works in processes that have not registered its id.
            return partial(gym.make, made.spec or env)
    make_env: MakeGymnasiumEnv = partial(_Remade if _needs_seed(env) else _playable, env)
    with closing(make_env()) as made:
        check(made)
    return make_env


def _needs_seed(make: MakeEnv) -> bool:
    try:
        seed = inspect.signature(make).parameters.get("seed")
    except ValueError:
        return False  # A compiled function may have no signature.
    return seed is not None and seed.default is seed.empty


def _playable(make: MakeEnv, **arguments: int) -> gym.Env[Any, Any]:
    """Call the user's function, and show what it makes as a Gymnasium Env."""
    made = make(**arguments)
    simulator = simulator_of(made)
    env = simulator.bridge(made) if simulator and simulator.can_be_played else made
    if not isinstance(env, gym.Env) or isinstance(env, VectorEnv):
        raise ArgumentError(
            "the function must make one Gymnasium Env, dm_env or parallel PettingZoo env "
            f"(use num_envs for more), got {made!r}"
        )
    return env


class _Remade(gym.Wrapper[Any, Any, Any, Any]):
    """An env that is made anew for each seed, which is the one way to seed every dm_env."""

    def __init__(self, make: MakeEnv) -> None:
        super().__init__(_playable(make, seed=0))
        self._make = make
        self.metadata = self.env.metadata | {IGNORES_SEEDS: False}
        # A random policy seeds this space before the reset, so it must outlive the env.
        self.action_space = self.env.action_space

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.close()
            self.env = _playable(self._make, seed=seed)
        return self.env.reset(seed=seed, options=options)


def _make(env_id: str) -> gym.Env[Any, Any]:
    try:
        if env_id.startswith("ALE/"):
            importlib.import_module("ale_py")
        return gym.make(env_id)
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise MissingExtraError(
            f"cannot make {env_id!r}; install what it needs: {error}"
        ) from error
    except (gym.error.Error, ValueError) as error:
        raise ArgumentError(f"cannot make {env_id!r}: {error}") from error
