"""`expstore.audit`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from expstore.analysis.audit.findings import CHECKS, Findings
from expstore.analysis.audit.teleports import Dynamics, find_jumps
from expstore.analysis.sample import sample_of
from expstore.dataset.dataset import Dataset, frozen, view_of
from expstore.dataset.reading.digests import DIGEST, episode_digests, put_digests
from expstore.dataset.reading.transitions import whole_episodes
from expstore.errors import ArgumentError, require
from expstore.schema.arrays import Array, is_numeric
from expstore.schema.block import Block
from expstore.schema.columns import FLAGS, Column, Schema
from expstore.schema.envs import leaves_of
from expstore.schema.flags import named_like_flags
from expstore.schema.nesting import name_of
from expstore.storage.folders.locations import Location
from expstore.storage.records.documents import Document
from expstore.store import as_dataset
from expstore.support.arguments import naming_typos
from expstore.support.notices import did_you_mean, warn
from expstore.support.progress import Progress, check_progress, reporting

if TYPE_CHECKING:
    from expstore.rollout.envs import MakeEnv

# In fewer steps than this, anything may happen to be constant.
_FEWEST_STEPS = 20
_FEWEST_AT_LIMIT = 3


@naming_typos()
def audit(
    dataset: Dataset | Location,
    *,
    against: Dataset | Location | None = None,
    replay: bool = False,
    env: str | MakeEnv | None = None,
    skip: str | Collection[str] = (),
    progress: Progress = None,
) -> pl.DataFrame:
    """What would spoil offline training: a row for each finding. It reads every step.

    The columns are `check`, `episode`, `t`, `column`, `steps` and `message`. `t` is the episode's
    first step with that fault, and `steps` counts those that have it.
    Episodes that `against` has too are duplicates. `replay` plays each episode again from its seed
    and actions, in `env`, or else in the recorded env if Gymnasium has it registered just so.
    `skip` names checks to leave out. `progress` is True for a bar, or a function to call with the
    steps just checked.
    """
    check_progress(progress)
    if env is not None and not replay:
        raise ArgumentError("an env is only for replay; pass replay too (--replay)")
    skipped = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in skipped if name not in CHECKS]:
        hint = did_you_mean(str(unknown[0]), CHECKS)
        raise ArgumentError(f"there is no check {unknown[0]!r}{hint}; they are {', '.join(CHECKS)}")
    dataset, findings = frozen(as_dataset(dataset)), Findings()
    if not len(dataset):
        warn("there are no steps to audit")
    other = None if against is None else frozen(as_dataset(against))
    if replay:
        require("gymnasium", extra="gym")
        from expstore.analysis.audit.replaying import Replay
    replayer = Replay(dataset, env, findings) if replay else None
    view = view_of(dataset)
    episodes = view.episodes
    selection = view.selection
    episodes = episodes.filter(episodes["_has_steps"])
    table = pl.DataFrame(episodes).select("episode", "episode_length", "outcome", "env_id", "_env")
    columns = [c for c in selection.schema.readable.values() if c.path[0] != "info"]

    sample = Block.concat(
        [Block(0), *whole_episodes(view_of(sample_of(dataset)).selection, columns)]
    )
    observed = selection.schema.observations()
    dynamics = [Dynamics(obs, sample, selection.schema) for obs in observed]
    del sample
    constants, digests = _Constants(), np.zeros(len(table), DIGEST)
    is_truncated = np.zeros(len(table), bool)
    envs = table["_env"].cast(pl.Enum(list(selection.state.envs)), strict=False).to_physical()
    env_numbers = envs.cast(pl.Int64).fill_null(-1).to_numpy()
    with reporting(progress, "steps", selection.rows) as advance:
        for block in whole_episodes(selection, columns):
            positions = selection.positions(block["episode"])
            _check_finite(block, findings)
            _check_ignored_flags(block, findings)
            for number, described in enumerate(selection.state.envs.values()):
                _check_spaces(block.filter(env_numbers[positions] == number), described, findings)
            for obs, usual in zip(observed, dynamics, strict=True):
                find_jumps(block, obs, findings)
                usual.check(block, findings)
            constants.add(block)
            put_digests(digests, selection, block, _identifying(selection.schema))
            is_truncated[positions[block["truncated"]]] = True
            if replayer:
                replayer.check(block)
            advance(block.rows)
    for usual in dynamics:
        usual.finish(findings)
    if replayer:
        replayer.close()
    _check_time_limits(
        table.with_columns(is_truncated=is_truncated), selection.state.envs, findings
    )
    # Short episodes of a few integers repeat by chance.
    is_rich = any(c.dtype.kind == "f" or c.size > 16 for c in observed)
    is_telling = (selection.stop >= _FEWEST_STEPS) | is_rich
    _check_duplicates(selection.ids[is_telling], digests[is_telling], other, findings)
    if selection.rows >= _FEWEST_STEPS:
        is_recorded = not table["env_id"].has_nulls() and not table["_env"].has_nulls()
        constants.report(selection.rows, findings, by_element=not is_recorded)
    return findings.table().filter(~pl.col("check").is_in(skipped))


def _checked_rows(block: Block, name: str) -> Array:
    """Of the rows with a value. A `next_obs` is the following `obs`, except at an end."""
    is_last = np.append(block["t"][1:] == 0, True)
    return (
        (is_last & block["has_next"])[block.mask(name)]
        if name.startswith("next_obs")
        else np.ones(len(block[name]), bool)
    )


def _report_rows(
    check: str,
    block: Block,
    name: str,
    is_bad: Callable[[Array], Array],
    message: str,
    findings: Findings,
) -> None:
    checked, rows = _checked_rows(block, name), np.zeros(block.rows, bool)
    values = block[name] if checked.all() else block[name][checked]
    if len(values):
        rows[np.flatnonzero(block.mask(name))[checked]] = (
            is_bad(values).reshape(len(values), -1).any(axis=1)
        )
        findings.add_rows(check, block, rows, name, message)


def _check_finite(block: Block, findings: Findings) -> None:
    for name, values in block.values.items():
        if values.dtype.kind == "f":
            _report_rows("not_finite", block, name, np.isnan, "a value is NaN", findings)
            _report_rows("not_finite", block, name, np.isinf, "a value is infinite", findings)


def _check_ignored_flags(block: Block, findings: Findings) -> None:
    for name in named_like_flags(block.values):
        values = block[name]
        # A column with other values than 0 and 1, such as a timeout in seconds, is no flag.
        if (
            is_numeric(values.dtype)
            and values.size == len(values)
            and np.isin(values, (0, 1)).all()
        ):
            is_set = np.zeros(block.rows, bool)
            is_set[block.mask(name)] = values.ravel()
            message = "it is true in a step that is neither terminated nor truncated"
            findings.add_rows("done", block, is_set & ~block.done, name, message)


def _check_spaces(block: Block, env: Document, findings: Findings) -> None:
    for key, roots in (("observation_space", ("obs", "next_obs")), ("action_space", ("action",))):
        for path, space in (leaf for root in roots for leaf in leaves_of(env[key], (root,))):
            name, bounds = name_of(path), _bounds(space)
            if bounds and name in block.values and list(block[name].shape[1:]) == space["shape"]:
                is_outside = partial(_is_outside, *bounds, space["type"] != "Box")
                message = f"a value is outside the recorded {space['type']} space"
                _report_rows("out_of_space", block, name, is_outside, message, findings)


def _is_outside(low: Array, high: Array, is_whole: bool, values: Array) -> Array:
    outside: Array = (values < low) | (values > high)
    return outside | (np.floor(values) < values) if is_whole else outside


def _bounds(space: Document) -> tuple[Array, Array] | None:
    def values(key: str) -> Array:
        return np.array(space.get(key, 0), object).astype(space.get("dtype", "int64"))

    if space["type"] == "Box":
        return values("low"), values("high")
    if space["type"] in ("Discrete", "MultiDiscrete"):
        count = values("n" if "n" in space else "nvec")
        return values("start"), values("start") + (count - 1)
    return (np.zeros(()), np.ones(())) if space["type"] == "MultiBinary" else None


def _check_time_limits(table: pl.DataFrame, envs: dict[str, Document], findings: Findings) -> None:
    """A step that ends its episode both ways has both flags, so these have lost one."""
    length, is_cut = pl.col("episode_length"), pl.col("is_truncated")
    for (key, _), rows in table.group_by("_env", "env_id", maintain_order=True):
        spec = envs.get(key, {}).get("spec")
        limit, longest = spec and spec.get("max_episode_steps"), rows["episode_length"].max()
        ended = rows.filter(pl.col("outcome").is_in(["terminated", "done"]), ~is_cut)
        found = ended.filter(length == (limit or longest))
        if limit:
            reason = f"the env's time limit of {limit}"
        else:
            reason = f"{longest!s} steps, as many episodes are and none exceeds"
            shorter = ended.filter(length == pl.lit(longest) - 1)
            is_wall = len(found) >= max(_FEWEST_AT_LIMIT, 3 * len(shorter), len(ended) / 20)
            if spec or not is_wall or len(rows.filter(is_cut, length == longest)) > len(found):
                continue
        message = f"it is terminated and not truncated at {reason}"
        if len(found):
            findings.add(
                "time_limit", found["episode"], found["episode_length"] - 1, "terminated", message
            )


def _identifying(schema: Schema) -> list[Column]:
    """A copy is a duplicate even with other flags or extra columns."""
    return [column for column in schema.values() if column.path[0] in ("obs", "action", "reward")]


def _check_duplicates(
    ids: Array, digests: Array, other: Dataset | None, findings: Findings
) -> None:
    def report(copies: Array, originals: Array, where: str) -> None:
        messages = [f"it has the same steps as episode {id}{where}" for id in originals.tolist()]
        if messages:
            findings.add("duplicate", copies, 0, None, messages)

    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    is_copy = firsts[groups] != np.arange(len(ids))
    report(ids[is_copy], ids[firsts[groups[is_copy]]], "")
    if other is not None and len(other):
        selection = view_of(other).selection
        theirs = episode_digests(selection, _identifying(selection.schema))
        order = np.argsort(theirs)
        at = order[np.minimum(np.searchsorted(theirs, digests, sorter=order), len(order) - 1)]
        is_shared = theirs[at] == digests
        report(ids[is_shared], selection.ids[at[is_shared]], f" of {other.uri}")


class _Constants:
    def __init__(self) -> None:
        # Each column's first episode, step and value, and which elements have differed since.
        self._firsts: dict[str, tuple[int, int, Array]] = {}
        self._varies: dict[str, Array] = {}

    def add(self, block: Block) -> None:
        for name, values in block.values.items():
            if name in ("episode", "t", "has_next", *FLAGS) or name.startswith("next_obs"):
                continue
            if name not in self._firsts:
                row = block.mask(name).argmax()
                self._firsts[name] = block["episode"][row], block["t"][row], values[:1].copy()
                self._varies[name] = np.zeros(values.shape[1:], bool)
            varies = self._varies[name]
            if not (varies.all() or (varies.ndim > 1 and varies.any())):
                self._varies[name] = varies | (values != self._firsts[name][2]).any(axis=0)

    def report(self, steps: int, findings: Findings, *, by_element: bool) -> None:
        """Many a sound env pays the same at each step, or has elements that never change."""
        for name, varies in self._varies.items():
            episode, t, first = self._firsts[name]
            if not varies.any() and not (name == "reward" and first.any()):
                message = (
                    f"it is always {first.item()!r}" if first.size == 1 else "it never changes"
                )
            elif by_element and varies.ndim == 1 and not varies.all():
                message = f"its elements {np.flatnonzero(~varies).tolist()} never change"
            else:
                continue
            findings.add("constant", [episode], t, name, message, steps)
