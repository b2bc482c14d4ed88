"""One worker's share of a collection."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env

from expstore.rollout.jobs.job import SEED_RANGE, Job, Player, Report, Runner
from expstore.rollout.policy import Act, Outcome
from expstore.rollout.recorders.recorder import Recorder
from expstore.schema.arrays import Array
from expstore.store import Store, writable_state
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd, Uploaded
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.pipeline.policies import CommitAsYouGo, CommitPolicy


@dataclass(frozen=True)
class CollectionJob(Job):
    """Records the episodes with these ids, or as much of them as `steps` allows.

    An episode's seeds follow from its id, so it is the same whichever worker or env runs it.
    """

    skipped: Array  # These ids stay unused, since an earlier run recorded their episodes.
    steps: int | None
    store: Store
    options: WriterOptions
    keep_steps: bool
    infos: bool
    seed_offset: int
    commits: bool  # If false, the job only uploads its shards, for its caller to commit.

    def __call__(self, report: Report) -> Uploaded:
        state = writable_state(self.store)
        if self.commits:
            self._record(CommitAsYouGo(state), report)
            return Uploaded()
        deferred = CommitAtEnd(state, shares_columns=True)
        self._record(deferred, report)
        return deferred.hand_over()

    def to_play(self) -> Iterator[int]:
        skipped = set(self.skipped.tolist())
        return (episode for episode in self.episodes if episode not in skipped)

    def _record(self, commit_policy: CommitPolicy, report: Report) -> None:
        with ExitStack() as stack:
            envs = self.open_envs(stack)
            # A column may appear in only some of the jobs, so `collect` checks the names.
            pipeline = LivePipeline(
                commit_policy, self.options, keep_steps=self.keep_steps, checks_names=False
            )
            stack.callback(pipeline.close)
            self._play([_RecordingRunner(self, env, pipeline) for env in envs], report)

    def _play(self, runners: list[Runner], report: Report) -> None:
        player = Player(self, runners)
        steps_left = self.steps
        while steps_left != 0 and (stepped := player.play_round(steps_left)):
            if steps_left is None:
                done = sum(not runners[n].is_running for n in stepped)
            else:
                done = len(stepped)
                steps_left -= done
            if not report(done):
                return


class _RecordingRunner(Runner):
    """Records each episode under the id that it is started with."""

    env: Recorder

    def __init__(self, job: CollectionJob, env: Env[Any, Any], pipeline: LivePipeline) -> None:
        super().__init__(Recorder(env, pipeline, infos=job.infos, new_ids=self._take_ids))
        self._job = job
        self._started_ids = deque[int]()

    def start(self, episode: int) -> None:
        seed = (episode + self._job.seed_offset) % SEED_RANGE
        if self._job.policy is None:
            self.env.action_space.seed(seed + SEED_RANGE)
        self._started_ids.append(episode)
        self.obs, _ = self.env.reset(seed=seed)
        self.is_running = True

    def step(self, act: Act) -> Outcome:
        if act.columns:
            self.env.annotate(**act.columns)
        self.obs, reward, terminated, truncated, _ = self.env.step(act.action)
        self.is_running = not (terminated or truncated)
        return reward, terminated, truncated

    def _take_ids(self, count: int) -> Array:
        return np.array([self._started_ids.popleft() for _ in range(count)], np.int64)
