"""Exporting to another store, which is an import into that store that replaces its episodes."""

from __future__ import annotations

import os
import posixpath
from contextlib import ExitStack
from dataclasses import replace

from expstore.convert.committing import commit_import
from expstore.convert.export.request import ExportRequest
from expstore.convert.export.targets import staged
from expstore.convert.formats.store.copying import copy_dataset
from expstore.convert.formats.store.readme import README, was_exported, write_readme
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import ImportOptions
from expstore.dataset.dataset import view_of
from expstore.errors import TargetExistsError
from expstore.storage.folders.local import LocalFolder
from expstore.store import Store, open


def write(request: ExportRequest) -> tuple[int, list[str]]:
    """Returns the number of steps that were copied, and the notes."""

    def replace_episodes(destination: Destination) -> None:
        transaction = destination.transaction
        transaction.delete(transaction.state.episodes["episode"].to_numpy())
        copy_dataset(request.dataset, destination, request.report)

    target = request.target
    location = request.location
    with ExitStack() as stack:
        if isinstance(target, LocalFolder) and not os.path.lexists(target.root):
            # A new store is put together aside, so that a failure leaves not even an empty one.
            location = stack.enter_context(staged(replace(request, overwrite=False), ""))
        store = open(location, "a", storage_options=request.storage_options, timeout=target.timeout)
        state = view_of(store).state
        # An empty store may be taken, since a failed export to remote storage leaves one.
        if not request.overwrite and (
            len(state.episodes) or state.evaluations or store.info()["runs"]
        ):
            raise TargetExistsError(
                f"there is already a store at {store.uri}; import into it to add to it, "
                "or pass overwrite (--overwrite) to replace its episodes"
            )
        _check_readme(store, request)
        options = ImportOptions(codecs=request.codecs, replaces=True)
        copied = commit_import(store, [], replace_episodes, options, request.notes)
        if request.readme:
            write_readme(store, title=posixpath.basename(target.root))
    return copied.steps, copied.notes


def _check_readme(store: Store, request: ExportRequest) -> None:
    """Refuse to replace somebody's own README, and point out one of ours that will be untrue."""
    is_ours = was_exported(view_of(store).log.folder)
    if request.readme and is_ours is False:
        raise TargetExistsError(
            f"{store.uri} has a {README} that no export wrote; move it away, "
            "or leave out readme (--readme)"
        )
    if is_ours and not request.readme:
        request.notes.add(f"{README} still describes the earlier export; pass readme (--readme)")
