"""`expstore.collect`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from expstore.dataset.dataset import Dataset, narrowed
from expstore.dataset.filters import IdRange
from expstore.errors import ArgumentError
from expstore.rollout.engines.processes import check_engine, run_jobs
from expstore.rollout.envs import MakeEnv, tried
from expstore.rollout.jobs.collection import Job, Report
from expstore.rollout.jobs.job import SEED_RANGE
from expstore.rollout.policy import Policy, check_policy
from expstore.rollout.record import check_recordable
from expstore.storage.folders.cluster import check_reachable
from expstore.storage.folders.locations import Location
from expstore.store import Store, as_store, writable_state
from expstore.support.arguments import naming_typos, whole_number
from expstore.support.progress import Progress, check_progress, reporting
from expstore.writer.options import WRITER_OPTIONS, WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd, Uploaded
from expstore.writer.pipeline.episode_ids import IDS_PER_CLAIM, EpisodeIds


@naming_typos(*WRITER_OPTIONS)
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
    progress: Progress = None,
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

    With `engine="ray"` each worker is a Ray task, with the same result. One that dies starts over,
    and nothing is committed before the last has ended.

    `progress` is True for a bar, or a function to call with the steps or episodes just done. The
    other options are `record`'s.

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
    check_progress(progress)
    if steps is None and total > IDS_PER_CLAIM:
        raise ArgumentError(f"one call collects at most {IDS_PER_CLAIM:,} episodes")
    options = WriterOptions.checked(**writer_options)
    make_env = tried(env, lambda made: check_recordable(made, keep_steps))

    store = as_store(store)
    state = writable_state(store)
    if workers > 1 and not state.log.folder.is_shared:
        raise ArgumentError(f"other processes cannot write to {store.uri}; use workers=1")
    if engine == "ray":
        check_reachable(state.log.folder, to_write=True)
    ids = EpisodeIds(state.log).claim()
    seed_offset = int(entropy.generate_state(1)[0]) % SEED_RANGE - ids.start
    job = partial(Job, make_env, policy, num_envs, store, options, keep_steps, infos)
    shares = zip(_split(range(total), workers), _split(ids, workers), strict=True)
    jobs = [
        job(ids[share.start : share.stop], None, seed_offset)
        if steps is None
        else job(own_ids, len(share), seed_offset)
        for share, own_ids in shares
    ]

    unreported = total

    def report(done: int) -> bool:
        nonlocal unreported
        # A job that is run again reports its first episodes again.
        if done := min(done, unreported):
            unreported -= done
            advance(done)
        return True

    with reporting(progress, "episodes" if steps is None else "steps", total) as advance:
        if engine == "ray":
            _run_on_ray(jobs, report, CommitAtEnd(state))
        elif workers == 1:
            jobs[0](report)
        else:
            run_jobs(jobs, report)
    store.refresh()
    if keep_steps:
        options.warn_of_unknown_columns(store.schema)
    return narrowed(store, IdRange(ids))


def _run_on_ray(jobs: list[Job], report: Report, commit_policy: CommitAtEnd) -> None:
    """The jobs that came to their end are committed together, whatever becomes of the others."""
    from expstore.rollout.engines.ray_tasks import run_tasks

    results: list[Uploaded] = []
    with commit_policy:
        try:
            run_tasks([replace(job, commits=False) for job in jobs], report, finish=results.append)
        finally:
            # In the jobs' order, so that a seeded ring does not depend on which was quickest.
            for uploaded in sorted(
                results, key=lambda done: [shard.episodes for shard in done.steps]
            ):
                commit_policy.adopt(uploaded)
            if results:
                commit_policy.commit()


def _split(whole: range, parts: int) -> list[range]:
    edges = [len(whole) * part // parts for part in range(parts + 1)]
    return [whole[start:stop] for start, stop in pairwise(edges)]
