"""Turning the path or URI that a user gives into a `Folder`."""

import os
import pkgutil
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from expstore.errors import ArgumentError, MissingExtraError, require
from expstore.storage.folders.folder import Content, Folder, without_credentials
from expstore.storage.folders.local import LocalFolder
from expstore.storage.folders.wrappers import CachedFolder, ZippedFolder
from expstore.support.arguments import consent
from expstore.support.interrupts import uninterrupted

Location = str | os.PathLike[str]


class MemoryFolder(Folder):
    """A folder in this process's memory, as in `memory://name`."""

    is_remote = False
    is_shared = False
    _creating = threading.Lock()

    def _write(self, full: str, content: Content) -> None:
        self.fs.pipe_file(full, b"".join(content))

    def _create(self, full: str, data: bytes) -> None:
        # A signal handler that flushes would wait for a thread that needs this lock.
        with uninterrupted(), self._creating:
            self.fs.pipe_file(full, data, mode="create")


# Each protocol has a class, the client that it needs, and the extra that installs the client. The
# class is imported on first use, so a local store does not wait for it. Others get a `Folder`.
_PROTOCOLS = {
    "s3": ("s3:S3Folder", "s3fs", "s3"),
    "gs": ("buckets:BucketFolder", "gcsfs", "gcs"),
    "az": ("buckets:BucketFolder", "adlfs", "azure"),
    "http": ("web:WebFolder", "aiohttp", "http"),
    "hf": ("hub:HubFolder", "huggingface_hub", "hf"),
}
_SYNONYMS = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "https": "http"}
_CACHES = ("simplecache", "filecache", "blockcache")


def folder_at(
    location: Location,
    options: Mapping[str, Any] | None = None,
    single_writer: bool = False,
    follow_symlinks: bool = False,
) -> Folder:
    """The folder at a location. The two switches may also be given among the `options`."""
    uri = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(uri, str) or not uri:
        raise ArgumentError(f"a store's location is a path or a URI, got {location!r}")
    if not isinstance(options, Mapping | None):
        raise ArgumentError(f"storage_options must be a dict, got {type(options).__name__}")
    options = dict(options or {})
    single_writer = consent("single_writer", single_writer)
    single_writer = _pop_switch(options, "single_writer") or single_writer
    follow_symlinks = consent("follow_symlinks", follow_symlinks)
    follow_symlinks = _pop_switch(options, "follow_symlinks") or follow_symlinks

    # Elsewhere "::" is part of a name, an ARN or an IPv6 address.
    outer, is_chained, inner = uri.partition("::")
    if is_chained and outer.removesuffix("://") in _CACHES:
        return _cached(outer.removesuffix("://"), inner, options, follow_symlinks)
    if is_chained and (outer == "zip" or outer.startswith("zip://")):
        return _zipped(outer.partition("://")[2].strip("/"), inner, options)

    protocol, separator, rest = uri.partition("://")
    if not separator or protocol in ("file", "local"):
        path = os.path.abspath(os.path.expanduser(_file_uri_path(rest) if separator else uri))
        return LocalFolder(path, single_writer=single_writer, follow_symlinks=follow_symlinks)

    family = _SYNONYMS.get(protocol, protocol)
    kind: type[Folder] = Folder
    if family in _PROTOCOLS:
        name, client, extra = _PROTOCOLS[family]
        require(client, extra=extra)
        kind = pkgutil.resolve_name(f"expstore.storage.folders.{name}")
    if family == "s3" and re.match(r"[^/]*[:@]", rest) and not rest.startswith("arn:"):
        raise ArgumentError("an S3 URI takes no credentials or port; give them in storage_options")
    system = _file_system_class(protocol, uri)
    if issubclass(system, MemoryFileSystem):
        kind = MemoryFolder
    # With the listings cache on, other writers' files would stay invisible.
    options = {**system._get_kwargs_from_urls(uri), **options, "use_listings_cache": False}
    return kind(protocol, system._strip_protocol(uri), uri, options, single_writer)


def _pop_switch(options: dict[str, Any], name: str) -> bool:
    value = options.pop(name, False)
    if not isinstance(value, bool):
        raise ArgumentError(
            f"the storage option {name} must be a bool, which on the command line is true or "
            f"false in lower case; got {value!r}"
        )
    return value


def _cached(cache: str, uri: str, options: dict[str, Any], follow_symlinks: bool) -> Folder:
    cache_options = options.pop(cache, {})
    directory = options.pop("cache_storage", cache_options.get("cache_storage"))
    origin = folder_at(uri, _inner_options(uri, options), follow_symlinks=follow_symlinks)
    return CachedFolder(origin, directory)


def _zipped(inside: str, uri: str, options: dict[str, Any]) -> Folder:
    options = _inner_options(uri, options)
    archive = folder_at(uri, options)
    return ZippedFolder(inside, archive, uri if "://" in uri else archive.root, options)


def _inner_options(uri: str, options: dict[str, Any]) -> dict[str, Any]:
    """In a chain, fsspec's custom is to give each protocol's options under its name."""
    nested = options.pop(uri.partition("://")[0], {})
    return {**options, **nested}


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
            f"unknown protocol in {without_credentials(uri)!r}; "
            "use a local path, or one of s3://, gs://, az://, https://, hf:// and memory://"
        ) from error
