"""`Run`, the public way to share training state."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Self, SupportsIndex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.errors import AccessDeniedError, ArgumentError, NotFoundError, SchemaError
from expstore.run.changes import Changes, Logged, highest
from expstore.run.publisher import Publisher
from expstore.run.values import checked_name, integer, named_leaves, number_or_array
from expstore.run.weights import decode_weights, encode_weights
from expstore.schema.arrays import Array
from expstore.storage.folders.folder import Folder
from expstore.storage.runs.metrics import read_since
from expstore.storage.runs.run_log import RunLog
from expstore.storage.runs.run_state import RunState
from expstore.support.arguments import duration
from expstore.support.clock import now
from expstore.support.notices import did_you_mean

_WAIT_PAUSE = 0.2


class Run:
    """Metrics, counters, signals and weights that processes share. Made by `Store.run`.

    Changes are buffered, and published about once a second. They are durable once `flush()` or
    `close()` returns, and are flushed when the interpreter exits normally or a multiprocessing
    worker is terminated. Reads see this object's own changes, and the others' as of the last poll,
    which is at most about a second old.

    If publishing fails in the background, the next call raises that error and does nothing else.
    What was buffered is kept, and lands exactly once. Threads, signal handlers and forked
    children may use a run. It pickles by reference, to one object in each process.

    A change raises `AccessDeniedError` if the store is read-only, and `UsageError` after `close()`.
    """

    def __init__(self, folder: Folder, name: str, timeout: float, writable: bool) -> None:
        self._log = RunLog(folder, name, timeout)
        self._is_writable = writable
        self._publisher = Publisher(self._log)
        self._rows_drained = 0
        # For each slot, this has the path and the contents of the file that was last read.
        self._weights: dict[str, tuple[str, bytes]] = {}
        self._log.poll()
        weakref.finalize(self, self._publisher.abandon).atexit = False

    @property
    def name(self) -> str:
        """The name that was given to `Store.run`."""
        return self._log.name

    def log(
        self, values: Mapping[str, Any], *, step: SupportsIndex | None = None, group: str = "train"
    ) -> None:
        """Add a row to `store.metrics()` for each value, in float64. It never waits for storage.

        Args:
            values: Numbers by name. An array is a distribution, and is flattened. Nested dicts give
                names like `loss/value`.
            step: The training step that the values belong to.
            group: The kind of metrics, such as "train" or "eval".

        Raises:
            SchemaError: A value is not a number or an array of numbers.
        """
        step = step if step is None else integer("step", step)
        group = checked_name("a group", group)
        logged_at = now()
        rows: list[Logged] = []
        for name, given in named_leaves(values):
            value = number_or_array(name, given)
            if isinstance(value, float):
                rows.append((group, name, step, logged_at, value, None))
            else:
                rows.append((group, name, step, logged_at, None, value))
        self._add(Changes.log, rows)

    def drain(self) -> dict[str, dict[str, float | Array]]:
        """Flush, and sum up what all processes have logged since this object's last `drain`.

        The first call covers all that was ever logged to the run.

        Returns:
            A dict by group, and then by name. A name that has only scalars gives their mean. One
            that has arrays gives all its numbers in one array.
        """
        self.flush()
        with self._publisher.publishing:
            read = partial(read_since, self._log.folder, self._rows_drained)
            table, logged = self._log.read(read)
            summary = _summarized(table)
            self._rows_drained = logged
        return summary

    def increment(self, name: str, by: SupportsIndex = 1) -> None:
        """Add to a counter, without waiting for storage. All processes' increments add up exactly.

        Args:
            name: The counter's name.
            by: How much to add. It may be negative.
        """
        self._add(Changes.increment, checked_name("a counter", name), integer("by", by))

    def set_counter(self, name: str, value: SupportsIndex) -> None:
        """Set a counter. Other processes' increments count on top if they are published later.

        Args:
            name: The counter's name.
            value: Its new value.
        """
        self._add(Changes.set_counter, checked_name("a counter", name), integer("value", value))

    def counter(self, name: str) -> int:
        """Read a counter.

        Args:
            name: The counter's name.

        Returns:
            Its value, which is 0 if it was never changed.
        """
        with self._publisher.known() as (state, unpublished):
            value = state.counters.get(checked_name("a counter", name), 0)
            for changes in unpublished:
                value = changes.counter(name, value)
        return value

    def offer_score(self, score: float) -> bool:
        """Offer a candidate for `best_score`.

        Args:
            score: One number, of which higher is better.

        Returns:
            Whether it is higher than any that this process knows of. NaN never is.

        Raises:
            SchemaError: The score is not one number.
        """
        number = number_or_array("score", score)
        if not isinstance(number, float):
            raise SchemaError(f"a score is one number, got {score!r}")
        if math.isnan(number):
            return False
        best = self.best_score
        self._add(Changes.offer_score, number)
        return best is None or number > best

    @property
    def best_score(self) -> float | None:
        """The highest score that was offered, or None if none was."""
        with self._publisher.known() as (state, unpublished):
            return highest([state.best_score, *(changes.best_score for changes in unpublished)])

    def signal(self, name: str) -> None:
        """Set a signal, and flush. A signal that is set stays so.

        Args:
            name: The name that other processes `wait` for.
        """
        self._add(Changes.signal, checked_name("a signal", name))
        self.flush()

    def wait(self, name: str, timeout: timedelta | float | None = None) -> bool:
        """Wait until a signal is set.

        Args:
            name: The signal's name.
            timeout: The longest wait, in seconds or as a timedelta. The default is no limit.

        Returns:
            Whether the signal is set.
        """
        name = checked_name("a signal", name)
        end = time.monotonic() + (math.inf if timeout is None else duration("timeout", timeout))
        self._publisher.check_usable()
        while name not in self._log.state.signals and name not in self._log.poll().signals:
            if time.monotonic() >= end:
                return False
            time.sleep(max(0.0, min(_WAIT_PAUSE, end - time.monotonic())))
        return True

    def put_weights(self, slot: str, arrays: Mapping[str, Any]) -> None:
        """Store weights under a name, their *slot*, in place of those that it had, and flush.

        They are stored as one safetensors file, so a reader never gets a mixture of old and new.

        Args:
            slot: The name to keep them under, such as "latest" or "best".
            arrays: NumPy or JAX arrays by name, or a PyTorch state dict.

        Raises:
            SchemaError: They are not arrays of numbers, or are too large for one file.
        """
        self._add(Changes.put_weights, checked_name("a slot", slot), encode_weights(arrays))
        self.flush()

    def get_weights(
        self, slot: str, *, framework: Literal["numpy", "torch"] = "numpy"
    ) -> dict[str, Any]:
        """Read a slot's newest weights, which are downloaded only if they have changed.

        Args:
            slot: The name that they were put under.
            framework: Whether to return NumPy arrays or PyTorch tensors. NumPy arrays of bfloat16
                and float8 have the dtypes of `ml_dtypes`, which comes with JAX.

        Returns:
            A copy of the weights, by flat name.

        Raises:
            NotFoundError: There is no such slot. The message lists the slots.
            UnsupportedError: The arrays need `ml_dtypes`, and it is not installed.
            ArgumentError: The framework is neither of the two.
        """
        slot = checked_name("a slot", slot)
        if framework not in ("numpy", "torch"):
            raise ArgumentError(f"framework must be 'numpy' or 'torch', got {framework!r}")
        self._publisher.check_usable()
        path, data = self._weights[slot] = self._log.read(partial(self._fetch, slot))
        return decode_weights(data, framework, self._log.folder.locate(path))

    def flush(self) -> None:
        """Publish every change so far, durably, and fetch those of other processes.

        Raises:
            StorageError: Publishing failed. The changes are kept for the next try.
        """
        self._publisher.check_usable(flushing=True)
        self._publisher.sync()

    def close(self) -> None:
        """Flush, and stop the background thread. If the flush fails the run stays open."""
        self._publisher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = ", closed" if self._publisher.is_closed else ""
        return f"<Run {self.name!r} of {self._log.folder.uri}{closed}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._log.folder, self.name, self._log.timeout, self._is_writable)

    def _add(self, *change: Any) -> None:
        if not self._is_writable:
            raise AccessDeniedError(
                f"{self._log.folder.uri} was opened read-only; open it with mode 'a' to write"
            )
        self._publisher.add(*change)

    def _fetch(self, slot: str, state: RunState) -> tuple[str, bytes]:
        if not state.weights.get(slot):
            raise NotFoundError(
                f"run {self.name!r} has no weights in slot {slot!r}; "
                f"its slots are {sorted(state.weights)}{did_you_mean(slot, state.weights)}"
            )
        file = state.weights[slot][0]
        held = self._weights.get(slot)
        return held if held and held[0] == file.path else (file.path, file.read(self._log.folder))


_unpickled_runs: dict[tuple[int, str, str, bool], Run] = {}


def _unpickled(folder: Folder, name: str, timeout: float, writable: bool) -> Run:
    """This process's one copy of a run. Otherwise each task of a pool would start a publisher.

    Released pickles name this function, so it stays here with these parameters.
    """
    key = os.getpid(), folder.uri, name, writable
    if key not in _unpickled_runs or _unpickled_runs[key]._publisher.is_closed:
        _unpickled_runs[key] = Run(folder, name, timeout, writable)
    return _unpickled_runs[key]


def _summarized(table: pa.Table) -> dict[str, dict[str, float | Array]]:
    """What `Run.drain` returns for these rows of metrics."""
    numbered = table.select(["group", "name"]).append_column("row", pa.array(np.arange(len(table))))
    groups = numbered.group_by(["group", "name"], use_threads=False).aggregate([("row", "list")])
    summary: dict[str, dict[str, float | Array]] = {}
    for group, name, rows in zip(groups["group"], groups["name"], groups["row_list"], strict=True):
        logged = table.select(["value", "values"]).take(rows.values)
        scalars = logged["value"].drop_null().to_numpy()
        if len(scalars) == len(logged):
            with np.errstate(all="ignore"):  # Infinities of both signs have the mean NaN.
                value: float | Array = float(scalars.mean())
        else:
            value = np.concatenate([pc.list_flatten(logged["values"]).to_numpy(), scalars])
        summary.setdefault(group.as_py(), {})[name.as_py()] = value
    return summary
