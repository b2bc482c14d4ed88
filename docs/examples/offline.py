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
ENV, CHECKPOINTS, EPISODES, UPDATES = "CartPole-v1", 8, round(40 * scale), round(4000 * scale)
torch.set_num_threads(1)

# 1. Train an agent, and record it now and then with the log-probability of each action.
agent = PPO("MlpPolicy", ENV, n_steps=round(2048 * scale) // 64 * 64, seed=0)


@torch.no_grad()
def behave(obs):
    actions, _, log_probs = agent.policy(torch.from_numpy(obs))
    return expstore.Act(actions.numpy(), log_prob=log_probs.numpy())


for checkpoint in range(CHECKPOINTS):
    tags = {"checkpoint": checkpoint}
    expstore.collect(
        ENV, store, policy=behave, episodes=EPISODES, num_envs=EPISODES, seed=checkpoint, tags=tags
    )
    agent.learn(2 * agent.n_steps, reset_num_timesteps=False)

# 2. Look at it, and select.
returns = pl.col("episode_return")
print(store.episodes().group_by("checkpoint").agg(returns.mean()).sort("checkpoint").collect())
top_decile = store.where(returns >= returns.quantile(0.9))


# 3. Two ways to learn from a ring.
def cloning_loss(network, target, batch):
    return nn.functional.cross_entropy(network(batch["obs"]), batch["action"])


def cql_loss(network, target, batch):
    """Q-learning, with a penalty on actions that the data does not have."""
    with torch.no_grad():
        following = target(batch["next_obs"]).amax(1) * ~batch["terminated"]
        wanted = batch["reward"] + batch["n_step_discount"] * following
    values = network(batch["obs"])
    taken = values.gather(1, batch["action"][:, None])[:, 0]
    return nn.functional.smooth_l1_loss(taken, wanted) + (values.logsumexp(1) - taken).mean()


def train(dataset, loss, seed):
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    ring = dataset.ring(dtypes={"reward": "float32"}, seed=seed)
    for update in range(UPDATES):
        if update % 100 == 0:
            target = copy.deepcopy(network)
        batch = {name: torch.from_numpy(a) for name, a in ring.sample(256, n_step=3).items()}
        optimizer.zero_grad()
        loss(network, target, batch).backward()
        optimizer.step()
    return network


@torch.no_grad()
def greedy(network, obs):
    return network(torch.from_numpy(obs)).argmax(1).numpy()


# 4. Evaluate each method over three seeds, and compare.
methods = {
    "clone the top decile": (top_decile, cloning_loss),
    "clone everything": (store, cloning_loss),
    "CQL on everything": (store, cql_loss),
}
for method, (dataset, loss) in methods.items():
    for seed in range(3):
        policy, tags = partial(greedy, train(dataset, loss, seed)), {"method": method, "seed": seed}
        name = f"{method}, seed {seed}"
        expstore.evaluate(
            policy, ENV, store, name=name, episodes=EPISODES, num_envs=EPISODES, tags=tags
        )

scores = expstore.aggregate(
    store.evals(), score="episode_return", task=None, run="seed", by="method"
)
print(scores.filter(metric="mean"))
