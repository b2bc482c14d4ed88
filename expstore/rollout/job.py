"""One worker's share of a collection."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from expstore.rollout.policy import Actor, Policy
from expstore.rollout.recorder import Recorder
from expstore.schema.columns import Array
from expstore.store import Store
from expstore.writer.appender import Appender
from expstore.writer.options import WriterOptions

# Told of each unit of work done; says whether to go on.
Report = Callable[[int], bool]

# Some envs take no larger seed.
SEED_RANGE = 2**31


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

    def __call__(self, report: Report) -> None:
        with ExitStack() as stack:
            envs = [
                stack.enter_context(closing(self.make_env())) for _ in range(self.num_envs or 1)
            ]
            appender = Appender(
                self.store._writable_state(), self.options, keep_steps=self.keep_steps
            )
            stack.callback(appender.close)
            self._run([_Lane(env, appender, self.infos) for env in envs], report)

    def _run(self, lanes: list[_Lane], report: Report) -> None:
        actor = Actor(self.policy, [lane.env for lane in lanes], batched=self.num_envs is not None)
        waiting, steps_left = iter(self.ids), self.steps
        while True:
            started = [
                not lane.is_running and self._start(lane, next(waiting, None)) for lane in lanes
            ]
            running = [number for number, lane in enumerate(lanes) if lane.is_running][:steps_left]
            if not running:
                return
            if any(started):
                actor.reset(np.array(started))

            # A lane with no episode left stays in the batch, and its action is ignored.
            acts = actor.act([lanes[0].obs if lane.obs is None else lane.obs for lane in lanes])
            outcomes = [(0.0, False, False)] * len(lanes)
            for number in running:
                outcomes[number] = lanes[number].step(acts[number].action, acts[number].columns)
            actor.observe(outcomes)

            if steps_left is None:
                done = sum(not lanes[number].is_running for number in running)
            else:
                done, steps_left = len(running), steps_left - len(running)
            if not report(done) or steps_left == 0:
                return

    def _start(self, lane: _Lane, id: int | None) -> bool:
        if id is not None:
            seed = (id + self.seed_offset) % SEED_RANGE
            if self.policy is None:
                # Not the env's seed, whose generator would draw the same numbers.
                lane.env.action_space.seed(seed + SEED_RANGE)
            lane.start(id, seed)
        return id is not None


class _Lane:
    """A recorded env whose episodes have the ids they are started with."""

    def __init__(self, env: gym.Env[Any, Any], appender: Appender, infos: bool) -> None:
        self._ids: deque[int] = deque()
        self.env = Recorder(env, appender, infos=infos, new_ids=self._next_ids)
        self.obs: Any = None
        self.is_running = False

    def start(self, id: int, seed: int) -> None:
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
