"""Adding one step at a time to a buffer that is full, as an online learner does."""

from functools import partial
from typing import Any

import expstore
from benchmarks import peers
from benchmarks.measure import alternate, report_times
from benchmarks.rollouts import Transitions, atari, check_same, mujoco


def run(scale: float) -> None:
    steps = int(20_000 * scale)
    vectors = mujoco("HalfCheetah-v5", int(1_000_000 * scale))
    _compare({name: values[:steps] for name, values in vectors.items()}, "HalfCheetah-v5")
    for game in ("Breakout", "MsPacman"):
        _compare(atari(game, steps), game)


def _compare(data: Transitions, title: str) -> None:
    count = len(data["obs"])
    ring, peer = expstore.RingBuffer(count), peers.empty_sb3_buffer(data, count)
    # Each gets its arguments ready-made, in the form that it asks for.
    ours = [({name: values[n] for name, values in data.items()},) for n in range(count)]
    columns = [data[name] for name in ("obs", "next_obs", "action", "reward", "terminated")]
    theirs = [(*(values[n : n + 1] for values in columns), [{}]) for n in range(count)]
    contenders = {
        "expstore": partial(_call_with_each, ring.add_step, ours),
        "Stable-Baselines3": partial(_call_with_each, peer.add, theirs),
    }
    report_times(
        f"Adding a {title} step", alternate(contenders, rounds=9), against="expstore", per=count
    )
    check_same(ring.all(), data)


def _call_with_each(add: Any, calls: list[tuple[Any, ...]]) -> None:
    for arguments in calls:
        add(*arguments)
