"""One worker's share of a collection."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from expstore.rollout.jobs.job import SEED_RANGE, play
from expstore.rollout.policy import Policy
from expstore.rollout.recorders.recorder import Recorder
from expstore.schema.arrays import Array
from expstore.store import Store, writable_state
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd, Uploaded
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.pipeline.policies import CommitAsYouGo

# Told of each unit of work done; says whether to go on.
Report = Callable[[int], bool]


@dataclass(frozen=True)
class Job:
    """Run the episodes `ids` in order, or as many of them as `steps` allows.

    An episode's seeds follow from its id, so it is the same whichever worker or lane runs it.
    """

    make_env: Callable[[], gym.Env[Any, Any]]
    policy: Policy | None
    num_envs: int | None
    store: Store
    options: WriterOptions
    keep_steps: bool
    infos: bool
    ids: range
    steps: int | None
    seed_offset: int
    # If not, it only uploads its shards, and returns them for its caller to commit.
    commits: bool = True

    def __call__(self, report: Report) -> Uploaded:
        state = writable_state(self.store)
        deferred = CommitAtEnd(state, shares_columns=True)
        commit_policy = CommitAsYouGo(state) if self.commits else deferred
        with ExitStack() as stack:
            envs = [
                stack.enter_context(closing(self.make_env())) for _ in range(self.num_envs or 1)
            ]
            # A column may appear in only some of the jobs, so `collect` checks the names.
            pipeline = LivePipeline(
                commit_policy, self.options, keep_steps=self.keep_steps, checks_names=False
            )
            stack.callback(pipeline.close)
            lanes = [_Lane(self, env, pipeline) for env in envs]
            play(lanes, self.policy, self.num_envs is not None, self.ids, self.steps, report)
        return deferred.hand_over()


class _Lane:
    """A recorded env whose episodes have the ids they are started with."""

    def __init__(self, job: Job, env: gym.Env[Any, Any], pipeline: LivePipeline) -> None:
        self._job, self._ids = job, deque[int]()
        self.env = Recorder(env, pipeline, infos=job.infos, new_ids=self._next_ids)
        self.obs: Any = None
        self.is_running = False

    def start(self, id: int) -> None:
        seed = (id + self._job.seed_offset) % SEED_RANGE
        if self._job.policy is None:
            self.env.action_space.seed(seed + SEED_RANGE)
        self._ids.append(id)
        self.obs, _ = self.env.reset(seed=seed)
        self.is_running = True

    def step(self, action: Any, columns: dict[str, Any]) -> tuple[Any, bool, bool]:
        if columns:
            self.env.annotate(**columns)
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        self.is_running = not (terminated or truncated)
        return reward, terminated, truncated

    def _next_ids(self, count: int) -> Array:
        return np.array([self._ids.popleft() for _ in range(count)], np.int64)
