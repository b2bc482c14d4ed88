"""Proportional prioritized replay."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from expstore.errors import ArgumentError
from expstore.replay.kernels import tree
from expstore.replay.kernels.tree import FAN_OUT, MAX_WEIGHT
from expstore.replay.ring import RingBuffer
from expstore.replay.sampling.plans import Pad, Steps, as_indices, check_filled
from expstore.replay.sampling.sampler import Planner, nothing_to_draw
from expstore.schema.arrays import Array
from expstore.schema.casting import as_value
from expstore.schema.columns import Column, Columns
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Batch
from expstore.support.arguments import fraction, magnitude

IMPORTANCE_WEIGHT = Column(("importance_weight",), DTYPES["float32"])


class Prioritized:
    """Draws a ring's rows in proportion to their priority to the power of `alpha`.

    It follows the ring: new rows get the highest priority there has been, which starts at 1.
    Batches add `importance_weight`, which is (least probability / the row's) ** `beta`, and so at
    most 1. The least is over all rows held whose priority is not zero.
    """

    def __init__(self, ring: RingBuffer, *, alpha: float = 0.6) -> None:
        if not isinstance(ring, RingBuffer):
            raise ArgumentError(f"expected a RingBuffer, such as dataset.ring(); got {ring!r}")
        self._ring, self._alpha = ring, magnitude("alpha", alpha)
        self._planner = Planner(ring._rows, [IMPORTANCE_WEIGHT])
        self._sums: Array = np.empty(0)
        self._least: Array = np.empty(0)
        self._seen, self._highest = 0, 1.0
        # The span and need of a successor for which rows are hidden, if any are.
        self._hidden_for: tuple[int, bool] | None = None

    def __len__(self) -> int:
        return len(self._ring)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        columns: Columns = None,
        n_step: int = 1,
        gamma: float = 0.99,
        out: Batch | None = None,
    ) -> Batch:
        """As `RingBuffer.sample`."""
        with self._ring._lock:
            return self._draw(self._planner.steps(batch_size, columns, n_step, gamma), beta, out)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        beta: float = 0.4,
        columns: Columns = None,
        pad: Pad = None,
    ) -> Batch:
        """As `RingBuffer.sample_sequences`, with one `importance_weight` for each window.

        A window has the priority of its first row, `ring_index[:, 0]`, or with `pad="start"` of
        its last.
        """
        with self._ring._lock:
            plan = self._planner.sequences(batch_size, length, columns, pad)
            batch = self._draw(plan, beta, None)
            self._ring._coverage.review(plan)
        return batch

    def update(self, ring_index: ArrayLike, priorities: ArrayLike) -> None:
        """Set a priority for each row, or one for all. Evicted rows are ignored.

        A row of priority 0 is never drawn, unless `alpha` is 0. Raises `ArgumentError`, changing
        nothing, if a priority is negative, NaN or infinite.
        """
        indices = as_indices(ring_index)
        weights = self._weights(priorities, indices.shape)
        with self._ring._lock:
            rows = self._ring._rows
            self._catch_up()
            highest = tree.update(rows.header, self._sums, self._least, indices.ravel(), weights)
            if highest < 0:
                check_filled(indices, rows)
                raise ArgumentError(f"priorities ** alpha must be at most {MAX_WEIGHT}")
            self._highest = max(self._highest, highest)

    def __repr__(self) -> str:
        return f"<Prioritized with alpha={self._alpha}: {self._ring!r}>"

    def __getstate__(self) -> dict[str, Any]:
        with self._ring._lock:
            arrays = {"_sums": self._sums.copy(), "_least": self._least.copy()}
            return vars(self) | arrays | {"_planner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._planner = Planner(self._ring._rows, [IMPORTANCE_WEIGHT])

    def _weights(self, priorities: ArrayLike, shape: tuple[int, ...]) -> Array:
        given = as_value("priorities", priorities).array
        if given.dtype.kind not in "iuf" or (given.ndim and given.size != math.prod(shape)):
            raise ArgumentError(
                f"expected a priority for each of {shape} indices, received {given.dtype} of shape "
                f"{given.shape}; for sequences, update ring_index[:, 0]"
            )
        values = given.ravel() if given.ndim else np.full(math.prod(shape), given)
        weights = np.empty(len(values))
        bad = tree.weigh(values.astype(np.float64), self._alpha, weights)
        if bad >= 0:
            raise ArgumentError(f"priorities must be finite and not negative, got {values[bad]}")
        return weights

    def _draw(self, plan: Steps, beta: float, out: Batch | None) -> Batch:
        beta, ring, kind = fraction("beta", beta), self._ring, (plan.span, plan.needs_next)
        if self._hidden_for not in (None, kind):
            self._rebuild(len(self._sums) - len(self._least))
        self._catch_up()
        ratios = np.empty(len(plan.anchors))
        was_hidden, self._hidden_for = self._hidden_for, kind
        hidden = tree.draw(
            ring._rows.header, self._sums, self._least, ring._random, *kind, plan.anchors, ratios
        )
        if hidden < 0:
            raise nothing_to_draw(plan, " with a priority above 0")
        if not hidden:
            self._hidden_for = was_hidden
        flat = plan.fill(out)
        flat[IMPORTANCE_WEIGHT.name][:] = ratios**beta
        return plan.nest(flat) if out is None else out

    def _catch_up(self) -> None:
        rows = self._ring._rows
        if self._seen < (stop := rows.stop):
            slots = len(self._sums) - len(self._least)
            if slots < min(stop, rows.capacity):
                self._rebuild(min(max(stop, 2 * slots), rows.capacity))
            span = self._hidden_for[0] if self._hidden_for else 0
            tree.admit(rows.header, self._sums, self._least, self._seen, self._highest, span)
            self._seen = stop

    def _rebuild(self, slots: int) -> None:
        """A tree with at least this many leaves, none of them hidden."""
        inner = width = FAN_OUT
        while width * FAN_OUT < slots:
            width *= FAN_OUT
            inner += width
        leaves = np.abs(self._sums[len(self._least) :])
        sums, least = _aligned(inner + slots + -slots % FAN_OUT, 0), _aligned(inner, np.inf)
        sums[inner : inner + len(leaves)] = leaves
        tree.mend(sums, least, np.arange(inner, inner + len(leaves), FAN_OUT))
        self._sums, self._least, self._hidden_for = sums, least, None


def _aligned(size: int, value: float) -> Array:
    """Starting on a cache line, so that no node's children straddle two."""
    padded = np.full(size + FAN_OUT, value, np.float64)
    return padded[-padded.ctypes.data % 64 // 8 :][:size]
