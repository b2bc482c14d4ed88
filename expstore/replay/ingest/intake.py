"""What a ring accepts from its user, and which episode each step belongs to."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from expstore.errors import ArgumentError, SchemaError
from expstore.replay.ingest.step_form import StepForm
from expstore.replay.ingest.stream_table import Placement, StreamTable
from expstore.replay.memory.layout import Layout, batch_bytes
from expstore.replay.memory.rows import Rows
from expstore.schema.arrays import Array
from expstore.schema.batch import Incoming
from expstore.schema.block import Block
from expstore.schema.casting import Value, row_value
from expstore.schema.cells.accepting import accepted
from expstore.schema.cells.clips import with_picture_cells
from expstore.schema.cells.pixels import decoded_slices
from expstore.schema.columns import (
    BUILT_IN_COLUMNS,
    FLAGS,
    Column,
    Schema,
    have_same_codec,
    select,
    without_codec,
)
from expstore.schema.containers import MAPPINGS, BatchLike, as_dicts
from expstore.schema.declarations import as_declared, declared_dtypes, is_declared_as_cells
from expstore.schema.flags import warn_of_ignored_flag
from expstore.schema.form import KEPT_FORMS, MOST_FORM_BYTES, apparent_rows, suits_a_form
from expstore.schema.kinds.kind import STRING, Kind
from expstore.schema.kinds.table import kind_for
from expstore.schema.nesting import lookup, map_leaves, split_key
from expstore.schema.rollout_advice import RolloutAdvice
from expstore.schema.rollouts import Rollout
from expstore.schema.streams import Key, checked_stream, stream_of_each_row
from expstore.support.arguments import whole_number
from expstore.support.interrupts import uninterrupted

_CHUNK_BYTES = 16 * 2**20
_OPTIONAL = frozenset(column.name for column in BUILT_IN_COLUMNS)


class Intake:
    """Checks what is added to a ring, and appends it to `rows`.

    The first rows choose the columns, and after that only `add_field` changes them. `declared` has
    the user's `dtypes=`, and `defaults` has a row for each field from `add_field`.
    """

    def __init__(self, rows: Rows, dtypes: Mapping[str, Any] | None) -> None:
        self._rows = rows
        self.declared = declared_dtypes(dtypes)
        if self.declared.keys() & {"episode", "t"}:
            raise ArgumentError("a ring's episode and t are always int64; leave them out of dtypes")
        for flag in FLAGS:
            if is_declared_as_cells(self.declared, flag):
                raise ArgumentError(f"{flag!r} is one value for each step; leave it out of dtypes")
        self.defaults: dict[str, Array] = {}
        self.streams = StreamTable(rows)
        self.ids = self.streams.ids
        self._rollout_advice = RolloutAdvice()
        self._follow_layout()

    @property
    def nbytes(self) -> int:
        return self.streams.nbytes

    def add(self, batch: BatchLike, stream: Any) -> None:
        """Add rows through a form if one takes them, or else by the general path."""
        if not isinstance(batch, MAPPINGS):
            batch = as_dicts(batch)
        count = apparent_rows(batch)
        form = self._forms.get(tuple(batch)) if isinstance(batch, dict) else None
        if not (form and 0 < count <= form.size and form.fill(batch, form.batch_slots(count))):
            self._add_unfamiliar(batch, stream)
            self._make_form(batch, count)
            return
        form.stream_numbers[:count] = self.streams.numbers_of(stream_of_each_row(stream, count))
        self._rows.make_room(count)
        try:
            form.append(count)
        except BaseException:
            # Later rows must not continue across the missing ones.
            self.end(None)
            raise
        if self.streams.is_due_for_tidying:
            self.streams.tidy()

    def add_step(self, step: BatchLike, stream: Any) -> None:
        """As `add`, for values that have no row axis."""
        if type(stream) is not int and isinstance(stream := checked_stream(stream), np.ndarray):
            raise ArgumentError("a step has one stream; use add() for a step of each of several")
        if not isinstance(step, MAPPINGS):
            step = as_dicts(step, "a step")
        form = self._forms.get(tuple(step)) if isinstance(step, dict) else None
        if form is None or not form.fill(step, form.step_slots):
            self._add_unfamiliar(map_leaves(_with_row_axis, as_dicts(step)), stream)
            self._make_form(step, 1)
            return
        form.stream_number_cells[0] = self.streams.number_of(stream)
        try:
            form.append(1)
        except BaseException:
            self.end([stream])
            raise
        if self.streams.is_due_for_tidying:
            self.streams.tidy()

    def add_rollout(self, rollout: Rollout) -> None:
        self._rollout_advice.look_at(rollout)
        self.add(rollout.rows, np.tile(np.arange(rollout.lanes), rollout.steps))

    def _add_unfamiliar(self, batch: Mapping[str, Any], stream: Any) -> None:
        """Add rows by the general path, which takes any batch and raises every error."""
        incoming = Incoming(batch)
        keys = incoming.streams(stream)
        if not incoming.rows:
            return
        new = incoming.new_columns(self._schema, self.declared)
        unknown = [name for name in incoming.given if name not in self._rows.layout.columns]
        if unknown and self._rows.stop:
            raise SchemaError(
                f"the ring has no column {unknown[0]!r}; leave it out, or call add_field first so "
                "that the earlier rows get a default"
            )
        self._check_complete(incoming.given)
        if not self._rows.stop:
            if flag := incoming.ignored_flag:
                warn_of_ignored_flag(flag)
            readable = self._schema.extended(new).readable
            for name in self.declared:
                select(readable, name)  # This raises if `dtypes=` names no column.
            self._define(readable.values())
        self._rows.reserve(incoming.rows)
        # Each block's endings are worked out later, so it does not matter here which flag is set.
        done = incoming.done()
        placement = Placement(self.ids, terminated=done, truncated=done)
        if isinstance(keys, np.ndarray):
            placement.numbers[:] = self.streams.numbers_of(keys.tolist())
        else:
            placement.numbers[:] = self.streams.number_of(keys)
        try:
            self.streams.place(placement, incoming.rows)
            places = placement.places
            for block in incoming.blocks(
                self._schema, placement.episode, placement.t, _CHUNK_BYTES
            ):
                self._rows.append_at(self._completed(block), places[: block.rows])
                places = places[block.rows :]
        except BaseException:
            # Later rows must not continue across the missing ones.
            self.end(None)
            raise
        if self.streams.is_due_for_tidying:
            self.streams.tidy()

    def _make_form(self, example: Mapping[str, Any], count: int) -> None:
        """Make a form for the batches that will follow this one of `count` rows, if it is small."""
        if not (count and isinstance(example, dict) and suits_a_form(example)):
            return
        if self._rows.cells:
            return
        row_bytes = sum(map(batch_bytes, self._rows.layout.columns.values()))
        most_rows = min(max(MOST_FORM_BYTES // row_bytes, 1), self._rows.most_in_parcel)
        if count > most_rows:
            return
        if len(self._forms) >= KEPT_FORMS:
            self._forms.clear()
        # With room to spare, batches that grow by a row at a time do not each need a new form.
        size = min(2 * count - 1, most_rows)
        self._forms[tuple(example)] = StepForm(
            example,
            self._schema,
            self.declared,
            size,
            rows=self._rows,
            streams=self.streams,
            defaults=self.defaults,
        )

    def end(self, streams: Iterable[Key] | None) -> None:
        """Leave the open episodes of these streams, or of all, unfinished."""
        self.streams.end(streams)

    def add_field(self, name: str, shape: Any, dtype: Any, default: Any) -> None:
        sizes = shape if isinstance(shape, Iterable) else [shape]
        column = as_declared(
            split_key(name),
            tuple(whole_number("each size in shape", size) for size in sizes),
            declared_dtypes({name: dtype})[name],
        )
        if column.kind.holds_cells:
            raise ArgumentError(
                f"add_field takes a fixed shape; declare {name!r} in RingBuffer(dtypes=...), and "
                "give it with the first rows"
            )
        if name in self._rows.layout.fields or name in _OPTIONAL:
            raise SchemaError(f"the ring already has a column {name!r}")
        readable = self._schema.extended([column]).readable.values()
        if type(default) is int and default == 0:
            value = np.zeros(column.shape, column.dtype)
        else:
            value = np.array(np.broadcast_to(row_value(column, default), column.shape))

        if self._rows.stop:
            added = [c for c in readable if c.source == name]
            self._rows.widen([*self._rows.layout.columns.values(), *added], name, value)
            self._follow_layout()
        else:
            self._define(readable)
        self.defaults[name] = value

    def hold_raw(self, name: str, decode: Callable[[Array], Array]) -> None:
        """As `Rows.hold_raw`, and later steps are added in the new layout."""
        self._rows.hold_raw(name, decode)
        self._follow_layout()

    def prepare_for(self, columns: Sequence[Column]) -> None:
        """Get ready for a store's blocks, with these columns. An empty ring takes them on."""
        self._check_complete(Layout(columns).fields)
        if not self._rows.stop:
            added = [c for c in self._rows.layout.columns.values() if c.source in self.defaults]
            self._define([*map(self._as_declared, columns), *added])

    def conformed(self, block: Block, columns: Sequence[Column]) -> Iterator[Block]:
        """A store's block of these columns, in the ring's. Raises `SchemaError` if it does not fit.

        Packets are decoded, a slice at a time, only if the ring does not hold that codec's.
        """
        given = Schema(Layout(columns).fields.values()).stored
        own = self._schema.stored
        unlike = {name: c for name, c in given.items() if name in own and _differ(c, own[name])}
        for piece in decoded_slices(block, list(unlike.values())):
            for name in unlike.keys() & piece.values.keys():
                rounding = lookup(self.declared, own[name].source) is not None
                rows = Value(piece[name], is_python=False)
                piece.values[name] = accepted(own[name], rows, rounding=rounding)
            yield self._completed(with_picture_cells(piece, self._schema))

    def describe(self) -> dict[str, Any]:
        return {
            "defaults": {name: _as_plain_data(row) for name, row in self.defaults.items()},
            "next_episode": self.ids.next,
            **self.streams.describe(),
        }

    def restore(self, description: dict[str, Any]) -> None:
        """Take up what `describe` gave. The rows must be restored already."""
        self._follow_layout()
        for name, plain in description["defaults"].items():
            self.defaults[name] = _from_plain_data(plain, self._schema[name].kind)
        self.ids.next = description["next_episode"]
        self.streams.restore(description)

    def _check_complete(self, given: Collection[str]) -> None:
        for name in self._rows.layout.fields:
            if not (name in given or name in self.defaults or name in _OPTIONAL):
                raise SchemaError(
                    f"the new rows lack the ring's column {name!r}, which has no default; "
                    "only fields from add_field may be left out"
                )

    def _completed(self, block: Block) -> Block:
        """The block, with a default in each field that it lacks."""
        for name, column in self._rows.layout.fields.items():
            if name not in block.values:
                block.put(name, block.filled(column, self.defaults.get(name, 0)))
            elif block[name].dtype != column.dtype and not column.kind.holds_cells:
                # A flag that was not given is bool, whatever dtype was declared for it.
                block.put(name, block[name].astype(column.dtype))
        return block

    def _as_declared(self, column: Column) -> Column:
        wanted = lookup(self.declared, column.source)
        declared = column if wanted is None else as_declared(column.path, column.shape, wanted)
        # Pictures stay encoded, unless they are to have another dtype.
        return column if declared == without_codec(column) else declared

    def _define(self, columns: Iterable[Column]) -> None:
        with uninterrupted():
            self._rows.define(Layout(list(columns)))
            self._follow_layout()

    def _follow_layout(self) -> None:
        """Bring the schema up to date with the rows' layout, and drop the forms for the old one."""
        fields = self._rows.layout.fields.values()
        self._schema = Schema([*map(self._as_declared, BUILT_IN_COLUMNS), *fields])
        self._forms: dict[tuple[Any, ...], StepForm] = {}


def _differ(given: Column, own: Column) -> bool:
    """Whether rows of one must be converted for the other."""
    return without_codec(given) != without_codec(own) or not have_same_codec(given, own)


def _with_row_axis(value: Any) -> Any:
    return value[None] if isinstance(value, np.ndarray) else [value]


def _as_plain_data(row: Array) -> Any:
    kind = kind_for(row.dtype, row.shape)
    return (row if kind.is_numeric else kind.to_words(row)).tolist()


def _from_plain_data(plain: Any, kind: Kind) -> Array:
    if kind.is_numeric:
        return np.array(plain, kind.dtype)
    return kind.from_words(np.array(plain, STRING))
