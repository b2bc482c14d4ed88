"""`expstore.evaluate`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from expstore.errors import ArgumentError
from expstore.rollout.engines.processes import check_engine, run_jobs
from expstore.rollout.envs import MakeEnv, tried
from expstore.rollout.jobs.evaluation import ResetOptions, Trial
from expstore.rollout.policy import Policy, check_policy
from expstore.schema.episode_rows import Row
from expstore.storage.folders.locations import Location
from expstore.store import Store, as_store, writable_state
from expstore.support.arguments import naming_typos, whole_number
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
    episodes: int,
    start: int = 0,
    horizon: int | None = None,
    reset_options: ResetOptions | None = None,
    num_envs: int | None = None,
    workers: int = 1,
    overwrite: bool = False,
    resume: bool = False,
    engine: str = "local",
    tags: Mapping[str, Any] | None = None,
    progress: Progress = None,
) -> pl.DataFrame:
    """Run `episodes` episodes from index `start` on, and return their rows of `store.evals()`.

    Each resets with `seed=index` and `options=reset_options(index)`, and runs to its end or is
    truncated after `horizon` steps. So the results are the same for any number of workers or envs.
    `policy`, `env`, `num_envs`, `workers` and `engine` are as in `collect`. No steps are kept, nor
    an `Act`'s columns. `progress` is True for a bar, or a function to call with the episodes just
    done.

    Rows are committed as they come. If `name` has any, this raises `EvalExistsError` before it
    runs an episode, unless asked to `overwrite` them once it is complete, or to `resume` by running
    only the missing indices. Both together resume an overwrite. A failure of the policy or the env
    is a `WorkerError` that names the episode's index.
    """
    start, episodes = whole_number("start", start, least=0), whole_number("episodes", episodes)
    horizon = None if horizon is None else whole_number("horizon", horizon)
    num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
    workers, checked = whole_number("workers", workers), checked_eval_tags(tags)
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
    settings: dict[str, Any] = {
        "horizon": horizon,
        "tags": repr(dict(sorted(checked.items()))),
    }
    make_env = tried(env, lambda made: settings.update(env=made.spec.id if made.spec else None))

    state = writable_state(as_store(store))
    attempt = Attempt(state, name, settings, overwrite=overwrite, resume=resume)
    wanted = np.arange(start, start + episodes)
    missing = np.setdiff1d(wanted, attempt.rows()["index"].to_numpy()).tolist()

    trial = partial(Trial, make_env, policy, num_envs, horizon, reset_options)
    trials = [trial(missing[first::workers]) for first in range(min(workers, len(missing)))]
    with reporting(progress, "episodes", episodes) as advance:
        if len(missing) < episodes:
            advance(episodes - len(missing))
        _run(trials, engine, workers, _Results(attempt, checked, advance))
    attempt.finish()

    import polars as pl

    return pl.DataFrame(attempt.rows()).filter(pl.col("index").is_between(start, wanted[-1]))


def _run(trials: list[Trial], engine: str, workers: int, results: _Results) -> None:
    """Whatever stops the trials, the results that have arrived are committed."""
    try:
        if engine == "ray":
            from expstore.rollout.engines.ray_tasks import run_tasks

            # Reports wait in an actor, and are lost if its node is.
            while trials := [rest for rest in map(results.remainder, trials) if rest.indices]:
                run_tasks(trials, results.report, remainder=results.remainder)
        elif workers > 1:
            run_jobs(trials, results.report)
        elif trials:
            trials[0](results.report)
    finally:
        results.commit()


class _Results:
    """Commits often enough that a kill loses about 1% of the work, and spends at most 5% on it."""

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

    def remainder(self, trial: Trial) -> Trial:
        return replace(trial, indices=[index for index in trial.indices if index not in self._seen])

    def commit(self) -> None:
        # Taken first: after a failure of storage there is no point in trying again on the way out.
        rows, self._rows, began = self._rows, [], time.monotonic()
        if rows:
            self._attempt.add(rows)
        now = time.monotonic()
        self._due = now + min(max(20 * (now - began), (now - self._started) / 100), _LONGEST_PAUSE)
