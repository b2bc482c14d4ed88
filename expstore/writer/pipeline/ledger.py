"""Episode rows, worked out from the steps that pass through a writer."""

from collections.abc import Collection, Iterator
from itertools import repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from expstore.schema.agents import ACTIVE, STORED_RETURN, agents_among, stored_returns
from expstore.schema.arrays import Array, is_numeric
from expstore.schema.block import Block
from expstore.schema.episode_rows import table_of
from expstore.schema.episodes import (
    END_FACTS,
    ENDED_AT,
    EPISODE_SCHEMA,
    START_FACTS,
    STARTED_AT,
    WIDENING,
)
from expstore.schema.kinds.table import kind_of
from expstore.storage.shards.arrow import spread

# An episode that has not ended carries these over to its next steps.
_CARRIED = ("episode", "partial_return", STARTED_AT, START_FACTS)
_OUTCOMES = ("unfinished", "truncated", "terminated")
_INFO_TYPES = {"b": bool, "i": int, "u": int, "f": float, "T": str}


class Ledger:
    """Follows each episode's length and return, and makes a row for it whenever it gets steps.

    `has_steps` says whether the store keeps those steps too.
    """

    def __init__(self, has_steps: bool) -> None:
        self._has_steps = has_steps
        self._open = Block(0)  # This has a row for each episode that may go on.
        self._tables: list[pa.Table] = []
        self.nbytes = 0

    def add(self, block: Block) -> None:
        """Account for steps that are ordered by (episode, t)."""
        episode = block["episode"]
        opens_run = np.append(True, episode[1:] != episode[:-1])
        firsts = np.flatnonzero(opens_run)
        lasts = np.append(firsts[1:], block.rows) - 1

        # The summary has one row for each episode in the block.
        starts = firsts[block["t"][firsts] == 0]
        started = block.select(["episode", STARTED_AT, START_FACTS]).take(starts)
        summary = Block.concat([self._withdraw(episode[firsts]), started]).in_runs()
        summary_row = np.cumsum(opens_run) - 1
        if "reward" in block.values:
            _add_rewards(summary, "partial_return", block, "reward", summary_row)
        else:
            _add_rewards_of_agents(summary, block, summary_row)

        endings = ["t", "terminated", "truncated", ENDED_AT, END_FACTS, *_scalar_infos(block)]
        last = block.select(endings).take(lasts)
        summary.values |= last.values
        summary.present |= last.present
        carried = summary.select([*_CARRIED, *stored_returns(summary.values)])
        self._open = Block.concat([self._open, carried.filter(~summary.done)])
        for table in self._to_tables(summary):
            self._tables.append(table)
            self.nbytes += table.nbytes

    def forget(self, episodes: Collection[int]) -> None:
        """Stop following these episodes, which stay unfinished."""
        self._withdraw(np.fromiter(episodes, np.int64))

    def take(self) -> list[pa.Table]:
        """Remove and return the rows for every step that was added since the last call."""
        tables, self._tables = self._tables, []
        self.nbytes = 0
        return tables

    def _withdraw(self, episodes: Array) -> Block:
        """Remove and return the rows of those of these episodes that are open."""
        if not self._open.rows:
            return Block(0)
        is_wanted = np.isin(self._open["episode"], episodes)
        withdrawn = self._open.filter(is_wanted)
        self._open = self._open.filter(~is_wanted)
        return withdrawn

    def _to_tables(self, summary: Block) -> Iterator[pa.Table]:
        columns = self._step_columns(summary)
        for name, values in _facts(summary):
            types = set(map(type, values)) - {NoneType}
            if len(types) > 1:
                # A table holds a tag in one type, so these episodes need more than one table.
                matching = np.array(list(map(type, values))) == types.pop()
                yield from self._to_tables(summary.filter(matching))
                yield from self._to_tables(summary.filter(~matching))
                return
            if types:
                is_tag = name not in EPISODE_SCHEMA.names
                arrow_type = WIDENING[types.pop()] if is_tag else EPISODE_SCHEMA.field(name).type
                given = pa.array(values, arrow_type)
                columns[name] = given.fill_null(columns[name]) if name == "outcome" else given
        yield table_of(columns)

    def _step_columns(self, summary: Block) -> dict[str, pa.Array]:
        def column(name: str, arrow_type: pa.DataType, keep: Array | None = None) -> pa.Array:
            present = summary.mask(name) if keep is None else summary.mask(name) & keep
            if not present.any():
                return pa.nulls(summary.rows, arrow_type)
            values = summary.select([name]).filter(present)[name]
            return spread(kind_of(values).elements_to_arrow(values).cast(arrow_type), present)

        done = summary.done
        outcome = np.where(summary["terminated"], 2, summary["truncated"])
        columns = {
            "episode": pa.array(summary["episode"]),
            "episode_length": pa.array(summary["t"] + 1),
            "episode_return": column("partial_return", pa.float64(), done),
            "partial_return": column("partial_return", pa.float64()),
            "outcome": pa.array(_OUTCOMES).take(outcome),
            "started_at": column(STARTED_AT, EPISODE_SCHEMA.field("started_at").type),
            "ended_at": column(ENDED_AT, EPISODE_SCHEMA.field("ended_at").type),
            "_has_steps": pa.repeat(self._has_steps, summary.rows),
        }
        for name in stored_returns(summary.values):
            columns[name] = column(name, pa.float64(), done)
        for name in _scalar_infos(summary):
            if (summary.mask(name) & done).any():
                columns[name] = column(name, WIDENING[_INFO_TYPES[summary[name].dtype.kind]], done)
        return columns


def _add_rewards(summary: Block, total: str, block: Block, name: str, summary_row: Array) -> None:
    """Add the column `name` to `total` in step order, so that no bit depends on rotation."""
    reward = block.values.get(name)
    if reward is None or not is_numeric(reward.dtype) or reward[0].size != 1:
        return
    continued = np.flatnonzero(summary.mask(total))
    bins = np.append(continued, summary_row[block.mask(name)])
    with np.errstate(invalid="ignore"):
        terms = np.append(summary.values.get(total, []), reward.astype(np.float64))
    rewarded = np.bincount(bins, minlength=summary.rows) > 0
    summary.put(total, np.bincount(bins, terms, summary.rows)[rewarded], rewarded)


def _add_rewards_of_agents(summary: Block, block: Block, summary_row: Array) -> None:
    """Add to each agent's return, and make the episode's the sum of those, in order of name."""
    for agent in agents_among(block.values):
        name = f"reward/{agent}"
        rewards = block.select([name])
        # Other episodes of the block may have brought the agent's column.
        rewards.nullify(name, ~block.mask(f"{ACTIVE}/{agent}"))
        _add_rewards(summary, STORED_RETURN + agent, rewards, name, summary_row)
    if returns := sorted(stored_returns(summary.values)):
        summary.put("partial_return", np.empty(0))
        for name in returns:
            _add_rewards(summary, "partial_return", summary, name, np.arange(summary.rows))


def _scalar_infos(block: Block) -> list[str]:
    # No type of the episodes table holds every uint64.
    return [
        name
        for name, values in block.values.items()
        if name.startswith("info/")
        and values.ndim == 1
        and values.dtype.kind in _INFO_TYPES
        and values.dtype != np.uint64
    ]


def _facts(summary: Block) -> Iterator[tuple[str, list[Any]]]:
    """Each fact that some episode started or ended with, such as a tag, and its value in each."""
    for column in (START_FACTS, END_FACTS):
        if column in summary.values:
            facts = np.full(summary.rows, {}, object)
            facts[summary.mask(column)] = summary[column]
            for name in sorted(set().union(*summary[column])):
                yield name, list(map(dict.get, facts, repeat(name)))
