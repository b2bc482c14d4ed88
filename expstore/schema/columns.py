"""Step columns and the schema that holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from expstore.errors import ArgumentError, NotFoundError, SchemaError
from expstore.schema.arrays import Array, DType
from expstore.schema.kinds.kind import Kind
from expstore.schema.kinds.table import DTYPES, dtype_name, kind_for
from expstore.schema.limits import MAX_COLUMNS, MAX_NESTING, MAX_RANK, MAX_ROW_BYTES
from expstore.schema.nesting import Path, is_under, name_of, root_of
from expstore.support.caching import cached_property
from expstore.support.notices import did_you_mean, warn

# How users choose columns: a name, names, or a test of each flat name. None is the default.
Columns = str | Iterable[str] | Callable[[str], bool] | None

FLAGS = ("terminated", "truncated")
# Names that the store or its readers fill in.
DERIVED = frozenset({"episode", "t", "next_obs", "final_obs", "has_next", "ring_index"})
_LEADING = ("episode", "t", "obs", "action", "reward", *FLAGS)


@dataclass(frozen=True)
class Column:
    """A step column: where it sits in a batch, and the dtype and shape of one row."""

    path: Path
    dtype: DType
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if len(self.path) > MAX_NESTING or len(self.shape) > MAX_RANK:
            raise SchemaError(
                f"column {self.name!r} has more than {MAX_NESTING} levels or {MAX_RANK} axes"
            )
        if not 0 < self.row_bytes <= MAX_ROW_BYTES:
            raise SchemaError(
                f"column {self.name!r} has rows of shape {self.shape}; "
                f"a row must hold between 1 and {MAX_ROW_BYTES:,} bytes"
            )

    @cached_property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def kind(self) -> Kind:
        """What knows how the column's values are checked, stored, and held in a ring."""
        return kind_for(self.dtype, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_string(self) -> bool:
        return dtype_name(self.dtype) == "string"

    @property
    def is_binary(self) -> bool:
        """Whether rows are stored as bytes, as images and other large arrays are."""
        return self.kind.is_packed

    @property
    def source(self) -> str:
        """The name of the written column whose settings apply to this one."""
        return self.under("obs").name if self.path[0] in ("next_obs", "final_obs") else self.name

    def under(self, root: str) -> Column:
        return replace(self, path=(root, *self.path[1:]))

    def empty(self, rows: int) -> Array:
        return np.empty((rows, *self.shape), self.dtype)

    def __str__(self) -> str:
        return dtype_name(self.dtype) + (str(list(self.shape)) if self.shape else "")


EPISODE = Column(("episode",), DTYPES["int64"])
T = Column(("t",), DTYPES["int64"])
HAS_NEXT = Column(("has_next",), DTYPES["bool"])
RING_INDEX = Column(("ring_index",), DTYPES["int64"])
BUILT_IN = (EPISODE, T, *(Column((flag,), DTYPES["bool"]) for flag in FLAGS))


class Schema(Mapping[str, Column]):
    """A store's step columns by flat name. Immutable; columns are only ever added."""

    def __init__(self, columns: Iterable[Column] = BUILT_IN) -> None:
        self._columns = {column.name: column for column in sorted(columns, key=_rank)}

    def __getitem__(self, name: str) -> Column:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Schema({', '.join(f'{name!r}: {column}' for name, column in self.items())})"

    def observations(self, root: str = "obs") -> list[Column]:
        """The leaves of `obs`, renamed to sit under `root`."""
        return [column.under(root) for column in self.values() if column.path[0] == "obs"]

    @cached_property
    def stored(self) -> dict[str, Column]:
        """Every column that a shard may hold."""
        return {**self, **{column.name: column for column in self.observations("final_obs")}}

    @cached_property
    def readable(self) -> dict[str, Column]:
        """Every column that a reader may ask for."""
        following = self.observations("next_obs")
        derived = [*following, HAS_NEXT] if following else []
        return {**self, **{column.name: column for column in derived}}

    def extended(self, columns: Iterable[Column]) -> Schema:
        """This schema with more columns. Raises `SchemaError` if any contradicts it."""
        merged = dict(self._columns)
        for column in columns:
            known = merged.setdefault(column.name, column)
            if (known.dtype, known.shape) != (column.dtype, column.shape):
                raise SchemaError(f"column {column.name!r}: expected {known}, received {column}")
            if known is column and column.path[0] in DERIVED:
                raise SchemaError(f"{column.name!r} is reserved; give the column another name")
        if len(merged) == len(self):
            return self
        if len(merged) > MAX_COLUMNS:
            raise SchemaError(f"a store holds at most {MAX_COLUMNS} step columns")
        if sum(column.row_bytes for column in merged.values()) > MAX_ROW_BYTES:
            raise SchemaError(f"a step holds at most {MAX_ROW_BYTES:,} bytes")
        _check_nesting(merged)
        return Schema(merged.values())


def select(columns: Mapping[str, Column], wanted: Columns) -> list[Column]:
    """The columns with these names; the name of a dict or tuple stands for all its leaves."""
    if callable(wanted):
        return [column for name, column in columns.items() if wanted(name)]
    if not isinstance(wanted, Iterable):
        raise ArgumentError(
            f"columns must be a name, a list of names or a function of a name, got {wanted!r}"
        )
    chosen: dict[str, Column] = {}
    for prefix in [wanted] if isinstance(wanted, str) else wanted:
        found = {name: column for name, column in columns.items() if is_under(name, str(prefix))}
        if not found:
            hint = _closest(str(prefix), columns)
            raise NotFoundError(f"no column {prefix!r}; there are {list(columns)}{hint}")
        chosen |= found
    return list(chosen.values())


def warn_of_unknown_names(option: str, names: Iterable[str], columns: Collection[str]) -> None:
    """Say, in one warning, which names in this option are neither a column nor a parent of one."""
    unknown = [
        f"{name!r}{_closest(name, columns)}"
        for name in map(str, names)
        if not any(is_under(column, name) for column in columns)
    ]
    if unknown:
        warn(
            f"{option}= had no effect for {', '.join(unknown)}, since there is no such column; "
            "correct the name, or leave it out"
        )


def _closest(name: str, columns: Collection[str]) -> str:
    return did_you_mean(name, {*columns, *map(root_of, columns)})


def _rank(column: Column) -> int:
    root = root_of(column.name)
    return _LEADING.index(root) if root in _LEADING else len(_LEADING)


def _check_nesting(columns: Mapping[str, Column]) -> None:
    """Each parent must be a dict or a tuple throughout, and never an array as well."""
    kinds: dict[str, type] = {}
    for name, column in columns.items():
        for depth in range(1, len(column.path)):
            parent, kind = name_of(column.path[:depth]), type(column.path[depth])
            if parent in columns:
                raise SchemaError(
                    f"column {parent!r} cannot be both an array ({columns[parent]}) "
                    f"and the parent of {name!r}"
                )
            if kinds.setdefault(parent, kind) is not kind:
                raise SchemaError(f"column {name!r}: {parent!r} cannot be both a dict and a tuple")
