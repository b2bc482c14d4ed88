"""Two actors and a DQN learner that share nothing but a store. One actor is killed on the way.

Usage: python online.py STORE [UPDATES]
"""

import copy
import multiprocessing
import sys
import time

import gymnasium as gym
import numpy as np

import expstore

ENV = "CartPole-v1"
WARM_UP = 1000  # The learner starts once it has this many steps.
STEPS_PER_UPDATE = 4  # The actors take about this many steps for each update at most.


def choose_action(weights, obs, epsilon, random):
    """Run the learner's network in NumPy, so that an actor needs no PyTorch."""
    if random.random() < epsilon:
        return random.integers(2)
    hidden = np.maximum(weights["0.weight"] @ obs + weights["0.bias"], 0)
    values = weights["2.weight"] @ hidden + weights["2.bias"]
    return values.argmax()


def act(uri, seed):
    store = expstore.open(uri, "a")
    random = np.random.default_rng(seed)
    env = expstore.record(gym.make(ENV), store, tags={"actor": seed}, max_seconds=0.5)
    with store.run("dqn") as run, env:
        run.signal(f"actor {seed} is up")
        run.wait("start")
        while not run.wait("stop", timeout=0):
            updates = run.counter("updates")
            if run.counter("steps") > WARM_UP + STEPS_PER_UPDATE * updates:
                time.sleep(0.05)  # The learner is behind.
                continue
            weights = run.get_weights("latest")
            epsilon = max(0.02, 1 - updates / 2000)
            env.set_tags(updates=updates)
            obs, _ = env.reset(seed=int(random.integers(2**31)))
            is_over = False
            while not is_over:
                action = choose_action(weights, obs, epsilon, random)
                obs, _, terminated, truncated, _ = env.step(action)
                is_over = terminated or truncated
                run.increment("steps")


def start_actor(uri, run, seed):
    context = multiprocessing.get_context("spawn")
    actor = context.Process(target=act, args=(uri, seed), daemon=True)
    actor.start()
    if not run.wait(f"actor {seed} is up", timeout=120):
        sys.exit(f"actor {seed} did not start")
    return actor


def learn(uri, updates):
    # Only the learner needs these, and each actor imports this file again.
    import polars as pl
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 2))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    store = expstore.open(uri, "x")
    ring = store.ring(100_000, dtypes={"reward": "float32"})

    with store.run("dqn") as run:
        actors = [start_actor(uri, run, seed) for seed in (0, 1)]
        run.put_weights("latest", network.state_dict())
        run.signal("start")
        while len(ring) < WARM_UP:
            time.sleep(0.1)
            ring.refresh()
        for update in range(updates):
            while run.counter("steps") < STEPS_PER_UPDATE * update // 2:
                time.sleep(0.05)  # The actors are behind.
            if update % 100 == 0:
                target = copy.deepcopy(network)
                run.put_weights("latest", network.state_dict())
                ring.refresh()
            if update == updates // 3:
                actors[0].kill()
                actors[0] = start_actor(uri, run, 2)

            arrays = ring.sample(128, n_step=5)
            batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
            with torch.no_grad():
                next_value = target(batch["next_obs"]).amax(1) * ~batch["terminated"]
                wanted = batch["reward"] + batch["n_step_discount"] * next_value
            values = network(batch["obs"])
            taken = values.gather(1, batch["action"][:, None])[:, 0]
            loss = nn.functional.smooth_l1_loss(taken, wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log({"loss": loss}, step=update)
            run.increment("updates")
        run.signal("stop")
    for actor in actors:
        actor.join()

    store.refresh()
    quarter = (pl.col("updates") * 4 // (updates + 1)).alias("quarter")
    progress = (
        store.episodes()
        .group_by(quarter)
        .agg(pl.col("episode_return").mean(), pl.col("actor").unique().sort())
    )
    print(progress.sort("quarter").collect())


if __name__ == "__main__":
    updates = int(sys.argv[2]) if len(sys.argv) > 2 else 20_000
    learn(sys.argv[1], updates)
