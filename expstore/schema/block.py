"""Blocks: rows in memory, as they pass between writers, shards, tables and rings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from expstore.schema.arrays import Array, has_fixed_size
from expstore.schema.columns import Column
from expstore.schema.kinds.table import kind_of
from expstore.schema.nesting import root_of

# Searching for one row's place costs about as much as counting through this many rows.
_FEW = 16


@dataclass
class Block:
    """Some `rows`, as one array for each flat column name. Columns may have nulls.

    A column of nothing but nulls is absent. One with some nulls has a mask in `present`, and its
    array in `values` holds only the rows that are present. Each episode's rows are in `t` order,
    but episodes may interleave. A *run* is a stretch of adjacent rows of one episode.
    """

    rows: int
    values: dict[str, Array] = field(default_factory=dict)
    present: dict[str, Array] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Array:
        return self.values[name]

    def put(self, name: str, values: Array, present: Array | None = None) -> None:
        """Set a column. If there are fewer values than rows, the mask says where they are."""
        self.present.pop(name, None)
        if len(values) == 0:
            self.values.pop(name, None)
            return
        self.values[name] = values
        if present is not None and len(values) < self.rows:
            self.present[name] = present

    def put_at(self, name: str, values: Array, positions: Array | Sequence[int]) -> None:
        """Set a column that has values only at these increasing positions."""
        present = np.zeros(self.rows, bool)
        present[positions] = True
        self.put(name, values, present)

    def nullify(self, name: str, rows: Array) -> None:
        """Make a column null in the rows where the mask is true."""
        present = self.mask(name)
        if (rows & present).any():
            # For rows that are arrays, `compress` is several times as quick as an index.
            self.put(name, self[name].compress(~rows[present], axis=0), present & ~rows)

    def mask(self, name: str) -> Array:
        """True for the rows that have a value."""
        if name in self.present:
            return self.present[name]
        return np.full(self.rows, name in self.values)

    def is_full(self, name: str) -> bool:
        """Whether the column has a value in every row."""
        return name in self.values and name not in self.present

    def filled(self, column: Column, fill: object) -> Array:
        """One value a row, with `fill` in place of nulls."""
        if self.is_full(column.name):
            return self[column.name]
        dense = column.kind.empty(self.rows)
        dense[...] = fill
        if column.name in self.values:
            dense[self.present[column.name]] = self[column.name]
        return dense

    def names_under(self, root: str) -> list[str]:
        return [name for name in self.values if root_of(name) == root]

    @property
    def done(self) -> Array:
        """Whether each row is terminated or truncated."""
        done: Array = self["terminated"] | self["truncated"]
        return done

    @property
    def nbytes(self) -> int:
        """About how much memory the values keep alive, or will take once facts are table rows."""
        return sum(
            values.nbytes if has_fixed_size(values.dtype) else _bytes_with_objects(name, values)
            for name, values in self.values.items()
        )

    def bytes_before_rows(self) -> Array:
        """For each row, about how much memory the rows before it take, without their facts."""
        sizes = np.zeros(self.rows, np.int64)
        for name, values in self.values.items():
            if len(values) and not name.startswith("/"):
                beside = kind_of(values).bytes_beside(values)
                sizes[self.mask(name)] += values.nbytes // len(values) + beside
        return np.cumsum(sizes) - sizes

    def select(self, names: Iterable[str]) -> Block:
        """A block of the named columns, which shares their arrays. Absent ones stay absent."""
        block = Block(self.rows)
        for name in names:
            if name in self.values:
                block.put(name, self[name], self.present.get(name))
        return block

    def slice(self, start: int, stop: int) -> Block:
        stop = min(stop, self.rows)
        block = Block(stop - start)
        for name, values in self.values.items():
            if (mask := self.present.get(name)) is None:
                block.put(name, values[start:stop])
            else:
                before, within = np.count_nonzero(mask[:start]), np.count_nonzero(mask[start:stop])
                block.put(name, values[before : before + within], mask[start:stop])
        return block

    def take(self, positions: Array) -> Block:
        block = Block(len(positions))
        for name, values in self.values.items():
            if (mask := self.present.get(name)) is None:
                block.put(name, values.take(positions, axis=0))
            else:
                kept = mask[positions]
                block.put(name, values.take(_ranks(mask, positions[kept]), axis=0), kept)
        return block

    def filter(self, keep: Array) -> Block:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    @staticmethod
    def concat(blocks: Sequence[Block]) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        joined = Block(sum(block.rows for block in blocks))
        for name in dict.fromkeys(name for block in blocks for name in block.values):
            values = np.concatenate([block[name] for block in blocks if name in block.values])
            masks = [block.mask(name) for block in blocks] if len(values) < joined.rows else None
            joined.put(name, values, np.concatenate(masks) if masks else None)
        return joined

    def in_runs(self) -> Block:
        """The same rows, ordered by (episode, t), so that each episode is one run."""
        order = self.run_order()
        return self if order is None else self.take(order)

    def runs(self) -> Iterator[tuple[int, int]]:
        """Where each run starts and stops."""
        starts = np.flatnonzero(np.diff(self["episode"], prepend=-1))
        return pairwise([*starts.tolist(), self.rows])

    def run_order(self) -> Array | None:
        """The positions that order the rows by (episode, t), or None if they already are."""
        episode = self["episode"]
        return None if (episode[1:] >= episode[:-1]).all() else stable_order(episode)


def stable_order(keys: Array) -> Array:
    """The positions that sort the keys, leaving equal keys in their order."""
    if keys.dtype.kind in "iu" and keys.itemsize > 2:
        low = keys.min()
        if int(keys.max()) - int(low) < 2**16:
            # NumPy sorts 16-bit keys by radix, which is several times as fast.
            keys = (keys - low).astype(np.uint16)
    return np.argsort(keys, kind="stable")


def _ranks(mask: Array, positions: Array) -> Array:
    """For each of these positions, how many earlier rows the mask has."""
    ranks: Array
    if len(positions) * _FEW < len(mask):
        ranks = np.searchsorted(np.flatnonzero(mask), positions)
    else:
        ranks = np.cumsum(mask)[positions] - 1
    return ranks


def _bytes_with_objects(name: str, values: Array) -> int:
    # Of the columns that hold objects, only those of facts have such names.
    if name.startswith("/"):
        return len(values) * (256 + max(len(repr(values[0])), len(repr(values[-1]))))
    return values.nbytes + int(kind_of(values).bytes_beside(values).sum())
