"""Finding the jumps that a ring cannot see, since they are in parts of `obs` that it leaves out.

`schema.successors` says what a jump is.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from expstore.schema.arrays import Array, content_bytes
from expstore.schema.block import Block
from expstore.schema.nesting import with_root
from expstore.schema.successors import successors, without_implied_finals

# For each unfinished episode, this has the `t` of its last row so far, and a digest of each part of
# that row's `final_obs`. The episode's next row is in a later block, and is compared with them.
PendingDigests = dict[int, tuple[int, dict[str, bytes]]]


def find_jumps(
    block: Block, parts: Sequence[str], earlier: PendingDigests
) -> tuple[Array, PendingDigests]:
    """Which rows follow a jump in these `parts` of `obs`, and the digests for the next block."""
    episode = block["episode"]
    t = block["t"]
    following = successors(block)
    jumps = np.zeros(block.rows, bool)
    is_first = np.ones(block.rows, bool)  # A row is first if none of its episode comes before it.
    is_first[following[following >= 0]] = False
    for row in np.flatnonzero(is_first & (t > 0)).tolist():
        last_t, digests = earlier.get(episode[row], (-1, {}))
        if last_t + 1 == t[row]:
            jumps[row] = any(_digest(block, name, row) != d for name, d in digests.items())

    finals: PendingDigests = {}
    differing = without_implied_finals(block)
    for name in parts:
        final = with_root(name, "final_obs")
        jumps[following[differing.mask(final) & (following >= 0)]] = True
        for row in np.flatnonzero(block.mask(final) & (following < 0) & ~block.done).tolist():
            _, digests = finals.setdefault(int(episode[row]), (int(t[row]), {}))
            digests[name] = _digest(block, final, row)
    continued = set(episode[is_first].tolist())
    return jumps, {id: final for id, final in earlier.items() if id not in continued} | finals


def _digest(block: Block, name: str, row: int) -> bytes:
    values = block.select([name]).slice(row, row + 1).values.get(name, np.empty(0))
    return hashlib.sha256(content_bytes(values)).digest()
