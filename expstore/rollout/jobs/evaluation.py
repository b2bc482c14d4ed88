"""One worker's share of an evaluation."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env

from expstore.errors import WorkerError
from expstore.rollout.jobs.job import SEED_RANGE, Job, Player, Report, Runner
from expstore.rollout.policy import Act, Outcome
from expstore.rollout.recorders.infos import scalars_of
from expstore.rollout.recorders.joint_rewards import JointReward
from expstore.rollout.recorders.seeds import takes_seeds
from expstore.schema.agents import RETURN
from expstore.schema.episode_rows import Row
from expstore.support.clock import now

ResetOptions = Callable[[int], dict[str, Any] | None]


@dataclass(frozen=True)
class EvaluationJob(Job):
    """Runs the episodes with these indices, each to its end, and reports their rows."""

    horizon: int | None
    reset_options: ResetOptions | None

    def __call__(self, report: Report) -> None:
        finished: list[Row] = []

        def report_finished() -> bool:
            rows = finished.copy()
            finished.clear()
            return report(rows)

        with ExitStack() as stack:
            runners = [_ScoringRunner(self, env, finished) for env in self.open_envs(stack)]
            player = Player(self, runners)
            try:
                while _play_round(player, runners, finished):
                    if not report_finished():
                        return
            finally:
                if finished:  # These ended in the round that failed.
                    report_finished()


class _ScoringRunner(Runner):
    """Keeps no steps, and adds a row to `finished` as each episode ends."""

    def __init__(self, job: EvaluationJob, env: Env[Any, Any], finished: list[Row]) -> None:
        super().__init__(env)
        self._job = job
        self._finished = finished

    def start(self, index: int) -> None:
        self.index = index
        self._length = 0
        self._return = 0.0
        self._returns_of_agents: dict[str, float] = defaultdict(float)
        self._started_at = now()
        try:
            if self._job.policy is None:
                self.env.action_space.seed(index + SEED_RANGE)
            options = self._job.reset_options(index) if self._job.reset_options else None
            self.obs, _ = self.env.reset(seed=index, options=options)
        except Exception as error:
            raise _failure([index], error) from error
        self.is_running = True

    def step(self, act: Act) -> Outcome:
        try:
            self.obs, reward, terminated, truncated, info = self.env.step(act.action)
            self._add(reward)
        except Exception as error:
            raise _failure([self.index], error) from error
        self._length += 1
        truncated = truncated or self._length == self._job.horizon
        if terminated or truncated:
            self.is_running = False
            self._finished.append(self._row("terminated" if terminated else "truncated", info))
        return reward, terminated, truncated

    def _add(self, reward: Any) -> None:
        if not isinstance(reward, JointReward):
            self._return += float(np.asarray(reward).item())
            return
        # This is the order in which a recording adds them up, so that both have the same bits.
        self._return = 0.0
        for name in sorted(reward):
            self._returns_of_agents[RETURN + name] += float(np.asarray(reward[name]).item())
            self._return += self._returns_of_agents[RETURN + name]

    def _row(self, outcome: str, info: Any) -> Row:
        return {
            "index": self.index,
            "episode_length": self._length,
            "episode_return": self._return,
            "outcome": outcome,
            "env_id": self.env.spec.id if self.env.spec else None,
            "reset_seed": self.index if takes_seeds(self.env) else None,
            "started_at": self._started_at,
            "ended_at": now(),
            **self._returns_of_agents,
            **scalars_of(info),
        }


def _play_round(player: Player, runners: list[_ScoringRunner], finished: list[Row]) -> bool:
    """Play a round, if one is left. A failure of the policy names the episodes that it was in."""
    try:
        return bool(player.play_round())
    except WorkerError:
        raise  # A runner has named its episode already.
    except Exception as error:
        # If none is running, the policy failed as it observed their last steps.
        running = [runner.index for runner in runners if runner.is_running]
        raise _failure(running or [row["index"] for row in finished], error) from error


def _failure(indices: Sequence[int], error: Exception) -> WorkerError:
    which = f"episode {indices[0]}" if len(indices) == 1 else f"one of the episodes {list(indices)}"
    return WorkerError(f"{which} failed with {type(error).__name__}: {error}")
