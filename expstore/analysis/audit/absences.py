"""The zeros of agents that did not act, which are no observations or actions to find fault with."""

import numpy as np

from expstore.schema.agents import ACTIVE
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.nesting import is_under

_ROOTS = ("obs", "next_obs", "action")


def absent_rows(block: Block, name: str) -> Array:
    """True for the rows in which the column is that of an agent which did not act."""
    is_absent = np.zeros(block.rows, bool)
    root, _, rest = name.partition("/")
    if root not in _ROOTS:
        return is_absent
    for active in block.names_under(ACTIVE):
        if is_under(rest, active.removeprefix(f"{ACTIVE}/")) and block[active].ndim == 1:
            is_absent[block.mask(active)] = block[active] == 0
    return is_absent


def without_absent(block: Block) -> Block:
    """The block with nulls in place of those zeros."""
    result = block.select(block.values)
    if block.names_under(ACTIVE):
        for name in block.values:
            result.nullify(name, absent_rows(block, name))
    return result
