"""The arguments of one export."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from expstore.convert.options import Notes
from expstore.dataset.dataset import Dataset
from expstore.schema.codecs.codec import Codec
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.locations import Location
from expstore.support.progress import ReportShare


@dataclass(frozen=True)
class ExportRequest:
    """What to export and where to, and where to report on it."""

    dataset: Dataset
    target: Folder
    # The target as the user gave it.
    location: Location
    storage_options: Mapping[str, Any] | None
    codecs: Mapping[str, Codec]
    overwrite: bool
    readme: bool
    notes: Notes
    report: ReportShare
