"""All that a ring knows about stores."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from expstore.schema.block import Block
from expstore.schema.columns import Column


class Delivery(NamedTuple):
    """`rows` new steps. Only `final_obs` has nulls in their blocks."""

    # What batches hold, the same in every delivery.
    columns: list[Column]
    rows: int
    blocks: Iterator[Block]


class Source(Protocol):
    def poll(self, capacity: int | None, *, refresh: bool) -> Delivery | None:
        """The steps not yet delivered, or their newest `capacity`. `refresh` looks for more."""

    def acknowledge(self, block: Block) -> None:
        """The ring has taken this block, so its steps must not be delivered again."""
