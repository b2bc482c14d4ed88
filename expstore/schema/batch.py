"""A user's batch on its way in: flattened, measured, checked against columns, then copied."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from expstore.errors import ArgumentError, SchemaError
from expstore.schema.arrays import Array, DType, has_fixed_size
from expstore.schema.block import Block
from expstore.schema.casting import Value, as_value, check, column_for, convert
from expstore.schema.columns import FLAGS, HAS_NEXT, Column, Schema
from expstore.schema.flags import ignored_flag
from expstore.schema.kinds.table import kind_of
from expstore.schema.nesting import Path, leaves, lookup, name_of, root_of, with_root
from expstore.schema.streams import Key, checked_stream
from expstore.schema.successors import without_implied_finals

_EPISODE_AND_T_BYTES = 16


class Incoming:
    """A batch as arrays of equal length, which share the caller's memory until `blocks` copies.

    A `whole_episode` may have one observation more than it has steps.
    """

    def __init__(self, batch: Mapping[str, Any], *, whole_episode: bool = False) -> None:
        if not isinstance(batch, Mapping):
            raise ArgumentError(f"a batch is a dict of arrays, got {type(batch).__name__}")
        self._paths: dict[str, Path] = {}
        self._values: dict[str, Value] = {}
        for path, given in leaves(batch):
            self._add(path, given)
        if whole_episode:
            self._split_extra_obs()
        self.rows = self._count_rows()
        # For each column of no fixed size, this has what each row takes outside the array.
        self._bytes_beside = [
            kind_of(array).bytes_beside(array)
            for array, _ in self._values.values()
            if not has_fixed_size(array.dtype)
        ]

        # What readers add is understood or dropped, so that what was read can be written.
        self._values.pop("t", None)
        self._values.pop("ring_index", None)
        episode = self._values.pop("episode", None)
        self.episode = None if episode is None else episode.array
        has_next = self._values.pop("has_next", None)
        self._has_next = None if has_next is None else convert(HAS_NEXT, has_next.array)
        # The parts of `next_obs` are kept apart, under the names of the same parts of `obs`.
        self._next = {
            with_root(name, "obs"): self._values.pop(name) for name in self._under("next_obs")
        }
        if self._next and self._next.keys() != set(self._under("obs")):
            raise SchemaError(
                f"next_obs must have the same parts as obs: expected {self._under('obs')}, "
                f"received {list(self._next)}"
            )

    def _add(self, path: Path, given: object) -> None:
        name = name_of(path)
        if name in self._values:
            raise SchemaError(f"column {name!r} is given twice")
        value = as_value(name, given)
        if value.array.ndim == 0:
            is_in_tuple = isinstance(path[-1], int)
            hint = "a tuple means nesting, so use a list" if is_in_tuple else "wrap it in a list"
            raise SchemaError(
                f"column {name!r}: expected a leading row axis, received a scalar; {hint}"
            )
        self._paths[name] = path
        self._values[name] = value

    @property
    def given(self) -> list[str]:
        """The names of the columns that the batch has values for."""
        return [*self._values, *(with_root(name, "next_obs") for name in self._next)]

    @property
    def ignored_flag(self) -> str | None:
        """The name of a column such as `done`, if the batch has one in place of a flag."""
        return ignored_flag(self._values)

    def _under(self, root: str) -> list[str]:
        return [name for name in self._values if root_of(name) == root]

    def _split_extra_obs(self) -> None:
        """Turn T+1 observations into T of `obs` and T of `next_obs`."""
        obs = self._under("obs")
        others = {len(value.array) for name, value in self._values.items() if name not in obs}
        lengths = {len(self._values[name].array) - 1 for name in obs}
        if len(others) == 1 and lengths == others and not self._under("next_obs"):
            for name in obs:
                array, is_python = self._values[name]
                self._values[name] = Value(array[:-1], is_python)
                self._values[with_root(name, "next_obs")] = Value(array[1:], is_python)

    def _count_rows(self) -> int:
        lengths = {name: len(value.array) for name, value in self._values.items()}
        if not lengths:
            raise SchemaError("the batch has no columns")
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"columns must have the same number of rows, received {lengths}")
        return next(iter(lengths.values()))

    def new_columns(self, schema: Schema, declared: Mapping[str, DType]) -> list[Column]:
        """The columns that `schema` lacks. Raises `SchemaError` if any value does not fit."""
        new = []
        for name, value in self._values.items():
            array = value.array
            column = column_for(self._paths[name], array.dtype, array.shape[1:], schema, declared)
            rounding = lookup(declared, name) is not None
            check(column, value, rounding=rounding)
            if name in self._next:
                check(column.under("next_obs"), self._next[name], rounding=rounding)
            if name not in schema:
                new.append(column)
        return new

    def streams(self, stream: Any) -> Key | Array:
        """The caller's `stream`, checked, or else the batch's `episode` column."""
        if self.episode is not None and not (type(stream) is int and stream == 0):
            raise ArgumentError("the batch's 'episode' column is its stream; give one or the other")
        return checked_stream(stream if self.episode is None else self.episode, self.rows)

    def done(self) -> Array:
        """Whether each row is terminated or truncated."""
        done = np.zeros(self.rows, bool)
        for flag in FLAGS:
            if flag in self._values:
                done |= self._values[flag].array.astype(bool, copy=False)
        return done

    def blocks(self, schema: Schema, episode: Array, t: Array, max_bytes: int) -> Iterator[Block]:
        """Copies of the rows in the schema's dtypes, about `max_bytes` at a time."""
        values = [*self._values.items(), *self._next.items()]
        row_bytes = _EPISODE_AND_T_BYTES + sum(schema[name].row_bytes for name, _ in values)
        starts: Iterable[int] = range(0, self.rows, max(1, max_bytes // row_bytes))
        if self._bytes_beside:
            sizes = sum(self._bytes_beside) + row_bytes
            block_numbers = (np.cumsum(sizes) - sizes) // max_bytes
            starts = np.flatnonzero(np.diff(block_numbers, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, self.rows]):
            part = slice(start, stop)
            block = Block(stop - start, {"episode": episode[part], "t": t[part]})
            for name, value in self._values.items():
                block.put(name, np.array(value.array[part], schema[name].dtype, order="C"))
            for flag in FLAGS:
                if flag not in self._values:
                    block.put(flag, np.zeros(block.rows, bool))
            yield self._with_finals(block, part, schema)

    def _with_finals(self, block: Block, part: slice, schema: Schema) -> Block:
        for name, value in self._next.items():
            final = with_root(name, "final_obs")
            block.put(final, value.array[part].astype(schema[name].dtype, copy=False))
            if self._has_next is not None:
                block.nullify(final, ~self._has_next[part])
        # Most of next_obs is dropped here, so only what is left gets copied.
        block = without_implied_finals(block)
        for name in block.names_under("final_obs"):
            block.values[name] = block[name].copy()
        return block
