"""`expstore.export_data`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from expstore.convert.export.request import ExportRequest
from expstore.convert.export.steps import ExportSteps
from expstore.convert.export.targets import staged
from expstore.convert.formats.declaration import Exporter
from expstore.convert.formats.registry import ExportFormat, OtherExportName, export_format
from expstore.convert.options import Notes, Table, check_choice
from expstore.dataset.dataset import Dataset, view_of
from expstore.dataset.filters import finished
from expstore.dataset.queries.tables import evals_frame, metrics_frame
from expstore.errors import ArgumentError
from expstore.schema.codecs.codec import Codec, named_codecs
from expstore.schema.declarations import usable_codecs
from expstore.schema.nesting import root_of
from expstore.storage.folders.locations import Location, folder_at
from expstore.store import as_dataset
from expstore.support.arguments import consent, naming_typos
from expstore.support.progress import ShareProgress, reporting_share


@dataclass(frozen=True)
class Exported:
    """What an export wrote.

    Attributes:
        target: The URI of the file or folder.
        table: The table that was written: "steps", "episodes", "evals" or "metrics".
        rows: The number of rows that were written.
        notes: A sentence for each thing that the format could not hold as it is.
    """

    target: str
    table: str
    rows: int
    notes: list[str]


@naming_typos()
def export_data(
    dataset: Dataset | Location,
    target: Location,
    *,
    format: Literal[ExportFormat, OtherExportName],
    table: Table | None = None,
    codecs: Mapping[str, str | Codec] | None = None,
    overwrite: bool = False,
    readme: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: ShareProgress = None,
) -> Exported:
    """Write a store or a selection in another format.

    A local target is durable on return, and appears whole or not at all.

    Args:
        dataset: A store, a selection, or a store's location.
        target: The file or folder to write, at any fsspec URI.
        format: The formats "minari", "lerobot", "rllib", "parquet" and "tensorboard" write a
            folder. "d4rl" (which is HDF5), "npz" and "csv" write one file. "expstore" writes
            another store.
        table: The table to write. Parquet takes any, and "steps" by default. CSV takes any but
            the steps, and "episodes" by default. TensorBoard takes only "metrics", and the other
            formats only "steps".
        codecs: The codec for each column of pictures, as in `{"obs": "h264"}`, to make a smaller
            copy. Only "expstore" and "lerobot" take it. Pictures that are encoded already are
            copied as they are, unless another codec is named for them.
        overwrite: Replace an earlier export at the target.
        readme: For "expstore", also write a README.md from the card, for a web server or the
            Hugging Face Hub. Its fingerprint takes another pass over the steps.
        storage_options: Options for the target's file system, as in `expstore.open`.
        progress: True for a bar, or a function to call with the steps done and their total.

    Returns:
        The number of rows written, and notes on what the format could not hold as it is.

    Raises:
        TargetExistsError: Something is at the target, and may not be overwritten.
        SchemaError: The format cannot hold these steps, or a column with a codec has no pictures.
        MissingExtraError: A library that the format or a codec needs is not installed.
        StorageError: The disk is full.
        ArgumentError: The format is unknown, or cannot hold the table, or takes no `codecs` or
            `readme`.
    """
    name, exporter = export_format(format or "")
    check_choice(f"for {name}, table", table, exporter.tables)
    table = table or exporter.tables[0]
    if named_codecs(codecs) and not exporter.takes_codecs:
        raise ArgumentError(
            f"an export to {name} cannot encode pictures; leave out codecs (--codec), "
            "or export to the format expstore or lerobot"
        )
    if readme and not exporter.writes_readme:
        raise ArgumentError(
            f"an export to {name} has no README; leave out readme (--readme), "
            "or export to the format expstore"
        )
    checked_codecs = usable_codecs(codecs)
    dataset = as_dataset(dataset)
    folder = folder_at(target, storage_options)
    folder.timeout = view_of(dataset).state.log.timeout
    if f"{folder.uri}/".startswith(f"{dataset.uri}/"):
        raise ArgumentError(f"{folder.uri} is in the store itself; choose a target outside it")
    with reporting_share(progress, "exporting") as report:
        request = ExportRequest(
            dataset,
            folder,
            target,
            storage_options,
            checked_codecs,
            consent("overwrite", overwrite),
            readme,
            Notes(),
            report,
        )
        if dataset.card and table == "steps" and not exporter.holds_card:
            request.notes.add(f"{name} has no place for the card, which was left out")
        if exporter.write_in_place:
            rows, notes = exporter.write_in_place(request)
        else:
            rows = _write_staged(exporter, table, request)
            notes = request.notes.lines()
    return Exported(folder.uri, table, rows, notes)


def _write_staged(exporter: Exporter, table: Table, request: ExportRequest) -> int:
    """Returns the number of rows."""
    with staged(request, exporter.folder_files) as path:
        if table == "steps":
            steps = ExportSteps(request)
            exporter.write_steps(steps, path)
            return steps.rows
        frame = _small_table(request.dataset, table, request.notes).collect()
        exporter.write_table(frame, path, request.notes)
        return len(frame)


def _small_table(dataset: Dataset, table: Table, notes: Notes) -> pl.LazyFrame:
    view = view_of(dataset)
    if table == "episodes":
        if view.derivation and "reward" in map(root_of, view.derivation.columns):
            notes.add(
                "the returns are those of the stored rewards, and not of those from with_columns; "
                "for new returns, export to the format expstore, and then export that store"
            )
        return dataset.episodes()
    # `with_columns` adds the filter `finished`, which is no selection of the user's.
    if any(keep is not finished for keep in view.filters):
        notes.add(f"the {table} are the whole store's, since a selection chooses only episodes")
    return evals_frame(view.state) if table == "evals" else metrics_frame(view.state)
