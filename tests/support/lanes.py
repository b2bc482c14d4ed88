"""Rollouts of several lanes, and the episodes that a plain loop over each lane finds in them."""

import numpy as np

from tests.support.batches import assert_same


def simulated(seed, lengths, lanes):
    """Rollouts of these lengths, one after another, with endings of both sorts and some jumps."""
    rng = np.random.default_rng(seed)
    shape = sum(lengths), lanes
    seen = rng.random((shape[0] + 1, lanes, 3), np.float32)
    terminated = rng.random(shape) < 0.15
    truncated = rng.random(shape) < 0.1
    leads_elsewhere = terminated | truncated | (rng.random(shape) < 0.1)
    whole = {
        "obs": seen[:-1],
        "action": rng.integers(5, size=shape, dtype=np.int32),
        "reward": rng.integers(8, size=shape).astype(np.float32),
        "next_obs": seen[1:] + leads_elsewhere[..., None],
        "terminated": terminated,
        "truncated": truncated,
    }
    stops = np.cumsum(lengths)
    return [
        {name: values[stop - length : stop] for name, values in whole.items()}
        for length, stop in zip(lengths, stops, strict=True)
    ]


def episodes_in(rollouts):
    """Each episode as (the rollout that it starts in, its lane, its steps), earliest first."""
    episodes = []
    for lane in range(rollouts[0]["reward"].shape[1]):
        steps = None
        for number, rollout in enumerate(rollouts):
            for row in range(len(rollout["reward"])):
                if steps is None:
                    steps = []
                    episodes.append((number, row, lane, steps))
                step = {name: values[row, lane] for name, values in rollout.items()}
                steps.append(step | {"t": np.int64(len(steps))})
                if step["terminated"] or step["truncated"]:
                    steps = None
    episodes.sort(key=lambda episode: episode[:3])
    return [(number, lane, steps) for number, _, lane, steps in episodes]


def assert_has_episodes(batch, rollouts):
    """What was read from a store or a ring must be the rollouts' episodes, and nothing else."""
    steps = [
        step | {"episode": np.int64(number)}
        for number, (_, _, own) in enumerate(episodes_in(rollouts))
        for step in own
    ]
    numbered = batch | {"episode": np.unique(batch["episode"], return_inverse=True)[1]}
    order = np.lexsort([batch["t"], batch["episode"]])
    for name in steps[0]:
        assert_same(numbered[name][order], np.array([step[name] for step in steps]), name)
