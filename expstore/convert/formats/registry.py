"""The table of outside formats. To add one, write its module, and name it in `_TABLE`.

Type checkers cannot read that table, so the format's name also goes in the `Literal`s below it.

A format's module is imported only when the table is used, so that the command line can list the
names without loading Polars.
"""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Literal, get_args

from expstore.errors import ArgumentError

if TYPE_CHECKING:
    from expstore.convert.formats.declaration import Exporter, Format

# Each line says where in this package a `Format` is declared. If two formats recognise a file,
# the earlier one reads it.
_TABLE = (
    "gym_monitor:GYM_MONITOR",
    "sb3:SB3",
    "rllib:RLLIB",
    "tune:TUNE",
    "tensorboard:TENSORBOARD",
    "scores:SCORES",
    "pickled:SOFTLEARNING",
    "pickled:PICKLE",
    "zarr:ZARR",
    "minari:MINARI",
    "rlds:RLDS",
    "lerobot:LEROBOT",
    "d4rl:D4RL",
    "d4rl:NPZ",
    "table:TABLE",
    "plain:PARQUET",
    "plain:CSV",
    "store:STORE",
)

# The table's names again, for type checkers, in the order in which messages list them.
ImportFormat = Literal[
    "rllib",
    "softlearning",
    "minari",
    "rlds",
    "lerobot",
    "d4rl",
    "pickle",
    "zarr",
    "gym-monitor",
    "sb3",
    "tune",
    "tensorboard",
    "scores",
    "table",
    "expstore",
]
OtherImportName = Literal["hdf5", "npz", "csv", "tsv", "json", "jsonl", "parquet"]
ExportFormat = Literal[
    "minari", "lerobot", "d4rl", "npz", "rllib", "parquet", "csv", "tensorboard", "expstore"
]
OtherExportName = Literal["hdf5"]


def all_formats() -> list[Format]:
    return [pkgutil.resolve_name(f"{__package__}.{line}") for line in _TABLE]


def import_format(name: object) -> Format:
    """The format that `import_data` knows by this name. Raises `ArgumentError` if there is none."""
    return _named(name, [format for format in all_formats() if format.readers], ImportFormat)


def export_format(name: object) -> tuple[str, Exporter]:
    """Like `import_format`, for `export_data`. Returns the format's main name and its exporter."""
    exporters = {format: format.exporter for format in all_formats() if format.exporter}
    chosen = _named(name, list(exporters), ExportFormat)
    return chosen.name, exporters[chosen]


def _named(name: object, formats: list[Format], listed: object) -> Format:
    matches = [format for format in formats if name == format.name]
    matches += [format for format in formats if name in format.other_names]
    if not matches:
        raise ArgumentError(f"format must be one of {', '.join(get_args(listed))}; got {name!r}")
    return matches[0]
