"""`expstore.collect`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from expstore.arguments import whole_number
from expstore.dataset.dataset import Dataset, IdRange
from expstore.errors import ArgumentError
from expstore.rollout.envs import MakeEnv, tried
from expstore.rollout.job import Job
from expstore.rollout.play import SEED_RANGE
from expstore.rollout.policy import Policy, check_policy
from expstore.rollout.processes import check_engine, run_jobs
from expstore.rollout.record import check_recordable
from expstore.storage.locations import Location
from expstore.store import Store, as_store
from expstore.writer.definitions import IDS_PER_CLAIM, Definitions
from expstore.writer.options import WriterOptions


def collect(
    env: str | MakeEnv,
    store: Store | Location,
    *,
    policy: Policy | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    num_envs: int | None = None,
    workers: int = 1,
    seed: int | None = None,
    engine: str = "local",
    keep_steps: bool = True,
    infos: bool = False,
    progress: Callable[[int], None] | None = None,
    **writer_options: Any,
) -> Dataset:
    """Record exactly so many `steps` or whole `episodes`, and return them as a dataset.

    `env` is a Gymnasium id, or a function that makes an env. `policy` maps an observation to an
    action or an `Act`, and None is random. With `num_envs` each worker runs that many envs, and
    the policy gets and returns batches. A policy with state may have `reset(mask)`, called when
    episodes start, and `observe(reward, terminated, truncated)`, called after each step.

    Each episode is reset with its own seed, derived from `seed`. With `episodes`, the result is
    the same for any number of workers or envs; with `steps`, for the same numbers. A policy's own
    randomness is its own to seed. One worker runs in this process, and more in new ones.

    `progress` is called with the steps or episodes just done. The other options are `record`'s.
    Everything is durable on return. After an error or Ctrl-C, the steps so far are flushed.
    Another process's failure is a `WorkerError`, unless it is one of expstore's own.
    """
    if (steps is None) == (episodes is None):
        raise ArgumentError("give either steps or episodes, to say how much to collect")
    total = whole_number("episodes", episodes) if steps is None else whole_number("steps", steps)
    workers = min(whole_number("workers", workers), total)
    num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
    entropy = np.random.SeedSequence(None if seed is None else whole_number("seed", seed, least=0))
    check_engine(engine)
    check_policy(policy)
    if steps is None and total > IDS_PER_CLAIM:
        raise ArgumentError(f"one call collects at most {IDS_PER_CLAIM:,} episodes")
    options = WriterOptions.checked(**writer_options)
    make_env = tried(env, lambda made: check_recordable(made, keep_steps))

    store = as_store(store)
    state = store._writable_state()
    if workers > 1 and not state.log.folder.is_shared:
        raise ArgumentError(f"other processes cannot write to {store.uri}; use workers=1")
    ids = Definitions(state).claim()
    seed_offset = int(entropy.generate_state(1)[0]) % SEED_RANGE - ids.start
    job = partial(Job, make_env, policy, num_envs, store, options, keep_steps, infos)
    shares = zip(_split(range(total), workers), _split(ids, workers), strict=True)
    jobs = [
        job(ids[share.start : share.stop], None, seed_offset)
        if steps is None
        else job(own_ids, len(share), seed_offset)
        for share, own_ids in shares
    ]

    def report(done: int) -> bool:
        if progress and done:
            progress(done)
        return True

    if workers == 1:
        jobs[0](report)
    else:
        run_jobs(jobs, report)
    store.refresh()
    return store._narrowed(IdRange(ids))


def _split(whole: range, parts: int) -> list[range]:
    edges = [len(whole) * part // parts for part in range(parts + 1)]
    return [whole[start:stop] for start, stop in pairwise(edges)]
