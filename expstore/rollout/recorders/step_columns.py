"""A recorder's columns, each defined in the store when its first value arrives."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from expstore.errors import SchemaError
from expstore.rollout.recorders.infos import info_leaves
from expstore.rollout.recorders.joint_rewards import JointReward, JointRewardPacker
from expstore.rollout.recorders.packing import AnyPacker, Packed, SpacePacker, packer_for
from expstore.rollout.recorders.parts import splitter
from expstore.schema.arrays import CELLS, as_cells
from expstore.schema.block import Block
from expstore.schema.casting import Value, as_value
from expstore.schema.cells.accepting import accepted, as_rows, column_of
from expstore.schema.columns import DERIVED, FLAGS, Column, Schema, without_codec
from expstore.schema.declarations import (
    Varying,
    as_declared,
    column_for,
    is_declared_as_cells,
    with_codec,
)
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Path, leaves, lookup, name_of, split_key
from expstore.support.notices import warn
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.spaces import columns_of, describe_env

# Extras are a row's annotations and infos, by the name of their column.
Extras = dict[str, Packed]

_RESERVED = DERIVED | {"obs", "action", "reward", *FLAGS}


def _nothing(value: object) -> None:
    """Stands in for a packer when steps are not kept."""


class StepColumns:
    """Packs each step's values, and unpacks many steps into a block.

    On their first call, `pack_obs` and `pack_reward` define the columns and then replace
    themselves, and `pack_action`, with quick packers.
    """

    def __init__(
        self,
        pipeline: LivePipeline,
        spec: EnvSpec | None,
        spaces: tuple[Space[Any], Space[Any]],
        lanes: int | None,
    ) -> None:
        self._pipeline = pipeline
        self._spaces = spaces
        self._lanes = lanes
        self.env_key, self._env_description = describe_env(spec, *spaces)
        self._declared = dict(pipeline.options.dtypes)
        self._codecs = pipeline.options.codecs
        self.obs: SpacePacker | None = None
        self._action: SpacePacker | None = None
        self._reward: AnyPacker | JointRewardPacker | None = None
        self._extras: dict[str, AnyPacker] = {}
        self._skipped: set[str] = set()
        self._refusal: SchemaError | None = None
        self.pack_obs: Callable[[Any], Packed] = self._pack_first_obs
        self.pack_action: Callable[[Any], Packed] = _nothing
        self.pack_reward: Callable[[Any], Packed] = self._pack_first_reward

    def unpack(self, *packed: Sequence[Packed]) -> Block:
        """A block of steps, from their packed obs, actions, rewards and next_obs."""
        obs, actions, rewards, next_obs = packed
        block = Block(len(rewards) * (self._lanes or 1))
        if isinstance(self._reward, JointRewardPacker):
            block.values |= self._reward.unpack(rewards)
        elif self._reward:
            block.put("reward", self._reward.unpack(rewards))
        if self.obs and self._action:
            block.values |= self.obs.unpack(obs, "obs") | self.obs.unpack(next_obs, "final_obs")
            block.values |= self._action.unpack(actions, "action")
        return block

    def pack_annotations(self, columns: Mapping[str, Any]) -> list[Extras]:
        """The extras of each lane. Raises `SchemaError` for a value that does not fit."""
        packed: list[Extras] = [{} for _ in range(self._lanes or 1)]
        annotations = leaves(columns)
        for path, _ in annotations:
            if path[0] in _RESERVED:
                raise SchemaError(f"{name_of(path)!r} is reserved; give the column another name")
        if not self._pipeline.keep_steps:
            return packed
        for path, given in annotations:
            name = name_of(path)
            values = [given] if self._lanes is None else _per_lane(name, given, self._lanes)
            packer = self._extras.get(name) or self._define_extra(path, given, self._lanes)
            for extras, value in zip(packed, values, strict=True):
                extras[name] = packer.pack(value)
        return packed

    def pack_infos(self, infos: Iterable[Any]) -> list[Extras]:
        """The extras of each info. What cannot be stored is skipped, with one warning a key.

        A codec that is named for no picture is the user's mistake, and is kept for `raise_refusal`.
        """
        packed: list[Extras] = []
        problems = []
        for info in infos:
            packed.append({})
            for path, value in info_leaves(info):
                name = name_of(path)
                try:
                    packer = self._extras.get(name) or self._define_extra(path, value, None)
                    packed[-1][name] = packer.pack(value)
                except SchemaError as error:
                    if name in self._codecs and name not in self._extras:
                        self._refusal = error
                    elif name not in self._skipped:
                        self._skipped.add(name)
                        problems.append(str(error))
        if problems:
            warn(f"skipping infos that cannot be stored: {'; '.join(problems)}")
        return packed

    def raise_refusal(self) -> None:
        """Raise what `pack_infos` has kept back until its step was on the tape."""
        if refusal := self._refusal:
            self._refusal = None
            raise refusal

    def put_extras(self, block: Block, rows: Iterable[tuple[int, Extras]]) -> None:
        """Unpack into the block the extras of the rows at these positions."""
        by_column: dict[str, dict[int, Packed]] = defaultdict(dict)
        for row, extras in rows:
            for name, packed in extras.items():
                by_column[name][row] = packed
        for name, values in by_column.items():
            block.put_at(name, self._extras[name].unpack(list(values.values())), list(values))

    def _define_extra(self, path: Path, given: Any, lanes: int | None) -> AnyPacker:
        """Define the column for a value, or for so many. Its packer takes one lane's at a time."""
        name = name_of(path)
        split_key(name)  # This raises for a name that no column may have.
        [column] = self._define(lambda schema: [self._column_for(path, given, lanes, schema)])
        self._extras[name] = packer_for(column, None, self._declared)
        return self._extras[name]

    def _pack_first_obs(self, obs: Any) -> Packed:
        if not self._pipeline.keep_steps:
            self._define(lambda schema: [])
            self.pack_obs = _nothing
            return None

        obs_space, action_space = self._spaces
        lanes = self._lanes
        actions = list(columns_of(action_space, ("action",)))
        parts = splitter(obs_space, "obs", lanes)(obs)
        observed = list(zip(columns_of(obs_space, ("obs",)), parts, strict=True))
        for column in actions:
            # Loops mix float32 and float64 actions freely, so the space's dtype is declared.
            self._declare(column)
        for column, part in observed:
            self._declare_observed(column, part)

        def columns(schema: Schema) -> list[Column]:
            try:
                needed = [self._action_column(column, schema) for column in actions]
                needed += [self._column_for(c.path, part, lanes, schema) for c, part in observed]
                schema.extended(needed)
            except SchemaError as error:
                if not schema.observations():
                    raise
                raise SchemaError(
                    f"{error}; the steps of a store share one schema, so record another env to "
                    "another store, or without its steps"
                ) from error
            return needed

        packers = [packer_for(column, lanes, self._declared) for column in self._define(columns)]
        self._action = SpacePacker(action_space, "action", lanes, packers[: len(actions)])
        self.obs = SpacePacker(obs_space, "obs", lanes, packers[len(actions) :])
        self.pack_obs, self.pack_action = self.obs.pack, self._action.pack
        return self.pack_obs(obs)

    def _declare(self, column: Column) -> None:
        """Declare a space's column as it is, but for what the user has declared of it."""
        wanted = lookup(self._declared, column.name)
        if not is_declared_as_cells(self._declared, column.name):
            dtype = column.dtype if wanted is None else wanted
            wanted = Varying(dtype, column.shape) if column.is_variable else dtype
        self._declared[column.name] = wanted

    def _declare_observed(self, column: Column, first: Any) -> None:
        """Observations keep the dtype that they arrive in, which is not always their space's."""
        name = column.name
        is_open_float = column.dtype.kind == "f" and lookup(self._declared, name) is None
        if column.is_variable:
            # The first value may be empty, and then shows no dtype.
            self._declare(column)
        elif is_open_float and _rows(name, first, self._lanes).array.dtype == np.int64:
            # Envs often reset to integer zeros, and go on in floats. float64 holds both.
            self._declared[name] = DTYPES["float64"]

    def _action_column(self, of_space: Column, schema: Schema) -> Column:
        column = as_declared(of_space.path, of_space.shape, self._declared[of_space.name])
        known = schema.get(column.name)
        # A store's column keeps its codec, whether or not this recorder names it.
        if known and known.codec and without_codec(known) == column:
            return known
        return with_codec(column, self._codecs)

    def _pack_first_reward(self, reward: Any) -> Packed:
        if isinstance(reward, JointReward):
            marks = reward.mark_columns()
            by_path = {split_key(name, ("reward",)): own for name, own in reward.items()}
            packers = self._define_rewards(by_path, marks)
            self._reward = JointRewardPacker(dict(zip(reward, packers, strict=True)), marks)
        else:
            [self._reward] = self._define_rewards({("reward",): reward}, [])
        self.pack_reward = self._reward.pack
        return self.pack_reward(reward)

    def _define_rewards(self, rewards: Mapping[Path, Any], marks: list[Column]) -> list[AnyPacker]:
        """Define a column for each reward, and the marks too. Returns the rewards' packers."""
        columns = []
        for path, reward in rewards.items():
            shape = as_value(name_of(path), reward).array.shape[0 if self._lanes is None else 1 :]
            # Envs mix integers and floats of any width, and float64 holds them all.
            columns.append(Column(path, DTYPES["float64"], shape))

        def needed(schema: Schema) -> list[Column]:
            declared = self._declared
            return [column_for(c.path, c.dtype, c.shape, schema, declared) for c in columns] + marks

        stored = self._define(needed)[: len(columns)] if self._pipeline.keep_steps else columns
        return [packer_for(column, self._lanes, self._declared) for column in stored]

    def _column_for(self, path: Path, given: Any, lanes: int | None, schema: Schema) -> Column:
        """The column for a value, or for one of each lane. Raises unless they fit it."""
        name = name_of(path)
        declared = self._declared
        if isinstance(given, bytearray | memoryview) and lookup(self._codecs, name):
            given = bytes(given)
        if is_declared_as_cells(declared, name):
            column = column_for(path, CELLS, (), schema, declared, self._codecs)
        else:
            column = column_of(path, _rows(name, given, lanes), schema, declared, self._codecs)
        if column.kind.holds_cells:
            packer_for(column, lanes, declared).pack(given)
        else:
            accepted(column, _rows(name, given, lanes), rounding=lookup(declared, name) is not None)
        return column

    def _define(self, columns: Callable[[Schema], list[Column]]) -> list[Column]:
        """Commit the env and these columns, and return the columns as the store now has them."""
        return columns(self._pipeline.define(columns, {self.env_key: self._env_description}))


def _rows(name: str, given: Any, lanes: int | None) -> Value:
    """What was given for one step, as a row for each lane. A single env has one."""
    if lanes is not None:
        rows = as_rows(name, list(given) if type(given) is tuple else given)
        if rows.array.shape[:1] != (lanes,):
            raise SchemaError(
                f"column {name!r}: expected a value for each of {lanes} envs, "
                f"received shape {rows.array.shape}"
            )
        return rows
    if isinstance(given, bytes):
        return Value(as_cells([given]), False)
    value = as_value(name, given)
    return Value(value.array[None], value.is_python)


def _per_lane(name: str, given: Any, lanes: int) -> Sequence[Any]:
    rows = _rows(name, given, lanes)
    values: Sequence[Any] = rows.array.tolist() if rows.is_python else list(rows.array)
    return values
