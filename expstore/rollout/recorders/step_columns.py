"""A recorder's columns, each defined in the store when its first value arrives."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from expstore.errors import ExpstoreWarning, SchemaError
from expstore.rollout.recorders.infos import info_leaves
from expstore.rollout.recorders.packing import (
    Packed,
    Packer,
    SpacePacker,
    column_of_value,
    integers_for_floats,
    observation_columns,
)
from expstore.rollout.recorders.spaces import columns_of, describe_env
from expstore.schema.block import Block
from expstore.schema.casting import as_value, column_for
from expstore.schema.columns import DERIVED, FLAGS, Column, Schema
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Path, leaves, lookup, name_of, split_key
from expstore.writer.pipeline.live import LivePipeline

# A row's annotations and infos, by column.
Extras = dict[str, Packed]

_RESERVED = DERIVED | {"obs", "action", "reward", *FLAGS}


def _nothing(value: object) -> None:
    """Stands in for a packer when steps are not kept."""


class StepColumns:
    """The `pack_` attributes start slow, and replace themselves once their columns are known."""

    def __init__(
        self,
        pipeline: LivePipeline,
        spec: EnvSpec | None,
        spaces: tuple[Space[Any], Space[Any]],
        lanes: int | None,
    ) -> None:
        self._pipeline, self._spaces, self._lanes = pipeline, spaces, lanes
        self.env_key, self._env = describe_env(spec, *spaces)
        self._declared = dict(pipeline.options.dtypes)
        self.obs: SpacePacker | None = None
        self._action: SpacePacker | None = None
        self._reward: Packer | None = None
        self._extras: dict[str, Packer] = {}
        self._skipped: set[str] = set()
        self.pack_obs: Callable[[Any], Packed] = self._pack_first_obs
        self.pack_action: Callable[[Any], Packed] = _nothing
        self.pack_reward: Callable[[Any], Packed] = self._pack_first_reward

    def unpack(
        self,
        obs: Sequence[Packed],
        actions: Sequence[Packed],
        rewards: Sequence[Packed],
        next_obs: Sequence[Packed],
    ) -> Block:
        block = Block(len(rewards) * (self._lanes or 1))
        if self._reward:
            block.put("reward", self._reward.unpack(rewards))
        if self.obs and self._action:
            block.values |= self.obs.unpack(obs, "obs") | self.obs.unpack(next_obs, "final_obs")
            block.values |= self._action.unpack(actions, "action")
        return block

    def pack_annotations(self, columns: Mapping[str, Any]) -> list[Extras]:
        """For each lane. Raises `SchemaError` for a value that does not fit."""
        packed: list[Extras] = [{} for _ in range(self._lanes or 1)]
        found = leaves(columns)
        for path, _ in found:
            if path[0] in _RESERVED:
                raise SchemaError(f"{name_of(path)!r} is reserved; give the column another name")
        for path, given in found if self._pipeline.keep_steps else ():
            values = [given] if self._lanes is None else self._per_lane(path, given)
            for extras, value in zip(packed, values, strict=True):
                extras[name_of(path)] = self._pack_extra(path, value)
        return packed

    def pack_infos(self, infos: Iterable[Any]) -> list[Extras]:
        """What cannot be stored is skipped, and each such key is warned of once."""
        packed: list[Extras] = []
        problems = []
        for info in infos:
            packed.append({})
            for path, value in info_leaves(info):
                name = name_of(path)
                try:
                    packed[-1][name] = self._pack_extra(path, value)
                except SchemaError as error:
                    if name not in self._skipped:
                        self._skipped.add(name)
                        problems.append(str(error))
        if problems:
            warnings.warn(
                f"skipping infos that cannot be stored: {'; '.join(problems)}",
                ExpstoreWarning,
                stacklevel=4,
            )
        return packed

    def put_extras(self, block: Block, rows: Iterable[tuple[int, Extras]]) -> None:
        found: dict[str, dict[int, Packed]] = defaultdict(dict)
        for row, extras in rows:
            for name, packed in extras.items():
                found[name][row] = packed
        for name, values in found.items():
            block.put_at(name, self._extras[name].unpack(list(values.values())), list(values))

    def _per_lane(self, path: Path, given: Any) -> Sequence[Any]:
        value = as_value(name_of(path), given)
        if value.array.shape[:1] != (self._lanes,):
            raise SchemaError(
                f"column {name_of(path)!r}: expected a value for each of {self._lanes} envs, "
                f"received shape {value.array.shape}"
            )
        values: Sequence[Any] = value.array.tolist() if value.is_python else list(value.array)
        return values

    def _pack_extra(self, path: Path, value: Any) -> Packed:
        name = name_of(path)
        if name not in self._extras:
            split_key(name)
            [column] = self._define(
                lambda schema: [column_of_value(path, value, None, schema, self._declared)]
            )
            self._extras[name] = Packer(column, None, self._declared)
        return self._extras[name].pack(value)

    def _pack_first_obs(self, obs: Any) -> Packed:
        if not self._pipeline.keep_steps:
            self._define(lambda schema: [])
            self.pack_obs = _nothing
            return None

        obs_space, action_space = self._spaces
        actions = list(columns_of(action_space, ("action",)))
        # Loops mix float32 and float64 actions freely, so the space's dtype is declared.
        wanted = {c.name: c.dtype for c in actions} | integers_for_floats(obs_space, obs)
        self._declared |= {
            n: dtype for n, dtype in wanted.items() if lookup(self._declared, n) is None
        }

        def columns(schema: Schema) -> list[Column]:
            try:
                found = [replace(c, dtype=lookup(self._declared, c.name)) for c in actions]
                found += observation_columns(obs_space, obs, self._lanes, schema, self._declared)
                schema.extended(found)
            except SchemaError as error:
                if not schema.observations():
                    raise
                raise SchemaError(
                    f"{error}; the steps of a store share one schema, so record another env to "
                    "another store, or without its steps"
                ) from error
            return found

        packers = [Packer(column, self._lanes, self._declared) for column in self._define(columns)]
        self._action = SpacePacker(action_space, "action", packers[: len(actions)])
        self.obs = SpacePacker(obs_space, "obs", packers[len(actions) :])
        self.pack_obs, self.pack_action = self.obs.pack, self._action.pack
        return self.pack_obs(obs)

    def _pack_first_reward(self, reward: Any) -> Packed:
        # Envs mix integers and floats of any width, and float64 holds them all.
        shape = as_value("reward", reward).array.shape[0 if self._lanes is None else 1 :]
        column = Column(("reward",), DTYPES["float64"], shape)
        if self._pipeline.keep_steps:
            [column] = self._define(
                lambda schema: [
                    column_for(column.path, column.dtype, shape, schema, self._declared)
                ]
            )
        self._reward = Packer(column, self._lanes, self._declared)
        self.pack_reward = self._reward.pack
        return self.pack_reward(reward)

    def _define(self, columns: Callable[[Schema], list[Column]]) -> list[Column]:
        with self._pipeline.lock:
            policy = self._pipeline.policy
            policy.define(columns, {self.env_key: self._env})
            return columns(policy.schema)
