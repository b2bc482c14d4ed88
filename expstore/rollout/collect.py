"""`expstore.collect`, which runs a policy in workers and records its steps."""

from __future__ import annotations

import secrets
from itertools import pairwise
from typing import Any, SupportsIndex, Unpack

import numpy as np

from expstore.dataset.dataset import Dataset, narrowed, view_of
from expstore.dataset.filters import IdRange, Keep
from expstore.errors import ArgumentError
from expstore.rollout.engines.engine import Engine, check_engine
from expstore.rollout.engines.processes import run_in_processes
from expstore.rollout.envs import MakeEnv, env_maker
from expstore.rollout.jobs.collection import CollectionJob
from expstore.rollout.jobs.job import SEED_RANGE, Report
from expstore.rollout.policy import Policy, check_num_envs, check_policy
from expstore.rollout.record import check_recordable
from expstore.rollout.recorders.seeds import takes_seeds, why_unseeded
from expstore.rollout.resuming import Present, Wanted
from expstore.storage.folders.locations import Location
from expstore.storage.folders.ray_access import check_reachable
from expstore.storage.log.state import State
from expstore.store import Store, as_store, newest_writable_state, writable_state
from expstore.support.arguments import naming_typos, truth, whole_number
from expstore.support.notices import Advice, warn
from expstore.support.progress import Advance, Progress, check_progress, reporting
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
    resume: bool = False,
    progress: Progress = None,
    **writer_options: Unpack[WriterKeywords],
) -> Dataset:
    """Run a policy, and record exactly so many `steps` or whole `episodes`.

    Everything is durable on return. After an error or Ctrl-C, the steps so far are flushed, and a
    note on the exception says how to resume, if that can be done.

    Args:
        env: A Gymnasium id, or a function that makes a Gymnasium Env, a dm_env or a parallel env
            of PettingZoo. A function that needs a `seed` is called anew for each episode, which is
            how to seed a dm_env.
        store: A writable store, or the location of one, which is created if need be.
        policy: A function from an observation to an action or an `Act`. With None, actions are
            random. A policy with state may have the methods `reset(mask)`, called when episodes
            start, and `observe(reward, terminated, truncated)`, called after each step. For a
            parallel env, all but the mask are dicts by agent, and there can be no `num_envs`.
        steps: How many steps to record. One `seed` gives the same steps as long as the numbers of
            workers and envs stay the same.
        episodes: How many episodes to record, in place of `steps`. One `seed` gives the same
            episodes for any number of workers or envs.
        num_envs: If given, each worker runs this many envs, and the policy works on batches.
        workers: How many workers share the job. One runs in this process, and more in new ones.
        seed: Each episode is reset with its own seed, derived from this. A policy's own randomness
            is its own to seed.
        engine: "local", or "ray" to run each worker as a Ray task, with the same result. A task
            that dies starts over, and nothing is committed before the last has ended.
        keep_steps: If false, only the episodes table is written.
        infos: Whether to store each step's info, as `info/<key>` columns.
        resume: Run only the episodes that the store lacks. It needs `episodes` and `seed`. One is
            present if a finished episode has its env id, its reset seed and the given `tags`, and
            has steps if they are kept. Unfinished ones are run again, and stay in the store.
        progress: True for a bar, or a function to call with the steps or episodes just done. With
            `resume`, the first call counts the episodes that are present.
        **writer_options: As in `Store.writer`.

    Returns:
        The episodes that this call recorded. With `resume`, also those that were present.

    Raises:
        WorkerError: Another process failed, with an error that is not one of expstore's own.
        ArgumentError: An option has a wrong type or value, or `resume` lacks what it needs.
    """
    if (steps is None) == (episodes is None):
        raise ArgumentError("give either steps or episodes, to say how much to collect")
    total = whole_number("episodes", episodes) if steps is None else whole_number("steps", steps)
    workers = min(whole_number("workers", workers), total)
    num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
    # A seed that is drawn here is short, since it must be typed to resume the job.
    job_seed = secrets.randbits(32) if seed is None else whole_number("seed", seed, least=0)
    first_seed = int(np.random.SeedSequence(job_seed).generate_state(1)[0]) % SEED_RANGE
    if truth("resume", resume) and (episodes is None or seed is None):
        raise ArgumentError(
            "resume needs episodes and seed, which together say which episodes the job has; "
            "give those of the first run"
        )
    keep_steps = truth("keep_steps", keep_steps)
    check_engine(engine)
    check_policy(policy)
    check_progress(progress)
    if steps is None and total > IDS_PER_CLAIM:
        raise ArgumentError(f"one call collects at most {IDS_PER_CLAIM:,} episodes")
    options = WriterOptions.checked(**writer_options)
    env_id = None
    can_resume = False

    def check_env(made: Any) -> None:
        nonlocal env_id, can_resume
        env_id = made.spec.id if made.spec else None
        can_resume = steps is None and takes_seeds(made)
        check_recordable(made, options, keep_steps)
        check_num_envs(made, num_envs)
        if resume and not can_resume:
            raise ArgumentError(why_unseeded("resume cannot tell which episodes are present"))
        if seed is not None and not takes_seeds(made):
            warn(why_unseeded("`seed` does not decide its episodes, and they get no reset_seed"))

    make_env = env_maker(env, check_env)

    store = as_store(store)
    state = newest_writable_state(store) if resume else writable_state(store)
    if workers > 1 and not state.log.folder.is_shared:
        raise ArgumentError(f"other processes cannot write to {store.uri}; use workers=1")
    if engine == "ray":
        check_reachable(state.log.folder, to_write=True)
    wanted = Wanted(env_id, options.tags, first_seed, total, needs_steps=keep_steps)
    present = Present()
    if resume:
        present = wanted.among(state.episodes)
        wanted.warn_of_relabelled(state, present)
    shares = present.shares_of_rest(total, workers)
    # A job that is complete commits nothing, not even a claim.
    ids = EpisodeIds(state.log).claim() if shares else range(0)
    jobs = [
        CollectionJob(
            make_env,
            policy,
            num_envs,
            episodes=ids[share.start : share.stop] if steps is None else workers_ids,
            skipped=present.within(share) + ids.start,
            steps=None if steps is None else len(share),
            store=store,
            options=options,
            keep_steps=keep_steps,
            infos=infos,
            seed_offset=first_seed - ids.start,
            commits=engine == "local",
        )
        for share, workers_ids in zip(shares, _split(ids, workers), strict=False)
    ]
    with reporting(progress, "episodes" if steps is None else "steps", total) as advance:
        if resume:
            advance(len(present.ids))
        try:
            _run(jobs, engine, state, advance, total - len(present.ids))
        except BaseException as cause:
            if can_resume:
                # After an error, the same call would most likely fail in the same way.
                when = "once that is fixed" if isinstance(cause, Exception) else "to finish"
                advice = Advice(
                    f"{when}, run it again with --seed {job_seed} --resume, "
                    f"or in Python with seed={job_seed}, resume=True"
                )
                cause.add_note(advice)
            raise
    store.refresh()
    if keep_steps:
        options.warn_of_unknown_columns(store.schema)
    if not resume:
        return narrowed(store, IdRange(ids))
    return _with_earlier(store, wanted, present)


def _run(
    jobs: list[CollectionJob], engine: Engine, state: State, advance: Advance, unreported: int
) -> None:
    if not jobs:
        return

    def report(done: int) -> bool:
        nonlocal unreported
        # A job that is run again reports its first episodes again.
        if done := min(done, unreported):
            unreported -= done
            advance(done)
        return True

    if engine == "ray":
        _collect_on_ray(jobs, report, CommitAtEnd(state))
    elif len(jobs) == 1:
        jobs[0](report)
    else:
        run_in_processes(jobs, report)


def _with_earlier(store: Store, wanted: Wanted, earlier: Present) -> Dataset:
    """Each episode of a resumed collection once, whichever run recorded it."""
    present = wanted.among(view_of(store).episodes)
    if present.repeats > earlier.repeats:
        warn(
            f"the store now has {present.repeats - earlier.repeats:,} of these episodes twice, and "
            "the result has each once; resume only when the earlier run's processes have ended"
        )
    return narrowed(store, Keep(present.ids))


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
