"""All that a ring knows about stores: a source that it can be filled from."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from expstore.schema.block import Block
from expstore.schema.columns import Column


class Delivery(NamedTuple):
    """A source's new steps, `rows` in all. Only `final_obs` has nulls in their blocks."""

    # Batches have these columns, which are the same in every delivery.
    columns: list[Column]
    rows: int
    blocks: Iterator[Block]


class Source(Protocol):
    """The dataset that a ring follows. Its pickle refers to the store, and holds no steps."""

    def poll(self, capacity: int | None, *, refresh: bool) -> Delivery | None:
        """The steps not yet delivered, or their newest `capacity`. `refresh` looks for more."""

    def acknowledge(self, block: Block) -> None:
        """Note that the ring has taken this block, so that its steps are not delivered again."""

    def ignore(self, uri: str, episodes: Iterable[range]) -> None:
        """Never deliver these episodes of that store, since the ring itself saved them."""

    def fingerprint(self) -> str:
        """A hash that is equal for sources whose first deliveries are equal."""

    def skip(self) -> None:
        """Count the first delivery as made, since the ring has its steps from a file."""


class AnyDataset(Protocol):
    """An `expstore.Dataset`, which this package cannot name."""

    def fingerprint(self) -> str: ...
    def files(self) -> list[str]: ...


class AnyStore(AnyDataset, Protocol):
    """An `expstore.Store`."""

    def refresh(self) -> None: ...
