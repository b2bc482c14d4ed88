"""Writing checkpoints, which keep opening a long log cheap.

Every 32 entries are folded into one checkpoint, every 32 of those into a larger one, and so on.
Whoever commits the last entry of a stretch folds it. A reader then needs a few dozen files, and
no commit ever rewrites the whole store.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import pyarrow as pa

from expstore.errors import ExpstoreError, ExpstoreWarning
from expstore.storage import episode_files, spans
from expstore.storage.documents import Document, encode
from expstore.storage.entry import new_entry
from expstore.storage.files import File, Upload
from expstore.storage.log import Log
from expstore.storage.parallel import fetch_ahead
from expstore.storage.spans import CHECKPOINTS

LENGTHS = (32, 32**2, 32**3)
# Episode files are merged up to about this many rows; larger ones are listed as they are.
_MERGED_ROWS = 200_000


def write_due(log: Log, version: int) -> None:
    """Write the checkpoints that end at this version. The log is whole without them."""
    try:
        for length in LENGTHS:
            if (version + 1) % length == 0:
                write(log, version + 1 - length, version)
    except ExpstoreError as error:
        warnings.warn(
            f"commit {version} is safe, but its checkpoint was not written: {error}",
            ExpstoreWarning,
            stacklevel=1,
        )


def write(log: Log, first: int, last: int) -> None:
    smaller = spans.list_checkpoints(log, first) if last - first >= LENGTHS[0] else []
    parts = spans.load(log, spans.cover(first, last, smaller))
    entries = [part.entry for part in parts]
    if max(entry.min_writer for entry in entries) > new_entry("checkpoint")["min_writer"]:
        return  # A fold would drop whatever this version does not understand.

    shards = spans.gather(log, parts, spans.Span.shards)
    listing = encode(
        {"steps": [shard.file.document | {"commit": shard.commit} for shard in shards]}
    )
    checkpoint = new_entry(
        "checkpoint",
        columns=[column for entry in entries for column in entry.document.get("columns", [])],
        envs={key: env for entry in entries for key, env in entry.envs.items()},
        episodes=list(_merged(log, [file for entry in entries for file in entry.episodes])),
        manifest=Upload.of(listing, CHECKPOINTS, "json", len(shards)).store(log.folder),
    )
    data = encode(checkpoint)
    log.folder.create(f"{CHECKPOINTS}/{spans.checkpoint_name(first, last, data)}", data)


def _merged(log: Log, files: Sequence[File]) -> Iterator[Document]:
    folder = log.folder
    yield from (file.document for file in files if file.rows >= _MERGED_ROWS // 2)
    small = [file for file in files if file.rows < _MERGED_ROWS // 2]
    held: list[pa.Table] = []
    tables = fetch_ahead(
        lambda file: episode_files.read(folder, file), small, overlap=folder.is_remote
    )
    for number, table in enumerate(tables, 1):
        held.append(table)
        if number == len(small) or sum(map(len, held)) >= _MERGED_ROWS:
            yield from (upload.store(folder) for upload in episode_files.encode(held, CHECKPOINTS))
            held = []
