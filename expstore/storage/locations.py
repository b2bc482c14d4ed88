"""From what a user calls a store to its `Folder`."""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from expstore.errors import ArgumentError, MissingExtraError, require
from expstore.storage.folder import Folder, without_credentials
from expstore.storage.local import LocalFolder
from expstore.storage.s3 import S3Folder

Location = str | os.PathLike[str]


class MemoryFolder(Folder):
    is_remote = False
    is_shared = False
    _creating = threading.Lock()

    def _write(self, full: str, data: bytes) -> None:
        self.fs.pipe_file(full, data)

    def _create(self, full: str, data: bytes) -> None:
        with self._creating:
            self.fs.pipe_file(full, data, mode="create")


def folder_at(
    location: Location, options: Mapping[str, Any] | None = None, single_writer: bool = False
) -> Folder:
    uri = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(uri, str) or not uri:
        raise ArgumentError(f"a store's location is a path or a URI, got {location!r}")
    if not isinstance(options, Mapping | None):
        raise ArgumentError(f"storage_options must be a dict, got {type(options).__name__}")

    protocol, separator, rest = uri.partition("://")
    if not separator or protocol in ("file", "local"):
        path = os.path.abspath(os.path.expanduser(_file_uri_path(rest) if separator else uri))
        return LocalFolder("file", path, path, {}, single_writer)

    kind: type[Folder] = Folder
    if protocol in ("s3", "s3a"):
        require("s3fs", extra="s3")
        kind = S3Folder
        if re.match(r"[^/]*[:@]", rest) and not rest.startswith("arn:"):
            raise ArgumentError(
                "an S3 URI takes no credentials or port; give them in storage_options"
            )
    system = _file_system_class(protocol, uri)
    if issubclass(system, MemoryFileSystem):
        kind = MemoryFolder
    # With the listings cache on, other writers' files would stay invisible.
    options = {**system._get_kwargs_from_urls(uri), **(options or {}), "use_listings_cache": False}
    return kind(protocol, system._strip_protocol(uri), uri, options, single_writer)


def _file_uri_path(rest: str) -> str:
    """`Path.as_uri` escapes spaces and accents, and people who type a URI do not."""
    path = rest.removeprefix("localhost") if rest.startswith("localhost/") else rest
    return path if os.path.exists(path) else unquote(path)


def _file_system_class(protocol: str, uri: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise MissingExtraError(f"cannot use {protocol}://: {error}") from error
    except ValueError as error:
        raise ArgumentError(
            f"unknown protocol in {without_credentials(uri)!r}; use a local path, s3:// or memory://"
        ) from error
