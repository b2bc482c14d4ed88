"""`expstore.import_data`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, SupportsIndex

from expstore.convert.committing import Imported, commit_import
from expstore.convert.detection import Part, find_parts
from expstore.convert.formats.declaration import Format
from expstore.convert.formats.registry import ImportFormat, OtherImportName, import_format
from expstore.convert.formats.store import STORE
from expstore.convert.formats.store.copying import copy_dataset
from expstore.convert.formats.store.reading import remote_store
from expstore.convert.incremental import IncrementalRead
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import (
    Align,
    Boundaries,
    DecimalMark,
    DoneAs,
    ImportOptions,
    Notes,
    Table,
    check_encoding,
)
from expstore.convert.rehearsal import rehearse_import
from expstore.convert.sources.files import Limit, list_files
from expstore.dataset.dataset import Dataset, view_of
from expstore.errors import SourceError
from expstore.schema.codecs.codec import Codec
from expstore.schema.declarations import declared_dtypes, usable_codecs
from expstore.schema.episodes import checked_tags
from expstore.storage.folders.locations import Location, folder_at
from expstore.store import Store, open
from expstore.support.arguments import naming_typos, whole_number
from expstore.support.progress import ShareProgress, reporting_share


@naming_typos()
def import_data(
    source: Location | Dataset,
    store: Store | Location,
    *,
    format: ImportFormat | OtherImportName | None = None,
    rename: Mapping[str, str] | None = None,
    table: Table | None = None,
    name: str | None = None,
    policy: str | None = None,
    done_as: DoneAs | None = None,
    time_limit: SupportsIndex | None = None,
    align: Align | None = None,
    boundaries: Boundaries | None = None,
    dtypes: Mapping[str, Any] | None = None,
    codecs: Mapping[str, str | Codec] | None = None,
    tags: Mapping[str, Any] | None = None,
    strict: bool = False,
    again: bool = False,
    dry_run: bool = False,
    decimal: DecimalMark | None = None,
    encoding: str | None = None,
    max_unpacked: SupportsIndex = 2**30,
    storage_options: Mapping[str, Any] | None = None,
    progress: ShareProgress = None,
) -> Imported:
    """Add outside data to a store, in one durable commit. No file's code is ever run.

    A line or row that cannot be read is skipped with an `ExpstoreWarning`. After an error,
    nothing has been imported. The store's card gains what it lacks of the card of another store,
    or of a Minari dataset's metadata. Where they differ it keeps its own, with a note.

    Args:
        source: A file, folder, glob or zip at any URI, or a dataset.
        store: An open store, or its location. It is created if needed.
        format: Take only files of this format. Each file's format is told from its content.
        rename: Our name for each of the source's columns, or "" to leave one out.
        table: Which table a file is for, where the names of its columns do not say.
        name: The name of the evaluation or run that the source holds.
        policy: Take only this one of RLlib's policies.
        done_as: How an episode ends if the source says only that it is "done".
        time_limit: Such an episode is truncated if it has this many steps.
        align: Where a step's action and reward are. With "taken" they are in the row of the
            observation that the action was taken in, and with "final" too, but each episode's last
            row is only its final observation. With "led" they are in the row of the observation
            that they led to, and with "reward-led" only the reward is. The default is what the
            source shows.
        boundaries: What ends episodes, where the source does not show it: just its "flags" and ids;
            only its "timeouts", and no terminal before them; also "jumps" of `next_obs`; or also
            the ends of "files". Arrays of (episode, step, ...) have an "episode-axis", and those of
            (step, env, ...) a "lane-axis".
        dtypes: As in `Store.writer`. Columns of bytes, or of lists that vary in length, need it.
        codecs: As in `Store.writer`. PNG and JPEG files, and another store's packets, are kept as
            they are unless another codec is named. They are then encoded again, with a note.
        tags: As in `Store.writer`.
        strict: Raise `SourceError` where a line or row would be skipped.
        again: Also take files that were imported before, which are otherwise left out.
        dry_run: Read all of the source, but change nothing, and create no store. The result then
            has `first_episode` and `first_steps`, as they would be stored.
        decimal: The decimal mark, for text that does not show it.
        encoding: The encoding, for text that does not show it.
        max_unpacked: The most bytes that a file may unpack to at once.
        storage_options: The source's, except `single_writer`, which is the store's. Pass an open
            store to give it others.
        progress: True for a bar, or a function to call with the work done and all there is.

    Returns:
        The number of rows added to each table, the `layouts` that steps were read with, and notes
        on what was decided or left out.

    Raises:
        SourceError: A file is unreadable, has data of which nothing can be taken, or unpacks to
            more than `max_unpacked`. Or two layouts fit, and the message names the option.
        SchemaError: The steps do not fit the store, or a column with a codec has no pictures.
        MissingExtraError: A library that the source or a codec needs is not installed.
        ArgumentError: An option has a wrong type or value.
    """
    wanted = None if format is None else import_format(format)
    check_encoding(encoding)
    limit = Limit(whole_number("max_unpacked", max_unpacked))
    options = ImportOptions(
        rename={} if rename is None else rename,
        dtypes=declared_dtypes(dtypes),
        codecs=usable_codecs(codecs),
        tags=checked_tags(tags),
        table=table,
        name=name,
        policy=policy,
        done_as=done_as,
        time_limit=None if time_limit is None else whole_number("time_limit", time_limit),
        align=align,
        boundaries=boundaries,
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
            if wanted in (None, STORE):
                remote = remote_store(folder, source, storage_options)
                source = source if remote is None else remote
        if isinstance(source, Dataset):
            formats = [STORE.name]
            fill: Callable[[Destination], None] = partial(copy_dataset, source, report=report)
        else:
            files = list_files(folder, storage_options, limit, encoding, notes, stack)
            parts = find_parts(files, options, notes)
            if wanted:
                parts = _only_of_format(parts, wanted, notes)
            parts = _without_repeats(parts, notes)
            formats = _format_names(parts)
            fill = IncrementalRead(parts, report).fill
        if dry_run:
            return rehearse_import(store, formats, fill, options, notes)
        if not isinstance(store, Store):
            # Nothing is written to a source, so this one of its options is meant for the store.
            single_writer = (storage_options or {}).get("single_writer", False)
            store = open(store, "a", storage_options={"single_writer": single_writer})
        return commit_import(store, formats, fill, options, notes)


def _format_names(parts: list[Part]) -> list[str]:
    return sorted({part.format.name for part in parts})


def _only_of_format(parts: list[Part], wanted: Format, notes: Notes) -> list[Part]:
    chosen = [part for part in parts if wanted.name in (part.format.name, part.format.counts_as)]
    if not chosen:
        present = ", ".join(_format_names(parts))
        raise SourceError(f"the source's format is {present}, not {wanted.name}")
    notes.add("# file(s) of other formats [was|were] ignored", len(parts) - len(chosen))
    return chosen


def _without_repeats(parts: list[Part], notes: Notes) -> list[Part]:
    """The parts, less those that only repeat another one of their folder."""
    present = {(part.file.folder, part.file.base) for part in parts}
    kept = []
    for part in parts:
        fuller = [base for base in part.format.yields_beside if (part.file.folder, base) in present]
        if fuller:
            name = part.format.name
            notes.add(
                f"# file(s) of {name} [was|were] left out, as the {fuller[0]} in the same folder "
                f"logs the same run; for the opposite, pass --format {name}"
            )
        else:
            kept.append(part)
    return kept
