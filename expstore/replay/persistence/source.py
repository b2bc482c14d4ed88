"""All that a ring knows about stores: a source to be filled from, and a sink to be saved to."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from expstore.schema.block import Block
from expstore.schema.columns import Column

# A block may have this column, true in rows that do not continue the one before them.
JUMPS = "/jumps"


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


# Names one writer of one store, in a way that outlasts its process.
Receipt = tuple[int, str]


class Sink(Protocol):
    def write_tagged(self, batch: Mapping[str, Any], tags: Mapping[str, Any]) -> None: ...
    def claimed_ids(self) -> list[range]: ...
    def receipt(self) -> Receipt: ...
    def steps_committed(self, receipt: Receipt) -> int: ...
    def end(self, stream: Any) -> None: ...
    def flush(self) -> None: ...
