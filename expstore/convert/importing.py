"""`expstore.import_data`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, SupportsIndex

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
    format: Literal[ImportFormat, OtherImportName] | None = None,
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
    """Add outside data to a store, in one durable commit.

    Each file's format is told from its content, and no file's code is ever run. A line or row
    that cannot be read is skipped with an `ExpstoreWarning`. After an error, nothing has been
    imported. A file that was imported before adds nothing, and a log that has grown adds the rest.

    If the source describes its dataset, the store's card gains the values that it lacks. Where
    the two differ, the store keeps its own, with a note.

    Args:
        source: A file, folder, glob or zip at any URI, or a dataset of another store.
        store: An open store, or its location. It is created if needed.
        format: Take only the files of this format.
        rename: New names for the source's columns, as in `{"position": "obs"}`. The name ""
            leaves a column out.
        table: Which table the rows are for, if the names of their columns do not say.
        name: The name for the evaluation or the run that the source holds.
        policy: In RLlib's data of several policies, take only the steps of this one.
        done_as: How an episode ended, if the source says only that it is "done".
        time_limit: The env's limit of steps. An episode ends when it has this many, and is
            truncated unless the source says how it ended.
        align: Which row has a step's action and reward. By default the source's rows decide.

            - "taken": both are in the row of the observation that the action was taken in.
            - "final": the same, but each episode's last row is only its final observation.
            - "led": both are in the row of the observation that they led to.
            - "reward-led": the action is as in "final", and the reward as in "led".
        boundaries: What ends an episode. By default the source's rows decide.

            - "flags": only its flags and ids.
            - "timeouts": its timeouts, and no terminal flag before them.
            - "jumps": also a `next_obs` that is not the following `obs`.
            - "files": also the end of each file.
            - "episode-axis": the arrays have the shape (episode, step, ...).
            - "lane-axis": the arrays have the shape (step, env, ...).
        dtypes: The dtype to store each column in, as in `Store.writer`. A column of bytes, or of
            lists that vary in length, must be declared here.
        codecs: The codec for each column of pictures, as in `Store.writer`. Pictures that are
            encoded already are kept as they are. If another codec is named for them, they are
            encoded again, with a note.
        tags: Tags for every episode that is imported.
        strict: Raise `SourceError` where a line or row would be skipped.
        again: Also take the files that were imported before.
        dry_run: Read all of the source, but change nothing, and create no store. The result then
            has `first_episode` and `first_steps`, as they would be stored.
        decimal: The decimal mark, for text that does not show it.
        encoding: The encoding of text that is not Unicode, such as "cp1252".
        max_unpacked: The most bytes that a file may unpack to at once.
        storage_options: Options for the source's file system. Only `single_writer` applies to the
            store; to give the store other options, pass it open.
        progress: True for a bar, or a function to call with the work done and its total.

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
