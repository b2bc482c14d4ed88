"""Digests of episodes' content. People cite fingerprints, so what goes into one must not change."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from expstore.dataset.reading.selection import Selection
from expstore.dataset.reading.transitions import whole_episodes
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import Column
from expstore.schema.episodes import COPIED_EPISODE, COPIED_FROM

DIGEST = np.dtype("V16")
_NOT_CONTENT = ("episode", "started_at", "ended_at", "_env", COPIED_FROM, COPIED_EPISODE)
# They follow from the steps, whose rewards may have been relabelled.
_RETURNS = ("episode_return", "partial_return")


def fingerprint(episodes: pa.Table, selection: Selection) -> str:
    columns = [column for name, column in selection.schema.readable.items() if name != "episode"]
    of_steps, digests = iter(episode_digests(selection, columns).tolist()), []
    facts = episodes.select([name for name in episodes.column_names if name not in _NOT_CONTENT])
    for row in (row for batch in facts.to_batches(2**14) for row in batch.to_pylist()):
        has_steps = row.pop("_has_steps")
        known = {
            k: v for k, v in row.items() if v is not None and not (has_steps and k in _RETURNS)
        }
        text = json.dumps(known, sort_keys=True).encode()
        digests.append(hashlib.sha256(text + (next(of_steps) if has_steps else b"")).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def episode_digests(selection: Selection, columns: Sequence[Column]) -> Array:
    """One for each of the selection's ids."""
    digests = np.zeros(len(selection.ids), DIGEST)
    for block in whole_episodes(selection, columns):
        put_digests(digests, selection, block, columns)
    return digests


def put_digests(
    digests: Array, selection: Selection, block: Block, columns: Sequence[Column]
) -> None:
    """For a block of whole episodes. A column that is null throughout one adds nothing to it."""
    runs = list(block.runs())
    hashes = [hashlib.sha256() for _ in runs]
    for column in sorted(columns, key=lambda column: column.name):
        for digest, parts in zip(hashes, _bytes(block, column, runs), strict=False):
            for part in parts:
                digest.update(part)
    positions = selection.positions(block["episode"][[start for start, _ in runs]])
    digests[positions] = np.frombuffer(b"".join(h.digest()[:16] for h in hashes), DIGEST)


def _bytes(
    block: Block, column: Column, runs: list[tuple[int, int]]
) -> Iterator[tuple[bytes | memoryview, ...]]:
    if column.name not in block.values:
        return
    values, mask = np.ascontiguousarray(block[column.name]), block.mask(column.name)
    title, before = f"\0{column.name}\0{column}\0".encode(), np.append(0, np.cumsum(mask))
    present, data = (
        mask.tobytes(),
        values.reshape(-1).view("u1").data if column.kind.has_fixed_size else None,
    )
    for (start, stop), (first, last) in zip(runs, before[np.array(runs)].tolist(), strict=True):
        if first == last:
            yield ()
        elif data is None:
            yield (
                title,
                present[start:stop],
                json.dumps(column.kind.to_words(values[first:last]).tolist()).encode(),
            )
        else:
            yield (
                title,
                present[start:stop],
                data[first * column.row_bytes : last * column.row_bytes],
            )
