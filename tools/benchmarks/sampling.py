"""Uniform batches with next_obs, from a million float32 MuJoCo steps."""

from collections.abc import Callable
from functools import partial

import cpprb
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import expstore
from benchmarks.measure import alternate, report_times, scratch
from benchmarks.rollouts import Transitions, check_same, mujoco

Sampler = Callable[[int], object]


def run(scale: float) -> None:
    # Batches this small are slower on several threads.
    torch.set_num_threads(1)
    for id in ("HalfCheetah-v5", "Walker2d-v5"):
        data = mujoco(id, int(1_000_000 * scale))
        with scratch() as folder:
            samplers = {
                "expstore": _expstore(data, f"{folder}/store"),
                "cpprb": _cpprb(data),
                "Stable-Baselines3": _stable_baselines(data),
                "TorchRL memmap": _torchrl(data, f"{folder}/torchrl"),
            }
            for size in (256, 4096):
                contenders = {name: partial(sample, size) for name, sample in samplers.items()}
                times = alternate(contenders, rounds=15, calls=256_000 // size)
                report_times(
                    f"A batch of {size} from {len(data['obs']):,} {id} steps",
                    times,
                    against="expstore",
                )


def _expstore(data: Transitions, path: str) -> Sampler:
    store = expstore.open(path, "x")
    with store.writer() as writer:
        writer.write(data)
    ring = store.ring(seed=0)
    batch = ring.sample(10_000)
    check_same(batch, {name: values[batch["ring_index"]] for name, values in data.items()})
    return ring.sample


def _cpprb(data: Transitions) -> Sampler:
    # Without `next_of`, which saves memory at some cost in speed.
    fields = {name: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for name, a in data.items()}
    buffer = cpprb.ReplayBuffer(len(data["obs"]), fields)
    buffer.add(**data)
    return buffer.sample


def _stable_baselines(data: Transitions) -> Sampler:
    spaces = [gym.spaces.Box(-np.inf, np.inf, data[name].shape[1:]) for name in ("obs", "action")]
    buffer = ReplayBuffer(len(data["obs"]), *spaces, device="cpu")
    buffer.observations[:, 0], buffer.next_observations[:, 0] = data["obs"], data["next_obs"]
    buffer.actions[:, 0], buffer.rewards[:, 0] = data["action"], data["reward"]
    buffer.dones[:, 0], buffer.timeouts[:, 0] = (
        data["terminated"] | data["truncated"],
        data["truncated"],
    )
    buffer.full = True
    return buffer.sample


def _torchrl(data: Transitions, path: str) -> Sampler:
    steps = len(data["obs"])
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(steps, scratch_dir=path))
    buffer.extend(TensorDict({name: torch.from_numpy(a) for name, a in data.items()}, [steps]))
    return buffer.sample
