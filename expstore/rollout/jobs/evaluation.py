"""One worker's share of an evaluation."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from expstore.errors import WorkerError
from expstore.rollout.jobs.job import SEED_RANGE, play
from expstore.rollout.policy import Policy
from expstore.rollout.recorders.infos import scalars_of
from expstore.schema.episode_rows import Row

ResetOptions = Callable[[int], dict[str, Any] | None]


@dataclass(frozen=True)
class Trial:
    """Run the episodes with these indices, each to its end, and report their rows."""

    make_env: Callable[[], gym.Env[Any, Any]]
    policy: Policy | None
    num_envs: int | None
    horizon: int | None
    reset_options: ResetOptions | None
    indices: Sequence[int]

    def __call__(self, report: Callable[[list[Row]], bool]) -> None:
        finished: list[Row] = []
        is_reporting = False

        def hand_over(_: int) -> bool:
            nonlocal is_reporting
            rows, finished[:], is_reporting = finished[:], [], True
            goes_on, is_reporting = report(rows), False
            return goes_on

        with ExitStack() as stack:
            envs = [
                stack.enter_context(closing(self.make_env())) for _ in range(self.num_envs or 1)
            ]
            lanes = [_Lane(self, env, finished) for env in envs]
            try:
                play(lanes, self.policy, self.num_envs is not None, self.indices, None, hand_over)
            except Exception as error:
                if is_reporting or isinstance(error, WorkerError):
                    raise
                # The policy's, since lanes name their own. It may have just seen a last step.
                running = [lane.index for lane in lanes if lane.is_running]
                raise _failure(running or [row["index"] for row in finished], error) from error
            finally:
                if not is_reporting:
                    hand_over(0)


class _Lane:
    def __init__(self, trial: Trial, env: gym.Env[Any, Any], finished: list[Row]) -> None:
        self._trial, self.env, self._finished = trial, env, finished
        self.obs: Any = None
        self.is_running, self.index = False, -1

    def start(self, index: int) -> None:
        trial, self.index = self._trial, index
        self._length, self._return, self._started_at = 0, 0.0, time.time_ns() // 1000
        try:
            if trial.policy is None:
                self.env.action_space.seed(index + SEED_RANGE)
            options = trial.reset_options(index) if trial.reset_options else None
            self.obs, _ = self.env.reset(seed=index, options=options)
        except Exception as error:
            raise _failure([index], error) from error
        self.is_running = True

    def step(self, action: Any, columns: dict[str, Any]) -> tuple[Any, bool, bool]:
        try:
            self.obs, reward, terminated, truncated, info = self.env.step(action)
            self._return += float(np.asarray(reward).item())
        except Exception as error:
            raise _failure([self.index], error) from error
        self._length += 1
        truncated = truncated or self._length == self._trial.horizon
        if terminated or truncated:
            self.is_running = False
            self._finished.append(self._row("terminated" if terminated else "truncated", info))
        return reward, terminated, truncated

    def _row(self, outcome: str, info: Any) -> Row:
        return {
            "index": self.index,
            "episode_length": self._length,
            "episode_return": self._return,
            "outcome": outcome,
            "env_id": self.env.spec.id if self.env.spec else None,
            "reset_seed": self.index,
            "started_at": self._started_at,
            "ended_at": time.time_ns() // 1000,
            **scalars_of(info),
        }


def _failure(indices: Sequence[int], error: Exception) -> WorkerError:
    which = f"episode {indices[0]}" if len(indices) == 1 else f"one of the episodes {list(indices)}"
    return WorkerError(f"{which} failed with {type(error).__name__}: {error}")
