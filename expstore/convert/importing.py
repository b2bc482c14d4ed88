"""`expstore.import_data`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from expstore.convert import detection
from expstore.convert.detection import Part
from expstore.convert.formats.store import copying as stores
from expstore.convert.incremental import Reading
from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.steps import TooNarrow
from expstore.convert.options import MAX_UNPACKED, Notes, Options, check_choice, check_encoding
from expstore.convert.sources.files import Limit, list_files
from expstore.dataset.dataset import Dataset, view_of
from expstore.errors import SourceError
from expstore.schema.arrays import DType
from expstore.schema.casting import declared_dtypes
from expstore.schema.episodes import checked_tags
from expstore.storage.folders.locations import Location, folder_at
from expstore.storage.log.state import State
from expstore.store import Store, newest_writable_state, open
from expstore.support.arguments import naming_typos, whole_number
from expstore.support.notices import warn
from expstore.support.progress import ReportShare, ShareProgress, reporting_share
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd
from expstore.writer.transaction import Transaction


@dataclass(frozen=True)
class Imported:
    """The rows that an import added to each table, and all that it decided or left out."""

    formats: list[str]
    steps: int
    episodes: int
    evals: int
    metrics: int
    # Lines, rows and files that could not be read.
    skipped: int
    notes: list[str]
    version: int


@naming_typos()
def import_data(
    source: Location | Dataset,
    store: Store | Location,
    *,
    format: str | None = None,
    rename: Mapping[str, str] | None = None,
    table: str | None = None,
    name: str | None = None,
    policy: str | None = None,
    done_as: str | None = None,
    time_limit: int | None = None,
    dtypes: Mapping[str, Any] | None = None,
    tags: Mapping[str, Any] | None = None,
    strict: bool = False,
    again: bool = False,
    decimal: str | None = None,
    encoding: str | None = None,
    max_unpacked: int = MAX_UNPACKED,
    storage_options: Mapping[str, Any] | None = None,
    progress: ShareProgress = None,
) -> Imported:
    """Add a file, folder, glob, zip or dataset to a store, in one durable commit.

    Each file's format is detected from its content, and `format` takes only those of one format.
    Files that were imported before are left out, unless `again`. No file's code is ever run.

    `rename` maps the source's column names to ours, or to "" to leave one out. `table` says which
    table a file is for, where its names do not. `name` is for its evaluation or run. `policy`
    takes one of RLlib's. An episode that is only "done" ends as `done_as` says, "terminated" or
    "truncated", and is truncated at `time_limit` steps. `dtypes` and `tags` are a writer's.
    `decimal` and `encoding` are for text that does not show them. `storage_options` are the
    source's, but for `single_writer`, which is the store's; pass an open store to give it others.
    `progress` is True for a bar, or is called with the work done and all there is.

    A line or row that cannot be read is skipped with an `ExpstoreWarning`, or if `strict` raises
    `SourceError`, as does a file that is ambiguous or unpacks to more than `max_unpacked` bytes
    at once. Steps that do not fit the store raise `SchemaError`. Then nothing is imported.
    """
    format = detection.OTHER_NAMES.get(str(format), format)
    check_choice("format", format, detection.FORMATS)
    check_encoding(encoding)
    limit = Limit(whole_number("max_unpacked", max_unpacked))
    options = Options(
        rename={} if rename is None else rename,
        dtypes=declared_dtypes(dtypes),
        tags=checked_tags(tags),
        table=table,
        name=name,
        policy=policy,
        done_as=done_as,
        time_limit=time_limit,
        decimal=decimal,
        again=again,
    )
    notes = Notes(strict=strict)
    with ExitStack() as stack:
        report = stack.enter_context(reporting_share(progress, "importing"))
        if not isinstance(source, Dataset):
            folder = folder_at(source, storage_options)
            if isinstance(store, Store):
                folder.timeout = view_of(store).state.log.timeout
            if format in (None, "expstore"):
                remote = stores.remote_store(folder, source, storage_options)
                source = source if remote is None else remote
        if isinstance(source, Dataset):
            formats = ["expstore"]
            fill: Callable[[Destination], None] = partial(copy_dataset, source, report)
        else:
            files = list_files(folder, storage_options, limit, encoding, notes, stack)
            parts = _of_format(detection.find_parts(files, options, notes), format, notes)
            formats = sorted({part.format for part in parts})
            fill = Reading(parts, report)
        return run_import(_opened(store, storage_options), formats, fill, options, notes)


def _opened(store: Store | Location, source_options: Mapping[str, Any] | None) -> Store:
    """Nothing is written to a source, so `single_writer` among its options is for the store."""
    if isinstance(store, Store):
        return store
    single_writer = (source_options or {}).get("single_writer", False)
    return open(store, "a", storage_options={"single_writer": single_writer})


def _of_format(parts: list[Part], format: str | None, notes: Notes) -> list[Part]:
    # Any file of rows is a table, whoever wrote it.
    chosen = [
        p for p in parts if format in (None, p.format) or (format, p.format) == ("table", "rllib")
    ]
    if not chosen:
        found = ", ".join(sorted({part.format for part in parts}))
        raise SourceError(f"the source's format is {found}, not {format}")
    notes.add("# file(s) of other formats [was|were] ignored", len(parts) - len(chosen))
    return chosen


def copy_dataset(dataset: Dataset, report: ReportShare, to: Destination) -> None:
    done, total = 0, len(dataset)

    def advance(rows: int) -> None:
        nonlocal done
        report(done := done + rows, total)

    stores.copy(dataset, to, advance)


class _Overtaken(Exception):  # noqa: N818 (it is no error, but a reason to start again)
    """Another process has imported something, perhaps the same."""


def run_import(
    store: Store,
    formats: list[str],
    fill: Callable[[Destination], None],
    options: Options,
    first_notes: Notes,
) -> Imported:
    widened: dict[str, DType | None] = {}
    while True:
        state, notes = newest_writable_state(store), deepcopy(first_notes)
        try:
            with Transaction(CommitAtEnd(state), WriterOptions.checked()) as transaction:
                to = Destination(transaction, options, notes, widened)
                fill(to)
                to.finish()
                for message in notes.messages():
                    warn(message)
                declared = WriterOptions.checked(dtypes=options.dtypes)
                declared.warn_of_unknown_columns(transaction.schema)
                if to.imports or any(to.added.values()) or options.replaces:
                    transaction.commit(to.imports, partial(_check_first, to))
        except TooNarrow as request:
            widened[request.name] = request.dtype
        except _Overtaken:
            continue
        else:
            for finish in to.afterwards:
                finish()
            return Imported(
                formats,
                **to.added,
                skipped=notes.skipped,
                notes=notes.lines(),
                version=store.version,
            )


def _check_first(to: Destination, newest: State) -> None:
    since = newest.imports.keys() - to.transaction.state.imports.keys()
    names = {source.name for source in to.imports.values()}
    if since & to.imports.keys() or any(newest.imports[key].name in names for key in since):
        raise _Overtaken
