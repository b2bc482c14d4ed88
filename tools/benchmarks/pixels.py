"""The ring on 4x84x84 Atari stacks: its bytes for each step, and the time for a batch."""

from functools import partial
from statistics import mean

import numpy as np
from torchrl.data import LazyTensorStorage

import expstore
from benchmarks import peers
from benchmarks.measure import alternate, report, report_times, scratch
from benchmarks.rollouts import Transitions, atari, check_same

# The seven games of the first DQN paper, MsPacman, and two whose whole screen scrolls.
GAMES = (
    *("BeamRider", "Breakout", "Enduro", "Pong", "Qbert", "Seaquest", "SpaceInvaders"),
    *("MsPacman", "Riverraid", "BattleZone"),
)
TIMED = ("Breakout", "MsPacman", "BeamRider")


def run(scale: float) -> None:
    steps, sizes = int(20_000 * scale), {}
    for game in GAMES:
        data = atari(game, steps if game in TIMED else steps // 4)
        sizes[game] = _bytes_per_step(data)
        if game in TIMED:
            _against_peers(data, f"{steps:,} {game} steps")
        if game == TIMED[0]:
            last = {name: np.moveaxis(data[name], 1, -1).copy() for name in ("obs", "next_obs")}
            _against_peers(data | last, f"{steps:,} {game} steps, channel last")
    sizes["Mean"] = mean(sizes.values())
    rows = [(game, f"{size:,.0f}") for game, size in sizes.items()]
    report("Ring bytes for each step, added online with eviction", ("", "bytes"), rows)


def _bytes_per_step(data: Transitions) -> float:
    steps = len(data["obs"])
    ring = expstore.RingBuffer(steps * 4 // 5)
    for number in range(steps):
        ring.add_step({name: values[number] for name, values in data.items()})
    check_same(ring.last(2000), {name: a[-min(len(ring), 2000) :] for name, a in data.items()})
    return ring.nbytes / len(ring)


def _against_peers(data: Transitions, title: str) -> None:
    with scratch() as folder:
        ring = peers.expstore_ring(data, f"{folder}/store")
    buffers = {
        "expstore": ring,
        "cpprb": peers.cpprb_buffer(data),
        "Stable-Baselines3": peers.sb3_buffer(data),
        "TorchRL": peers.torchrl_buffer(data, LazyTensorStorage(len(ring))),
    }
    for size in (32, 256):
        contenders = {name: partial(buffer.sample, size) for name, buffer in buffers.items()}
        times = alternate(contenders, rounds=15, calls=6400 // size)
        report_times(f"A batch of {size} from {title}", times, against="expstore")
