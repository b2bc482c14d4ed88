"""Reading Minari datasets, stored as HDF5, Arrow or Parquet."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from expstore.convert.containers import hdf5, text
from expstore.convert.containers.cells import leaves, shaped
from expstore.convert.formats.minari.cards import card_from
from expstore.convert.formats.minari.spaces import from_minari
from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.options import Notes
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile, natural_order, reading
from expstore.errors import require
from expstore.schema.envs import keyed_env, leaves_of
from expstore.schema.episodes import as_scalar, is_reserved
from expstore.schema.nesting import Path, name_of, nester
from expstore.storage.records.documents import Document
from expstore.storage.shards.parquet.files import in_memory
from expstore.support.strict_json import to_json

METADATA = "metadata.json"
MAIN_DATA = "main_data.hdf5"
# The column for the infos that came with an episode's first observation.
RESET_INFO = "reset_info"
_EPISODE_NAME = re.compile("episode_[0-9]+")
_ARRAY_NAMES = {"observations", "actions", "rewards"}
# The attributes of an episode that do not become tags.
_NOT_TAGS = re.compile(r"id|seed|total_steps|rewards_(sum|mean|std|max|min)")
_JPEG = b"\xff\xd8\xff"
# An episode's arrays by where they sit, and its attributes.
_Episode = tuple[dict[Path, Any], Mapping[str, Any]]
# For each leaf of the spaces, by name: its path, which tells tuples from dicts, and its space.
_Spaces = dict[str, tuple[Path, Document]]


def is_metadata(probe: Probe) -> bool:
    """Whether the file describes a dataset whose episodes are in other files."""
    file = probe.file
    if file.base != METADATA or b'"total_episodes"' not in file.read():
        return False
    document = text.document(file)
    return isinstance(document, dict) and {"total_episodes", "total_steps"} <= document.keys()


def has_episodes(probe: Probe) -> bool:
    """Whether an HDF5 file has a group for each episode at its root, under Minari's names."""
    if not any(map(_EPISODE_NAME.fullmatch, probe.names)):
        return False
    with hdf5.opened(probe.file) as root:
        names = filter(_EPISODE_NAME.fullmatch, root)
        groups = (hdf5.member(root, name, probe.file, Notes()) for name in names)
        is_named_so = probe.file.base == MAIN_DATA
        return any(
            is_named_so or (isinstance(group, Mapping) and group.keys() >= _ARRAY_NAMES)
            for group in groups
        )


def files_of(metadata: SourceFile) -> list[SourceFile]:
    """The files of the dataset that this one describes."""
    prefix = metadata.name.removesuffix(METADATA)
    own = re.compile(rf"{MAIN_DATA}|[0-9]+/[^/]+")
    names = [n for n in metadata.others if n.startswith(prefix) and own.fullmatch(n[len(prefix) :])]
    return [metadata.others[name] for name in sorted(names, key=natural_order)]


def read(file: SourceFile, destination: Destination) -> None:
    """Read a dataset, given its metadata file, or its HDF5 file where that comes alone."""
    metadata_file = file.beside(METADATA) if file.base in (METADATA, MAIN_DATA) else None
    metadata = text.document(metadata_file) if metadata_file else {}
    files = files_of(file) if file.base == METADATA else [file]
    if len(files) == 1 and files[0].head.startswith(hdf5.MAGIC):
        with reading(files[0].location), hdf5.opened(files[0]) as root:
            # Before version 0.4.3 the metadata was in the file's attributes.
            metadata = {**root.attrs, **metadata}
            _add_episodes(
                _from_hdf5(root, files[0], destination.notes), metadata, file, destination
            )
    else:
        _add_episodes(_from_arrow(files), metadata, file, destination)


def _add_episodes(
    episodes: Iterator[_Episode],
    metadata: Mapping[str, Any],
    file: SourceFile,
    destination: Destination,
) -> None:
    env_facts, spaces = _define_env(metadata, destination)
    promised = int(metadata.get("total_episodes", 0))
    size = sum(each.size for each in files_of(file) or [file])
    steps = destination.steps
    notes = destination.notes
    destination.cards.add(card_from(metadata, env_facts["env_id"], notes))
    count = 0
    for count, (arrays, attributes) in enumerate(episodes, start=1):
        file.reached(size * count // max(count, promised))
        where = f"{file.location}, episode {attributes['id']}"
        with reading(where):
            columns = _columns(_decoded(arrays, spaces, file, destination), notes)
            if columns:
                facts = {**env_facts, **_facts(attributes), **destination.tags}
                steps.add(steps.as_steps(columns), facts, layout=Layout())
                steps.end()
            else:
                notes.skip(where, "it has no steps")
    if count < promised:
        if not count:
            raise ValueError("its episodes are not in the source; import the folder that it is in")
        notes.skip(file.location, f"{promised - count:,} of its episodes are not there")


def _define_env(
    metadata: Mapping[str, Any], destination: Destination
) -> tuple[dict[str, Any], _Spaces]:
    """Tell the store of the dataset's env. Returns the facts of its episodes, and its spaces."""
    spec, observed, acted = (
        json.loads(metadata[key]) if metadata.get(key) else None
        for key in ("env_spec", "observation_space", "action_space")
    )
    facts = {"env_id": spec and spec.get("id")}
    if not (observed and acted):
        return facts, {}
    key, env = keyed_env(spec, from_minari(observed), from_minari(acted))
    destination.transaction.define([], {key: env})
    spaces = [
        *leaves_of(env["observation_space"], ("observations",)),
        *leaves_of(env["action_space"], ("actions",)),
    ]
    return facts | {"_env": key}, {name_of(path): (path, space) for path, space in spaces}


def _from_hdf5(root: Any, file: SourceFile, notes: Notes) -> Iterator[_Episode]:
    for name in sorted(filter(_EPISODE_NAME.fullmatch, root), key=natural_order):
        if (group := hdf5.member(root, name, file, notes)) is not None:
            datasets = hdf5.datasets(group, file, notes)
            file.limit.check(sum(dataset.nbytes for dataset in datasets.values()))
            arrays = {_path_of(inner): dataset[()] for inner, dataset in datasets.items()}
            yield arrays, {"id": int(name.removeprefix("episode_")), **group.attrs}


def _path_of(name: str) -> Path:
    """Minari names the members of a tuple `_index_0`, `_index_1` and so on."""
    keys = name.split("/")
    return tuple(int(key[7:]) if re.fullmatch("_index_[0-9]+", key) else key for key in keys)


def _from_arrow(files: list[SourceFile]) -> Iterator[_Episode]:
    """Each episode has a folder, named by its id, with a table and a file of attributes."""
    for file in files:
        if file.base == METADATA:
            continue
        with reading(file.location):
            source = in_memory(file.read())
            is_parquet = file.head.startswith(b"PAR1")
            table = pq.read_table(source) if is_parquet else pa.ipc.open_file(source).read_all()
            table.validate(full=True)
            arrays: dict[Path, Any] = {}
            for field in table.schema:
                # These are padded to the length of the observations.
                is_padded = field.name in ("actions", "rewards", "terminations", "truncations")
                cells = table[field.name].combine_chunks()[: len(table) - is_padded]
                arrays |= dict(_arrays((field.name,), shaped(cells, field)))
            beside = file.beside(METADATA)
            attributes = text.document(beside) if beside else {}
        yield arrays, {"id": int(file.folder.rpartition("/")[2]), **attributes}


def _arrays(path: Path, cells: pa.Array) -> Iterator[tuple[Path, Any]]:
    if pa.types.is_struct(cells.type):
        for field, child in zip(cells.type, cells.flatten(), strict=True):
            yield from _arrays((*path, field.name), shaped(child, field))
    elif pa.types.is_binary(cells.type) or cells.null_count:
        yield path, np.fromiter(cells.to_pylist(), object)
    else:
        yield from ((leaf.path, leaf.values) for leaf in leaves(path, cells))


def _decoded(
    arrays: Mapping[Path, Any], spaces: _Spaces, file: SourceFile, destination: Destination
) -> dict[Path, Any]:
    """Give each array the path and the shape of its space, and decode any JPEG images.

    Images for a column with a codec stay files, so that they need not be encoded a second time.
    """
    decoded = {}
    for stored_path, values in arrays.items():
        path, space = spaces.get(name_of(stored_path), (stored_path, None))
        shape = tuple(space["shape"]) if space and "shape" in space else None
        if path[0] in ("observations", "actions") and _is_jpeg(values, shape):
            destination.notes.add("Minari stored the images as JPEG, so they differ from the env's")
            name = name_of(("obs" if path[0] == "observations" else "action", *path[1:]))
            if not destination.steps.uneven.has_codec(name):
                values = _images(values, file)
        elif shape is not None and np.size(values):
            values = np.reshape(values, (len(values), *shape))
        decoded[path] = values
    return decoded


def _is_jpeg(values: Any, shape: tuple[int, ...] | None) -> bool:
    first = values[0] if np.ndim(values) and len(values) else None
    if isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.ndim == 1:
        # Arrow holds raw images flat as well.
        first = first.tobytes() if shape is None or first.size != np.prod(shape) else None
    return isinstance(first, bytes) and first.startswith(_JPEG)


def _images(frames: Any, file: SourceFile) -> Any:
    library = require("PIL.Image", extra="convert")
    images = []
    for frame in frames:
        with library.open(io.BytesIO(bytes(frame)), formats=["JPEG"]) as image:
            file.limit.check(image.width * image.height * len(image.getbands()) * len(frames))
            images.append(np.asarray(image))
    return np.stack(images)


def _columns(arrays: Mapping[Path, Any], notes: Notes) -> dict[str, Any]:
    """An episode's columns of steps, or none if it has no steps."""
    steps = len(arrays.get(("rewards",), ()))
    if not steps:
        return {}
    if missing := {"observations", "actions"} - {path[0] for path in arrays}:
        raise ValueError(f"it has no {missing.pop()}")
    flat: dict[Path, Any] = {}
    for (root, *rest), values in arrays.items():
        rows = len(values) if np.ndim(values) else None
        if root == "observations" and rows == steps + 1:
            flat["obs", *rest] = values[:-1]
            flat["next_obs", *rest] = values[1:]
        elif root == "infos" and rows == steps + 1:
            flat["info", *rest] = values[1:]
            flat[RESET_INFO, *rest] = [values[0]] + [None] * (steps - 1)
        elif rows == steps or root in ("observations", "actions", "terminations", "truncations"):
            flat[root, *rest] = values
        elif rows == steps + 1:
            flat[root, *rest] = values[:-1]
            flat[f"next_{root}", *rest] = values[1:]
        else:
            notes.add(f"{name_of((root, *rest))!r} is not a value a step, and was left out")
    columns = nester(flat)({name_of(path): values for path, values in flat.items()})
    for flag in ("terminations", "truncations"):
        if flag in columns and np.any(columns[flag][:-1]):
            # Minari's own boundaries decide, as they do when it reads the dataset.
            notes.add(f"# episode(s) went on after a flag in {flag}; see 'source_{flag}'")
            columns[f"source_{flag}"] = columns[flag]
            columns[flag] = np.where(np.arange(steps) == steps - 1, columns[flag], False)
    return columns


def _facts(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """An episode's attributes as columns of the episodes table."""
    seed = attributes.get("seed")
    facts = {"source_episode": as_scalar(attributes["id"])}
    if isinstance(seed, int | np.integer) and 0 <= int(seed) < 2**64:
        facts["reset_seed"] = int(seed)
    for name, value in attributes.items():
        if _NOT_TAGS.fullmatch(name) or value is None:
            continue
        needs_prefix = is_reserved(name) or not name
        scalar = as_scalar(value)
        facts[f"source_{name}" if needs_prefix else name] = (
            to_json(value) if scalar is None else scalar
        )
    return facts
