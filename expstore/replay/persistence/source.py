"""All that a ring knows about stores: a source that it can be filled from."""

from collections.abc import Iterable, Iterator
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
    """It pickles, by reference."""

    def poll(self, capacity: int | None, *, refresh: bool) -> Delivery | None:
        """The steps not yet delivered, or their newest `capacity`. `refresh` looks for more."""

    def acknowledge(self, block: Block) -> None:
        """The ring has taken this block, so its steps must not be delivered again."""

    def ignore(self, uri: str, episodes: Iterable[range]) -> None:
        """The ring itself has saved these to that store."""

    def fingerprint(self) -> str:
        """Equal for sources whose first deliveries are."""

    def skip(self) -> None:
        """The ring has the first delivery from elsewhere."""


class AnyDataset(Protocol):
    """An `expstore.Dataset`, which this package cannot name."""

    def fingerprint(self) -> str: ...
    def files(self) -> list[str]: ...


class AnyStore(AnyDataset, Protocol):
    """An `expstore.Store`."""

    def refresh(self) -> None: ...
