"""A ring that is filled once, and then read through once in a random order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from expstore.replay.memory.rows import Tails
from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.receiving import receive
from expstore.replay.persistence.source import Delivery
from expstore.replay.sampling.outputs import Flat, Outputs
from expstore.replay.sampling.plans import chosen_columns


class Shuffled:
    """`ring_index` counts from `first_index`."""

    def __init__(
        self,
        delivery: Delivery,
        dtypes: Mapping[str, Any] | None,
        random: np.random.Generator,
        first_index: int,
    ) -> None:
        contents = Contents(delivery.rows, dtypes, None)
        receive(contents, delivery, Tails())
        self._rows, self._first_index = contents.rows, first_index
        self._order = random.permutation(len(self._rows))
        self._outputs: dict[int, Outputs] = {}

    def __len__(self) -> int:
        return len(self._order)

    def read(self, start: int, stop: int) -> Flat:
        indices = self._order[start:stop]
        flat = self._plan(len(indices)).fill(indices, indices)
        flat["ring_index"] += self._first_index
        return flat

    def _plan(self, size: int) -> Outputs:
        if size not in self._outputs:
            columns = chosen_columns(self._rows, None, has_next=False)
            self._outputs[size] = Outputs(self._rows, columns, (size,))
        return self._outputs[size]
