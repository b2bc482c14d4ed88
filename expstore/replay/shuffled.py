"""A ring that is filled once, and then read through once in a random order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from expstore.replay.memory.rows import Tails
from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.receiving import receive
from expstore.replay.persistence.source import Delivery
from expstore.replay.sampling.outputs import Flat
from expstore.replay.sampling.plans.plan import Plan
from expstore.replay.sampling.plans.steps import STEPS
from expstore.replay.sampling.workspaces import Workspaces


class Shuffled:
    """One load of `Dataset.batches`. In its batches `ring_index` counts from `first_index`."""

    def __init__(
        self,
        delivery: Delivery,
        dtypes: Mapping[str, Any] | None,
        random: np.random.Generator,
        first_index: int,
    ) -> None:
        contents = Contents(delivery.rows, dtypes, None)
        receive(contents, delivery, Tails())
        self._first_index = first_index
        self._order = random.permutation(len(contents.rows))
        self._workspaces = Workspaces(contents.rows)

    def __len__(self) -> int:
        return len(self._order)

    def read(self, start: int, stop: int, plan: Plan = STEPS) -> Flat:
        """The batch around these places of the order. Every row must be an anchor for the plan."""
        anchors = self._order[start:stop]
        work = self._workspaces.get(plan, len(anchors), None)
        work.anchors = anchors
        flat = plan.fill(work, None)
        flat["ring_index"] += self._first_index
        return flat
