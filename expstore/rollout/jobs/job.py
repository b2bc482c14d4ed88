"""What collections and evaluations share: a job, and playing its episodes on a few envs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env

from expstore.rollout.envs import MakeGymnasiumEnv
from expstore.rollout.policy import Act, Outcome, Policy, actor_for

# A job calls this with the work that it has just done, as a count or a list. False means stop.
Report = Callable[[Any], bool]

# Some envs take no larger seed. A random policy's seed is this much above its env's, since the
# same generator would draw the same numbers.
SEED_RANGE = 2**31


@dataclass(frozen=True)
class Job(ABC):
    """One worker's share of the work. It is pickled to the worker, and called there."""

    make_env: MakeGymnasiumEnv
    policy: Policy | None
    num_envs: int | None
    episodes: Sequence[int]

    @abstractmethod
    def __call__(self, report: Report) -> Any: ...

    def to_play(self) -> Iterator[int]:
        """The episodes to run, in order."""
        return iter(self.episodes)

    def open_envs(self, stack: ExitStack) -> list[Env[Any, Any]]:
        """Make the job's envs, which `stack` will close."""
        return [stack.enter_context(closing(self.make_env())) for _ in range(self.num_envs or 1)]


class Runner(ABC):
    """An env, and the episode that it is running, if any."""

    def __init__(self, env: Env[Any, Any]) -> None:
        self.env = env
        self.obs: Any = None
        self.is_running = False

    @abstractmethod
    def start(self, episode: int, /) -> None: ...

    @abstractmethod
    def step(self, act: Act) -> Outcome: ...


class Player:
    """Plays a job's episodes in order. In each round, every runner that has one takes a step."""

    def __init__(self, job: Job, runners: Sequence[Runner]) -> None:
        self._runners = runners
        self._waiting = job.to_play()
        envs = [runner.env for runner in runners]
        self._actor = actor_for(job.policy, envs, is_batched=job.num_envs is not None)

    def play_round(self, most_steps: int | None = None) -> list[int]:
        """Returns the positions of the runners that took a step, and so none once all is played."""
        runners = self._runners
        actor = self._actor
        started = [not runner.is_running and self._start_next(runner) for runner in runners]
        running = [n for n, runner in enumerate(runners) if runner.is_running][:most_steps]
        if not running:
            return []
        if any(started):
            actor.reset(np.array(started))

        # A runner with no episode left stays in the batch, and its action is ignored.
        acts = actor.act([runners[0].obs if r.obs is None else r.obs for r in runners])
        outcomes = [(0.0, False, False)] * len(runners)
        for n in running:
            outcomes[n] = runners[n].step(acts[n])
        actor.observe(outcomes)
        return running

    def _start_next(self, runner: Runner) -> bool:
        episode = next(self._waiting, None)
        if episode is not None:
            runner.start(episode)
        return episode is not None
