"""Prioritized batches, sequences and n-step returns, from a million float32 MuJoCo steps."""

from functools import partial
from typing import Any

import cpprb
import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer
from torchrl.data import LazyTensorStorage, SliceSampler

import expstore
from benchmarks import peers
from benchmarks.measure import alternate, report_times, scratch
from benchmarks.rollouts import Transitions, mujoco


def run(scale: float) -> None:
    for id in ("HalfCheetah-v5", "Walker2d-v5"):
        data = mujoco(id, int(1_000_000 * scale))
        with scratch() as folder:
            ring = peers.expstore_ring(data, f"{folder}/store")
        for work, contenders in (
            ("Sampling and updating 256 by priority", _prioritized),
            ("64 sequences of 64", _sequences),
            ("A 3-step batch of 256", _n_step),
        ):
            times = alternate(contenders(ring, data), rounds=15, calls=200)
            report_times(f"{work}, from {len(ring):,} {id} steps", times, against="expstore")


def _prioritized(ring: expstore.RingBuffer, data: Transitions) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    sampler, errors = expstore.Prioritized(ring), rng.exponential(size=256)
    peer = peers.cpprb_buffer(data, cpprb.PrioritizedReplayBuffer)
    for update in (sampler.update, peer.update_priorities):
        update(np.arange(len(ring)), rng.exponential(size=len(ring)))
    return {
        "expstore": lambda: sampler.update(sampler.sample(256)["ring_index"], errors),
        "cpprb": lambda: peer.update_priorities(peer.sample(256)["indexes"], errors),
    }


def _sequences(ring: expstore.RingBuffer, data: Transitions) -> dict[str, Any]:
    # It is told that the data never changes, so that it finds the episodes only once.
    sampler = SliceSampler(slice_len=64, end_key="done", truncated_key=None, cache_values=True)
    done = (data["terminated"] | data["truncated"])[:, None]
    peer = peers.torchrl_buffer(
        data | {"done": done}, LazyTensorStorage(len(ring)), sampler=sampler
    )
    return {
        "expstore": partial(ring.sample_sequences, 64, 64),
        "TorchRL SliceSampler": partial(peer.sample, 64 * 64),
    }


def _n_step(ring: expstore.RingBuffer, data: Transitions) -> dict[str, Any]:
    peer = peers.sb3_buffer(data, NStepReplayBuffer, n_steps=3)
    return {
        "expstore": partial(ring.sample, 256, n_step=3),
        "Stable-Baselines3": partial(peer.sample, 256),
    }
