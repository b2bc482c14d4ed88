"""The options that `store.writer`, `record` and `collect` share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from expstore.arguments import seconds, whole_number
from expstore.errors import ArgumentError
from expstore.schema.casting import declared_dtypes
from expstore.schema.columns import DType
from expstore.schema.episodes import Scalar, checked_tags
from expstore.schema.limits import MAX_FILE_BYTES
from expstore.storage.entry import SHARD_FORMATS

MAX_ROWS = 1_000_000
MAX_BYTES = 64 * 2**20
MAX_SECONDS = 60.0


@dataclass(frozen=True)
class WriterOptions:
    format: str
    max_rows: int
    max_bytes: int
    max_seconds: float
    compress: tuple[str, ...]
    dtypes: Mapping[str, DType]
    tags: Mapping[str, Scalar | None]

    @staticmethod
    def checked(
        *,
        format: str = "parquet",
        max_rows: int = MAX_ROWS,
        max_bytes: int = MAX_BYTES,
        max_seconds: float = MAX_SECONDS,
        compress: str | Iterable[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        **unknown: object,
    ) -> WriterOptions:
        if unknown:
            known = ", ".join(field.name for field in fields(WriterOptions))
            raise ArgumentError(f"unknown option {next(iter(unknown))!r}; a writer takes {known}")
        if format not in SHARD_FORMATS:
            raise ArgumentError(f"unknown format {format!r}; use 'parquet' or 'jsonl'")
        return WriterOptions(
            format=format,
            max_rows=whole_number("max_rows", max_rows),
            max_bytes=min(whole_number("max_bytes", max_bytes), MAX_FILE_BYTES // 2),
            max_seconds=seconds("max_seconds", max_seconds),
            compress=_names(compress),
            dtypes=declared_dtypes(dtypes),
            tags=checked_tags(tags),
        )


def _names(compress: object) -> tuple[str, ...]:
    if compress is None:
        return ()
    names = (
        tuple(compress)
        if isinstance(compress, Iterable) and not isinstance(compress, str)
        else (compress,)
    )
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"compress must be a list of column names, got {compress!r}")
    return tuple(map(str, names))
