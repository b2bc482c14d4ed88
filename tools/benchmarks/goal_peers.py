"""The same episodes in OGBench's GCDataset and in Stable-Baselines3's HerReplayBuffer."""

import importlib.util
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.numpy_peers import episode_edges, take
from benchmarks.rollouts import Transitions

OGBENCH_SOURCE = "OGBENCH_SOURCE"
# These are the goals that OGBench's GCIQL trains on. Augmentation and frame stacking are off.
OGBENCH_CONFIG = {
    "discount": 0.99,
    "value_p_curgoal": 0.2,
    "value_p_trajgoal": 0.5,
    "value_p_randomgoal": 0.3,
    "value_geom_sample": True,
    "actor_p_curgoal": 0.0,
    "actor_p_trajgoal": 1.0,
    "actor_p_randomgoal": 0.0,
    "actor_geom_sample": False,
    "gc_negative": True,
    "p_aug": None,
    "frame_stack": None,
}


def load_ogbench() -> ModuleType | None:
    """OGBench's module of datasets, or None if no copy of its source is named.

    Its wheel leaves the module out, so installing it would not help.
    """
    if not (source := os.environ.get(OGBENCH_SOURCE)):
        return None
    path = Path(source, "impls", "utils", "datasets.py")
    spec = importlib.util.spec_from_file_location("ogbench_datasets", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def regular_gc_dataset(ogbench: ModuleType, data: Transitions) -> Any:
    """In the layout that has an array of next observations."""
    _, last_rows = episode_edges(data)
    terminals = np.zeros(len(data["obs"]), np.float32)
    terminals[last_rows] = 1
    dataset = ogbench.Dataset.create(
        observations=data["obs"].copy(),
        actions=data["action"].copy(),
        next_observations=data["next_obs"].copy(),
        terminals=terminals,
    )
    return ogbench.GCDataset(dataset, OGBENCH_CONFIG)


def compact_gc_dataset(ogbench: ModuleType, data: Transitions) -> Any:
    """In the layout that OGBench trains on, where each final observation has a row of its own."""
    _, last_rows = episode_edges(data)
    after_last = last_rows + 1
    valids = np.insert(np.ones(len(data["obs"]), np.float32), after_last, 0)
    # OGBench's loader marks as terminal both that row and the step before it.
    terminals = 1 - valids * np.roll(valids, -1)
    dataset = ogbench.Dataset.create(
        observations=np.insert(data["obs"], after_last, data["next_obs"][last_rows], axis=0),
        actions=np.insert(data["action"], after_last, 0, axis=0),
        terminals=terminals,
        valids=valids,
    )
    return ogbench.GCDataset(dataset, OGBENCH_CONFIG)


class _GoalEnv(gym.Env[Any, Any]):
    """HER asks an env for spaces and rewards. This one is never stepped.

    Its observation is its own achieved goal, which spares HER the usual third array.
    """

    def __init__(self, data: Transitions) -> None:
        state = gym.spaces.Box(-np.inf, np.inf, data["obs"].shape[1:])
        self.observation_space = gym.spaces.Dict(achieved_goal=state, desired_goal=state)
        self.action_space = gym.spaces.Box(-1, 1, data["action"].shape[1:])

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        # One number is compared, so that the buffer is timed and not the reward.
        return (achieved[:, 0] == desired[:, 0]) - 1.0


def her_buffer(data: Transitions, vector_steps: np.ndarray) -> HerReplayBuffer:
    """A buffer as long as the data, given these rows, which have shape (vector steps, envs)."""
    env = DummyVecEnv([lambda: _GoalEnv(data)])
    buffer = HerReplayBuffer(
        len(data["obs"]),
        env.observation_space,
        env.action_space,
        env,
        device="cpu",
        n_envs=vector_steps.shape[1],
    )
    for rows in vector_steps:
        buffer.add(*her_arguments(take(data, rows)))
    return buffer


def her_arguments(step: Transitions) -> tuple[Any, ...]:
    """What `HerReplayBuffer.add` takes for one step from each env."""
    desired = np.zeros_like(step["obs"])
    return (
        {"achieved_goal": step["obs"], "desired_goal": desired},
        {"achieved_goal": step["next_obs"], "desired_goal": desired},
        step["action"],
        step["reward"],
        step["terminated"] | step["truncated"],
        [{"TimeLimit.truncated": truncated} for truncated in step["truncated"].tolist()],
    )
