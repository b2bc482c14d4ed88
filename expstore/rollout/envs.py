"""Turning the `env` that a user names into a way to make it in any process."""

import importlib
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym

from expstore.errors import ArgumentError, MissingExtraError

MakeEnv = Callable[[], gym.Env[Any, Any]]


def env_maker(env: str | MakeEnv, check: Callable[[gym.Env[Any, Any]], object]) -> MakeEnv:
    """Return a function that makes the env, after making one here for `check` to look at."""
    if not isinstance(env, str) and not callable(env):
        raise ArgumentError(
            f"env must be a Gymnasium id or a function that makes an env, got {env!r}"
        )
    made = _make(env) if isinstance(env, str) else env()
    if not isinstance(made, gym.Env):
        raise ArgumentError(
            f"the function must make one Gymnasium Env (use num_envs for more), got {made!r}"
        )
    with closing(made):
        check(made)
        # A spec works in processes that have not registered its id.
        return partial(gym.make, made.spec or env) if isinstance(env, str) else env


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
