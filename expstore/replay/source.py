"""All that a ring knows about stores: a source to be filled from, and a sink to be saved to."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from expstore.schema.block import Block
from expstore.schema.columns import Column


class Delivery(NamedTuple):
    """`rows` new steps. Only `final_obs` has nulls in their blocks."""

    # What batches hold, the same in every delivery.
    columns: list[Column]
    rows: int
    blocks: Iterator[Block]


class Source(Protocol):
    """It pickles, by reference."""

    def poll(self, capacity: int | None, *, refresh: bool) -> Delivery | None:
        """The steps not yet delivered, or their newest `capacity`. `refresh` looks for more."""

    def acknowledge(self, block: Block) -> None:
        """The ring has taken this block, so its steps must not be delivered again."""

    def fingerprint(self) -> str:
        """Equal for sources whose first deliveries are."""

    def skip(self) -> None:
        """The ring has the first delivery from elsewhere."""


class Sink(Protocol):
    def write(self, batch: Mapping[str, Any]) -> None: ...
    def end(self, stream: Any) -> None: ...
    def flush(self) -> None: ...
