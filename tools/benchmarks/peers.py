"""The same transitions in each library's buffer, set up for its fastest sampling."""

import logging
from typing import Any

import cpprb
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

import expstore
from benchmarks.rollouts import Transitions, check_same

# Batches this small are slower on several threads.
torch.set_num_threads(1)
logging.getLogger("torchrl").setLevel(logging.WARNING)


def expstore_ring(data: Transitions, path: str) -> expstore.RingBuffer:
    store = expstore.open(path, "x")
    with store.writer() as writer:
        writer.write(data)
    ring = store.ring(seed=0)
    batch = ring.sample(2000)
    check_same(batch, {name: values[batch["ring_index"]] for name, values in data.items()})
    return ring


def cpprb_buffer(data: Transitions, kind: type = cpprb.ReplayBuffer) -> Any:
    # Without `next_of` or `stack_compress`, which save memory at some cost in speed.
    fields = {name: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for name, a in data.items()}
    buffer = kind(len(data["obs"]), fields)
    buffer.add(**data)
    return buffer


def empty_sb3_buffer(
    data: Transitions, size: int, kind: type = ReplayBuffer, **options: Any
) -> Any:
    spaces = [
        gym.spaces.Box(0, 1, data[name].shape[1:] or (1,), data[name].dtype.type)
        for name in ("obs", "action")
    ]
    return kind(size, *spaces, device="cpu", **options)


def sb3_buffer(data: Transitions, kind: type = ReplayBuffer, **options: Any) -> Any:
    steps = len(data["obs"])
    buffer = empty_sb3_buffer(data, steps, kind, **options)
    buffer.observations[:, 0], buffer.next_observations[:, 0] = data["obs"], data["next_obs"]
    buffer.actions[:, 0], buffer.rewards[:, 0] = data["action"].reshape(steps, -1), data["reward"]
    buffer.dones[:, 0] = data["terminated"] | data["truncated"]
    buffer.timeouts[:, 0] = data["truncated"]
    buffer.full = True
    return buffer


def torchrl_buffer(data: Transitions, storage: Any, **options: Any) -> Any:
    buffer = TensorDictReplayBuffer(storage=storage, **options)
    columns = {name: torch.from_numpy(np.ascontiguousarray(a)) for name, a in data.items()}
    buffer.extend(TensorDict(columns, [len(data["obs"])]))
    return buffer
