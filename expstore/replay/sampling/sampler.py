"""What every way of drawing from one ring has in common, and the uniform way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from expstore.errors import ArgumentError, UsageError
from expstore.replay.kernels import walks
from expstore.replay.memory.rows import Rows
from expstore.replay.sampling.plans import NSteps, Pad, Sequences, Steps, chosen_columns
from expstore.schema.arrays import Array
from expstore.schema.columns import Column, Columns
from expstore.support.arguments import fraction, whole_number

_Plan = TypeVar("_Plan", bound=Steps)
_KEPT_PLANS = 8


class Planner:
    """Checks what a caller asks for, and keeps the plans that were used last."""

    def __init__(self, rows: Rows, extra: Sequence[Column] = ()) -> None:
        self._rows, self._layout, self._extra = rows, rows.layout, extra
        self._plans: dict[Hashable, Any] = {}

    def steps(self, batch_size: int, columns: Columns, n_step: int, gamma: float) -> Steps:
        size, n = whole_number("batch_size", batch_size), whole_number("n_step", n_step)
        gamma = fraction("gamma", gamma)
        if n == 1:
            return self._plan(Steps, size, columns)
        plan = self._plan(NSteps, size, columns, n)
        plan.gamma = gamma
        return plan

    def sequences(self, batch_size: int, length: int, columns: Columns, pad: Pad) -> Steps:
        size, length = whole_number("batch_size", batch_size), whole_number("length", length)
        if not (pad is None or (isinstance(pad, str) and pad in ("start", "end"))):
            raise ArgumentError(f"pad must be None, 'start' or 'end', got {pad!r}")
        return self._plan(Sequences, size, columns, length, pad)

    def _plan(
        self, kind: Callable[..., _Plan], size: int, columns: Any, *details: Hashable
    ) -> _Plan:
        rows = self._rows
        if self._layout is not rows.layout:
            self._layout, self._plans = rows.layout, {}
        if columns is not None:
            _check_not_empty(rows)
            columns = _hashable(rows, columns)
        plan: _Plan | None = self._plans.get(key := (kind, size, columns, details))
        if plan is None:
            _check_not_empty(rows)
            chosen = chosen_columns(rows, columns, has_next=False)
            plan = self._plans[key] = kind(rows, size, chosen, self._extra, *details)
            if len(self._plans) > _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
        return plan


def _hashable(rows: Rows, columns: Any) -> Hashable:
    if isinstance(columns, str):
        return columns
    if isinstance(columns, Iterable):
        return tuple(map(str, columns))
    return tuple(column.name for column in chosen_columns(rows, columns, has_next=False))


def _check_not_empty(rows: Rows) -> None:
    if not len(rows):
        raise UsageError(
            "cannot sample from an empty ring: add steps to it, or if it is a dataset's, "
            "flush the writer and call ring.refresh(), or select more episodes"
        )


def nothing_to_draw(plan: Steps, which: str = "") -> UsageError:
    if plan.span > 1:
        return UsageError(
            f"cannot sample: the ring has no {plan.span} consecutive steps of one episode{which}; "
            "use a shorter length, or pad='end'"
        )
    return UsageError(
        f"cannot sample: no step in the ring{which} has a next_obs yet; "
        "write next_obs, or leave it out with columns=[...]"
    )


class Uniform:
    """Draws again in place of invalid anchors, until that has cost as much as listing the valid.

    The list lasts until the ring changes. So rare windows are found, and common ones cost no list.
    """

    def __init__(self) -> None:
        self._stop = -1
        self._valid: dict[tuple[int, bool], Array] = {}
        self._patience: dict[tuple[int, bool], int] = {}

    def draw(self, rows: Rows, random: Array, plan: Steps) -> None:
        if self._stop != (stop := rows.stop):
            self._stop, self._valid, self._patience = stop, {}, {}
        kind = plan.span, plan.needs_next
        if kind not in self._valid:
            patience = self._patience.get(kind, min(stop, rows.capacity) // plan.span)
            self._patience[kind] = walks.draw(rows.header, random, *kind, plan.anchors, patience)
            if self._patience[kind] >= 0:
                return
            spans = np.empty(len(rows), np.int32)
            walks.measure_spans(rows.header, plan.needs_next, spans)
            self._valid[kind] = rows.start + np.flatnonzero(spans >= plan.span)
        if not len(self._valid[kind]):
            raise nothing_to_draw(plan)
        walks.draw_from(self._valid[kind], random, plan.anchors)
