"""Learn to reach any goal in a maze, offline, from the steps of a policy that only wanders.

The method is goal-conditioned implicit V-learning (GCIVL), after OGBench.

Usage: python maze.py STORE. The options that --help lists make the run shorter.
"""

import argparse
import copy
from functools import partial

import gymnasium as gym
import gymnasium_robotics
import numpy as np
import torch
from torch import nn

import expstore

parser = argparse.ArgumentParser()
parser.add_argument("store", help="where to create the store")
parser.add_argument("--steps", type=int, default=100_000, help="steps to collect")
parser.add_argument("--updates", type=int, default=4000, help="gradient steps for each policy")
parser.add_argument("--seeds", type=int, default=5, help="policies to train")
parser.add_argument("--trials", type=int, default=200, help="episodes to evaluate each policy on")
args = parser.parse_args()

DISCOUNT = 0.95
EXPECTILE = 0.9
GOAL_RADIUS = 0.45  # The env counts a goal as reached within this distance.
STRIDE = 3  # A batch's next_obs is this many steps on, since one step hardly changes the value.
gym.register_envs(gymnasium_robotics)
torch.set_num_threads(1)


# 1. Collect steps with a policy that takes no notice of the goal.
def make_maze():
    """An episode ends at its goal with a reward of 1, or else after six seconds."""
    env = gym.make("PointMaze_Medium-v3", continuing_task=False, max_episode_steps=60)
    env.unwrapped.point_env.frame_skip = 10  # An action lasts 0.1 seconds, and not 0.01.
    return env


def wander(random, obs):
    return random.uniform(-1, 1, 2)


store = expstore.open(args.store, "x")
behaviour = partial(wander, np.random.default_rng(0))
expstore.collect(make_maze, store, policy=behaviour, steps=args.steps, seed=0)

# 2. Say how to choose two goals for each sampled step. A goal is a position that the data has.
POSITION = "obs/achieved_goal"
goals = {
    "value_goal": expstore.Goal(
        current=0.2, future=0.5, random=0.3, discount=DISCOUNT, column=POSITION
    ),
    "actor_goal": expstore.Goal(future=0.5, random=0.5, column=POSITION),
}


# 3. Learn how near each goal is, and imitate the actions that brought a goal nearer.
class Network(nn.Module):
    """Takes states, which are positions and velocities, and a goal for each."""

    def __init__(self, outputs):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(30, 64),
            nn.LayerNorm(64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.LayerNorm(64),
            nn.ReLU(),
            nn.Linear(64, outputs),
        )

    def forward(self, state, goal):
        # A small network learns where the walls are much sooner from waves of the positions.
        positions = np.hstack([state[:, :2], goal])
        angles = np.hstack([positions, 2 * positions, 3 * positions], dtype=np.float32)
        inputs = np.hstack([state / 3, goal / 3, np.sin(angles), np.cos(angles)], dtype=np.float32)
        return self.layers(torch.from_numpy(inputs)).squeeze(1)


def value_loss(value, target, batch):
    """Each stride costs 1 until the goal is reached. The stored reward is for another goal."""
    goal = batch["value_goal"]
    distance = np.linalg.norm(batch["obs"]["achieved_goal"] - goal, axis=1)
    is_at_goal = torch.from_numpy(distance < GOAL_RADIUS)
    with torch.no_grad():
        next_value = target(batch["next_obs"]["observation"], goal)
        wanted = torch.where(is_at_goal, 0, DISCOUNT * next_value - 1)
    errors = wanted - value(batch["obs"]["observation"], goal)
    # Strides that turned out well weigh more, so this learns the value of a better policy.
    weights = torch.where(errors > 0, EXPECTILE, 1 - EXPECTILE)
    return (weights * errors**2).mean()


def actor_loss(actor, value, batch):
    state = batch["obs"]["observation"]
    goal = batch["actor_goal"]
    with torch.no_grad():
        advantages = value(batch["next_obs"]["observation"], goal) - value(state, goal)
        weights = (3 * advantages).exp().clamp(max=100)
    errors = actor(state, goal) - torch.from_numpy(batch["action"])
    return (weights[:, None] * errors**2).mean()


def train(seed):
    torch.manual_seed(seed)
    value = Network(outputs=1)
    actor = Network(outputs=2)
    optimizer = torch.optim.Adam([*value.parameters(), *actor.parameters()], 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.updates)
    ring = store.ring(seed=seed)
    for update in range(args.updates):
        if update % 20 == 0:
            target = copy.deepcopy(value)
        batch = ring.sample(256, n_step=STRIDE, goals=goals)
        loss = value_loss(value, target, batch) + actor_loss(actor, value, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return actor


@torch.no_grad()
def seek_goal(actor, obs):
    actions = actor(obs["observation"][None], obs["desired_goal"][None])
    return actions[0].numpy()


# 4. Evaluate both policies on the same starts and goals.
for seed in range(args.seeds):
    policies = {
        "the data's policy": partial(wander, np.random.default_rng(seed)),
        "GCIVL": partial(seek_goal, train(seed)),
    }
    for method, policy in policies.items():
        expstore.evaluate(
            policy,
            make_maze,
            store,
            name=f"{method}, seed {seed}",
            episodes=args.trials,
            tags={"method": method, "seed": seed},
        )

scores = expstore.aggregate(
    store.evals(), score="episode_return", task=None, run="seed", by="method"
)
print(scores.filter(metric="mean"))
