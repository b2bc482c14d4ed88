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
    stored = stored_columns(selection.schema, columns)
    blocks = selection.blocks(stored, verify=verify)
    if not _needs_successors(stored):
        yield from blocks
        return

    waiting = Block(0)
    for block in blocks:
        ready, waiting = _join(selection, waiting, block, "next_obs")
        if ready.rows:
            yield ready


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


def transitions_of_part(
    selection: Selection, stored: Sequence[Column], shard: int, rows: range, piece_rows: int
) -> Iterator[Block]:
    """`transitions` for a range of the selected rows of one shard, with `next_obs` as `final_obs`.

    Successors that lie beyond the range are looked up in the shards that follow.
    """
    needs_successors = _needs_successors(stored)
    waiting = Block(0)
    for block in selection.part(stored, selection.shards[shard], rows):
        for first in range(0, block.rows, piece_rows):
            piece = block.slice(first, first + piece_rows)
            if needs_successors:
                piece, waiting = _join(selection, waiting, piece, "final_obs")
            yield piece
        # Otherwise these would stay in memory while the next block is decoded.
        del block, piece
    if waiting.rows:
        following = selection.steps_after(waiting, stored, shard)
        joined, _ = _with_successors(Block.concat([waiting, *following]), "final_obs")
        yield joined.slice(0, waiting.rows)


def nullify_missing_next_obs(block: Block) -> None:
    """Make `next_obs` null where it only repeats `obs`, for readers that can hold nulls."""
    for name in block.names_under("next_obs"):
        block.nullify(name, ~block["has_next"])


def _needs_successors(stored: Iterable[Column]) -> bool:
    return any(column.path[0] == "final_obs" for column in stored)


def _join(selection: Selection, waiting: Block, block: Block, root: str) -> tuple[Block, Block]:
    """The rows whose successor is now settled, and those that still wait for a later block."""
    if waiting.rows:
        block = Block.concat([waiting, block])
    joined, is_known = _with_successors(block, root)
    waits = ~is_known
    lengths = selection.stop[selection.positions(block["episode"][waits])]
    waits[waits] = block["t"][waits] + 1 < lengths
    return joined.filter(~waits), block.filter(waits)


def _with_successors(block: Block, root: str) -> tuple[Block, Array]:
    """The block with next observations under `root`, and the rows for which it had one."""
    following = successors(block)
    is_known = (following >= 0) | has_final(block)
    source = np.where(following >= 0, following, np.arange(block.rows))
    block = with_next_obs(block, root, block, source)
    block.put("has_next", is_known | block["terminated"])
    return block, is_known
