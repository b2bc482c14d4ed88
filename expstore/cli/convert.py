"""`expstore import` and `expstore export`."""

from __future__ import annotations

import uuid
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Annotated, get_args

import typer

import expstore
from expstore.cli import arguments
from expstore.cli.output import counted, print_frame, print_json, say, share_bar
from expstore.convert.formats.registry import ExportFormat, ImportFormat, all_formats
from expstore.errors import ArgumentError, StoreNotFoundError

_IMPORT_FORMATS = ", ".join(get_args(ImportFormat))
_EXPORT_FORMATS = " or ".join(", ".join(get_args(ExportFormat)).rsplit(", ", 1))
_NOUNS = {"steps": "step", "episodes": "episode", "evals": "eval row", "metrics": "metric row"}
# This format takes the files of robomimic, Dreamer and many others too, so its name would mislead.
_FORMATS_IN_WORDS = {"d4rl": "arrays in HDF5 or npz"}


def import_(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A file, folder, glob or zip, at any URI.")
    ],
    store: arguments.StoreUri,
    format: Annotated[
        str | None, typer.Option(help=f"Take only files of this format: {_IMPORT_FORMATS}.")
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="THEIRS=OURS",
            help="Rename a column, or leave it out with THEIRS=. Repeatable.",
        ),
    ] = None,
    table: Annotated[
        str | None,
        typer.Option(
            metavar="steps|episodes|evals|metrics",
            help="Which table the rows are for, if their columns do not say.",
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Name the imported evaluation or run.")] = None,
    policy: Annotated[str | None, typer.Option(help="Take one of RLlib's policies.")] = None,
    done_as: Annotated[
        str | None,
        typer.Option(
            metavar="terminated|truncated",
            help="How an episode ended, if the source says only that it is done.",
        ),
    ] = None,
    time_limit: Annotated[
        int | None, typer.Option(metavar="STEPS", help="Episodes of this length are truncated.")
    ] = None,
    align: Annotated[
        str | None,
        typer.Option(
            metavar="taken|led|final|reward-led",
            help="Whether a row's action was 'taken' in its observation, or 'led' to it. 'final' "
            "is like 'taken', but an episode's last row is only its final observation. "
            "'reward-led' is like 'final', with each reward a row later. By default the rows tell.",
        ),
    ] = None,
    boundaries: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="What ends episodes: flags, timeouts, jumps, files, episode-axis or lane-axis.",
        ),
    ] = None,
    dtype: arguments.Dtypes = None,
    codec: arguments.Codecs = None,
    tag: arguments.Tags = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if a line, row or file cannot be read.")
    ] = False,
    again: Annotated[
        bool, typer.Option("--again", help="Import even what was imported before.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Change nothing, and show the first episode.")
    ] = False,
    decimal: Annotated[
        str | None,
        typer.Option(metavar=".|,", help="The decimal mark, for text that does not show it."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of text that is not Unicode, such as cp1252.")
    ] = None,
    max_unpacked: Annotated[
        int, typer.Option(metavar="BYTES", help="The most bytes that a file may unpack to at once.")
    ] = 2**30,
    storage_option: arguments.StorageOptions = None,
    source_option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="As --storage-option, for the source."),
    ] = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Add outside data to a store, in one commit.

    Each file's format is told from its content, and the store is created if needed. A file that was
    imported before adds nothing, and a log that has grown adds only the rest. After an error,
    nothing has been imported. Try --dry-run first, to see how a source would be read.
    """
    open_store = _store_to_look_at if dry_run else arguments.store_to_write
    with share_bar("importing") as report:
        imported = expstore.import_data(
            source,
            open_store(store, storage_option),
            rename=dict(arguments.pairs_of("--map", rename)),
            name=name,
            policy=policy,
            time_limit=time_limit,
            dtypes=dict(arguments.pairs_of("--dtype", dtype)),
            codecs=arguments.codecs_of(codec),
            tags=arguments.tags_of(tag),
            strict=strict,
            again=again,
            dry_run=dry_run,
            encoding=encoding,
            max_unpacked=max_unpacked,
            storage_options=arguments.storage_options_of(source_option or storage_option),
            progress=report,
            **arguments.given(format=format, table=table, decimal=decimal),
            **arguments.given(done_as=done_as, align=align, boundaries=boundaries),
        )
    summary = dict(vars(imported))
    shown = {name: summary.pop(name) for name in ("first_episode", "first_steps")}
    shown = {name: frame for name, frame in shown.items() if frame is not None}
    if as_json:
        print_json(summary | {name: frame.to_dicts() for name, frame in shown.items()})
        return
    for frame in shown.values():
        print_frame(frame.select(column for column in frame if not column.is_null().all()))
        say()
    for layout in imported.layouts:
        say(f"layout: {layout}")
    _print_notes(imported.notes)
    added = ", ".join(counted(summary[key], noun) for key, noun in _NOUNS.items() if summary[key])
    skipped = f"; {imported.skipped:,} skipped" if imported.skipped else ""
    verb = "would import" if dry_run else "imported"
    formats = ", ".join(_FORMATS_IN_WORDS.get(name, name) for name in imported.formats)
    say(f"{verb} {added or 'nothing'} ({formats}){skipped}")


def _store_to_look_at(uri: str, storage_option: list[str] | None) -> expstore.Store | str:
    """The store, opened for reading. Any new store would do in place of one that is not there."""
    try:
        return arguments.existing_store(uri, storage_option)
    except StoreNotFoundError:
        return f"memory://{uuid.uuid4().hex}"


def export(
    store: arguments.StoreUri,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A file or folder, at any URI.")],
    format: Annotated[
        str | None,
        typer.Option(help=f"{_EXPORT_FORMATS}. By default the target's suffix decides."),
    ] = None,
    table: Annotated[
        str | None,
        typer.Option(
            metavar="steps|episodes|evals|metrics", help="The table to write as Parquet or CSV."
        ),
    ] = None,
    where: arguments.Where = None,
    codec: arguments.Codecs = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier export at the target.")
    ] = False,
    readme: Annotated[
        bool, typer.Option("--readme", help="Give a store a README.md, made from its card.")
    ] = False,
    version: arguments.AtVersion = None,
    storage_option: arguments.StorageOptions = None,
    target_option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="As --storage-option, for the target."),
    ] = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Write a store or a selection in another format.

    The format 'expstore' makes another store. A local target appears whole or not at all, and a
    note names whatever the format could not hold.
    """
    format = format or _format_by_suffix(target)
    dataset = arguments.existing_dataset(store, storage_option, version, where)
    target_options = arguments.storage_options_of(target_option or storage_option)
    # This option lets a store be read, and would forbid writing the target.
    target_options.pop("follow_symlinks", None)
    with share_bar("exporting") as report:
        exported = expstore.export_data(
            dataset,
            target,
            codecs=arguments.codecs_of(codec),
            overwrite=overwrite,
            readme=readme,
            storage_options=target_options,
            progress=report,
            **arguments.given(format=format, table=table),
        )
    if as_json:
        print_json(asdict(exported))
        return
    _print_notes(exported.notes)
    say(f"exported {counted(exported.rows, _NOUNS[exported.table])} to {exported.target}")


def _format_by_suffix(target: str) -> str:
    suffix = PurePosixPath(target).suffix.lower()
    for format in all_formats():
        if format.exporter and suffix in format.exporter.suffixes:
            return format.name
    raise ArgumentError(f"pass --format: {_EXPORT_FORMATS}")


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        say(f"note: {note}")
