"""`expstore.collect`, which runs a policy in workers and records its steps."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, SupportsIndex, Unpack

import numpy as np

from expstore.dataset.dataset import Dataset, narrowed
from expstore.dataset.filters import IdRange
from expstore.errors import ArgumentError
from expstore.rollout.engines.engine import Engine, check_engine
from expstore.rollout.engines.processes import run_in_processes
from expstore.rollout.envs import MakeEnv, env_maker
from expstore.rollout.jobs.collection import CollectionJob
from expstore.rollout.jobs.job import SEED_RANGE, Report
from expstore.rollout.policy import Policy, check_policy
from expstore.rollout.record import check_recordable
from expstore.rollout.recorders.seeds import takes_seeds, why_unseeded
from expstore.storage.folders.locations import Location
from expstore.storage.folders.ray_access import check_reachable
from expstore.store import Store, as_store, writable_state
from expstore.support.arguments import naming_typos, whole_number
from expstore.support.notices import warn
from expstore.support.progress import Progress, check_progress, reporting
from expstore.writer.options import WRITER_OPTIONS, WriterKeywords, WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd, Uploaded
from expstore.writer.pipeline.episode_ids import IDS_PER_CLAIM, EpisodeIds


@naming_typos(*WRITER_OPTIONS)
def collect(
    env: str | MakeEnv,
    store: Store | Location,
    *,
    policy: Policy | None = None,
    steps: SupportsIndex | None = None,
    episodes: SupportsIndex | None = None,
    num_envs: SupportsIndex | None = None,
    workers: SupportsIndex = 1,
    seed: SupportsIndex | None = None,
    engine: Engine = "local",
    keep_steps: bool = True,
    infos: bool = False,
    progress: Progress = None,
    **writer_options: Unpack[WriterKeywords],
) -> Dataset:
    """Run a policy, and record exactly so many `steps` or whole `episodes`.

    Everything is durable on return. After an error or Ctrl-C, the steps so far are flushed.

    Args:
        env: A Gymnasium id, or a function that makes a Gymnasium Env or a dm_env. A function that
            needs a `seed` is called anew for each episode, which is how to seed a dm_env.
        store: As in `record`.
        policy: Maps an observation to an action or an `Act`. None is random. A policy with state
            may have `reset(mask)`, called when episodes start, and
            `observe(reward, terminated, truncated)`, called after each step.
        steps: How many steps. The result is the same for the same numbers of workers and envs.
        episodes: Or how many episodes. The result is the same for any number of workers or envs.
        num_envs: If given, each worker runs this many envs, and the policy works on batches.
        workers: One worker runs in this process, and more in new ones.
        seed: Each episode is reset with its own seed, derived from this. A policy's own randomness
            is its own to seed.
        engine: With "ray" each worker is a Ray task, with the same result. One that dies starts
            over, and nothing is committed before the last has ended.
        keep_steps: As in `record`.
        infos: As in `record`.
        progress: True for a bar, or a function to call with the steps or episodes just done.
        **writer_options: As in `Store.writer`.

    Returns:
        The episodes that this call recorded.

    Raises:
        WorkerError: Another process failed, with an error that is not one of expstore's own.
        ArgumentError: An option has a wrong type or value.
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

    def check_env(made: Any) -> None:
        check_recordable(made, options, keep_steps)
        if seed is not None and not takes_seeds(made):
            warn(why_unseeded("`seed` does not decide its episodes, and they get no reset_seed"))

    make_env = env_maker(env, check_env)

    store = as_store(store)
    state = writable_state(store)
    if workers > 1 and not state.log.folder.is_shared:
        raise ArgumentError(f"other processes cannot write to {store.uri}; use workers=1")
    if engine == "ray":
        check_reachable(state.log.folder, to_write=True)
    ids = EpisodeIds(state.log).claim()
    seed_offset = int(entropy.generate_state(1)[0]) % SEED_RANGE - ids.start
    shares = zip(_split(range(total), workers), _split(ids, workers), strict=True)
    jobs = [
        CollectionJob(
            make_env,
            policy,
            num_envs,
            episodes=ids[share.start : share.stop] if steps is None else workers_ids,
            steps=None if steps is None else len(share),
            store=store,
            options=options,
            keep_steps=keep_steps,
            infos=infos,
            seed_offset=seed_offset,
            commits=engine == "local",
        )
        for share, workers_ids in shares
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
            _collect_on_ray(jobs, report, CommitAtEnd(state))
        elif workers == 1:
            jobs[0](report)
        else:
            run_in_processes(jobs, report)
    store.refresh()
    if keep_steps:
        options.warn_of_unknown_columns(store.schema)
    return narrowed(store, IdRange(ids))


def _collect_on_ray(jobs: list[CollectionJob], report: Report, commit_policy: CommitAtEnd) -> None:
    """Commit the jobs that came to their end together, whatever becomes of the others."""
    from expstore.rollout.engines.ray_tasks import run_on_ray

    results: list[Uploaded] = []
    with commit_policy:
        try:
            run_on_ray(jobs, report, on_result=results.append)
        finally:
            # The jobs' order is restored, so that a seeded ring does not depend on their speed.
            results.sort(key=lambda uploaded: [shard.episodes for shard in uploaded.steps])
            for uploaded in results:
                commit_policy.adopt(uploaded)
            if results:
                commit_policy.commit()


def _split(whole: range, parts: int) -> list[range]:
    edges = [len(whole) * part // parts for part in range(parts + 1)]
    return [whole[start:stop] for start, stop in pairwise(edges)]
