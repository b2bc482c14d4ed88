"""Finding the jumps that a ring could not see, as they are in parts of `obs` that it leaves out."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from expstore.schema.arrays import Array, content_bytes
from expstore.schema.block import Block
from expstore.schema.nesting import with_root
from expstore.schema.successors import successors, without_implied_finals

# For an episode's last row so far: its t, and a digest of each part of its final observation.
Finals = dict[int, tuple[int, dict[str, bytes]]]


def find_jumps(block: Block, parts: Sequence[str], earlier: Finals) -> tuple[Array, Finals]:
    """True for each row whose `obs` is not the `final_obs` before it, and what to remember."""
    following, jumps = successors(block), np.zeros(block.rows, bool)
    episode, t, is_head = block["episode"], block["t"], np.ones(block.rows, bool)
    is_head[following[following >= 0]] = False
    for row in np.flatnonzero(is_head & (t > 0)).tolist():
        last_t, digests = earlier.get(episode[row], (-1, {}))
        if last_t + 1 == t[row]:
            jumps[row] = any(_digest(block, name, row) != d for name, d in digests.items())

    finals: Finals = {}
    remaining = without_implied_finals(block)
    for name in parts:
        final = with_root(name, "final_obs")
        jumps[following[remaining.mask(final) & (following >= 0)]] = True
        for row in np.flatnonzero(block.mask(final) & (following < 0) & ~block.done).tolist():
            _, digests = finals.setdefault(int(episode[row]), (int(t[row]), {}))
            digests[name] = _digest(block, final, row)
    continued = set(episode[is_head].tolist())
    return jumps, {id: final for id, final in earlier.items() if id not in continued} | finals


def _digest(block: Block, name: str, row: int) -> bytes:
    values = block.select([name]).slice(row, row + 1).values.get(name, np.empty(0))
    return hashlib.sha256(content_bytes(values)).digest()
