"""Arrays of steps in HDF5 or npz: D4RL's, our own exports, and any others."""

from __future__ import annotations

import numpy as np

from expstore.convert.arrays.groups import with_episodes_apart
from expstore.convert.arrays.parts import Arrays
from expstore.convert.arrays.reading import note_left_out, pieces, read_arrays
from expstore.convert.containers import hdf5, npz
from expstore.convert.containers.hdf5_uneven import as_written
from expstore.convert.formats.d4rl.chains import is_outgrown
from expstore.convert.ingest.destination import Destination
from expstore.convert.names import ALL_FLAGS, ENDS
from expstore.convert.own_exports import UNFINISHED, Paths, d4rl_paths
from expstore.convert.sources.files import SourceFile


def read_hdf5(file: SourceFile, destination: Destination) -> None:
    with hdf5.opened(file) as root:
        datasets = hdf5.datasets(root, file, destination.notes)
        arrays = {name: as_written(dataset) for name, dataset in datasets.items()}
        _read(arrays, file, destination)


def read_npz(file: SourceFile, destination: Destination) -> None:
    if is_outgrown(file):
        destination.notes.add(
            "# file(s) that Dreamer saved again with more rows [was|were] left out"
        )
        return
    with npz.opened(file) as arrays:
        _read(with_episodes_apart(arrays, destination.options.rename), file, destination)


def _read(arrays: Arrays, file: SourceFile, destination: Destination) -> None:
    if own_paths := d4rl_paths(arrays):
        _read_own(arrays, own_paths, file, destination)
    else:
        read_arrays(arrays, file, destination)


def _read_own(arrays: Arrays, paths: Paths, file: SourceFile, destination: Destination) -> None:
    """Read a file that we exported, to which someone may have added arrays."""
    rows = arrays["episode"].shape[0]
    steps = {name: array for name, array in arrays.items() if array.shape[:1] == (rows,)}
    for name in arrays.keys() - steps.keys():
        if paths[name][0] in ("next_obs", *ALL_FLAGS):
            raise ValueError(f"it has {rows:,} steps, but {name!r} has {arrays[name].shape} rows")
    note_left_out(arrays.keys() - steps.keys(), destination)
    for piece in pieces(steps, rows, file):
        columns = {name: array[piece] for name, array in steps.items()}
        is_unfinished = columns.pop(UNFINISHED)
        columns["timeouts"] = np.where(is_unfinished, False, columns["timeouts"])
        exported, others = destination.steps.split_exported(columns, paths)
        exported[ENDS,] = is_unfinished
        destination.steps.add_exported(exported, others, destination.tags)
        file.reached(file.size * piece.stop // rows)
