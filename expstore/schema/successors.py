"""Each observation once: a row's `next_obs` is its `final_obs`, or else the next row's `obs`."""

import numpy as np

from expstore.schema.arrays import Array, has_fixed_size
from expstore.schema.block import Block
from expstore.schema.nesting import root_of, with_root

# A block may have this column, which is true in the rows that come after a jump.
JUMPS = "/jumps"


def successors(block: Block) -> Array:
    """For each row the position of its episode's next row, or -1 if that is not in the block."""
    episode, order = block["episode"], block.run_order()
    following = np.full(block.rows, -1)
    if order is None:
        following[:-1] = np.where(episode[1:] == episode[:-1], np.arange(1, block.rows), -1)
    else:
        episode = episode[order]
        following[order[:-1]] = np.where(episode[1:] == episode[:-1], order[1:], -1)
    return following


def has_final(block: Block) -> Array:
    found = np.zeros(block.rows, bool)
    for name in block.names_under("final_obs"):
        found |= block.mask(name)
    return found


def with_next_obs(block: Block, root: str, whole: Block, source: Array) -> Block:
    """The block with each row's next observation under `root`.

    That is the row's `final_obs`, or else the `obs` of row `source` of `whole`, or null where
    `source` is -1.
    """
    result = block.select(name for name in block.values if root_of(name) != "final_obs")
    for obs in block.names_under("obs"):
        final, known = with_root(obs, "final_obs"), whole.mask(obs)
        stored = block.mask(final)
        borrowed = ~stored & block.mask(obs) & (source >= 0) & known[source]
        present = stored | borrowed
        if present.any():
            # Stored rows take any observation first, so that there is one copy and not two.
            rows = np.where(borrowed, source, known.argmax())[present]
            values = whole.select([obs]).take(rows)[obs]
            if final in block.values:
                values[stored[present]] = block[final]
            result.put(with_root(obs, root), values, present)
    return result


def without_implied_finals(block: Block) -> Block:
    """Drop `final_obs` wherever the episode's next row has the same bits as its `obs`."""
    finals = block.names_under("final_obs")
    if not finals or block.rows == 1:
        return block
    following = successors(block)
    implied = following >= 0
    for name in finals:
        implied &= ~block.mask(name) | _equals_next_obs(block, name, following)
    result = block.select(block.values)
    for name in finals:
        result.nullify(name, implied)
    return result


def _equals_next_obs(block: Block, final: str, following: Array) -> Array:
    obs = with_root(final, "obs")
    equal = np.zeros(block.rows, bool)
    if block.is_full(final) and block.is_full(obs) and block.run_order() is None:
        # The bulk case: compare in place, with no copy of the observations.
        equal[:-1] = same_bits(block[final][:-1], block[obs][1:])
        return equal
    rows = np.flatnonzero(block.mask(final) & (following >= 0) & block.mask(obs)[following])
    if len(rows):
        given = block.select([final]).take(rows)[final]
        equal[rows] = same_bits(given, block.select([obs]).take(following[rows])[obs])
    return equal


def same_bits(left: Array, right: Array) -> Array:
    """Compare row by row, so that NaN equals itself and -0.0 differs from 0.0."""
    left, right = (np.ascontiguousarray(rows).reshape(len(rows), -1) for rows in (left, right))
    if has_fixed_size(left.dtype):
        word = np.gcd(left.shape[1] * left.itemsize, 8)
        left, right = left.view(f"u{word}"), right.view(f"u{word}")
    # Reducing short rows one by one is slow, and few elements differ as a rule.
    differs = left != right
    if differs.shape[1] > 256 or np.count_nonzero(differs) > differs.size // 8:
        equal: Array = ~differs.any(axis=1)
        return equal
    equal = np.ones(len(differs), bool)
    equal[np.flatnonzero(differs) // differs.shape[1]] = False
    return equal
