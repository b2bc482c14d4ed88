"""`expstore.export_data`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from expstore.convert.containers.csv_output import write_csv
from expstore.convert.export.outgoing import Outgoing
from expstore.convert.export.targets import staged
from expstore.convert.formats import parquet_export
from expstore.convert.formats.d4rl import writing as d4rl_export
from expstore.convert.formats.minari import writing as minari_export
from expstore.convert.importing import Imported, copy_dataset, run_import
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import TABLES, Notes, Options, check_choice
from expstore.dataset.dataset import Dataset, frozen, view_of
from expstore.dataset.queries import tables
from expstore.errors import ArgumentError, TargetExistsError
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.local import LocalFolder
from expstore.storage.folders.locations import Location, folder_at
from expstore.store import Store, as_dataset, open
from expstore.support.arguments import naming_typos
from expstore.support.progress import ReportShare, ShareProgress, reporting_share

FORMATS = ("minari", "d4rl", "npz", "rllib", "parquet", "csv", "expstore")
_FOLDERS = {
    "minari": minari_export.OWN_NAMES,
    "rllib": parquet_export.OWN_NAMES,
    "parquet": parquet_export.OWN_NAMES,
}


@dataclass(frozen=True)
class Exported:
    """What was written, and all that the format could not hold as it is."""

    target: str
    table: str
    rows: int
    notes: list[str]


@naming_typos()
def export_data(
    dataset: Dataset | Location,
    target: Location,
    *,
    format: str,
    table: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: ShareProgress = None,
) -> Exported:
    """Write a store or a selection in another format, at any fsspec URI.

    `format` is "minari", "rllib" or "parquet" for a folder, "d4rl" (HDF5), "npz" or "csv" for a
    file, or "expstore". `table` chooses "steps", "episodes", "evals" or "metrics" for Parquet, or
    one of the last three for CSV. `storage_options` are the target's. `progress` is True for a
    bar, or is called with the steps that are done, and all there are.

    A local target appears whole or not at all. Raises `TargetExistsError` if there is one, unless
    `overwrite`, `SchemaError` for steps that the format cannot hold, and `StorageError` if the
    disk is full.
    """
    format = {"hdf5": "d4rl"}.get(str(format), format or "")
    check_choice("format", format, FORMATS)
    allowed = {"parquet": TABLES, "csv": TABLES[1:]}.get(format, TABLES[:1])
    check_choice(f"for {format}, table", table, allowed)
    table, dataset, folder = (
        table or allowed[0],
        as_dataset(dataset),
        folder_at(target, storage_options),
    )
    folder.timeout = view_of(dataset).state.log.timeout
    if f"{folder.uri}/".startswith(f"{dataset.uri}/"):
        raise ArgumentError(f"{folder.uri} is in the store itself; choose a target outside it")
    notes = Notes()
    with reporting_share(progress, "exporting") as report:
        if format == "expstore":
            copied = _write_store(dataset, target, storage_options, overwrite, notes, report)
            return Exported(folder.uri, table, copied.steps, copied.notes)
        with staged(folder, _FOLDERS.get(format), notes, overwrite=overwrite) as path:
            if table == "steps":
                steps = Outgoing(frozen(dataset), notes, report)
                rows = _write_steps(steps, format, path, folder)
            else:
                rows = _write_table(_small_table(dataset, table), format, path)
    return Exported(folder.uri, table, rows, notes.lines())


def _write_steps(steps: Outgoing, format: str, path: Path, target: Folder) -> int:
    writers: dict[str, Callable[[Outgoing, Path], None]] = {
        "minari": partial(minari_export.write, target=target),
        "d4rl": d4rl_export.write_hdf5,
        "npz": d4rl_export.write_npz,
        "rllib": parquet_export.write_rllib,
        "parquet": parquet_export.write_plain,
    }
    writers[format](steps, path)
    return steps.rows


def _write_store(
    dataset: Dataset,
    target: Location,
    options: Mapping[str, Any] | None,
    overwrite: bool,
    notes: Notes,
    report: ReportShare,
) -> Imported:
    folder = folder_at(target, options)
    with ExitStack() as stack:
        if isinstance(folder, LocalFolder) and not os.path.lexists(folder.root):
            # A new store is put together aside, so that a failure leaves not even an empty one.
            target = stack.enter_context(staged(folder, "", notes, overwrite=False))
        store = _store_at(target, options, overwrite, view_of(dataset).state.log.timeout)
        fill = partial(_replace_episodes, dataset, report)
        return run_import(store, ["expstore"], fill, Options(replaces=True), notes)


def _store_at(
    target: Location, options: Mapping[str, Any] | None, overwrite: bool, timeout: float
) -> Store:
    store = open(target, "a", storage_options=options, timeout=timeout)
    state = view_of(store).state
    # One that holds nothing is what a failed export to remote storage leaves.
    if not overwrite and (len(state.episodes) or state.evaluations or store.info()["runs"]):
        raise TargetExistsError(
            f"there is already a store at {store.uri}; import into it to add to it, "
            "or pass overwrite (--overwrite) to replace its episodes"
        )
    return store


def _replace_episodes(dataset: Dataset, report: ReportShare, to: Destination) -> None:
    to.transaction.delete(to.transaction.state.episodes["episode"].to_numpy())
    copy_dataset(dataset, report, to)


def _small_table(dataset: Dataset, table: str) -> pl.DataFrame:
    if table == "episodes":
        return dataset.episodes().collect()
    return (tables.evals_frame if table == "evals" else tables.metrics_frame)(
        view_of(dataset).state
    ).collect()


def _write_table(frame: pl.DataFrame, format: str, path: Path) -> int:
    if format == "csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            write_csv(frame, file)
    else:
        parquet_export.write_tables([], frame.to_arrow(), path)
    return len(frame)
