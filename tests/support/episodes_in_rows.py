"""Three small episodes, and the rows that different writers make of them."""

import numpy as np
import polars as pl

LENGTHS = (4, 2, 5)


def episode(number, length):
    """Its T + 1 observations, and its T actions and rewards. No two values are alike."""
    t = np.arange(length + 1) + 100 * number
    return np.float32(t)[:, None] + [1, 1000], np.float32(t[:-1, None] + 0.5), t[:-1] + 0.25


EPISODES = [episode(number, length) for number, length in enumerate(LENGTHS)]


def expected(episodes=EPISODES):
    return [
        [(obs[t, 0], actions[t, 0], rewards[t], obs[t + 1, 0]) for t in range(len(actions))]
        for obs, actions, rewards in episodes
    ]


def transitions(store, obs="obs"):
    """Each episode's (obs, action, reward, next_obs)."""
    steps = store.steps(next_obs=True).sort("episode", "t").collect()
    rows = steps.select(pl.col(obs).arr.first(), pl.col("action").arr.first(), "reward", "episode")
    rows = rows.with_columns(steps[f"next_{obs}"].arr.first())
    return [part.drop("episode").rows() for part in rows.partition_by("episode")]


def without_finals(episodes):
    return [[*steps[:-1], steps[-1][:3]] for steps in episodes]


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def flat(**extra):
    """The episodes in flat arrays, without their final observations."""
    parts = [{"obs": o[:-1], "actions": a, "rewards": r} for o, a, r in EPISODES]
    return joined(parts) | extra


def is_last(length):
    return np.arange(length) == length - 1


LAST_ROWS = np.concatenate([is_last(length) for length in LENGTHS])


def led(obs, actions, rewards, **extra):
    """As DrQ and Dreamer save an episode."""
    first = {"action": np.insert(actions, 0, 0, axis=0), "reward": np.insert(rewards, 0, 0)}
    return {"observation": obs, **first, "discount": np.ones(len(obs)), **extra}


def rlds(obs, actions, rewards):
    last = is_last(len(obs))
    padded = {"action": np.vstack([actions, [[0]]]), "reward": np.append(rewards, 0)}
    return {"observation": obs, **padded, "is_first": last[::-1], "is_last": last}
