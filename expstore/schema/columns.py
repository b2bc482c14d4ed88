"""Step columns and the schema that holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from expstore.errors import ArgumentError, NotFoundError, SchemaError
from expstore.schema.arrays import CELLS, VARIABLE, Array, DType
from expstore.schema.codecs.codec import Codec
from expstore.schema.codecs.coder import Coder
from expstore.schema.codecs.table import CODERS, coder_for
from expstore.schema.kinds.cells import EncodedPictures
from expstore.schema.kinds.kind import Kind
from expstore.schema.kinds.table import DTYPES, dtype_name, kind_for
from expstore.schema.limits import MAX_COLUMNS, MAX_NESTING, MAX_RANK, MAX_ROW_BYTES
from expstore.schema.nesting import Path, is_under, name_of, root_of
from expstore.support.caching import cached_property
from expstore.support.notices import did_you_mean, warn

# Users choose columns by a name, by names, or by a test of each flat name. None is the default.
Columns = str | Iterable[str] | Callable[[str], bool] | None

# The *flags* are the two columns that end an episode.
FLAGS = ("terminated", "truncated")
# The store or its readers fill in these columns, so users' columns may not take their names.
DERIVED = frozenset({"episode", "t", "next_obs", "final_obs", "has_next", "ring_index"})
_LISTED_FIRST = ("episode", "t", "obs", "action", "reward", *FLAGS)


@dataclass(frozen=True)
class Column:
    """A step column, as `Dataset.schema` gives it.

    Attributes:
        path: Where it sits in a batch: the dict keys and tuple positions that lead to it.
        dtype: The NumPy dtype of its values.
        shape: The shape of one row, which is () for scalars. It starts with -1 if the length of
            that axis varies.
        codec: How its pictures are encoded, or None.
    """

    path: Path
    dtype: DType
    shape: tuple[int, ...] = ()
    codec: Codec | None = None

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
        if self.codec and (misfit := CODERS[self.codec.name].misfit(self.dtype, self.shape)):
            raise SchemaError(
                f"column {self.name!r} is {without_codec(self)}, which is no picture for "
                f"{self.codec.name}; that takes {misfit}"
            )

    @cached_property
    def name(self) -> str:
        """The flat name, which is the path joined by slashes, such as `obs/pixels`."""
        return name_of(self.path)

    @property
    def kind(self) -> Kind:
        """The object that knows how the column's values are checked, stored, and held in a ring."""
        if self.codec:
            return EncodedPictures(self.dtype, self.shape)
        return kind_for(self.dtype, self.shape)

    @property
    def is_variable(self) -> bool:
        """Whether rows are arrays whose first axis varies in length."""
        return self.shape[:1] == (VARIABLE,)

    @property
    def size(self) -> int:
        """The number of elements in one row. An axis of variable length counts as 1."""
        return abs(math.prod(self.shape))

    @property
    def row_bytes(self) -> int:
        """The bytes that one row takes in an array. Values of no fixed size may take more."""
        return self.size * self.dtype.itemsize

    @property
    def is_string(self) -> bool:
        """Whether the values are strings."""
        return self.dtype.kind == "T"

    @property
    def is_binary(self) -> bool:
        """Whether rows are stored as bytes, as images and other large arrays are."""
        return self.kind.is_packed

    @property
    def source(self) -> str:
        """The name of the column whose settings apply here, such as `obs/x` for `next_obs/x`."""
        return self.under("obs").name if self.path[0] in ("next_obs", "final_obs") else self.name

    def under(self, root: str) -> Column:
        """Move the column under another first key, as from `obs/x` to `next_obs/x`.

        Args:
            root: The new first part of the path.

        Returns:
            A column with the same dtype, shape and codec.
        """
        return Column((root, *self.path[1:]), self.dtype, self.shape, self.codec)

    def empty(self, rows: int) -> Array:
        """Allocate an array for the column's values.

        Args:
            rows: How many rows it has.

        Returns:
            An uninitialised array of shape `(rows, *shape)`. If the column's length varies, it has
            an object for each row.
        """
        return without_codec(self).kind.empty(rows)

    def __str__(self) -> str:
        sizes = ", ".join("*" if size == VARIABLE else str(size) for size in self.shape)
        text = dtype_name(self.dtype) + (f"[{sizes}]" if sizes else "")
        return f"{text} as {self.codec}" if self.codec else text


EPISODE = Column(("episode",), DTYPES["int64"])
T = Column(("t",), DTYPES["int64"])
HAS_NEXT = Column(("has_next",), DTYPES["bool"])
RING_INDEX = Column(("ring_index",), DTYPES["int64"])
BUILT_IN_COLUMNS = (EPISODE, T, *(Column((flag,), DTYPES["bool"]) for flag in FLAGS))


class Schema(Mapping[str, Column]):
    """A store's step columns by flat name. It is immutable, and a store only ever gains columns."""

    def __init__(self, columns: Iterable[Column] = BUILT_IN_COLUMNS) -> None:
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
        """List the parts of the observation.

        Args:
            root: The first key that they get in place of `obs`, such as `next_obs`.

        Returns:
            A column for each array in `obs`.
        """
        return [column.under(root) for column in self.values() if column.path[0] == "obs"]

    @cached_property
    def stored(self) -> dict[str, Column]:
        """Every column that a shard may hold, which adds `final_obs` to the written ones."""
        return {**self, **{column.name: column for column in self.observations("final_obs")}}

    @cached_property
    def readable(self) -> dict[str, Column]:
        """Every column that a reader may ask for, which adds `next_obs` and `has_next`."""
        following = self.observations("next_obs")
        derived = [*following, HAS_NEXT] if following else []
        return {**self, **{column.name: column for column in derived}}

    def extended(self, columns: Iterable[Column]) -> Schema:
        """Make a schema with more columns. No store is changed.

        Args:
            columns: The columns to add. Those that the schema has already are skipped.

        Returns:
            The wider schema, or this one if no column is new.

        Raises:
            SchemaError: A column contradicts another, has a reserved name, or exceeds a limit.
        """
        merged = dict(self._columns)
        for column in columns:
            known = merged.setdefault(column.name, column)
            is_alike = known.dtype == column.dtype and known.shape == column.shape
            if not (is_alike and known.codec == column.codec):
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


def coder_of(column: Column) -> Coder:
    """The object that encodes and decodes the pictures of a column that has a codec."""
    if column.codec is None:
        raise SchemaError(f"column {column.name!r} has no codec")
    return coder_for(column.codec, column.dtype, column.shape)


def is_uneven(column: Column) -> bool:
    """Whether users give and get rows of different sizes: variable-length arrays, or bytes."""
    return column.is_variable or column.dtype == CELLS


def has_video(column: Column) -> bool:
    """Whether the column's packets may need those before them, as PNG and JPEG files never do."""
    return column.codec is not None and CODERS[column.codec.name].is_video


def is_lossy(column: Column) -> bool:
    """Whether the column has a codec that loses detail."""
    return column.codec is not None and column.codec.name != "png"


def gop_of(column: Column) -> int:
    """The most rows in one of the column's clips, which is 1 unless it has video."""
    return (column.codec and column.codec.gop) or 1


def have_same_codec(one: Column, other: Column) -> bool:
    """Whether both have one codec, or none. A decoder takes packets of any settings."""
    return (one.codec and one.codec.name) == (other.codec and other.codec.name)


def without_codec(column: Column) -> Column:
    """The column as it is once its pictures are decoded."""
    return Column(column.path, column.dtype, column.shape) if column.codec else column


def encoded_columns(schema: Schema) -> list[Column]:
    """Those of the columns that a shard may hold that have a codec."""
    return [column for column in schema.stored.values() if column.codec]


def select(columns: Mapping[str, Column], wanted: Columns) -> list[Column]:
    """The columns that a user chose. The name of a dict or tuple stands for all its leaves."""
    if callable(wanted):
        return [column for name, column in columns.items() if wanted(name)]
    if not isinstance(wanted, Iterable):
        raise ArgumentError(
            f"columns must be a name, a list of names or a function of a name, got {wanted!r}"
        )
    chosen: dict[str, Column] = {}
    for prefix in [wanted] if isinstance(wanted, str) else wanted:
        matches = {name: column for name, column in columns.items() if is_under(name, str(prefix))}
        if not matches:
            hint = _closest(str(prefix), columns)
            raise NotFoundError(f"no column {prefix!r}; there are {list(columns)}{hint}")
        chosen |= matches
    return list(chosen.values())


def has_next_obs(columns: Iterable[Column]) -> bool:
    """Whether any of the columns is `next_obs` or a part of it."""
    return any(column.path[0] == "next_obs" for column in columns)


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
    return _LISTED_FIRST.index(root) if root in _LISTED_FIRST else len(_LISTED_FIRST)


def _check_nesting(columns: Mapping[str, Column]) -> None:
    """Each parent must be a dict or a tuple throughout, and never an array as well."""
    key_types: dict[str, type] = {}
    for name, column in columns.items():
        for depth in range(1, len(column.path)):
            parent = name_of(column.path[:depth])
            key_type = type(column.path[depth])
            if parent in columns:
                raise SchemaError(
                    f"column {parent!r} cannot be both an array ({columns[parent]}) "
                    f"and the parent of {name!r}"
                )
            if key_types.setdefault(parent, key_type) is not key_type:
                raise SchemaError(f"column {name!r}: {parent!r} cannot be both a dict and a tuple")
