"""The arrays of a zarr folder, in version 2 or 3. The zarr library decodes them."""

from __future__ import annotations

import json
import math
import posixpath
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from expstore.convert.containers.lazy import LazyArray
from expstore.convert.options import Notes
from expstore.convert.sources.files import ZARR_FILES, SourceFile, natural_order
from expstore.errors import MissingExtraError, require
from expstore.schema.arrays import Array

# A file names its codecs, and some would run its code, as "pickle" does. These only decode.
_CODECS = re.compile(
    "blosc|zstd|gzip|zlib|lz4|bz2|bytes|transpose|sharding_indexed|shuffle|delta|packbits|astype|"
    "fixedscaleoffset|quantize|bitround|crc32c?|adler32|fletcher32|vlen-utf8|vlen-bytes"
)
_PICTURE_CODECS = re.compile("imagecodecs_(jpegxl|jpeg2k|jpeg|png|webp)")


def is_root(file: SourceFile) -> bool:
    """Whether the file describes a zarr group or array that is in no other."""
    if file.base not in ZARR_FILES:
        return False
    parent = posixpath.dirname(file.folder)
    marks = (posixpath.join(parent, name) for name in ZARR_FILES)
    return not file.folder or not any(mark in file.others for mark in marks)


def members(root: SourceFile) -> list[SourceFile]:
    inside = (file for name, file in root.others.items() if name.startswith(_prefix(root)))
    return sorted(inside, key=lambda file: natural_order(file.name))


def _prefix(root: SourceFile) -> str:
    return root.name.removesuffix(root.base)


def arrays(root: SourceFile, notes: Notes) -> dict[str, Any]:
    """Every array under the root, by its path from there."""
    zarr = require("zarr", extra="convert")
    from expstore.convert.containers.zarr_store import FilesStore

    files = {file.name.removeprefix(_prefix(root)): file for file in members(root)}
    described = {
        posixpath.dirname(key): json.loads(file.read())
        for key, file in files.items()
        if file.base in (".zarray", "zarr.json")
    }
    described = {path: metadata for path, metadata in described.items() if "shape" in metadata}
    chunks: dict[str, list[SourceFile]] = {path: [] for path in described}
    for key, file in files.items():
        while key and key not in chunks:
            key = posixpath.dirname(key)
        if key in chunks and file.base not in ZARR_FILES:
            chunks[key].append(file)

    by_path = {}
    for path, metadata in described.items():
        for codec in _codecs_in(metadata):
            _prepare_codec(codec, path)
        store = FilesStore(files, _outermost_codec(metadata))
        with warnings.catch_warnings():
            # It warns of what other programs may not be able to read.
            warnings.simplefilter("ignore")
            array = zarr.Array.from_dict(zarr.storage.StorePath(store, path), metadata)
        stored = array.shards or array.chunks
        root.limit.check(math.prod(array.chunks) * array.dtype.itemsize)
        # Chunks that were never written take no room, and read as a fill value.
        root.limit.check(array.nbytes, sum(file.size for file in chunks[path]))
        expected = math.prod(-(-n // size) for n, size in zip(array.shape, stored, strict=True))
        notes.add(
            f"# chunk(s) of {path!r} [is|are] absent, and read as {array.fill_value}; zarr leaves "
            "out a chunk that holds nothing else, but so does a copy that was cut short",
            max(0, expected - len(chunks[path])),
        )
        by_path[path] = _lazy(array, path, root) if array.shape else np.asarray(array[()])
    return by_path


def _codecs_in(metadata: Any) -> Iterator[str]:
    """Version 2 calls a codec's name its id. In version 3, codecs may hold further ones."""
    for codec in (metadata.get("compressor"), *(metadata.get("filters") or ())):
        if codec is not None:
            yield str(codec["id"])
    for codec in (*metadata.get("codecs", ()), *metadata.get("index_codecs", ())):
        yield str(codec["name"]).removeprefix("numcodecs.")
        configuration = codec.get("configuration", {})
        # The codecs of numcodecs take their id from here, if there is one.
        yield from [str(configuration["id"])] if "id" in configuration else []
        yield from _codecs_in(configuration)


def _outermost_codec(metadata: Any) -> str | None:
    if codecs := metadata.get("codecs"):
        return str(codecs[-1]["name"]).removeprefix("numcodecs.")
    return next(_codecs_in({"compressor": metadata.get("compressor")}), None)


def _prepare_codec(codec: str, path: str) -> None:
    if _PICTURE_CODECS.fullmatch(codec):
        try:
            from imagecodecs.numcodecs import register_codecs
        except ModuleNotFoundError as error:
            raise MissingExtraError(
                f"the array {path!r} needs the codec {codec!r}, which is not installed: "
                "pip install imagecodecs"
            ) from error
        register_codecs([codec], verbose=False)
    elif not _CODECS.fullmatch(codec):
        raise ValueError(
            f"its array {path!r} has the codec {codec!r}, which is not read, as some codecs "
            "run a file's code; save the array with blosc or zstd"
        )


def _lazy(array: Any, path: str, root: SourceFile) -> LazyArray:
    """Short episodes lie in one chunk, so the rows of the latest chunks are kept."""
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    stride = array.chunks[0] * max(1, 2**20 // max(array.chunks[0] * row_bytes, 1))
    root.limit.check(min(stride, array.shape[0]) * row_bytes)

    @lru_cache(1)
    def block(number: int) -> Array:
        try:
            return np.asarray(array[number * stride : (number + 1) * stride])
        except (ValueError, RuntimeError, EOFError, OSError) as error:
            raise ValueError(f"a chunk of its array {path!r} cannot be read: {error}") from error

    def read(start: int, stop: int) -> Array:
        pieces = [
            block(number)[max(start - number * stride, 0) : stop - number * stride]
            for number in range(start // stride, -(-stop // stride))
        ]
        return np.concatenate(pieces or [np.empty((0, *array.shape[1:]), array.dtype)])

    return LazyArray(array.shape, array.dtype, read)
