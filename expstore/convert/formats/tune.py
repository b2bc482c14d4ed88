"""The results of training and evaluation that Ray Tune, RLlib and ScenarioNet log."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from expstore.convert import names
from expstore.convert.containers import text
from expstore.convert.containers.cells import are_numbers
from expstore.convert.containers.chunks import rows_of
from expstore.convert.containers.text_tables.delimited import Delimited
from expstore.convert.containers.text_tables.typed_rows import typed_chunks
from expstore.convert.formats.declaration import Format, Reader, pass_over
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import Notes
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile, reading
from expstore.schema.episode_rows import Row
from expstore.schema.nesting import flat_dict

_STEPS = ("timesteps_total", "num_env_steps_sampled_lifetime", "training_iteration")
_NOT_METRICS = ("config", "pid", "timestamp")
_MAY_BE_ANYTHING = ("config", "trial_id", "experiment_", "hostname")
# Ray has put an iteration's new episodes last in its window since this day, and first before.
_REORDERED = datetime(2021, 4, 11, tzinfo=UTC).timestamp()


def _is_result(probe: Probe) -> bool:
    keys = {"training_iteration", "episode_reward_mean", "hist_stats", "env_runners", "evaluation"}
    return not keys.isdisjoint(probe.names)


def _is_progress(probe: Probe) -> bool:
    return "training_iteration" in map(names.tidy, probe.names)


def _repeats_results(probe: Probe) -> bool:
    """Whether this is a `progress.csv` beside a `result.json`, which has the same and more."""
    file = probe.file
    return _is_progress(probe) and file.name.replace(file.base, "result.json") in file.others


def _read_json(file: SourceFile, destination: Destination) -> None:
    records = text.records(file, destination.notes.skip)
    _read_results(((line, record) for line, _, record in records), file, destination)


def _read_progress(file: SourceFile, destination: Destination) -> None:
    table = Delimited(file, {})
    roles = {name: "metric" for name in table.header if not name.startswith(_MAY_BE_ANYTHING)}

    def results() -> Iterator[tuple[int, Any]]:
        options = destination.options
        for chunk in typed_chunks(table, roles, options, destination.notes, is_lenient=True):
            destination.last_row.may_be_cut = chunk.is_unended
            yield from zip(chunk.numbers, rows_of(chunk.columns), strict=True)

    _read_results(results(), file, destination)


def _read_results(
    results: Iterable[tuple[int, Any]], file: SourceFile, destination: Destination
) -> None:
    """Add each iteration's result, which comes with its line, as metrics and evaluations."""
    notes = destination.notes
    run = destination.name_for(file, of_folder=file.base in ("result.json", "progress.csv"))
    windows = {"train": _Window(notes), "evaluation": _Window(notes)}
    is_training = False
    digests: dict[object, int] = {}
    for line, result in results:
        with reading(f"{file.location}, line {line}"):
            flat = flat_dict(result)
            iteration = flat.get("training_iteration")
            digest = hash(repr(result))
            if digests.get(iteration) == digest:
                notes.add("# result(s) that Tune wrote twice [was|were] dropped")
                continue
            if iteration is not None and iteration in digests:
                notes.add("# iteration(s) ran again after a restore, and count twice")
            digests[iteration] = digest
            step = next((int(flat[name]) for name in _STEPS if flat.get(name) is not None), None)
            time = flat.get("timestamp")
            # An evaluation's file has only the evaluation's part of a result, and no iteration.
            is_training |= "training_iteration" in flat
            groups = _grouped(flat, "train" if is_training else "evaluation")
            env = flat.get("config/env")
            tags = {"step": step, "env_id": env if isinstance(env, str) else None}
            for group, values in groups.items():
                if windows[group].add(values, time, tags):
                    place: Row = {"run": run, "group": group, "step": step}
                    place["time"] = datetime.fromtimestamp(time, UTC) if time else None
                    for metric in _metrics(values):
                        destination.add_metric(place | metric)
    for group, window in windows.items():
        destination.add_evals(f"{run}/{group}" if is_training else run, window.episodes)
    if is_training:
        notes.add("a result's config, and its values that are text, are not metrics")


def _grouped(flat: Mapping[str, Any], default: str) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        if value is not None and name.partition("/")[0] not in _NOT_METRICS:
            group = "evaluation" if name.startswith("evaluation/") else default
            # Ray 2 repeats most values under this name.
            name = name.removeprefix("evaluation/").removeprefix("sampler_results/")
            groups.setdefault(group, {}).setdefault(name, value)
    return groups


def _metrics(values: Mapping[str, Any]) -> Iterator[Row]:
    for name, value in values.items():
        # Tune writes a float32 NaN as this text.
        value = float("nan") if value == "null" else value
        if isinstance(value, int | float):
            yield {"name": name, "value": float(value)}
        elif are_numbers(value) and "hist_stats/" not in name:
            yield {"name": name, "values": list(map(float, value))}


class _Window:
    """`hist_stats` has the latest episodes, of which only some are new in each iteration."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._last_window: list[Any] = []
        self._last_values = ""
        self._new_come_first: bool | None = None
        self.episodes: list[Row] = []

    def add(self, values: Mapping[str, Any], time: float | None, tags: Row) -> bool:
        """Keep the new episodes. Returns False if the values only repeat the last ones."""
        # Ray logs an evaluation again in every iteration until the next one.
        if repr(values) == self._last_values:
            self._notes.add("# evaluation(s) only repeated the one before, and [was|were] dropped")
            return False
        is_first = not self._last_values
        self._last_values = repr(values)
        prefix = "env_runners/" if "env_runners/hist_stats/episode_reward" in values else ""
        returns = values.get(f"{prefix}hist_stats/episode_reward") or []
        lengths = values.get(f"{prefix}hist_stats/episode_lengths") or [None] * len(returns)
        window = list(zip(returns, lengths, strict=True))
        count = values.get(f"{prefix}episodes_this_iter", values.get(f"{prefix}num_episodes"))
        # The first window's older episodes are in no other.
        count = len(window) if count is None or is_first else min(int(count), len(window))
        is_at_start = self._come_first(window, count, time)
        new = window[:count] if is_at_start else window[len(window) - count :]
        self._last_window = window
        self.episodes += [{"episode_return": r, "episode_length": n, **tags} for r, n in new]
        return True

    def _come_first(self, window: list[Any], count: int, time: float | None) -> bool:
        """Whether the `count` new episodes are at the window's start, and not at its end."""
        old = len(window) - count
        if not (old and count):
            return True
        before = Counter(map(repr, self._last_window))
        fits_first = Counter(map(repr, window[count:])) <= before
        fits_last = Counter(map(repr, window[:old])) <= before
        if fits_first != fits_last:
            self._new_come_first = fits_first
        if self._new_come_first is None:
            if sorted(window[:count]) != sorted(window[old:]):
                self._notes.add("which episodes of a window are new was judged by the date")
            return time is not None and time < _REORDERED
        return self._new_come_first


TUNE = Format(
    "tune",
    readers=(
        Reader("json", _read_json, _is_result),
        Reader("delimited", pass_over, _repeats_results),
        Reader("delimited", _read_progress, _is_progress),
    ),
)
