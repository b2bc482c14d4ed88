"""Uniform batches with next_obs, from float32 MuJoCo steps."""

from functools import partial

from torchrl.data import LazyMemmapStorage

import expstore
from benchmarks import peers
from benchmarks.measure import alternate, report_times, scratch
from benchmarks.rollouts import Transitions, mujoco


def run(scale: float) -> None:
    steps = int(1_000_000 * scale)
    for id in ("HalfCheetah-v5", "Walker2d-v5"):
        _against_peers(mujoco(id, steps), f"{steps:,} {id} steps")
    _at_ten_times_the_size(mujoco("HalfCheetah-v5", steps))
    _without_waiting_for_memory(mujoco("HalfCheetah-v5", steps))


def _against_peers(data: Transitions, title: str) -> None:
    with scratch() as folder:
        storage = LazyMemmapStorage(len(data["obs"]), scratch_dir=f"{folder}/torchrl")
        buffers = {
            "expstore": peers.expstore_ring(data, f"{folder}/store"),
            "cpprb": peers.cpprb_buffer(data),
            "Stable-Baselines3": peers.sb3_buffer(data),
            "TorchRL memmap": peers.torchrl_buffer(data, storage),
        }
        for size in (256, 4096):
            contenders = {name: partial(buffer.sample, size) for name, buffer in buffers.items()}
            times = alternate(contenders, rounds=11, calls=1_024_000 // size)
            report_times(f"A batch of {size} from {title}", times, against="expstore")


def _at_ten_times_the_size(data: Transitions) -> None:
    contenders = {}
    for copies in (1, 10):
        ring = expstore.RingBuffer(None, seed=0)
        for _ in range(copies):
            ring.add(data)
        contenders[f"{len(ring):,} steps"] = partial(ring.sample, 256)
    times = alternate(contenders, rounds=15, calls=2000)
    report_times("A batch of 256 HalfCheetah-v5 steps", times, against=next(iter(times)))


def _without_waiting_for_memory(data: Transitions) -> None:
    contenders = {}
    for steps in (len(data["obs"]), 2000):
        ring = expstore.RingBuffer(steps, seed=0)
        ring.add(data)
        contenders[f"{steps:,} steps"] = partial(ring.sample, 4096)
    times = alternate(contenders, rounds=11, calls=250)
    report_times("A batch of 4096 HalfCheetah-v5 steps", times, against=next(iter(times)))
