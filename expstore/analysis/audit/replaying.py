"""The check `replay`, which plays episodes again from their seeds and actions."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import polars as pl

from expstore.analysis.audit.env_values import as_columns, as_env_takes
from expstore.analysis.audit.findings import Findings
from expstore.analysis.cameras import rows_of, thumbnail
from expstore.dataset.dataset import Dataset, view_of
from expstore.errors import ArgumentError
from expstore.rollout.envs import MakeEnv, env_maker
from expstore.rollout.recorders.seeds import takes_seeds, why_unseeded
from expstore.schema.block import Block
from expstore.schema.columns import Column, is_lossy
from expstore.schema.nesting import leaves, name_of, nester
from expstore.schema.successors import same_bits
from expstore.storage.records.documents import Document
from expstore.support.notices import warn
from expstore.writer.spaces import describe_env

# Even at its lowest quality, no codec moves the cells of such a thumbnail by this much on average.
_THUMBNAIL_SIDE = 8
_MOST_CODING_ERROR = 20


class _Difference(NamedTuple):
    t: int
    column: str
    message: str
    is_at_reset: bool = False


class Replayer:
    """`episodes` has the `reset_seed` and the `_env` of each of the dataset's episodes of steps."""

    def __init__(self, dataset: Dataset, episodes: pl.DataFrame, env: str | MakeEnv | None) -> None:
        self._selection = view_of(dataset).selection
        self._episodes = episodes.select("episode", "reset_seed", "_env")
        actions = [column.path for column in dataset.schema.values() if column.path[0] == "action"]
        if not actions or not episodes["reset_seed"].count():
            raise ArgumentError(
                "replay needs actions and each episode's reset_seed, and there are none"
            )
        self._actions = list(map(name_of, actions))
        self._nest = nester(actions)
        # Under these first keys, an env's values are not simply the nested columns.
        self._variable_roots = {c.path[0] for c in dataset.schema.values() if c.is_variable}
        keys = episodes["_env"].unique(maintain_order=True)
        if env is None:
            self._envs = {key: _registered(self._selection.state.envs.get(key, {})) for key in keys}
        else:
            self._envs = dict.fromkeys(keys, env_maker(env, _check_seeded)())
        # This is the id and the env's key of the episode before, if it was replayed exactly.
        self._last: tuple[int, str | None] | None = None
        self._unseeded = 0

    def check(self, block: Block, findings: Findings) -> None:
        """Replay a block of whole episodes, and report the first difference in each."""
        for start, stop in block.runs():
            episode = block.slice(start, stop)
            position = int(self._selection.positions(episode["episode"][:1])[0])
            id, seed, key = self._episodes.row(position)
            # An env that was seeded once goes on drawing its starts from that seed.
            follows_last = self._last == (id - 1, key)
            self._last = None
            if seed is None and not follows_last:
                self._unseeded += 1
                continue
            difference = next(self._differences(episode, self._envs[key], seed), None)
            if difference is None:
                self._last = id, key
            elif seed is None and difference.is_at_reset:
                self._unseeded += 1
            else:
                findings.add("replay", [id], difference.t, difference.column, difference.message)

    def close(self) -> None:
        for env in self._envs.values():
            env.close()
        if self._unseeded:
            warn(f"{self._unseeded:,} episodes have no seed to start from, and were not replayed")

    def _differences(self, episode: Block, env: Any, seed: int | None) -> Iterator[_Difference]:
        schema = self._selection.schema.readable
        # Each of these gives a column's value at one step after another.
        stored = {n: rows_of(schema[n], episode[n]) for n in episode.values if episode.is_full(n)}
        for name in episode.names_under("obs"):
            # Only the first `obs` is compared, so no other need be decoded.
            if name in stored:
                stored[name] = rows_of(schema[name], episode[name][:1])
        obs, _ = env.reset(seed=seed)
        for difference in _compared(schema, stored, 0, self._observed(env, obs, "obs")):
            yield difference._replace(is_at_reset=True)
        for t in range(episode.rows):
            if not all(episode.mask(name)[t] for name in self._actions):
                yield _Difference(t, "action", "no action is stored")
                return
            action = self._nest({name: episode[name][t] for name in self._actions})
            try:
                if "action" in self._variable_roots:
                    action["action"] = as_env_takes(env.action_space, action["action"])
                obs, reward, terminated, truncated, _ = env.step(action["action"])
            except Exception as error:  # noqa: BLE001 (it is a finding)
                yield _Difference(t, "action", f"the env raises {type(error).__name__}: {error}")
                return
            given = {}
            # A last step that was stored with no next observation repeats its `obs`.
            if episode["has_next"][t] and not (terminated and _repeats_obs(episode, t)):
                given = self._observed(env, obs, "next_obs")
            given |= _by_name({"reward": reward, "terminated": terminated})
            # Anyone may cut an episode short, so only the env's own truncation must match.
            given["truncated"] = truncated or episode["truncated"][t]
            yield from _compared(schema, stored, t, given)

    def _observed(self, env: Any, obs: Any, root: str) -> dict[str, Any]:
        if "obs" in self._variable_roots:
            return as_columns(env.observation_space, obs, root)
        return _by_name({root: obs})


def _check_seeded(env: gym.Env[Any, Any]) -> None:
    if not takes_seeds(env):
        raise ArgumentError(why_unseeded("no episode can be played again"))


def _by_name(nested: dict[str, Any]) -> dict[str, Any]:
    return {name_of(path): value for path, value in leaves(nested)}


def _repeats_obs(episode: Block, t: int) -> bool:
    step = episode.slice(t, t + 1)
    return all(same_bits(step[name], step[f"next_{name}"])[0] for name in step.names_under("obs"))


def _compared(
    schema: Mapping[str, Column], stored: dict[str, Iterator[Any]], t: int, given: dict[str, Any]
) -> Iterator[_Difference]:
    """How what the env gives differs from the next `stored` value of the same columns."""
    for name, value in given.items():
        if name in stored and (message := _difference(schema[name], value, next(stored[name]))):
            yield _Difference(t, name, message)


def _difference(column: Column, value: Any, row: Any) -> str | None:
    played = np.asarray(value).astype(column.dtype)
    stored = np.asarray(row, column.dtype)
    # An empty Sequence has no shape for its items.
    if played.size == stored.size == 0:
        return None
    if played.shape != stored.shape:
        return f"the env gives the shape {played.shape}, not {stored.shape}"
    if is_lossy(column):
        played_cells, stored_cells = (thumbnail(p, _THUMBNAIL_SIDE) for p in (played, stored))
        is_far = np.abs(played_cells - stored_cells).mean() > _MOST_CODING_ERROR
        return "the env gives another picture" if is_far else None
    # Only a NaN differs from itself, and here two of them agree.
    differs = (played != stored) & ((played == played) | (stored == stored))
    if column.name == "reward":
        # A VecEnv of Stable-Baselines3 rounds the rewards of the envs inside it.
        differs &= played.astype(np.float32) != stored
    if not differs.any():
        return None
    at = np.argwhere(differs)[0]
    place = f" at {at.tolist()}" if len(at) else ""
    return f"the env gives {played[*at]}{place}, and {stored[*at]} is stored"


def _registered(described: Document) -> gym.Env[Any, Any]:
    """Make a recorded env. A store only chooses among registered envs, and passes no arguments."""
    spec = described.get("spec") or {}
    known = gym.registry.get(str(spec.get("id")))
    if known is not None:
        limit = spec.get("max_episode_steps")
        env = gym.make(known, max_episode_steps=limit if isinstance(limit, int) else -1)
        made = describe_env(env.spec, env.observation_space, env.action_space)[1]["spec"]
        keys = ("kwargs", "additional_wrappers")
        if all(_setting(made, key) == _setting(spec, key) for key in keys):
            return env
        env.close()
    raise ArgumentError(
        f"the env {spec.get('id') or 'of these episodes'} is not one that Gymnasium has registered "
        "just so, and a store is never trusted to name code; pass it as env (--env)"
    )


def _setting(spec: Document, key: str) -> Any:
    value = spec.get(key)
    if isinstance(value, dict):
        value = {name: given for name, given in value.items() if name != "render_mode"}
    return value or None
