"""A selection's steps with `next_obs` put back, one block at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from expstore.dataset.selection import Selection
from expstore.schema.block import Block
from expstore.schema.columns import Column, Schema, select
from expstore.schema.successors import has_final, successors, with_next_obs


def stored_columns(schema: Schema, columns: Iterable[Column]) -> list[Column]:
    """The stored columns that these are made from."""
    stored: dict[str, Column] = {}
    for column in columns:
        if column.path[0] == "has_next":
            needed = [*schema.observations(), *schema.observations("final_obs")]
        elif column.path[0] == "next_obs":
            needed = [column.under("obs"), column.under("final_obs")]
        else:
            stored[column.name] = column
            continue
        needed += select(schema, ["episode", "t", "terminated"])
        stored |= {column.name: column for column in needed}
    return list(stored.values())


def transitions(
    selection: Selection, columns: Sequence[Column], *, verify: bool
) -> Iterator[Block]:
    """Blocks with at least these columns. A row with no successor repeats its `obs`.

    A row whose successor is in a later block waits for it, and is yielded with that block.
    """
    stored = stored_columns(selection.state.schema, columns)
    blocks = selection.blocks(stored, verify=verify)
    if not any(column.path[0] == "final_obs" for column in stored):
        yield from blocks
        return

    waiting = Block(0)
    for block in blocks:
        if waiting.rows:
            block = Block.concat([waiting, block])
        following = successors(block)
        is_known = (following >= 0) | has_final(block)
        waits = ~is_known
        waits[waits] = (
            block["t"][waits] + 1 < selection.stop[selection.positions(block["episode"][waits])]
        )
        waiting = block.filter(waits)

        source = np.where(following >= 0, following, np.arange(block.rows))
        block = with_next_obs(block, "next_obs", block, source)
        block.put("has_next", is_known | block["terminated"])
        if waiting.rows < block.rows:
            yield block.filter(~waits)
