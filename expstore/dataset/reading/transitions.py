"""A selection's steps with `next_obs` put back, one block at a time.

A store keeps each observation once. A row's *successor* is the next step of its episode, and its
`next_obs` is that step's `obs`, unless the row has a stored `final_obs`.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from expstore.dataset.reading.selection import Selection
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import EPISODE, Column, Schema, T, select
from expstore.schema.seams import SEAMS
from expstore.schema.successors import has_final, successors, with_next_obs


def stored_columns(schema: Schema, columns: Iterable[Column]) -> list[Column]:
    """The stored columns that these are made from."""
    stored: dict[str, Column] = {}
    needs_has_next = False
    for column in columns:
        if column.path[0] == "has_next":
            needs_has_next = True
            needed = []
        elif column.path[0] == "next_obs":
            needed = [column.under("obs"), column.under("final_obs")]
        else:
            stored[column.name] = column
            continue
        needed += select(schema, ["episode", "t", "terminated"])
        stored |= {column.name: column for column in needed}
    # A final of any part of `obs` counts. For the parts that are not read, the seams tell of it.
    for part in schema.observations() if needs_has_next else ():
        witness = part.under("final_obs") if part.name in stored else SEAMS
        stored[witness.name] = witness
    return list(stored.values())


def transitions(
    selection: Selection, columns: Sequence[Column], *, verify: bool
) -> Iterator[Block]:
    """Blocks with at least these columns. A row with no successor repeats its `obs`.

    A row whose successor is in a later block waits for it, and is yielded with that block.
    """
    stored = stored_columns(selection.schema, columns)
    blocks = selection.blocks(stored, verify=verify)
    if not needs_successors(stored):
        yield from blocks
        return

    waiting = Block(0)
    for block in blocks:
        block, following, waits = joined(selection, waiting, block)
        waiting = block.filter(waits)
        if waiting.rows < block.rows:
            yield with_next_obs(block, following).filter(~waits)


def whole_episodes(selection: Selection, columns: Sequence[Column]) -> Iterator[Block]:
    """`transitions` in blocks of whole episodes, in the order in which those are completed.

    Within a block rows are ordered by (episode, t). Episodes that are under way wait in memory.
    """
    waiting: list[Block] = []
    for block in transitions(selection, [EPISODE, T, *columns], verify=True):
        episode = block["episode"]
        complete = episode[block["t"] + 1 == selection.stop[selection.positions(episode)]]
        waiting.append(block)
        if len(complete):
            parts = [(held, np.isin(held["episode"], complete)) for held in waiting]
            waiting = [held.filter(~leaves) for held, leaves in parts if not leaves.all()]
            yield Block.concat([held.filter(leaves) for held, leaves in parts]).in_runs()


def nullify_missing_next_obs(block: Block) -> None:
    """Make `next_obs` null where it only repeats `obs`, for readers that can hold nulls."""
    for name in block.names_under("next_obs"):
        block.nullify(name, ~block["has_next"])


def needs_successors(stored: Iterable[Column]) -> bool:
    """Whether these stored columns are read for `next_obs` or for `has_next`."""
    return any(column.path[0] == "final_obs" or column is SEAMS for column in stored)


def joined(selection: Selection, waiting: Block, block: Block) -> tuple[Block, Array, Array]:
    """The rows of both with `has_next`, their successors, and which must wait for a later block."""
    if waiting.rows:
        block = Block.concat([waiting, block])
    following = successors(block)
    is_known = (following >= 0) | has_final(block)
    block.put("has_next", is_known | block["terminated"])
    waits = ~is_known
    lengths = selection.stop[selection.positions(block["episode"][waits])]
    waits[waits] = block["t"][waits] + 1 < lengths
    return block, following, waits
