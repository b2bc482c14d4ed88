"""Make a dataset from an agent's checkpoints, learn from it offline, and compare the results.

Usage: python offline.py STORE [SCALE]. A scale below 1 shortens everything.
"""

import copy
import sys
from functools import partial

import polars as pl
import torch
from stable_baselines3 import PPO
from torch import nn

import expstore

store = expstore.open(sys.argv[1], "x")
scale = float(sys.argv[2]) if len(sys.argv) > 2 else 1.0

ENV = "CartPole-v1"
CHECKPOINTS = 8
EPISODES = round(40 * scale)
UPDATES = round(4000 * scale)
torch.set_num_threads(1)

# 1. Train an agent, and record it now and then with the log-probability of each action.
rollout_steps = round(2048 * scale) // 64 * 64  # PPO wants whole minibatches of 64.
agent = PPO("MlpPolicy", ENV, n_steps=rollout_steps, seed=0)


@torch.no_grad()
def behave(obs):
    actions, _, log_probs = agent.policy(torch.from_numpy(obs))
    return expstore.Act(actions.numpy(), log_prob=log_probs.numpy())


for checkpoint in range(CHECKPOINTS):
    expstore.collect(
        ENV,
        store,
        policy=behave,
        episodes=EPISODES,
        num_envs=EPISODES,
        seed=checkpoint,
        tags={"checkpoint": checkpoint},
    )
    agent.learn(2 * rollout_steps, reset_num_timesteps=False)

# 2. Look at the data, and select its best episodes.
returns = pl.col("episode_return")
by_checkpoint = store.episodes().group_by("checkpoint").agg(returns.mean())
print(by_checkpoint.sort("checkpoint").collect())
top_decile = store.where(returns >= returns.quantile(0.9))


# 3. Learn from sampled batches, with either of two losses.
def cloning_loss(network, target, batch):
    return nn.functional.cross_entropy(network(batch["obs"]), batch["action"])


def cql_loss(network, target, batch):
    """Q-learning, with a penalty on actions that the data does not have."""
    with torch.no_grad():
        next_value = target(batch["next_obs"]).amax(1) * ~batch["terminated"]
        wanted = batch["reward"] + batch["n_step_discount"] * next_value
    values = network(batch["obs"])
    taken = values.gather(1, batch["action"][:, None])[:, 0]
    q_loss = nn.functional.smooth_l1_loss(taken, wanted)
    penalty = (values.logsumexp(1) - taken).mean()
    return q_loss + penalty


def train(dataset, compute_loss, seed):
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(4, 64),
        nn.ReLU(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 2),
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    ring = dataset.ring(dtypes={"reward": "float32"}, seed=seed)
    for update in range(UPDATES):
        if update % 100 == 0:
            target = copy.deepcopy(network)
        arrays = ring.sample(256, n_step=3)
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        loss = compute_loss(network, target, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return network


@torch.no_grad()
def greedy(network, obs):
    values = network(torch.from_numpy(obs))
    return values.argmax(1).numpy()


# 4. Evaluate each method over three seeds, and compare.
methods = {
    "clone the top decile": (top_decile, cloning_loss),
    "clone everything": (store, cloning_loss),
    "CQL on everything": (store, cql_loss),
}
for method, (dataset, compute_loss) in methods.items():
    for seed in range(3):
        network = train(dataset, compute_loss, seed)
        expstore.evaluate(
            partial(greedy, network),
            ENV,
            store,
            name=f"{method}, seed {seed}",
            episodes=EPISODES,
            num_envs=EPISODES,
            tags={"method": method, "seed": seed},
        )

scores = expstore.aggregate(
    store.evals(), score="episode_return", task=None, run="seed", by="method"
)
print(scores.filter(metric="mean"))
