"""Which columns go into NumPy arrays, given that those cannot hold nulls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from expstore.dataset.reading.selection import Selection
from expstore.errors import ArgumentError, NotFoundError, SchemaError
from expstore.schema.arrays import CELLS, Array, content_bytes
from expstore.schema.block import Block
from expstore.schema.cells.accepting import fill_value
from expstore.schema.columns import Column, Columns, select
from expstore.schema.declarations import Declared
from expstore.schema.nesting import is_under
from expstore.schema.seams import SEAMS
from expstore.schema.successors import HAS_FINAL
from expstore.support.notices import listed, warn


@dataclass(frozen=True)
class Projection:
    """The columns that a reader gets. Released pickles name its fields and its two constructors."""

    columns: list[Column]
    # These values take the place of nulls.
    fills: dict[str, Array]
    # A ring converts the columns to these.
    dtypes: dict[str, Declared] = field(default_factory=dict)
    # This is true if the user named no columns.
    is_default: bool = False

    @staticmethod
    def of(
        selection: Selection, wanted: Columns, fill: Mapping[str, Any] | None, *, strings: bool
    ) -> Projection:
        """The projection for the `columns` and `fill` of `Dataset.read`.

        The default is the columns that have no nulls or have a fill, with text only if `strings`.
        It warns of any values that this default leaves out.
        """
        schema = selection.schema
        if not isinstance(fill, Mapping | None):
            raise ArgumentError(f"fill must be a dict of column name to value, got {fill!r}")
        fills = {
            column.name: fill_value(column, value)
            for name, value in (fill or {}).items()
            for column in select(schema, name)
        }
        if wanted is not None:
            _check_not_of_episodes(selection, wanted)
            return Projection(select(schema.readable, wanted), fills)

        allowed = [c for c in schema.values() if strings or not c.kind.has_words]
        full = selection.without_nulls([c for c in allowed if c.name not in fills])
        names = {*fills, *(column.name for column in full)}
        if following := [c.name for c in schema.observations("next_obs") if c.source in names]:
            names |= {*following, "has_next"}
        left_out = [c for c in schema.values() if c.name not in names and selection.has_values(c)]
        _warn_left_out(left_out, strings=strings)
        columns = [column for name, column in schema.readable.items() if name in names]
        return Projection(columns, fills, is_default=True)

    @staticmethod
    def of_ring(
        wanted: Columns,
        dtypes: dict[str, Declared],
        fill: Mapping[str, Any] | None,
        selection: Selection,
    ) -> Projection:
        """The projection for the `columns`, `dtypes` and `fill` of `Dataset.ring`."""
        for name in dtypes:
            select(selection.schema, name)  # This raises for an unknown name.
        return replace(Projection.of(selection, wanted, fill, strings=False), dtypes=dtypes)

    def describe(self) -> list[Any]:
        """Plain data that differs between projections that give different batches."""
        return [
            [(column.path, str(column)) for column in self.columns],
            sorted((name, _plain(value)) for name, value in self.fills.items()),
            sorted((name, str(dtype)) for name, dtype in self.dtypes.items()),
        ]

    def for_ring(self, block: Block, stored: Sequence[Column]) -> Block:
        """What a ring takes of a block of `stored` columns. Only `final_obs` keeps its nulls."""
        dense = Block(block.rows)
        for column in stored:
            name = column.name
            if column.path[0] == "final_obs":
                if name in block.values:
                    dense.put(name, block[name], block.present.get(name))
            elif column is SEAMS:
                dense.put(HAS_FINAL, block[HAS_FINAL])
            else:
                dense.put(name, self.dense(block, column))
        return dense

    def dense(self, block: Block, column: Column) -> Array:
        """A value for each row of the block. Raises `SchemaError` for a null that has no fill."""
        if block.is_full(column.name):
            return block[column.name]
        source = column.source
        if source not in self.fills:
            raise SchemaError(
                f"column {column.name!r} has nulls, which a NumPy array cannot hold; "
                f"ask for the batch or ring with fill={{{source!r}: value}}, or without the column"
            )
        return block.filled(column, self.fills[source])


def _check_not_of_episodes(selection: Selection, wanted: Columns) -> None:
    """People ask a batch for a tag, and a list of the step columns would not tell them how."""
    names = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(names, Sequence):
        return
    of_episodes = selection.state.episode_table.schema.names
    for name in names:
        if name in of_episodes and not any(is_under(n, name) for n in selection.schema.readable):
            raise NotFoundError(
                f"no column {name!r} in the steps, but episodes() has one; "
                f"with_columns({name!r}) gives it to each step"
            )


def _plain(fill: Array) -> Any:
    return bytes(content_bytes(fill)) if fill.dtype == CELLS else fill.tolist()


def _warn_left_out(columns: Sequence[Column], *, strings: bool) -> None:
    """Warn that these columns are left out: for their nulls, or as text unless `strings`."""
    texts = [column.name for column in columns if column.kind.has_words and not strings]
    sparse = [column for column in columns if column.name not in texts]
    reasons = []
    if sparse:
        filler = sparse[0].kind.example_fill
        reasons.append(
            f"left out {listed(column.name for column in sparse)}, which only some steps have, "
            f"since an array cannot hold nulls: pass fill={{{sparse[0].name!r}: {filler}}} to "
            "fill the gaps, or select the episodes without gaps by where()"
        )
    if texts:
        reasons.append(f"left out {listed(texts)}, since a ring holds text only if it is asked to")
    if reasons:
        warn("; ".join([*reasons, "or name the columns that you want with columns="]))
