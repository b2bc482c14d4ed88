"""A source's columns of steps, checked and fitted to the store's."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from expstore.convert import names
from expstore.convert.containers.cells import Leaf, child_path, leaves
from expstore.convert.ingest.trajectories import KEYS, Trajectories
from expstore.convert.names import AGENT, DONE, ENDS, POLICY
from expstore.convert.options import Notes, Options
from expstore.convert.own_exports import Paths
from expstore.errors import SchemaError
from expstore.schema.arrays import Array, DType, is_numeric
from expstore.schema.block import Block
from expstore.schema.casting import Value, check, is_lossless
from expstore.schema.columns import FLAGS, Column, Schema
from expstore.schema.kinds.kind import STRING
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Path, lookup, name_of, root_of, with_root
from expstore.schema.successors import has_final, successors, without_implied_finals

_MARKS = (*FLAGS, "done", "has_next", ENDS)
# In other people's data these say where episodes end and whose they are. A store may have columns
# of the same names, so they go by other names on their way to `Trajectories`.
_ROLES = {"done": DONE, "agent": AGENT}
_CORE = ("obs", "next_obs", "action", "reward")
_TIME_LIMIT = "info/TimeLimit.truncated"
_JUMPS = (
    "# step(s) [has|have] a next observation that is not the following step's; that is kept, "
    "and if episodes end there without a flag, pass --time-limit"
)


class Sink(Protocol):
    @property
    def schema(self) -> Schema: ...
    def define(self, columns: Sequence[Column]) -> None: ...
    def new_ids(self, episodes: int) -> Array: ...
    def add(self, block: Block, unfinished: Iterable[int] = ()) -> None: ...


class TooNarrow(Exception):  # noqa: N818 (it is no error, but a request to start again)
    """Later rows need a wider dtype than the first ones gave a column, or JSON text if None."""

    def __init__(self, name: str, dtype: DType | None) -> None:
        self.name, self.dtype = name, dtype


class Steps:
    """`widened` is what earlier tries have learnt from `TooNarrow`, or None if there is one try."""

    def __init__(
        self, sink: Sink, options: Options, notes: Notes, widened: Mapping[str, DType | None] | None
    ) -> None:
        self._sink, self._options, self._notes, self._widened = sink, options, notes, widened
        self._fixed = sink.schema
        self.rows = self.episodes = 0
        # The source's own names for every column so far.
        self.seen: set[str] = set()
        self.trajectories = Trajectories(sink.new_ids, options, notes)
        self._counts_steps: bool | None = None
        # The columns of the rows being added that came from a store.
        self._own_names: set[str] = set()

    def begin(self, known: int, reopened: Collection[int]) -> None:
        """Another source starts. The arguments are those of `Trajectories`."""
        unfinished, self._counts_steps = self.trajectories.unfinished, None
        self.trajectories = Trajectories(
            self._sink.new_ids, self._options, self._notes, known, reopened
        )
        self.trajectories.unfinished = unfinished

    def has_seen(self, name: str) -> bool:
        return names.mapped(self.seen, {name: ""}).keys() != self.seen

    def mapped(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """The columns under the names that the user gave them."""
        self.seen.update(columns)
        given = names.mapped(columns, self._options.rename)
        if len(set(given.values())) < len(given):
            raise ValueError(f"two columns are mapped to the same name: {given}")
        return {name: columns[header] for header, name in given.items()}

    def named(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return self.ours(self.mapped(columns), "steps")

    def ours(self, columns: Mapping[str, Any], table: str) -> dict[str, Any]:
        """The columns under our names for those of this table."""
        found = names.canonical(columns, table)
        for name, rivals in names.rivals(found, table):
            self._notes.add(f"{name!r} was taken as {found[name]!r}, and not {rivals}; see --map")
        return {found[name]: cells for name, cells in columns.items()}

    def split_own(
        self, columns: Mapping[str, Any], paths: Paths
    ) -> tuple[dict[Path, Any], dict[str, Any]]:
        """The columns that we exported, and those that the user has renamed or added since."""
        own, others = {}, {}
        for name, cells in self.mapped(columns).items():
            if name in paths and cells is columns[name]:
                own[paths[name]] = cells
            else:
                others[name] = cells
        return own, others

    def add_own(
        self, own: Mapping[Path, Any], others: Mapping[str, Any], facts: Mapping[str, Any]
    ) -> None:
        """Add both parts from `split_own`. No other column is an alias for one that we exported."""
        taken = {path[0] for path in own}
        named = {
            name if root_of(alias) in taken else alias: others[name]
            for name, alias in names.canonical(others, "steps").items()
        }
        if twice := named.keys() & set(map(name_of, own)):
            raise ValueError(f"two of its columns are named {twice.pop()!r}")
        self.add(named, facts, own=own)

    def add(
        self,
        columns: Mapping[str, Any],
        facts: Mapping[str, Any],
        *,
        is_rllib: bool = False,
        own: Mapping[Path, Any] | None = None,
    ) -> None:
        """Columns under our names, in any form that `cells.leaves` takes.

        `own` has more columns by path. They came from a store, and go back as they are.
        """
        found = [leaf for path, cells in (own or {}).items() for leaf in leaves(path, cells)]
        self._own_names = {name_of(leaf.path) for leaf in found}
        found += [
            leaf
            for name, cells in columns.items()
            for leaf in leaves((name,) if name.startswith("/") else child_path(name), cells)
        ]
        lengths = {name_of(leaf.path): len(leaf.present) for leaf in found}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"its columns differ in length: {lengths}")
        if not found:
            return
        block = self._block(found, is_rllib)
        self._settle_flags(block)
        block = self.trajectories.assign(block, facts, is_rllib=is_rllib)
        if block.rows:
            block = without_implied_finals(block)
            jumps = has_final(block) & (successors(block) >= 0)
            self._notes.add(_JUMPS, np.count_nonzero(jumps))
            self.episodes += int(np.count_nonzero(block["t"] == 0))
        self.rows += block.rows
        self._sink.add(block, self.trajectories.unfinished)
        self.trajectories.unfinished = []

    def _block(self, found: list[Leaf], is_rllib: bool) -> Block:
        block, finals = Block(len(found[0].present)), []
        for leaf in found:
            name = name_of(leaf.path)
            role = _ROLES.get(name, name)
            if leaf.path[0] in _ROLES and name in self._own_names:
                self._put(block, name, leaf)
            elif leaf.path[0] in _MARKS and name not in _MARKS:
                raise ValueError(f"column {leaf.path[0]!r} has parts, and is not a flag a step")
            elif name in _MARKS:
                block.put(role, _flags(name, leaf))
            elif role in KEYS:
                block.put(role, _ids(name, leaf))
            elif leaf.path[0] == "next_obs":
                finals.append(leaf)
            elif name != "t":
                self._put(block, name, leaf)
        for leaf in finals:
            name = with_root(name_of(leaf.path), "obs")
            if name not in self._sink.schema:
                raise ValueError(f"it has {name_of(leaf.path)!r}, but no {name!r}")
            self._put(
                block, with_root(name, "final_obs"), leaf._replace(path=("obs", *leaf.path[1:]))
            )
        if (has_next := block.values.pop("has_next", None)) is not None:
            for name in block.names_under("final_obs"):
                block.nullify(name, ~has_next)
        for leaf in found:
            if leaf.path == ("t",):
                self._put_t(block, leaf, is_rllib)
        return block

    def _settle_flags(self, block: Block) -> None:
        """Leave `done` only where nothing says how the episode ended."""
        terminated, truncated, done, ends = (
            block.values.get(name, np.zeros(block.rows, bool)) for name in (*FLAGS, DONE, ENDS)
        )
        given = block.values.keys() & FLAGS
        unexplained = done & ~terminated & ~truncated
        if not given and _TIME_LIMIT in block.values and block[_TIME_LIMIT].dtype == bool:
            truncated = unexplained & block.filled(Column((_TIME_LIMIT,), DTYPES["bool"]), False)
        elif given == {"truncated"}:
            terminated = unexplained
        elif given == {"terminated"} and self._options.done_as is None:
            truncated = unexplained
            self._notes.add(
                "# episode(s) that [is|are] done but not terminated [was|were] marked truncated",
                truncated.sum(),
            )
        done = unexplained & ~terminated & ~truncated
        block.values |= {"terminated": terminated, "truncated": truncated, DONE: done, ENDS: ends}

    def _put_t(self, block: Block, leaf: Leaf, is_rllib: bool) -> None:
        """A `t` that is a time, or counts in strides, says nothing of missing steps."""
        t = _scalars(leaf.values) if isinstance(leaf.values, np.ndarray) else np.empty(0, STRING)
        is_whole = t.ndim == 1 and t.dtype.kind in "iuf" and bool(leaf.present.all())
        is_whole = is_whole and bool(np.isfinite(t).all() and (t % 1 == 0).all())
        if self._counts_steps is None:
            strides = np.diff(np.unique(t)) if is_whole else t[:0]
            self._counts_steps = is_whole and (
                is_rllib or 2 * int((strides == 1).sum()) >= len(strides)
            )
        if self._counts_steps and is_whole:
            block.put("t", t.astype(np.int64))
        else:
            self._notes.add("'t' does not count steps one by one, so it is kept as 'source_t'")
            self._put(block, "source_t", leaf._replace(path=("source_t",)))

    def _put(self, block: Block, name: str, leaf: Leaf) -> None:
        try:
            block.put(name, self._fitted(leaf), leaf.present)
        except SchemaError as error:
            if self._widened is not None or leaf.path[0] in _CORE:
                raise
            self._notes.skip(f"column {name!r}", f"it does not fit the store ({error})")

    def _fitted(self, leaf: Leaf) -> Array:
        name, values, widened = name_of(leaf.path), leaf.values, self._widened or {}
        column, declared = self._sink.schema.get(name), lookup(self._options.dtypes, name)
        is_text = column is not None and column.is_string and not column.shape
        is_foreign_reward = name == "reward" and name not in self._own_names
        if isinstance(values, list) or is_text or widened.get(name, STRING) is None:
            if isinstance(values, list) and root_of(name) in _CORE:
                raise SchemaError(f"column {name!r} has rows of different shapes or types")
            if isinstance(values, list) or (values.dtype.kind, values.ndim) != ("T", 1):
                self._notes.add(f"column {name!r} varies in shape or type, so it is kept as JSON")
            values = leaf.as_text()
        elif is_foreign_reward or (name == "reward" and column and not column.shape):
            values = _scalars(values)
        if is_foreign_reward and not is_numeric(values.dtype):
            self._notes.add(
                "the rewards are text, so no episode has a return; save them as numbers"
            )
        if column is None:
            dtype = DTYPES["float64"] if is_foreign_reward and values.dtype.kind in "biu" else None
            choices = (declared, widened.get(name), dtype, values.dtype)
            column = Column(leaf.path, next(c for c in choices if c is not None), values.shape[1:])
            self._sink.define([column])
        if declared is not None:
            check(column, Value(values, is_python=False), rounding=True)
            return values.astype(column.dtype, copy=False)
        if (
            values.shape[1:] == column.shape
            and (exact := _exactly(values, column.dtype)) is not None
        ):
            return exact
        raise self._misfit(column, values)

    def _misfit(self, column: Column, values: Array) -> Exception:
        name, received = column.name, Column(column.path, values.dtype, values.shape[1:])
        can_widen = (
            received.shape == column.shape and column.kind.is_numeric and received.kind.is_numeric
        )
        if self._widened is not None and name not in self._fixed:
            wider = np.promote_types(column.dtype, values.dtype) if can_widen else column.dtype
            if wider != column.dtype:
                return TooNarrow(name, wider)
            if root_of(name) not in _CORE:
                return TooNarrow(name, None)
        advice = (
            f"pass --dtype {name}={column.dtype} to permit rounding"
            if can_widen
            else f"import it into a store of its own, or rename it with --map {name}=NAME"
        )
        return SchemaError(f"column {name!r}: expected {column}, received {received}; {advice}")


def _exactly(values: Array, dtype: DType) -> Array | None:
    """The same numbers in this dtype, if it has them. Text has no dtype to go by."""
    if is_lossless(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    if not (is_numeric(values.dtype) and is_numeric(dtype)):
        return None
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        is_same = np.array_equal(cast.astype(values.dtype), values, equal_nan=True)
        return cast if is_same and ((cast < 0) == (values < 0)).all() else None


def _scalars(values: Array) -> Array:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _flags(name: str, leaf: Leaf) -> Array:
    values = _scalars(np.asarray(leaf.values))
    if values.ndim > 1:
        raise ValueError(f"column {name!r} has the shape {values.shape}, and not a flag a step")
    wrong = values[(values != 0) & (values != 1)] if values.dtype.kind in "biuf" else values
    if len(wrong):
        raise ValueError(f"column {name!r} must be true or false, and has {wrong.item(0)!r}")
    flags = np.zeros(len(leaf.present), bool)
    flags[leaf.present] = values != 0
    return flags


def _ids(name: str, leaf: Leaf) -> Array:
    values = leaf.as_text() if isinstance(leaf.values, list) else _scalars(leaf.values)
    if values.ndim > 1 or not leaf.present.all():
        raise ValueError(f"column {KEYS[name] if name == POLICY else name!r} needs one id a row")
    if values.dtype.kind == "f":
        if not ((np.abs(values) < 2**53) & (np.floor(values) == values)).all():
            raise ValueError(
                f"column {name!r} has ids that are not whole, or were rounded to floats; "
                "save them as integers or text"
            )
        return values.astype(np.int64)
    return values
