"""`expstore.evaluate`, which scores a policy on numbered episodes."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from expstore.errors import ArgumentError
from expstore.rollout.engines.engine import Engine, check_engine
from expstore.rollout.engines.processes import run_in_processes
from expstore.rollout.envs import MakeEnv, env_maker
from expstore.rollout.jobs.evaluation import EvaluationJob, ResetOptions
from expstore.rollout.policy import Policy, check_num_envs, check_policy
from expstore.rollout.recorders.seeds import takes_seeds, why_unseeded
from expstore.schema.episode_rows import Row
from expstore.storage.folders.locations import Location
from expstore.store import Store, as_store, writable_state
from expstore.support.arguments import naming_typos, whole_number
from expstore.support.notices import warn
from expstore.support.progress import Advance, Progress, check_progress, reporting
from expstore.writer.evals.attempts import Attempt, checked_eval_tags

if TYPE_CHECKING:
    import polars as pl

_MOST_EPISODES = 10**8
_LONGEST_PAUSE = 30.0


@naming_typos()
def evaluate(
    policy: Policy | None,
    env: str | MakeEnv,
    store: Store | Location,
    *,
    name: str,
    episodes: SupportsIndex,
    start: SupportsIndex = 0,
    horizon: SupportsIndex | None = None,
    reset_options: ResetOptions | None = None,
    num_envs: SupportsIndex | None = None,
    workers: SupportsIndex = 1,
    overwrite: bool = False,
    resume: bool = False,
    engine: Engine = "local",
    tags: Mapping[str, Any] | None = None,
    progress: Progress = None,
) -> pl.DataFrame:
    """Run a policy on numbered episodes, and store a row for each in `store.evals()`.

    Each episode resets with `seed=index`, so the results are the same for any number of workers or
    envs. Rows are committed as they come. Neither steps nor an `Act`'s columns are kept.

    Args:
        policy: As in `collect`.
        env: As in `collect`.
        store: A writable store, or the location of one, which is created if need be.
        name: The evaluation's name.
        episodes: How many episodes to run.
        start: The index of the first episode.
        horizon: If given, an episode is truncated after this many steps.
        reset_options: A function from an episode's index to the `options` to reset the env with.
        num_envs: As in `collect`.
        workers: As in `collect`.
        overwrite: Replace the rows that `name` has, once the new ones are complete.
        resume: Run only the indices that `name` lacks. With `overwrite`, resume an overwrite.
        engine: "local", or "ray" to run each worker as a Ray task.
        tags: Further columns, with the same value in each row.
        progress: True for a bar, or a function to call with the episodes just done.

    Returns:
        These episodes' rows of `store.evals()`.

    Raises:
        EvalExistsError: Without `overwrite` or `resume`, `name` has rows. No episode is run.
        WorkerError: The policy or the env failed. The message names the episode's index.
        ArgumentError: An option has a wrong type or value.
    """
    start = whole_number("start", start, least=0)
    episodes = whole_number("episodes", episodes)
    horizon = None if horizon is None else whole_number("horizon", horizon)
    num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
    workers = whole_number("workers", workers)
    tags = checked_eval_tags(tags)
    if episodes > _MOST_EPISODES or start + episodes >= 2**63:
        raise ArgumentError(
            f"one call runs at most {_MOST_EPISODES:,} episodes, with int64 indices"
        )
    if not (reset_options is None or callable(reset_options)):
        raise ArgumentError(
            f"reset_options must be a function from an index to a dict, got {reset_options!r}"
        )
    check_progress(progress)
    check_engine(engine)
    check_policy(policy)
    settings: dict[str, Any] = {"horizon": horizon, "tags": repr(dict(sorted(tags.items())))}

    def note_env(made: Any) -> None:
        settings["env"] = made.spec.id if made.spec else None
        check_num_envs(made, num_envs)
        if not takes_seeds(made):
            warn(why_unseeded("an index does not decide its episode, which gets no reset_seed"))

    make_env = env_maker(env, note_env)

    state = writable_state(as_store(store))
    attempt = Attempt(state, name, settings, overwrite=overwrite, resume=resume)
    wanted = np.arange(start, start + episodes)
    missing = np.setdiff1d(wanted, attempt.rows()["index"].to_numpy()).tolist()

    shares = [missing[first::workers] for first in range(min(workers, len(missing)))]
    jobs = [EvaluationJob(make_env, policy, num_envs, s, horizon, reset_options) for s in shares]
    with reporting(progress, "episodes", episodes) as advance:
        if len(missing) < episodes:
            advance(episodes - len(missing))
        _run(jobs, engine, workers, _Results(attempt, tags, advance))
    attempt.finish()

    import polars as pl

    return pl.DataFrame(attempt.rows()).filter(pl.col("index").is_between(start, wanted[-1]))


def _run(jobs: list[EvaluationJob], engine: Engine, workers: int, results: _Results) -> None:
    """Run the jobs. Whatever stops them, the results that have arrived are committed."""
    try:
        if engine == "ray":
            from expstore.rollout.engines.ray_tasks import run_on_ray

            # Reports wait in an actor and are lost with its node, so some may need another round.
            while jobs := [rest for rest in map(results.remainder, jobs) if rest.episodes]:
                run_on_ray(jobs, results.report, remainder=results.remainder)
        elif workers > 1:
            run_in_processes(jobs, results.report)
        elif jobs:
            jobs[0](results.report)
    finally:
        results.commit()


class _Results:
    """Commits rows so often that a kill loses about 1% of the work, and spends at most 5% on it."""

    def __init__(self, attempt: Attempt, tags: Mapping[str, Any], advance: Advance) -> None:
        self._attempt = attempt
        self._tags = tags
        self._advance = advance
        self._rows: list[Row] = []
        self._seen: set[int] = set()
        self._started = self._due = time.monotonic()

    def report(self, rows: list[Row]) -> bool:
        rows = [row for row in rows if row["index"] not in self._seen]
        self._seen.update(row["index"] for row in rows)
        self._rows += [{**row, **self._tags} for row in rows]
        if self._rows and time.monotonic() >= self._due:
            self.commit()
        if rows:
            self._advance(len(rows))
        return True

    def remainder(self, job: EvaluationJob) -> EvaluationJob:
        return replace(job, episodes=[index for index in job.episodes if index not in self._seen])

    def commit(self) -> None:
        began = time.monotonic()
        # The rows are taken first, so that a failure of storage is not repeated on the way out.
        rows, self._rows = self._rows, []
        if rows:
            self._attempt.add(rows)
        now = time.monotonic()
        cheap_pause = 20 * (now - began)
        safe_pause = (now - self._started) / 100
        self._due = now + min(max(cheap_pause, safe_pause), _LONGEST_PAUSE)
