"""What can be known of where observations lead, without the observations.

A ring of a few small columns must still know which rows have a final observation, and where the
data jumps. A block's *seams* say so in a byte a row. They add digests of the observations at which
an episode enters or leaves the block, so that a jump between two blocks shows too.

Shards store their seams, so the marks and the digests are part of the format.
"""

import hashlib
from collections.abc import Iterable
from operator import methodcaller
from typing import Any, cast

import numpy as np

from expstore.schema.arrays import Array, content_bytes, has_fixed_size
from expstore.schema.block import Block
from expstore.schema.columns import Column
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import with_root
from expstore.schema.successors import HAS_FINAL, has_final, successors, without_implied_finals

# A reader that asks for this column gets the marks in it, `HAS_FINAL`, and the digests.
SEAMS = Column(("/seams",), DTYPES["uint8"])

# These are the marks. A row *enters* if it is not its episode's first, and the block lacks the row
# before it. It *leaves* if it has a final observation, and its episode may go on in another block.
WITH_FINAL = 1
AFTER_JUMP = 2
ENTERS = 4
LEAVES = 8

DIGEST = np.dtype("<u8")
NULL_DIGEST = 0


def entering_digests(part: str) -> str:
    """The column that has a digest of this part of `obs`, in the rows that enter."""
    return f"/entering/{part}"


def leaving_digests(part: str) -> str:
    """The column that has a digest of this part of the final, in the rows that leave."""
    return f"/leaving/{part}"


def find_seams(block: Block, parts: list[str]) -> Block:
    """The seams of a block with `episode`, `t`, the flags, these `parts` of `obs`, and finals."""
    following = successors(block)
    is_followed = following >= 0
    with_final = has_final(block)
    enters = block["t"] > 0
    enters[following[is_followed]] = False
    leaves = with_final & ~is_followed & ~block.done

    marks = np.zeros(block.rows, SEAMS.dtype)
    for rows, mark in ((with_final, WITH_FINAL), (enters, ENTERS), (leaves, LEAVES)):
        marks |= rows * np.uint8(mark)
    if (with_final & is_followed).any():
        jumps = has_final(without_implied_finals(block)) & is_followed
        marks[following[jumps]] |= AFTER_JUMP

    digests = []
    for part in parts:
        digests.append(_digests(block, part, enters))
        digests.append(_digests(block, with_root(part, "final_obs"), leaves))
    return seams_block(marks, parts, digests)


def seams_block(marks: Array, parts: list[str], digests: list[Array]) -> Block:
    """The columns that hold seams. `digests` has the entering and leaving ones of each part."""
    block = Block(len(marks), {SEAMS.name: marks, HAS_FINAL: marks & WITH_FINAL != 0})
    enters = marks & ENTERS != 0
    leaves = marks & LEAVES != 0
    for part, entering, leaving in zip(parts, digests[::2], digests[1::2], strict=True):
        block.put(entering_digests(part), entering, enters)
        block.put(leaving_digests(part), leaving, leaves)
    return block


def _digests(block: Block, name: str, rows: Array) -> Array:
    chosen = block.select([name]).take(np.flatnonzero(rows))
    digests = np.full(chosen.rows, NULL_DIGEST, DIGEST)
    if name in chosen.values:
        digests[chosen.mask(name)] = _digests_of_rows(chosen[name])
    return digests


def _digests_of_rows(values: Array) -> Array:
    rows: Iterable[Any]
    if has_fixed_size(values.dtype):
        # With `map` no Python runs for each row, and a block may have one for each of many envs.
        rows = np.frombuffer(content_bytes(values), np.uint8).reshape(len(values), -1)
    else:
        rows = map(content_bytes, values[:, None])
    hashes = map(hashlib.sha256, cast(Iterable[bytes], rows))
    whole = b"".join(map(methodcaller("digest"), hashes))
    return np.frombuffer(whole, DIGEST).reshape(len(values), -1)[:, 0]
