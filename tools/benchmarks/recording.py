"""What recording adds to the cheapest of envs, from opening the store to a durable close."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import expstore
from benchmarks.measure import alternate, report_times, scratch

LANES = 64


def run(scale: float) -> None:
    steps = int(200_000 * scale) // LANES * LANES
    # Drawn beforehand: sampling an action costs as much as a step, and would flatter the ratio.
    actions = np.random.default_rng(0).integers(2, size=steps)
    single = partial(_step_single, actions.tolist())
    vector = partial(_step_vector, actions.reshape(-1, LANES))
    cases = {
        "one env": (partial(gym.make, "CartPole-v1"), single),
        f"{LANES} envs in a SyncVectorEnv": (
            partial(gym.make_vec, "CartPole-v1", LANES, "sync"),
            vector,
        ),
        f"{LANES} envs in its native vector env": (
            partial(gym.make_vec, "CartPole-v1", LANES),
            vector,
        ),
    }
    for name, (make, play) in cases.items():
        contenders = {
            "bare": partial(_bare, make, play),
            "recorded": partial(_recorded, make, play),
        }
        times = alternate(contenders, rounds=7)
        report_times(f"A CartPole-v1 step, {name}", times, against="bare", per=steps)


def _bare(make: Callable[[], Any], play: Callable[[Any], None]) -> None:
    play(make())


def _recorded(make: Callable[[], Any], play: Callable[[Any], None]) -> None:
    with scratch() as folder:
        play(expstore.record(make(), folder))


def _step_single(actions: list[int], env: Any) -> None:
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    env.close()


def _step_vector(actions: np.ndarray, env: Any) -> None:
    env.reset(seed=0)
    for action in actions:
        env.step(action)
    env.close()
