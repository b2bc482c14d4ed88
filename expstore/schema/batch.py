"""A user's batch on its way in: flattened, measured, checked against columns, then copied."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from expstore.errors import ArgumentError, SchemaError
from expstore.schema.arrays import CELLS, Array, DType, copied, has_fixed_size
from expstore.schema.block import Block
from expstore.schema.casting import Value, check, convert
from expstore.schema.cells.accepting import accepted, as_rows, check_sizes_of_steps, column_of
from expstore.schema.cells.clips import with_picture_cells
from expstore.schema.cells.padding import LENGTHS, unpadded
from expstore.schema.codecs.codec import Codec
from expstore.schema.columns import FLAGS, HAS_NEXT, Column, Schema, is_uneven
from expstore.schema.containers import BatchLike, as_dicts
from expstore.schema.declarations import NO_CODECS, Declared, varies_in_length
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

    def __init__(self, batch: BatchLike, *, whole_episode: bool = False) -> None:
        self._paths: dict[str, Path] = {}
        self._values: dict[str, Value] = {}
        for path, given in leaves(as_dicts(batch)):
            self._add(path, given)
        self._drop_axis_of_flags()
        if whole_episode:
            self._split_extra_obs()
        self.rows = self._count_rows()

        # `new_columns` puts the values here as blocks will take them, by the same names.
        self._accepted: dict[str, Array] = {}
        self._accepted_next: dict[str, Array] = {}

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
        value = as_rows(name, given)
        if value.array.ndim == 0:
            is_in_tuple = isinstance(path[-1], int)
            hint = "a tuple means nesting, so use a list" if is_in_tuple else "wrap it in a list"
            raise SchemaError(
                f"column {name!r}: expected a leading row axis, received a scalar; {hint}"
            )
        self._paths[name] = path
        self._values[name] = value

    def _drop_axis_of_flags(self) -> None:
        """TorchRL gives the flags and the reward a last axis of size 1, which a flag cannot keep.

        The reward loses it with them, or a learner's arithmetic on both would broadcast.
        """
        values = self._values
        if any(flag in values and values[flag].array.shape[1:] == (1,) for flag in FLAGS):
            for name in (*FLAGS, "reward"):
                if name in values and values[name].array.shape[1:] == (1,):
                    values[name] = Value(values[name].array[:, 0], values[name].is_python)

    @property
    def given(self) -> list[str]:
        """The names of the columns that the batch has values for."""
        return [*self._values, *(with_root(name, "next_obs") for name in self._next)]

    @property
    def ignored_flag(self) -> str | None:
        """The name of a column such as `done`, if the batch has one in place of a flag."""
        return ignored_flag(self._values)

    def _under(self, root: str) -> list[str]:
        # Every write asks this several times, and the first test is much the quicker.
        return [name for name in self._values if name.startswith(root) and root_of(name) == root]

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

    def new_columns(
        self,
        schema: Schema,
        declared: Mapping[str, Declared],
        codecs: Mapping[str, Codec] = NO_CODECS,
    ) -> list[Column]:
        """The columns that `schema` lacks. Raises `SchemaError` if any value does not fit."""
        self._remove_padding(schema, declared)
        new = []
        cells = []
        for name, value in self._values.items():
            column = column_of(self._paths[name], value, schema, declared, codecs)
            rounding = lookup(declared, name) is not None
            self._accepted[name] = _checked(column, value, rounding)
            if name in self._next:
                following = column.under("next_obs")
                self._accepted_next[name] = _checked(following, self._next[name], rounding)
            if name not in schema:
                new.append(column)
            if is_uneven(column):
                cells.append(self._accepted[name])
        check_sizes_of_steps(cells)
        return new

    def _remove_padding(self, schema: Schema, declared: Mapping[str, Declared]) -> None:
        """Cut padded arrays back to the `lengths` that a reader gave with them."""
        for key in self._under(LENGTHS):
            if key == LENGTHS:
                continue
            name = key.removeprefix(f"{LENGTHS}/")
            values = self._values
            if root_of(name) == "next_obs":
                name = with_root(name, "obs")
                values = self._next
            if name in values and varies_in_length(name, schema, declared):
                lengths = self._values.pop(key).array
                values[name] = Value(unpadded(name, values[name].array, lengths), False)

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

    def blocks(
        self, schema: Schema, episode: Array, t: Array, max_bytes: int, order: Array | None = None
    ) -> Iterator[Block]:
        """Copies of the rows in the schema's dtypes, about `max_bytes` at a time.

        Call `new_columns` first. If the rows are to come in another `order`, that has their
        positions, and `episode` and `t` are in that order already.
        """
        values = [*self._accepted.items(), *self._accepted_next.items()]
        row_bytes = _EPISODE_AND_T_BYTES + sum(schema[name].row_bytes for name, _ in values)
        starts: Iterable[int] = range(0, self.rows, max(1, max_bytes // row_bytes))
        # For each column of no fixed size, this has what each row takes outside the array.
        bytes_beside = [
            kind_of(array).bytes_beside(array)
            for _, array in values
            if not has_fixed_size(array.dtype)
        ]
        if bytes_beside and self.rows:
            sizes = reduce(np.add, bytes_beside) + row_bytes
            starts = _starts_of_blocks(sizes if order is None else sizes[order], max_bytes)
        for start, stop in pairwise([*starts, self.rows]):
            part = slice(start, stop)
            block = Block(stop - start, {"episode": episode[part], "t": t[part]})
            rows = part if order is None else order[part]
            for name, array in self._accepted.items():
                block.put(name, _copy_of(array, rows, _dtype(array, schema[name])))
            for flag in FLAGS:
                if flag not in self._values:
                    block.put(flag, np.zeros(block.rows, bool))
            yield self._with_finals(block, rows, schema) if self._next else block

    def _with_finals(self, block: Block, rows: slice | Array, schema: Schema) -> Block:
        for name, array in self._accepted_next.items():
            final = with_root(name, "final_obs")
            given = array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)
            block.put(final, given.astype(_dtype(array, schema[name]), copy=False))
            if self._has_next is not None:
                block.nullify(final, ~self._has_next[rows])
        # Most of next_obs is dropped here, so only what is left gets copied.
        block = without_implied_finals(with_picture_cells(block, schema))
        for name in block.names_under("final_obs"):
            block.values[name] = copied(block[name])
        return block


def _copy_of(array: Array, rows: slice | Array, dtype: DType) -> Array:
    if isinstance(rows, slice):
        return np.array(array[rows], dtype, order="C")
    return array.take(rows, axis=0).astype(dtype, copy=False)


def _starts_of_blocks(sizes: Array, max_bytes: int) -> Iterable[int]:
    """Where to cut rows of these sizes, of which there are some."""
    # Most batches are small, and for them the search would take as long as the copying.
    if sizes.sum() <= max_bytes:
        return [0]
    block_numbers = (np.cumsum(sizes) - sizes) // max_bytes
    starts: list[int] = np.flatnonzero(np.diff(block_numbers, prepend=-1)).tolist()
    return starts


def _checked(column: Column, value: Value, rounding: bool) -> Array:
    """Rows that fit the column. Cells are converted at once, since only that shows if they do."""
    if value.array.dtype == CELLS or is_uneven(column):
        return accepted(column, value, rounding=rounding)
    check(column, value, rounding=rounding)
    return value.array


def _dtype(rows: Array, column: Column) -> DType:
    """The dtype in which a block holds these rows."""
    return CELLS if rows.dtype == CELLS else column.dtype
