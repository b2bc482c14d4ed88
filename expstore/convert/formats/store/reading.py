"""Finding another store in a source, and opening it: among its files, in an archive, or remote."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from expstore.convert.formats.store.copying import copy_dataset
from expstore.convert.formats.store.readme import README
from expstore.convert.ingest.destination import Destination
from expstore.convert.probe import Probe
from expstore.convert.sources import remote
from expstore.convert.sources.files import SourceFile
from expstore.errors import AccessDeniedError, StoreNotFoundError
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.locations import Location
from expstore.storage.log.log import Log
from expstore.storage.log.state import State
from expstore.storage.paths import CHECKPOINTS, FILE_DIRECTORIES, LOG, entry_path
from expstore.store import Store, open

_STORE_FOLDER = re.compile(f"({'|'.join([LOG, CHECKPOINTS, *FILE_DIRECTORIES, 'runs'])})/")
_FIRST_ENTRY = entry_path(0)


def is_first_entry(probe: Probe) -> bool:
    """Whether the file is the first entry of a store's log, by which a store is recognised."""
    return f"/{probe.file.name}".endswith(f"/{_FIRST_ENTRY}")


def files_of(first_entry: SourceFile) -> Iterator[SourceFile]:
    """The store's files and README, without any others that somebody has put beside them."""
    root = first_entry.name.removesuffix(_FIRST_ENTRY)
    for name, file in first_entry.others.items():
        is_in_a_folder = name.startswith(root) and _STORE_FOLDER.match(name, len(root))
        if is_in_a_folder or name == root + README:
            yield file


def read(first_entry: SourceFile, destination: Destination) -> None:
    timeout = destination.transaction.state.log.timeout
    if first_entry.on_the_web and not first_entry.is_packed:
        # fsspec misreads the links to some runs, so the files that it found may not be all.
        address, options = first_entry.on_the_web
        store = open(address.removesuffix(_FIRST_ENTRY), storage_options=options, timeout=timeout)
    else:
        store = Store(State.load(Log(_SourceFolder(first_entry), timeout)), writable=False)
    copy_dataset(store, destination)


def remote_store(
    folder: Folder, source: Location, options: Mapping[str, Any] | None
) -> Store | None:
    """The source as an open store, if it is a remote one and nothing else.

    An open store overlaps its reads, and does not depend on a web server's listings.
    """
    if not folder.is_remote:
        return None
    if folder.lists_everything:
        try:
            names = [name for name in folder.names() if name[:1] != "." and name != README]
        except AccessDeniedError:
            return None  # It may be one file, which can be read without the right to list.
        is_store = LOG in names and all(_STORE_FOLDER.fullmatch(f"{name}/") for name in names)
        return open(source, storage_options=options, timeout=folder.timeout) if is_store else None
    entry = remote.entry_at(folder, folder.root)
    if entry and remote.is_surely_a_file(entry):
        return None  # A web server may answer anything for a path below a file.
    try:
        return open(source, storage_options=options, timeout=folder.timeout)
    except StoreNotFoundError:
        return None


class _SourceFolder(Folder):
    """A store's folder that is made of a source's files, which may be in an archive."""

    is_remote = False

    def __init__(self, first_entry: SourceFile) -> None:
        super().__init__("", "", first_entry.location.removesuffix(_FIRST_ENTRY), {}, False)
        root = first_entry.name.removesuffix(_FIRST_ENTRY)
        self._files = {f"/{file.name.removeprefix(root)}": file for file in files_of(first_entry)}

    def _list(self, path: str, after: str) -> list[str]:
        prefix = f"/{path}/"
        inside = (name.removeprefix(prefix) for name in self._files if name.startswith(prefix))
        return list({name.partition("/")[0] for name in inside})

    def _read(self, full: str, start: int, end: int) -> bytes:
        if full not in self._files:
            raise FileNotFoundError(full)
        with self._files[full].open() as stream:
            stream.seek(start)
            return stream.read(max(0, min(end, self._files[full].size) - start))
