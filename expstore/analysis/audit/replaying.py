"""Playing episodes again from their seeds and actions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from expstore.analysis.audit.findings import Findings
from expstore.dataset.dataset import Dataset, view_of
from expstore.errors import ArgumentError
from expstore.rollout.envs import MakeEnv, tried
from expstore.rollout.recorders.spaces import describe_env
from expstore.schema.block import Block
from expstore.schema.nesting import leaves, name_of, nester
from expstore.storage.records.documents import Document
from expstore.support.notices import warn


class Replay:
    def __init__(self, dataset: Dataset, env: str | MakeEnv | None, findings: Findings) -> None:
        view = view_of(dataset)
        episodes = view.episodes
        self._selection = view.selection
        self._episodes = episodes.filter(episodes["_has_steps"]).select(["reset_seed", "_env"])
        self._findings = findings
        actions = [column.path for column in dataset.schema.values() if column.path[0] == "action"]
        if not actions or self._episodes["reset_seed"].null_count == len(self._episodes):
            raise ArgumentError(
                "replay needs actions and each episode's reset_seed, and there are none"
            )
        self._actions = list(map(name_of, actions))
        self._nest, keys = nester(actions), self._episodes["_env"].unique().to_pylist()
        if env is None:
            self._envs = {key: _registered(self._selection.state.envs.get(key, {})) for key in keys}
        else:
            self._envs = dict.fromkeys(keys, tried(env, lambda made: None)())
        self._last: tuple[int, Any] | None = None
        self._unseeded = 0

    def check(self, block: Block) -> None:
        """The block has whole episodes."""
        for start, stop in block.runs():
            episode = block.slice(start, stop)
            id = int(episode["episode"][0])
            position = int(self._selection.positions(episode["episode"][:1])[0])
            seed, key = (column[position].as_py() for column in self._episodes.columns)
            # An env that was seeded once goes on drawing its starts from that seed.
            follows, self._last = self._last == (id - 1, key), None
            difference = None
            if seed is not None or follows:
                difference = next(self._differences(episode, self._envs[key], seed), None)
            if seed is None and (not follows or (difference and difference[:2] == (0, True))):
                self._unseeded += 1
            elif difference:
                t, _, name, message = difference
                self._findings.add("replay", [id], t, name, message)
            else:
                self._last = id, key

    def close(self) -> None:
        for env in self._envs.values():
            env.close()
        if self._unseeded:
            warn(f"{self._unseeded:,} episodes have no seed to start from, and were not replayed")

    def _differences(
        self, episode: Block, env: Any, seed: int | None
    ) -> Iterator[tuple[int, bool, str, str]]:
        """The step, whether it is at the reset, the column, and what differs."""
        obs, _ = env.reset(seed=seed)
        yield from ((0, True, *found) for found in _compared(episode, 0, {"obs": obs}))
        for t in range(episode.rows):
            if not all(episode.mask(name)[t] for name in self._actions):
                yield t, False, "action", "no action is stored"
                return
            action = self._nest({name: episode[name][t] for name in self._actions})
            try:
                obs, reward, terminated, truncated, _ = env.step(action["action"])
            except Exception as error:  # noqa: BLE001 (it is a finding)
                yield t, False, "action", f"the env raises {type(error).__name__}: {error}"
                return
            given = {"next_obs": obs, "reward": reward, "terminated": terminated}
            # Without its own, a last step repeats its `obs`. And anyone may cut an episode short.
            if not episode["has_next"][t] or (terminated and _repeats_obs(episode, t)):
                del given["next_obs"]
            given |= {"truncated": truncated} if truncated else {}
            yield from ((t, False, *found) for found in _compared(episode, t, given))


def _repeats_obs(episode: Block, t: int) -> bool:
    names = episode.names_under("obs")
    return all(np.array_equal(episode[name][t], episode[f"next_{name}"][t]) for name in names)


def _compared(episode: Block, t: int, given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for path, value in leaves(given):
        name = name_of(path)
        if episode.is_full(name):
            stored = episode[name][t : t + 1]
            played = np.asarray(value).astype(stored.dtype)[None]
            if played.shape != stored.shape:
                yield name, f"the env gives the shape {played.shape[1:]}, not {stored.shape[1:]}"
            elif (differs := (played != stored) & ((played == played) | (stored == stored))).any():
                at = np.argwhere(differs)[0]
                place = f" at {at[1:].tolist()}" if len(at) > 1 else ""
                yield name, f"the env gives {played[*at]}{place}, and {stored[*at]} is stored"


def _registered(described: Document) -> gym.Env[Any, Any]:
    """The store chooses only among the envs that are registered here, and gives no arguments."""
    spec = described.get("spec") or {}
    known = gym.registry.get(str(spec.get("id")))
    if known is not None:
        limit = spec.get("max_episode_steps")
        env = gym.make(known, max_episode_steps=limit if isinstance(limit, int) else -1)
        made = describe_env(env.spec, env.observation_space, env.action_space)[1]["spec"]
        if all(
            _setting(made, key) == _setting(spec, key) for key in ("kwargs", "additional_wrappers")
        ):
            return env
        env.close()
    raise ArgumentError(
        f"the env {spec.get('id') or 'of these episodes'} is not one that Gymnasium has registered "
        "just so, and a store is never trusted to name code; pass it as env (--env)"
    )


def _setting(spec: Document, key: str) -> Any:
    value = spec.get(key) or None
    return (
        ({k: v for k, v in value.items() if k != "render_mode"} or None)
        if isinstance(value, dict)
        else value
    )
