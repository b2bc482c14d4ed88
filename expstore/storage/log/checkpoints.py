"""Writing checkpoints, which keep opening a long log cheap.

Every 32 entries are folded into one checkpoint, every 32 of those into a larger one, and so on.
Whoever commits the last entry of a stretch folds it. A reader then needs a few dozen files, and
no commit ever rewrites the whole store.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import pyarrow as pa

from expstore.errors import ExpstoreError, ExpstoreWarning, SchemaError
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.log import spans
from expstore.storage.log.log import Log
from expstore.storage.paths import CHECKPOINTS
from expstore.storage.records.entry import Entry, Manifest
from expstore.storage.records.files import File, LabelFile, new_upload
from expstore.storage.records.record import FORMAT_VERSION
from expstore.storage.tables import episode_files, eval_files, label_files
from expstore.storage.tables.labels import Labels

LENGTHS = (32, 32**2, 32**3)
# An episodes file of this size is listed as it is, and not copied into a merged one.
_LARGE_ROWS = 100_000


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


def write_missing(log: Log, version: int, dropped: Collection[str]) -> None:
    """Make up for committers that were killed, or failed, before they had folded their stretch."""
    for length in LENGTHS:
        extents = spans.cover(0, version, spans.list_checkpoints(log))
        starts = {extent.first for extent in extents if extent.last - extent.first + 1 < length}
        for first in sorted(starts):
            if first % length == 0 and first + length <= version + 1:
                write(log, first, first + length - 1, dropped)


def write(log: Log, first: int, last: int, dropped: Collection[str] = ()) -> None:
    """Fold versions `first` to `last`. `dropped` has the paths that later repairs gave up."""
    smaller = spans.list_checkpoints(log, first) if last - first >= LENGTHS[0] else []
    parts = spans.load(log, spans.cover(first, last, smaller))
    entries = [part.entry for part in parts]
    if max(entry.min_writer for entry in entries) > FORMAT_VERSION:
        return  # A fold would drop whatever this version does not understand.

    changes = spans.gather(log, parts, spans.Span.changes)
    try:
        manifest = Manifest(changes=changes).encoded()
    except SchemaError:
        return  # Too large for one document, so the smaller checkpoints go on serving.
    dropped_here = [path for entry in entries for path in entry.dropped]
    all_dropped = {*dropped, *dropped_here}
    merged = partial(_merged, log.folder, all_dropped)
    manifest_upload = new_upload(File, [manifest], CHECKPOINTS, "json", rows=len(changes))
    checkpoint = Entry(
        min_reader=max(entry.min_reader for entry in entries),
        min_writer=max(entry.min_writer for entry in entries),
        operation="checkpoint",
        columns=[column for entry in entries for column in entry.columns],
        envs={key: env for entry in entries for key, env in entry.envs.items()},
        snapshots={name: v for entry in entries for name, v in entry.snapshots.items()},
        horizon=max(entry.horizon for entry in entries),
        dropped=dropped_here,
        episodes=list(merged([f for entry in entries for f in entry.episodes], episode_files.read)),
        evals=list(merged([f for entry in entries for f in entry.evals], eval_files.read)),
        evaluations={name: e for entry in entries for name, e in entry.evaluations.items()},
        metrics=[file for entry in entries for file in entry.metrics],
        labels=_merged_labels(log, parts, all_dropped),
        imports={key: source for entry in entries for key, source in entry.imports.items()},
        manifest=manifest_upload.store(log.folder),
    )
    data = checkpoint.encoded()
    log.folder.create(f"{CHECKPOINTS}/{spans.checkpoint_name(first, last, data)}", data)


def _merged_labels(
    log: Log, parts: Sequence[spans.Span], dropped: Collection[str]
) -> list[LabelFile]:
    """Records of new files with the labels that stand. As in `_merged`, dropped ones stay."""
    standing = Labels.empty().extended(spans.label_rows(log, parts, dropped))
    uploads = label_files.encode(standing.tables(), CHECKPOINTS)
    still_listed = [file for part in parts for file in part.entry.labels if file.path in dropped]
    return [*still_listed, *(upload.store(log.folder) for upload in uploads)]


def _merged(
    folder: Folder,
    dropped: Collection[str],
    files: Sequence[File],
    read: Callable[[Folder, File], pa.Table],
) -> Iterator[File]:
    """Records of files with the same rows as `files`, of which the small ones are merged."""
    small = []
    for file in files:
        # A dropped file stays listed, so that versions before its repair raise and lose no rows.
        if file.rows >= _LARGE_ROWS or file.path in dropped:
            yield file
        else:
            small.append(file)
    tables = fetch_ahead(partial(read, folder), small, overlap=folder.is_remote)
    yield from (upload.store(folder) for upload in episode_files.encode(tables, CHECKPOINTS))
