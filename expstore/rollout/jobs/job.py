"""The loop that runs a policy on a few envs, for collections and evaluations alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from expstore.rollout.policy import Actor, Policy

# Some envs take no larger seed. A random policy's seed is this much above its env's, since the
# same generator would draw the same numbers.
SEED_RANGE = 2**31


class Lane(Protocol):
    """An env, and the episode that it is running, if any."""

    obs: Any
    is_running: bool

    @property
    def env(self) -> Any: ...
    def start(self, episode: int, /) -> None: ...
    def step(self, action: Any, columns: dict[str, Any]) -> tuple[Any, bool, bool]: ...


def play(
    lanes: Sequence[Lane],
    policy: Policy | None,
    is_batched: bool,
    episodes: Iterable[int],
    steps: int | None,
    report: Callable[[int], bool],
) -> None:
    """Run the episodes in order, or as many of them as `steps` allows.

    After each round, `report` is told of the episodes or steps done, and says whether to go on.
    """
    actor, waiting = Actor(policy, [lane.env for lane in lanes], batched=is_batched), iter(episodes)
    while True:
        started = [not lane.is_running and _start(lane, next(waiting, None)) for lane in lanes]
        running = [number for number, lane in enumerate(lanes) if lane.is_running][:steps]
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

        if steps is None:
            done = sum(not lanes[number].is_running for number in running)
        else:
            done, steps = len(running), steps - len(running)
        if not report(done) or steps == 0:
            return


def _start(lane: Lane, episode: int | None) -> bool:
    if episode is not None:
        lane.start(episode)
    return episode is not None
