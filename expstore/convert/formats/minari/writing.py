"""Writing a Minari dataset, in its HDF5 storage and with images as they are."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from expstore.convert.containers import hdf5, hdf5_output
from expstore.convert.containers.hdf5_output import Hdf5Output
from expstore.convert.export.steps import ExportSteps
from expstore.convert.formats.minari import ids
from expstore.convert.formats.minari.cards import metadata_from
from expstore.convert.formats.minari.reading import MAIN_DATA, METADATA, RESET_INFO
from expstore.convert.formats.minari.spaces import (
    describes,
    nested_as_columns,
    space_for,
    spec_text,
    to_minari,
)
from expstore.convert.options import Notes
from expstore.dataset.dataset import view_of
from expstore.errors import SchemaError
from expstore.schema.arrays import Array, as_cells, portable
from expstore.schema.block import Block
from expstore.schema.cells.pixels import decoded, decoded_slices
from expstore.schema.columns import Column
from expstore.schema.nesting import Path as ColumnPath
from expstore.schema.nesting import is_under, name_of, with_root
from expstore.schema.successors import same_bits
from expstore.storage.records.documents import Document

WRITTEN_FILES = f"data/({MAIN_DATA}|{METADATA})"
# Minari opens only datasets that name one of its releases.
_VERSION = "0.5.3"
# Earlier releases take every image for a JPEG.
_VERSION_WITH_IMAGES = "0.5.4"
_SMALLEST_IMAGE = 32
# The statistics of an episode's rewards that Minari keeps among its attributes.
_SUMMARIES = ("sum", "mean", "std", "max", "min")
_NAMES = {
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


def write(steps: ExportSteps, path: Path) -> None:
    dataset_id = ids.dataset_id(steps.target, steps.notes)
    even = steps.without_uneven(steps.columns, "Minari")
    at_reset = [column for column in even if column.path[0] == RESET_INFO]
    others = [column for column in even if column not in at_reset]
    columns = steps.without_nulls(others, needed_by="Minari")
    _check_names(columns)
    (path / "data").mkdir()
    with hdf5_output.created(path / "data" / MAIN_DATA, track_order=True) as output:
        for block in steps.blocks([*columns, *at_reset]):
            steps.note_repeated_obs(block)
            positions = steps.selection.positions(block["episode"])
            for start, stop in block.runs():
                episode = decoded(block.slice(start, stop), at_reset)
                _write_episode(output, int(positions[start]), episode, columns, steps)
    env_ids = steps.episodes["env_id"].unique().to_pylist()
    metadata = metadata_from(steps.dataset.card, env_ids, steps.notes)
    metadata |= _described_env(steps, columns) | {
        "dataset_id": dataset_id,
        "minari_version": _version_for(columns, steps.notes),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(steps.episodes),
        "total_steps": steps.rows,
        "dataset_size": round((path / "data" / MAIN_DATA).stat().st_size / 1e6, 1),
    }
    (path / "data" / METADATA).write_text(json.dumps(metadata))


def _place_in_infos(column: Column) -> ColumnPath | None:
    """Where a column goes that Minari has no other place for."""
    root, *rest = column.path
    if root in ("episode", "t", "obs", "next_obs", "has_next", *_NAMES):
        return None
    return ("infos", *rest) if root == "info" and rest else ("infos", *column.path)


def _check_names(columns: list[Column]) -> None:
    for column in columns:
        if column.path[0] == "reward" and len(column.path) > 1:
            raise SchemaError(
                f"Minari has one reward a step, and no place for {column.name!r}; "
                "export to d4rl or Parquet"
            )
        if "." in column.path:
            raise SchemaError(f"HDF5 cannot name column {column.name!r}; export to Parquet")
    infos = {c.name: name_of(place) for c in columns if (place := _place_in_infos(c))}
    for first, second in permutations(infos, 2):
        if is_under(infos[first], infos[second]):
            raise SchemaError(
                f"columns {first!r} and {second!r} would both be Minari's {infos[second]!r}; "
                "export to d4rl or Parquet"
            )


def _version_for(columns: list[Column], notes: Notes) -> str:
    """The earliest release of Minari that reads these columns rightly."""
    for column in columns:
        is_large = len(column.shape) in (2, 3) and min(column.shape[:2]) >= _SMALLEST_IMAGE
        if is_large and column.dtype == np.uint8 and column.path[0] in ("obs", "action"):
            notes.add(
                f"its images are not JPEG, so it needs Minari {_VERSION_WITH_IMAGES} or later"
            )
            return _VERSION_WITH_IMAGES
    return _VERSION


def _write_episode(
    output: Hdf5Output, position: int, episode: Block, columns: list[Column], steps: ExportSteps
) -> None:
    group = f"episode_{position}"
    with output.writing():
        output.root.create_group(group).attrs.update(_attributes(steps, position, episode))
    for place, column, values in _arrays(episode, columns, steps):
        keys = (f"_index_{key}" if isinstance(key, int) else key for key in place)
        name = "/".join([group, *keys])
        if column.codec:
            _write_pictures(output, name, column, values)
            continue
        dtype = hdf5.h5py().string_dtype() if values.dtype.kind == "T" else None
        packing = "gzip" if values.nbytes > 2**16 else None
        with output.writing():
            output.root.create_dataset(name, None, dtype, portable(values), compression=packing)


def _write_pictures(output: Hdf5Output, name: str, column: Column, cells: Array) -> None:
    """Decode and write a slice at a time, since an episode's pixels may not fit in memory."""
    packing = {"chunks": (1, *column.shape), "compression": "gzip"}
    with output.writing():
        output.root.create_dataset(name, (len(cells), *column.shape), column.dtype, **packing)
    start = 0
    for piece in decoded_slices(Block(len(cells), {column.name: cells}), [column]):
        with output.writing():
            output.root[name][start : start + piece.rows] = piece[column.name]
        start += piece.rows


def _arrays(
    episode: Block, columns: list[Column], steps: ExportSteps
) -> Iterator[tuple[ColumnPath, Column, Array]]:
    """The place, column and rows of each array. Observations and infos start with the reset's."""
    for column in columns:
        root, *rest = column.path
        values = episode[column.name]
        if root == "obs":
            following = episode[with_root(column.name, "next_obs")]
            if episode.rows > 1 and not same_bits(following[:-1], values[1:]).all():
                raise SchemaError(
                    f"in episode {episode['episode'][0]} a next_obs is not the following obs, "
                    "and Minari holds each observation once; export to HDF5 or Parquet"
                )
            yield ("observations", *rest), column, np.concatenate([values, following[-1:]])
        elif root in _NAMES:
            yield (_NAMES[str(root)], *rest), column, values
        elif place := _place_in_infos(column):
            reset_name = with_root(column.name, RESET_INFO)
            first = episode.values.get(reset_name) if root == "info" else None
            if first is None or first.shape[1:] != column.shape:
                steps.notes.add("infos and other columns repeat their first row for the reset")
                first = values
            reset = as_cells(first[:1]) if column.codec else first[:1]
            yield place, column, np.concatenate([reset, values])


def _attributes(steps: ExportSteps, position: int, episode: Block) -> dict[str, Any]:
    row = steps.episodes.slice(position, 1).to_pylist()[0]
    with np.errstate(all="ignore"):
        attributes = {f"rewards_{name}": getattr(episode["reward"], name)() for name in _SUMMARIES}
    attributes |= {"id": position, "total_steps": episode.rows, "seed": row["reset_seed"]}
    tags = {f"tag_{name}" if name in attributes else name: row[name] for name in steps.tag_names}
    return {name: value for name, value in (tags | attributes).items() if value is not None}


def _described_env(steps: ExportSteps, columns: list[Column]) -> Document:
    """The spaces and the spec, as members of the dataset's metadata."""
    envs = steps.dataset.envs()
    stored = view_of(steps.dataset).state.schema
    is_known = len(envs) == 1 and not steps.episodes["_env"].null_count
    described = {}
    for key, root in (("observation_space", "obs"), ("action_space", "action")):
        members = [column for column in columns if column.path[0] == root]
        is_as_stored = all(stored.get(column.name) == column for column in members)
        is_as_recorded = is_known and is_as_stored and describes(envs[0][key], root, members)
        if not is_as_recorded:
            steps.notes.add(f"no one {key} is known, so it is the widest that the dtypes allow")
        space = envs[0][key] if is_as_recorded else space_for(members)
        nested = nested_as_columns(space)
        if nested != space:
            steps.notes.add(f"HDF5 has no '/' in a name, so such keys of the {key} became nested")
        described[key] = json.dumps(to_minari(nested))
    spec = spec_text(envs[0]["spec"]) if is_known else None
    return described | ({"env_spec": spec} if spec else {})
