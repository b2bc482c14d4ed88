"""RLlib's offline data: a batch, a step or a chunk of an episode in each record."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from expstore.convert.containers import chunks
from expstore.convert.containers.cells import as_floats, leaves
from expstore.convert.containers.chunks import CHUNK_BYTES, CHUNK_ROWS, Chunk, as_list
from expstore.convert.formats.rllib.packing import is_packed, unpack, unpack_state
from expstore.convert.ingest.destination import Destination
from expstore.convert.names import POLICY
from expstore.convert.options import Notes
from expstore.convert.own_exports import Paths
from expstore.convert.probe import Probe
from expstore.convert.sources.files import Limit, SourceFile, reading
from expstore.errors import SourceError
from expstore.schema.nesting import name_of

DEFAULT_POLICY = "default_policy"
# A batch: for each name its cells, which may be nested in dicts and tuples.
Columns = dict[str, Any]
_FILE_NAME = re.compile(r"output-.*_worker-([0-9]+)_([0-9]+)\.json")


def has_records(probe: Probe) -> bool:
    """Whether these are the names of an episode, of several policies' batches, or of one batch."""
    keys = set(probe.names)
    return (
        keys in ({"item"}, {"value"})
        or "policy_batches" in keys
        or ("obs" in keys and bool(keys & {"type", "eps_id", "new_obs"}))
    )


def series_of(file: SourceFile) -> tuple[str, int]:
    """A worker's episodes go on from one of its files into the next."""
    return file.folder, _worker_and_number(file)[0]


def _worker_and_number(file: SourceFile) -> tuple[int, int]:
    """The worker that wrote a JsonWriter's file and the file's number, or else -1 for both."""
    match = _FILE_NAME.match(file.base)
    return (int(match[1]), int(match[2])) if match else (-1, -1)


def read_json(file: SourceFile, destination: Destination) -> None:
    batcher = _Batcher(file, destination)
    for numbers, records, follows_gap in chunks.json_groups(file, destination.notes.skip):
        if follows_gap:
            batcher.flush()
            destination.steps.trajectories.note_missing_rows()
        for number, record in zip(numbers, records, strict=True):
            with reading(f"{file.location}, line {number}"):
                batcher.add_record(record)
    batcher.flush()


def read_parquet(file: SourceFile, destination: Destination) -> None:
    batcher = _Batcher(file, destination)
    for chunk in chunks.parquet_chunks(file):
        if chunk.own_paths:
            batcher.add_exported(chunk.columns, chunk.own_paths)
            continue
        if _has_plain_steps(chunk):
            batcher.add_steps(chunk.columns)
            continue
        for row, cells in enumerate(zip(*map(as_list, chunk.columns.values()), strict=True)):
            with reading(chunk.where(row)):
                batcher.add_record(dict(zip(chunk.columns, cells, strict=True)))
    batcher.flush()


def _has_plain_steps(chunk: Chunk) -> bool:
    """Whether each row is one step of the default policy, with nothing to unpack."""
    columns = chunk.columns
    return (
        "obs" in columns
        and not any(is_packed(cells[0].as_py()) for cells in columns.values() if _is_text(cells))
        and not _is_batch({name: cells[0].as_py() for name, cells in columns.items()})
        and not ("module_id" in columns and columns["module_id"].null_count < len(columns["obs"]))
    )


def _is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def _is_batch(record: Mapping[str, Any]) -> bool:
    for name in ("eps_id", "terminateds", "dones", "rewards"):
        if name in record:
            return isinstance(record[name], list) or is_packed(record[name])
    return record.get("type") == "SampleBatch"


class _Batcher:
    """Gathers small batches that have the same columns, since each conversion has a fixed cost."""

    def __init__(self, file: SourceFile, destination: Destination) -> None:
        if _worker_and_number(file)[1] == 0:
            # Another run starts here, and may use the same ids as the one before.
            destination.steps.end()
        self._file = file
        self._destination = destination
        self._steps = destination.steps
        self._batches: list[Columns] = []
        self._rows = self._bytes = 0

    def add_record(self, record: Mapping[str, Any]) -> None:
        if record.keys() == {"value"}:
            record = record["value"]
        if record.keys() == {"item"}:
            self._add(*_from_episode(unpack_state(record["item"])))
        elif record.get("policy_batches") is not None:
            for policy, batch in record["policy_batches"].items():
                # Parquet gives every record every policy.
                if batch is not None and self._is_wanted(policy):
                    self._add(policy, _unpacked(batch, self._file.limit))
        else:
            columns = _unpacked(record, self._file.limit)
            if _is_batch(record):
                self._add(DEFAULT_POLICY, columns)
            else:
                policy = columns.pop("module_id", DEFAULT_POLICY)
                self._add(policy, {name: [cell] for name, cell in columns.items()})

    def add_steps(self, columns: Columns) -> None:
        self.flush()
        if self._is_wanted(DEFAULT_POLICY):
            self._hand_over(columns)

    def add_exported(self, columns: Columns, paths: Paths) -> None:
        """Add steps that we exported ourselves."""
        if self._is_wanted(DEFAULT_POLICY):
            exported, others = self._steps.split_exported(columns, paths)
            self._steps.add_exported(exported, others, self._destination.tags)

    def flush(self) -> None:
        batches = self._batches
        self._batches = []
        self._rows = self._bytes = 0
        if batches:
            columns = {name: _joined([batch[name] for batch in batches]) for name in batches[0]}
            with reading(self._file.location):
                self._hand_over(columns)

    def _hand_over(self, columns: Columns) -> None:
        self._steps.add(self._steps.as_steps(columns), self._destination.tags, is_rllib=True)

    def _is_wanted(self, policy: str) -> bool:
        """Also records that the source has this policy, so that an error can list them all."""
        self._destination.shapes_by_policy.setdefault(policy, "")
        return self._destination.options.policy in (None, policy)

    def _add(self, policy: str, batch: Columns) -> None:
        rows = align_columns(batch, self._destination.notes, self._destination.tuples)
        if not rows or not self._is_wanted(policy):
            return
        if not self._destination.shapes_by_policy[policy]:
            self._check_spaces(policy, batch)
        if policy != DEFAULT_POLICY:
            batch[POLICY] = [policy] * rows
        if self._batches and batch.keys() != self._batches[0].keys():
            self.flush()
        # Held as lists, they would keep the garbage collector busy.
        self._batches.append({name: as_floats(cells) for name, cells in batch.items()})
        self._rows += rows
        self._bytes += _estimated_bytes(batch.get("obs"))
        if self._rows >= CHUNK_ROWS or self._bytes >= CHUNK_BYTES // 2:
            self.flush()

    def _check_spaces(self, policy: str, batch: Columns) -> None:
        shapes = sorted(
            f"{name_of(leaf.path)}{list(getattr(leaf.values, 'shape', ())[1:])}"
            for name in ("obs", "actions")
            for leaf in leaves((name,), batch.get(name, []))
        )
        policies = self._destination.shapes_by_policy
        policies[policy] = ", ".join(shapes)
        if len(set(policies.values()) - {""}) > 1:
            listed = "; ".join(f"{name!r} has {spaces}" for name, spaces in policies.items())
            raise SourceError(
                f"{self._file.location}: its policies have different spaces ({listed}), and a "
                "store has one schema; import each into its own store with --policy NAME"
            )


def _unpacked(record: Mapping[str, Any], limit: Limit) -> Columns:
    return {
        name: unpack(cells, limit) if is_packed(cells) else cells
        for name, cells in record.items()
        if cells is not None and name != "type"
    }


def align_columns(batch: Columns, notes: Notes, tuples: set[str]) -> int:
    """Change a batch so that each column has a value for each step, and return how many that is.

    This drops columns of other lengths, and restores the tuples that JSON made lists of. A tuple
    with as many members as rows looks like an array, so `tuples` collects the names of those seen.
    """

    def restored(name: str, cells: Any) -> Any:
        if isinstance(cells, dict):
            return {key: restored(f"{name}/{key}", part) for key, part in cells.items()}
        if _length(cells) == rows and not (name in tuples and isinstance(cells, list)):
            return cells
        if not isinstance(cells, list) or not cells:
            raise ValueError(f"column {name!r} does not have the batch's {rows} rows")
        tuples.add(name)
        return tuple(restored(f"{name}/{at}", part) for at, part in enumerate(cells))

    rows = _length(
        next(batch[name] for name in ("eps_id", "rewards", "obs", *batch) if name in batch)
    )
    for name, cells in list(batch.items()):
        if name == "seq_lens" or (name.startswith("state_in_") and _length(cells) != rows):
            notes.add(f"{name!r} is a value a sequence and not a step, and was left out")
            del batch[name]
        elif rows:
            batch[name] = restored(name, cells)
    return rows


def _length(cells: Any) -> int:
    """The number of rows of the first leaf, or -1 for a scalar."""
    while isinstance(cells, dict | tuple) and cells:
        cells = next(iter(cells.values())) if isinstance(cells, dict) else cells[0]
    return len(cells) if isinstance(cells, list) or np.ndim(cells) else -1


def _estimated_bytes(cells: Any) -> int:
    if isinstance(cells, np.ndarray):
        return cells.nbytes
    if isinstance(cells, list):
        return len(cells) * _estimated_bytes(cells[0]) if cells else 0
    if isinstance(cells, dict | tuple):
        return sum(map(_estimated_bytes, cells.values() if isinstance(cells, dict) else cells))
    return 32


def _joined(parts: list[Any]) -> Any:
    """One column of several batches, end to end."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, dict):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(members)) for members in zip(*parts, strict=True))
    forms = {(p.dtype, p.shape[1:]) if isinstance(p, np.ndarray) else None for p in parts}
    if len(forms) == 1 and None not in forms:
        return np.concatenate(parts)
    return list(chain.from_iterable(parts))


def _from_episode(state: Mapping[str, Any]) -> tuple[str, Columns]:
    """The policy and the batch for a chunk of an episode, as RLlib's new API stack saves it."""
    if "agent_episodes" in state:
        raise ValueError("it holds a MultiAgentEpisode, which RLlib cannot read back either")

    def series(buffer: Any, start: int = 0, stop: int | None = None) -> Any:
        if isinstance(buffer, list):
            return buffer[start:stop]
        # A buffer begins with the last `lookback` steps of the chunk before.
        rows = slice(buffer["lookback"] + start, stop)
        return _sliced(buffer["data"], rows, bool(buffer.get("finalized")))

    rewards = series(state["rewards"])
    is_last = np.arange(1, len(rewards) + 1) == len(rewards)
    batch = {
        "eps_id": [state["id_"]] * len(rewards),
        "t": state["t_started"] + np.arange(len(rewards)),
        "obs": series(state["observations"], 0, -1),
        "new_obs": series(state["observations"], 1),
        "actions": series(state["actions"]),
        "rewards": rewards,
        "terminateds": is_last & bool(state["is_terminated"]),
        "truncateds": is_last & bool(state["is_truncated"]),
        "infos": series(state["infos"], 1),
        **{name: series(buffer) for name, buffer in (state["extra_model_outputs"] or {}).items()},
    }
    if state.get("agent_id") is not None:
        batch["agent_id"] = [state["agent_id"]] * len(rewards)
    return state.get("module_id") or DEFAULT_POLICY, batch


def _sliced(data: Any, rows: slice, is_finalized: bool) -> Any:
    """Finalized data is arrays of all steps, nested in dicts, or in lists that were tuples."""
    if isinstance(data, dict):
        return {key: _sliced(part, rows, is_finalized) for key, part in data.items()}
    if is_finalized and isinstance(data, list) and data and isinstance(data[0], np.ndarray):
        return tuple(_sliced(part, rows, is_finalized) for part in data)
    return data[rows]
