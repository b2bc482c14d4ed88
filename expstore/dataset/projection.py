"""Which columns go into NumPy arrays, given that those cannot hold nulls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from expstore.dataset.selection import Selection
from expstore.errors import ArgumentError, SchemaError
from expstore.schema.block import Block
from expstore.schema.casting import convert
from expstore.schema.columns import Array, Column, Columns, select


@dataclass(frozen=True)
class Projection:
    columns: list[Column]
    fills: dict[str, Array]

    @staticmethod
    def of(
        selection: Selection, wanted: Columns, fill: Mapping[str, Any] | None, *, strings: bool
    ) -> Projection:
        """By default the columns with no nulls or with a fill; strings only if `strings`."""
        schema = selection.state.schema
        if not isinstance(fill, Mapping | None):
            raise ArgumentError(f"fill must be a dict of column name to value, got {fill!r}")
        fills = {
            column.name: _fill_value(column, value)
            for name, value in (fill or {}).items()
            for column in select(schema, name)
        }
        if wanted is not None:
            return Projection(select(schema.readable, wanted), fills)

        unfilled = [
            c for c in schema.values() if c.name not in fills and (strings or not c.is_string)
        ]
        names = {*fills, *(column.name for column in selection.without_nulls(unfilled))}
        following = [c.name for c in schema.observations("next_obs") if c.source in names]
        names |= {*following, "has_next"} if following else set()
        return Projection([c for name, c in schema.readable.items() if name in names], fills)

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


def _fill_value(column: Column, value: Any) -> Array:
    """A scalar, or one whole row."""
    is_scalar = getattr(value, "ndim", 0) == 0 and not isinstance(value, list | tuple)
    return convert(
        Column(column.path, column.dtype, () if is_scalar else column.shape), value, leading=0
    )
