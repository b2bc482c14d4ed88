"""Which columns go into NumPy arrays, given that those cannot hold nulls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from expstore.dataset.reading.selection import Selection
from expstore.errors import ArgumentError, SchemaError
from expstore.schema.arrays import Array, DType
from expstore.schema.block import Block
from expstore.schema.casting import row_value
from expstore.schema.columns import Column, Columns, select
from expstore.support.notices import listed, warn


@dataclass(frozen=True)
class Projection:
    columns: list[Column]
    fills: dict[str, Array]
    # What a ring converts them to.
    dtypes: dict[str, DType] = field(default_factory=dict)
    # True if the user named no columns.
    is_default: bool = False

    @staticmethod
    def of(
        selection: Selection, wanted: Columns, fill: Mapping[str, Any] | None, *, strings: bool
    ) -> Projection:
        """By default the columns with no nulls or with a fill; strings only if `strings`.

        It warns of any values that this default leaves out.
        """
        schema = selection.schema
        if not isinstance(fill, Mapping | None):
            raise ArgumentError(f"fill must be a dict of column name to value, got {fill!r}")
        fills = {
            column.name: row_value(column, value)
            for name, value in (fill or {}).items()
            for column in select(schema, name)
        }
        if wanted is not None:
            return Projection(select(schema.readable, wanted), fills)

        unfilled = [
            c for c in schema.values() if c.name not in fills and (strings or c.kind.has_fixed_size)
        ]
        names = {*fills, *(column.name for column in selection.without_nulls(unfilled))}
        following = [c.name for c in schema.observations("next_obs") if c.source in names]
        names |= {*following, "has_next"} if following else set()
        left_out = [c for c in schema.values() if c.name not in names and selection.has_values(c)]
        warn_left_out(left_out, strings=strings)
        columns = [column for name, column in schema.readable.items() if name in names]
        return Projection(columns, fills, is_default=True)

    @staticmethod
    def of_ring(
        wanted: Columns,
        dtypes: dict[str, DType],
        fill: Mapping[str, Any] | None,
        selection: Selection,
    ) -> Projection:
        for name in dtypes:
            select(selection.schema, name)
        return replace(Projection.of(selection, wanted, fill, strings=False), dtypes=dtypes)

    def describe(self) -> list[Any]:
        """Plain data that differs between projections that give different batches."""
        return [
            [(column.path, str(column)) for column in self.columns],
            sorted((name, value.tolist()) for name, value in self.fills.items()),
            sorted((name, str(dtype)) for name, dtype in self.dtypes.items()),
        ]

    def for_ring(self, block: Block, stored: Sequence[Column]) -> Block:
        """A block of the `stored` columns that these are made from, with nulls only in finals."""
        dense = Block(block.rows)
        held = {column.source for column in self.columns}
        for column in stored:
            name = column.name
            if column.path[0] == "final_obs":
                if name in block.values:
                    dense.put(name, block[name], block.present.get(name))
            # Any other `obs` is read only to tell which rows have a successor.
            elif column.path[0] != "obs" or name in held:
                dense.put(name, self.dense(block, column))
        return dense

    def dense(self, block: Block, column: Column) -> Array:
        if block.is_full(column.name):
            return block[column.name]
        source = column.source
        if source not in self.fills:
            raise SchemaError(
                f"column {column.name!r} has nulls, which a NumPy array cannot hold; "
                f"ask for the batch or ring with fill={{{source!r}: value}}, or without the column"
            )
        return block.filled(column, self.fills[source])


def warn_left_out(columns: Sequence[Column], *, strings: bool) -> None:
    """Say that arrays go without these columns: for their nulls, or as text unless `strings`."""
    texts = [column.name for column in columns if not (strings or column.kind.has_fixed_size)]
    sparse = [column for column in columns if column.name not in texts]
    reasons = []
    if sparse:
        filler = 0 if sparse[0].kind.is_numeric else ""
        reasons.append(
            f"left out {listed(column.name for column in sparse)}, which only some steps have, "
            f"since an array cannot hold nulls: pass fill={{{sparse[0].name!r}: {filler!r}}} to "
            "fill the gaps, or select the episodes without gaps by where()"
        )
    if texts:
        reasons.append(f"left out {listed(texts)}, since a ring holds text only if it is asked to")
    if reasons:
        warn("; ".join([*reasons, "or name the columns that you want with columns="]))
