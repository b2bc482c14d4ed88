"""Arrays of steps in zarr, as Diffusion Policy and UMI keep them."""

from __future__ import annotations

from typing import Any

from expstore.convert import names
from expstore.convert.arrays.reading import read_arrays
from expstore.convert.containers import zarr_arrays
from expstore.convert.formats.declaration import Format, Reader
from expstore.convert.ingest.destination import Destination
from expstore.convert.sources.files import SourceFile
from expstore.schema.nesting import root_of
from expstore.support.notices import listed


def _read(root: SourceFile, destination: Destination) -> None:
    arrays = zarr_arrays.arrays(root, destination.notes)
    if "meta/episode_ends" in arrays:
        arrays = _with_observations(arrays, destination)
    read_arrays(arrays, root, destination)


def _with_observations(arrays: dict[str, Any], destination: Destination) -> dict[str, Any]:
    """If no array is named as the observation, Diffusion Policy observes all but the action."""
    in_data = [path.removeprefix("data/") for path in arrays if path.startswith("data/")]
    given = names.mapped(in_data, destination.options.rename)
    ours = names.canonical(given.values(), "steps").values()
    if any(root_of(name) == "obs" for name in ours):
        return arrays
    observed = [name for name in given if given[name] == name and not names.recognised([name])]
    destination.notes.add(f"{listed(observed)} became parts of obs", bool(observed))
    moved = {f"data/{name}": f"data/obs/{name}" for name in observed}
    return {moved.get(path, path): array for path, array in arrays.items()}


ZARR = Format(
    "zarr",
    readers=(
        Reader("folder", _read, lambda probe: zarr_arrays.is_root(probe.file), zarr_arrays.members),
    ),
)
