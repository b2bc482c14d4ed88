"""The files at a location: one file, a folder, a glob, and whatever is zipped or gzipped there."""

from __future__ import annotations

import csv
import gzip
import io
import lzma
import os
import posixpath
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from expstore.convert.options import Notes
from expstore.convert.sources import remote
from expstore.errors import ExpstoreError, SchemaError, SourceError, SourceNotFoundError
from expstore.storage.folders.folder import Folder, without_credentials
from expstore.storage.folders.local import LocalFolder
from expstore.storage.folders.locations import MemoryFolder
from expstore.support.caching import cached_property

Stream = IO[bytes]
PIECE_BYTES = 2**20
ZIP, _GZIP = b"PK\x03\x04", b"\x1f\x8b\x08"
# Real data may shrink this much, so a stream that has shrunk no more may exceed the limit.
_HIGHEST_RATIO = 500
_DEEPEST_ARCHIVE = 2
# One of these describes each group and each array of a zarr folder.
ZARR_FILES = (".zgroup", ".zarray", "zarr.json")
_TORCH_MEMBER = re.compile(rb"[^/]+/(data\.pkl|version|data/[0-9]+)")
_PARSER_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, OSError),
    *(EOFError, MemoryError, csv.Error, struct.error, zlib.error, lzma.LZMAError),
    *(zipfile.BadZipFile, pa.ArrowException),
)


@dataclass(frozen=True)
class Limit:
    """The most bytes that may be unpacked at once."""

    most: int

    def check(self, size: int, packed: int = 0) -> None:
        """Raise `ValueError` if `size` is too large. For a stream, also give its packed size."""
        if size > max(self.most, packed * _HIGHEST_RATIO):
            raise ValueError(
                f"it unpacks to more than the limit of {self.most:,} bytes; "
                "raise max_unpacked (--max-unpacked) if you trust it"
            )


@dataclass
class SourceFile:
    """One file of a source. If it was zipped or gzipped, `size` and `open` are of its content."""

    # The path inside the source is only a label, and is never used on any disk.
    name: str
    # Messages call the file by this.
    location: str
    size: int
    open: Callable[[], AbstractContextManager[Stream]]
    limit: Limit
    encoding: str | None
    is_packed: bool = False
    # Its reader calls this with the number of bytes that are done.
    reached: Callable[[int], None] = lambda position: None
    # This finds a file in the same folder, even if the source does not include it.
    find_outside: Callable[[str], SourceFile | None] = lambda name: None
    # A file on a web server has its address and the storage options here.
    on_the_web: tuple[str, Mapping[str, Any] | None] | None = field(default=None, repr=False)
    # These are all the files of the source, by name.
    others: dict[str, SourceFile] = field(default_factory=dict, repr=False)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name)

    @property
    def base(self) -> str:
        return posixpath.basename(self.name)

    @property
    def partition(self) -> dict[str, str]:
        """The columns that are only in its folders' names, as in `game=Pong/`."""
        pairs = (part.partition("=") for part in self.folder.split("/"))
        is_parquet = self.head.startswith(b"PAR1")
        return {name: unquote(value) for name, equals, value in pairs if equals and is_parquet}

    @cached_property
    def head(self) -> bytes:
        """The first bytes, from which a format is recognised."""
        with self.open() as stream:
            return stream.read(1024)

    def beside(self, name: str) -> SourceFile | None:
        """The file of that name in the same folder, if there is one."""
        return self.others.get(posixpath.join(self.folder, name)) or self.find_outside(name)

    def siblings(self) -> list[SourceFile]:
        """The source's files in the same folder, with this one."""
        prefix = self.name.removesuffix(self.base)
        inside = (file for name, file in self.others.items() if name.startswith(prefix))
        return [file for file in inside if "/" not in file.name[len(prefix) :]]

    def read(self) -> bytes:
        """The whole content. Raises `ValueError` if it is over the limit."""
        self.limit.check(self.size)
        with self.open() as stream:
            return stream.read()

    @contextmanager
    def seekable(self) -> Iterator[Stream]:
        """Open the file for jumping about, which a packed stream can do only by starting over."""
        with self.open() as stream:
            if not self.is_packed:
                yield stream
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy, PIECE_BYTES)
                copy.seek(0)
                yield copy


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Report whatever a parser makes of a bad file as an error that names it."""
    try:
        yield
    except SchemaError as error:
        if str(error).startswith(location):
            raise
        raise SchemaError(f"{location}: {error}") from error
    except ExpstoreError:
        raise
    except UnicodeError as error:
        raise SourceError(
            f"{location} is not text in {getattr(error, 'encoding', 'this encoding')}; "
            "give its encoding, as in --encoding cp1252"
        ) from error
    except _PARSER_ERRORS as error:
        reason = f"{error} is missing" if type(error) is KeyError else str(error) or repr(error)
        raise SourceError(f"{location}: {reason}") from error


def list_files(
    folder: Folder,
    options: Mapping[str, Any] | None,
    limit: Limit,
    encoding: str | None,
    notes: Notes,
    stack: ExitStack,
) -> list[SourceFile]:
    """The source's files, in natural order. Archives stay open until `stack` ends."""
    with folder.translated("read", ""):
        sizes = _sizes(folder, notes)
    if not sizes:
        advice = "" if folder.lists_everything else ", or the server gives no listing of it"
        raise SourceNotFoundError(f"there is no file at {folder.uri}{advice}")
    is_folder = all(path.startswith(folder.root + "/") for path in sizes)
    top = folder.root if is_folder else posixpath.commonpath(list(map(posixpath.dirname, sizes)))
    protocol = "" if isinstance(folder, LocalFolder) else folder.uri.partition("://")[0] + "://"
    files: dict[str, SourceFile] = {}
    is_in_zarr = _zarr_test(sizes)
    for path, size in sizes.items():
        name = path.removeprefix(top).lstrip("/")
        # The paths of a web server are whole addresses already.
        location = protocol + path if folder.lists_everything else without_credentials(path)
        outer = SourceFile(name, location, size, partial(_open, folder, path), limit, encoding)
        outer.find_outside = partial(_neighbour, folder, path, outer)
        outer.on_the_web = None if folder.lists_everything else (path, options)
        with reading(location):
            for file in [outer] if is_in_zarr(path) else _unpacked(outer, stack):
                file.others = files
                if files.setdefault(file.name, file) is not file:
                    raise ValueError(f"it holds {file.base!r} twice")
    return sorted(files.values(), key=lambda file: natural_order(file.name))


def natural_order(name: str) -> list[Any]:
    """A key for sorting, by which file 10 follows file 9."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]


def _sizes(folder: Folder, notes: Notes) -> dict[str, int]:
    root = folder.root or "/"
    has_wildcard = remote.WILDCARD.search(root)
    sizes: dict[str, int] = {}
    if isinstance(folder, LocalFolder):
        is_glob = has_wildcard and not os.path.exists(root)
        for top in folder.fs.glob(root) if is_glob else [root]:
            sizes |= _local_sizes(top, notes, is_chosen=not is_glob)
        return sizes
    is_glob = has_wildcard and not remote.entry_at(folder, root)
    for top in remote.matches(folder, root) if is_glob else [root]:
        for path, size in remote.sizes_at(folder, top).items():
            if not _is_hidden(path.removeprefix(top)):
                sizes[path] = size
    return sizes


def _local_sizes(top: str, notes: Notes, *, is_chosen: bool) -> dict[str, int]:
    """fsspec's `find` would pass over what it cannot list or follow without a word."""
    if not os.path.isdir(top):
        return {top: os.path.getsize(top)} if os.path.isfile(top) else {}

    def skip(error: OSError) -> None:
        if is_chosen and error.filename == top:
            raise error
        notes.skip(str(error.filename), f"it cannot be listed ({error.strerror})")

    sizes = {}
    for parent, folders, files in os.walk(top, onerror=skip):
        folders[:] = [name for name in folders if not _is_hidden(f"{name}/")]
        for name in filterfalse(_is_hidden, (*folders, *files)):
            path = posixpath.join(parent, name)
            if os.path.isfile(path):
                sizes[path] = os.path.getsize(path)
            elif os.path.islink(path):
                notes.add("# link(s) to a folder or to nothing [was|were] not followed")
    return sizes


def _neighbour(folder: Folder, path: str, file: SourceFile, name: str) -> SourceFile | None:
    path, location = (posixpath.join(posixpath.dirname(p), name) for p in (path, file.location))
    if folder.is_remote:
        entry = remote.entry_at(folder, path)
        size = entry["size"] if entry and remote.is_surely_a_file(entry) else None
    else:
        with folder.translated("read", ""):
            size = folder.fs.size(path) if folder.fs.isfile(path) else None
    if size is None:
        return None
    opener = partial(_open, folder, path)
    return SourceFile(name, location, size, opener, file.limit, file.encoding)


def _is_hidden(path: str) -> bool:
    shown = posixpath.dirname(path) if posixpath.basename(path) in ZARR_FILES else path
    return bool(re.search(r"(^|/)(\.[^./]|__MACOSX(/|$))", shown))


def _zarr_test(paths: Iterable[str]) -> Callable[[str], bool]:
    """Tells the files of zarr arrays, whose chunks are left packed for their own codecs."""
    folders = {posixpath.dirname(path) for path in paths if posixpath.basename(path) in ZARR_FILES}

    def is_in_zarr(path: str) -> bool:
        ends = (0, *(slash.start() for slash in re.finditer("/", path)))
        return any(path[:end] in folders for end in ends)

    return is_in_zarr


def is_torch_archive(head: bytes) -> bool:
    """Whether a zip's first member has a name that `torch.save` gives."""
    length = int.from_bytes(head[26:28], "little")
    return bool(_TORCH_MEMBER.fullmatch(head[30 : 30 + length]))


@contextmanager
def _open(folder: Folder, path: str) -> Iterator[Stream]:
    with folder.translated("read", ""):
        if isinstance(folder, MemoryFolder):
            # In memory, all who open a file would share one position in it.
            stream: Any = io.BytesIO(folder.fs.cat_file(path))
        elif folder.is_remote:
            stream = remote.RemoteFile(folder, path)
        else:
            stream = folder.fs.open(path)
    with stream:
        yield stream


def _unpacked(file: SourceFile, stack: ExitStack, depth: int = 0) -> Iterator[SourceFile]:
    """The files in a gzip or zip file. Any other file, an npz and one of PyTorch stay whole."""
    if depth > _DEEPEST_ARCHIVE or not file.head.startswith((_GZIP, ZIP)):
        yield file
    elif file.head.startswith(_GZIP):
        yield from _unpacked(_gunzipped(file), stack, depth + 1)
    else:
        with ExitStack() as opened:
            archive = opened.enter_context(zipfile.ZipFile(opened.enter_context(file.seekable())))
            members = [m for m in archive.infolist() if not (m.is_dir() or _is_hidden(m.filename))]
            file.limit.check(sum(member.file_size for member in members), file.size)
            names = [member.filename for member in members]
            has_version = any(name.endswith("/version") for name in names)
            is_torch = has_version and is_torch_archive(file.head)
            if is_torch or all(name.endswith(".npy") for name in names):
                yield file
                return
            stack.push(opened.pop_all())
        is_in_zarr = _zarr_test(names)
        for member in members:
            # A zip cannot change a file, so zarr adds it again.
            if is_in_zarr(member.filename) and archive.getinfo(member.filename) is not member:
                continue
            inner = replace(
                file,
                name=f"{file.name}/{member.filename}",
                location=f"{file.location}/{member.filename}",
                size=member.file_size,
                open=partial(archive.open, member),
                is_packed=True,
                find_outside=lambda name: None,
            )
            yield from (
                [inner] if is_in_zarr(member.filename) else _unpacked(inner, stack, depth + 1)
            )


def _gunzipped(file: SourceFile) -> SourceFile:
    @contextmanager
    def opened() -> Iterator[Any]:
        with file.open() as stream, gzip.GzipFile(fileobj=stream) as unpacked:
            yield unpacked

    # The size in a gzip file's trailer wraps around, and proves nothing.
    size = 0
    with opened() as stream:
        while piece := stream.read(PIECE_BYTES):
            size += len(piece)
            file.limit.check(size, file.size)
    return replace(file, size=size, open=opened, is_packed=True)
