"""`expstore.audit`, which reads a dataset once and shows each block of episodes to every check."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from expstore.analysis.audit.absences import without_absent
from expstore.analysis.audit.dead_cameras import Cameras
from expstore.analysis.audit.duplicates import Duplicates
from expstore.analysis.audit.findings import CHECKS, Check, Findings
from expstore.analysis.audit.shifts import check_shifts
from expstore.analysis.audit.teleports import Dynamics, check_jumps
from expstore.analysis.audit.time_limits import check_time_limits
from expstore.analysis.audit.values import Constants, check_finite, check_flags, check_spaces
from expstore.analysis.sample import is_large, sample_of
from expstore.dataset.dataset import Dataset, frozen, view_of
from expstore.dataset.reading.transitions import whole_episodes
from expstore.errors import ArgumentError, require
from expstore.schema.agents import ACTIVE
from expstore.schema.block import Block
from expstore.schema.columns import HAS_NEXT, Column
from expstore.storage.folders.locations import Location
from expstore.store import as_dataset
from expstore.support.arguments import naming_typos
from expstore.support.notices import did_you_mean, warn
from expstore.support.progress import Progress, check_progress, reporting

if TYPE_CHECKING:
    from expstore.rollout.envs import MakeEnv

# In fewer steps than this, anything may be constant or repeat by chance.
_FEWEST_STEPS = 20
_EPISODE_COLUMNS = ["episode", "episode_length", "outcome", "reset_seed", "env_id", "_env"]


@naming_typos()
def audit(
    dataset: Dataset | Location,
    *,
    against: Dataset | Location | None = None,
    replay: bool = False,
    env: str | MakeEnv | None = None,
    skip: Check | Collection[Check] = (),
    progress: Progress = None,
) -> pl.DataFrame:
    """Find what would spoil offline training. It reads every step.

    Args:
        dataset: A store, a selection of one, or a store's URI.
        against: Another dataset, such as a test set. An episode that it has too is a duplicate.
        replay: Whether to play each episode again from its seed and actions, and compare.
        env: A Gymnasium id, or a function that makes the env, for `replay`. By default it is the
            recorded env, if Gymnasium has it registered with the same arguments and wrappers.
        skip: The name of a check to leave out, or several.
        progress: True for a bar, or a function to call with the steps just checked.

    Returns:
        A row for each finding: `check`, `episode`, `t`, `column`, `steps` and `message`. `t` is
        the episode's first step with that fault, and `steps` counts those that have it.

    Raises:
        ArgumentError: A check is unknown, or `replay` lacks actions, seeds or an env.
    """
    check_progress(progress)
    if env is not None and not replay:
        raise ArgumentError("an env is only for replay; pass replay too (--replay)")
    skipped = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if unknown := [name for name in skipped if name not in CHECKS]:
        hint = did_you_mean(str(unknown[0]), CHECKS)
        raise ArgumentError(f"there is no check {unknown[0]!r}{hint}; they are {', '.join(CHECKS)}")
    dataset = frozen(as_dataset(dataset))
    if not len(dataset):
        warn("there are no steps to audit")
    other = None if against is None else frozen(as_dataset(against))
    columns = [c for c in dataset.schema.readable.values() if c.path[0] != "info"]
    checks = {check for check in CHECKS if check not in skipped and (replay or check != "replay")}
    return _run_checks(dataset, columns, checks, other, env, progress)


def audit_small_columns(dataset: Dataset) -> pl.DataFrame:
    """The findings of `audit` that take no look at pictures or other large columns."""
    readable = dataset.schema.readable.values()
    columns = [column for column in readable if column.path[0] != "info" and not is_large(column)]
    return _run_checks(dataset, columns, set(CHECKS) - {"duplicate", "camera", "replay"})


def _run_checks(
    dataset: Dataset,
    columns: list[Column],
    checks: set[Check],
    other: Dataset | None = None,
    env: str | MakeEnv | None = None,
    progress: Progress = None,
) -> pl.DataFrame:
    findings = Findings()
    view = view_of(dataset)
    selection = view.selection
    with_steps = view.episodes.select(_EPISODE_COLUMNS).filter(view.episodes["_has_steps"])
    # Row n of this table, and of the arrays below, is the selection's episode at position n.
    episodes = pl.DataFrame(with_steps)
    replayer = None
    if "replay" in checks:
        require("gymnasium", extra="gym")
        from expstore.analysis.audit.replaying import Replayer

        replayer = Replayer(dataset, episodes, env)

    envs = selection.state.envs
    env_keys = episodes["_env"].cast(pl.Enum(list(envs)), strict=False)
    env_numbers = env_keys.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
    duplicates = Duplicates(selection, other) if "duplicate" in checks else None
    cameras = Cameras(columns if "camera" in checks else [])
    is_truncated = np.zeros(len(episodes), bool)
    constants = Constants()
    observed = [column for column in columns if column.path[0] == "obs"]
    dynamics = _learn_dynamics(dataset, observed)

    with reporting(progress, "steps", selection.rows) as advance:
        for read in whole_episodes(selection, columns):
            # The reader adds columns of its own, if it needs them to tell `has_next`.
            block = read.select(column.name for column in columns)
            positions = selection.positions(block["episode"])
            acted = without_absent(block)
            check_finite(block, findings)
            check_flags(block, findings)
            for number, described in enumerate(envs.values()):
                check_spaces(acted.filter(env_numbers[positions] == number), described, findings)
            for obs in observed:
                check_jumps(block, obs, findings)
            for usual in dynamics:
                usual.check(block, findings)
            constants.add(block)
            cameras.check(acted, findings)
            if duplicates:
                duplicates.add(block)
            is_truncated[positions[block["truncated"]]] = True
            if replayer:
                replayer.check(block, findings)
            advance(block.rows)

    for usual in dynamics:
        usual.finish(findings)
    if replayer:
        replayer.close()
    if "shift" in checks:
        check_shifts(selection, columns, findings)
    check_time_limits(episodes, is_truncated, envs, findings)
    # Short episodes of a few integers repeat by chance.
    is_rich = any(c.dtype.kind == "f" or c.size > 16 for c in observed)
    is_telling = (selection.stop >= _FEWEST_STEPS) | is_rich
    if duplicates:
        duplicates.finish(is_telling, findings)
    cameras.finish(findings)
    if selection.rows >= _FEWEST_STEPS:
        is_recorded = not episodes["env_id"].has_nulls() and not episodes["_env"].has_nulls()
        constants.finish(selection.rows, findings, by_element=not is_recorded)
    return findings.table().filter(pl.col("check").is_in(checks))


def _learn_dynamics(dataset: Dataset, observed: list[Column]) -> list[Dynamics]:
    """The dynamics of each part of `obs`. Large parts do not shrink the sample of small ones."""
    schema = dataset.schema
    actions = [c for c in schema.values() if c.path[0] == "action" and not is_large(c)]
    marks = [c for c in schema.values() if c.path[0] == ACTIVE]
    small = [obs for obs in observed if not is_large(obs)]
    large = [obs for obs in observed if is_large(obs) and not obs.kind.holds_cells]
    learnt = []
    for parts in filter(None, (small, large)):
        columns = [*parts, *(obs.under("next_obs") for obs in parts), *actions, *marks, HAS_NEXT]
        sampled = whole_episodes(view_of(sample_of(dataset, columns)).selection, columns)
        sample = Block.concat([Block(0), *sampled])
        learnt += [Dynamics(obs, sample, schema) for obs in parts]
    return learnt
