"""Learn from a camera by imitation, and measure what storing the camera as video costs.

Usage: python imitation.py FOLDER. The options that --help lists make the run shorter.
"""

import argparse
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import torch
from tabletop import SPEED, Tabletop
from torch import nn

import expstore

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="a new folder for the stores")
parser.add_argument("--demonstrations", type=int, default=300, help="episodes to record")
parser.add_argument("--updates", type=int, default=1500, help="gradient steps for each policy")
parser.add_argument("--seeds", type=int, default=5, help="policies to train from each store")
parser.add_argument("--trials", type=int, default=200, help="episodes to evaluate each policy on")
args = parser.parse_args()

CHUNK = 4  # The policy predicts this many actions from one picture.
KEYPOINTS = 8
torch.set_num_threads(1)


# 1. Record an expert, and label each episode as it ends.
class Expert:
    """Steers by the true positions. Its hand shakes, and it may take the orange ball for red."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def reset(self, mask=None):
        self.target = self.random.choice(["red", "orange"], p=[0.8, 0.2])

    def __call__(self, obs):
        velocity = 0.5 * (obs[self.target] - obs["gripper"]) / SPEED
        shake = self.random.normal(0, 0.08, 2)
        return np.clip(velocity + shake, -1, 1)


lossless = expstore.open(args.folder / "lossless", "x")
expert = Expert(seed=0)
with expstore.record(Tabletop(), lossless) as env:
    for episode in range(args.demonstrations):
        obs, _ = env.reset(seed=episode)
        expert.reset()
        terminated = False
        while not terminated:
            obs, reward, terminated, _, _ = env.step(expert(obs))
        env.tag_episode(success=reward > 0)  # With a real robot, you would ask the operator.
print(lossless.episodes().group_by("success").len().sort("success").collect())

# 2. Copy the store with the camera as video, at the default quality and at a higher one.
# The copies have the labels too.
codecs = {
    "h264": expstore.Codec("h264"),
    "h264-crf12": expstore.Codec("h264", crf=12),
}
stores = {"lossless": lossless}
for name, codec in codecs.items():
    path = args.folder / name
    expstore.export_data(lossless, path, format="expstore", codecs={"obs/camera": codec})
    stores[name] = expstore.open(path)
for name, store in stores.items():
    megabytes = store.info()["bytes"] / 1e6
    print(f"The {name} store takes {megabytes:.1f} MB.")


# 3. Train a network to predict the next few actions from a picture.
class Network(nn.Module):
    """Finds keypoints in the picture with a spatial softmax, and acts on where they are."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(3, 16, kernel_size=4, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, KEYPOINTS, kernel_size=3, padding=1),
        )
        self.head = nn.Sequential(
            nn.Linear(2 * KEYPOINTS, 128),
            nn.ReLU(),
            nn.Linear(128, 2 * CHUNK),
        )
        # The heatmaps are 16x16. Coordinates on this scale let the head learn fine moves sooner.
        axis = torch.linspace(-4, 4, 16)
        self.grid = torch.cartesian_prod(axis, axis)

    def forward(self, cameras):
        pictures = (cameras.permute(0, 3, 1, 2) - 100.0) / 32
        heatmaps = self.convolutions(pictures).flatten(2).softmax(2)
        keypoints = heatmaps @ self.grid
        return self.head(keypoints.flatten(1)).view(-1, CHUNK, 2)


def train(dataset, seed):
    torch.manual_seed(seed)
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.2, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.008, total_steps=args.updates)
    batches = dataset.batches(
        32,
        capacity=10_000,
        epochs=None,
        columns=["obs/camera", "action"],
        offsets={"action": range(CHUNK)},
        seed=seed,
    )
    for batch in islice(batches, args.updates):
        cameras = torch.from_numpy(batch["obs"]["camera"])  # (32, 64, 64, 3)
        actions = torch.from_numpy(batch["action"])  # (32, CHUNK, 2)
        # A chunk that runs past its episode's end is padded, and the loss leaves that part out.
        is_real = torch.from_numpy(~batch["offset_padding"]["action"])
        errors = (network(cameras) - actions).abs()
        loss = errors[is_real].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return network


class ChunkPolicy:
    """Plays a whole chunk of actions before it looks at the camera again."""

    def __init__(self, network):
        self.network = network
        self.planned = deque()

    def reset(self, mask):
        self.planned.clear()

    @torch.no_grad()
    def __call__(self, obs):
        if not self.planned:
            cameras = torch.from_numpy(obs["camera"][None])
            self.planned.extend(self.network(cameras)[0].numpy())
        return self.planned.popleft()


def move_blindly(random, obs):
    return random.uniform(-1, 1, 2)


# 4. Evaluate every policy on the same scenes, which no demonstration had.
results = expstore.open(args.folder / "results", "x")
for seed in range(args.seeds):
    policies = {
        "random": partial(move_blindly, np.random.default_rng(seed)),
        "expert": Expert(seed),
    }
    for name, store in stores.items():
        successes = store.where(pl.col("success"))  # This leaves the failures out.
        policies[name] = ChunkPolicy(train(successes, seed))
    for method, policy in policies.items():
        expstore.evaluate(
            policy,
            Tabletop,
            results,
            name=f"{method}, seed {seed}",
            start=args.demonstrations,
            episodes=args.trials,
            tags={"method": method, "seed": seed},
        )

scores = expstore.aggregate(
    results.evals(), score="episode_return", task=None, run="seed", by="method"
)
print(scores.filter(metric="mean"))
