"""The rewards of agents that act at once, which take the place of one reward on a tape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expstore.rollout.recorders.packing import AnyPacker, Packed
from expstore.schema.agents import ACTIVE, AGENT_FLAGS
from expstore.schema.arrays import Array
from expstore.schema.columns import Column
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import split_key

MARKS = (ACTIVE, *AGENT_FLAGS)


class JointReward(dict[str, Any]):
    """A reward for each agent's name. `marks` has the bools of `MARKS`, agent after agent."""

    marks: list[bool]

    def mark_columns(self) -> list[Column]:
        paths = (split_key(name, (root,)) for name in self for root in MARKS)
        return [Column(path, DTYPES["bool"]) for path in paths]


class JointRewardPacker:
    """Packs a `JointReward`, given a packer for each agent's name and the columns of its marks."""

    def __init__(self, packers: Mapping[str, AnyPacker], marks: Sequence[Column]) -> None:
        self._packers = packers
        self._marks = marks

    def pack(self, reward: JointReward) -> Packed:
        rewards = [packer.pack(reward[name]) for name, packer in self._packers.items()]
        return bytes(reward.marks), *rewards

    def unpack(self, packed: Sequence[Packed]) -> dict[str, Array]:
        """An array for each column of rewards and of marks."""
        marks, *rewards = zip(*packed, strict=True)
        by_column = np.frombuffer(b"".join(marks), bool).reshape(len(packed), -1).T.copy()
        values = {column.name: row for column, row in zip(self._marks, by_column, strict=True)}
        for packer, own in zip(self._packers.values(), rewards, strict=True):
            values[packer.column.name] = packer.unpack(own)
        return values
