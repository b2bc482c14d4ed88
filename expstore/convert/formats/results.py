"""Results of training and evaluation: from Ray Tune, RLlib, ScenarioNet and Stable-Baselines3."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain
from statistics import fmean
from typing import Any

from expstore.convert.containers import text
from expstore.convert.containers.delimited import Delimited
from expstore.convert.formats import table as tables
from expstore.convert.formats.d4rl import reading as d4rl
from expstore.convert.ingest.destination import Destination
from expstore.convert.sources.files import File, reading
from expstore.schema.episode_rows import Row
from expstore.schema.nesting import flat_dict

_STEPS = ("timesteps_total", "num_env_steps_sampled_lifetime", "training_iteration")
_COLUMNS = {
    "results": "episode_return",
    "ep_lengths": "episode_length",
    "successes": "info/is_success",
}
_NOT_METRICS = ("config", "pid", "timestamp")
# Ray has put an iteration's new episodes last in its window since this day, and first before.
_REORDERED = datetime(2021, 4, 11, tzinfo=UTC).timestamp()


def is_result(record: Any) -> bool:
    keys = {"training_iteration", "episode_reward_mean", "hist_stats", "env_runners", "evaluation"}
    return isinstance(record, dict) and not keys.isdisjoint(record)


def read_tune(file: File, to: Destination) -> None:
    records = text.records(file, to.notes.skip)
    _read_results(((line, record) for line, _, record in records), file, to)


def read_progress(file: File, to: Destination) -> None:
    found = tables.typed_chunks(Delimited(file, {}), {}, to, is_lenient=True)
    rows = (zip(chunk.numbers, tables.rows_of(chunk.columns), strict=True) for chunk in found)
    _read_results(chain.from_iterable(rows), file, to)


def _read_results(results: Iterable[tuple[int, Any]], file: File, to: Destination) -> None:
    run = to.name_for(file, of_folder=file.base in ("result.json", "progress.csv"))
    windows = {"train": _Window(to), "evaluation": _Window(to)}
    is_training, seen = False, dict[object, int]()
    for line, result in results:
        with reading(f"{file.location}, line {line}"):
            flat = flat_dict(result)
            iteration, digest = flat.get("training_iteration"), hash(repr(result))
            if iteration in seen and seen[iteration] == digest:
                to.notes.add("# result(s) that Tune wrote twice [was|were] dropped")
                continue
            to.notes.add(
                "# iteration(s) ran again after a restore, and count twice",
                iteration in seen and iteration is not None,
            )
            seen[iteration] = digest
            step = next((int(flat[name]) for name in _STEPS if flat.get(name) is not None), None)
            time = flat.get("timestamp")
            # An evaluation's file has that part of a result alone.
            is_training |= "training_iteration" in flat
            groups = _grouped(flat, "train" if is_training else "evaluation")
            env = flat.get("config/env")
            tags = {"step": step, "env_id": env if isinstance(env, str) else None}
            for group, values in groups.items():
                if windows[group].add(values, time, tags):
                    place: Row = {"run": run, "group": group, "step": step}
                    place["time"] = datetime.fromtimestamp(time, UTC) if time else None
                    for metric in _metrics(values):
                        to.add_metric(place | metric)
    for group, window in windows.items():
        to.add_evals(f"{run}/{group}" if is_training else run, window.episodes)
    if is_training:
        to.notes.add("a result's config, and its values that are text, are not metrics")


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
        elif _are_numbers(value) and "hist_stats/" not in name:
            yield {"name": name, "values": list(map(float, value))}


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) <= {int, float}


class _Window:
    """`hist_stats` has the latest episodes, of which only some are new in each iteration."""

    def __init__(self, to: Destination) -> None:
        self._to = to
        self._before: list[Any] = []
        self._values = ""
        self._new_come_first: bool | None = None
        self.episodes: list[Row] = []

    def add(self, values: Mapping[str, Any], time: float | None, tags: Row) -> bool:
        """False if these are the last values again, as an evaluation is until the next."""
        if repr(values) == self._values:
            self._to.notes.add(
                "# evaluation(s) only repeated the one before, and [was|were] dropped"
            )
            return False
        is_first, self._values = not self._values, repr(values)
        prefix = "env_runners/" if "env_runners/hist_stats/episode_reward" in values else ""
        returns = values.get(f"{prefix}hist_stats/episode_reward") or []
        lengths = values.get(f"{prefix}hist_stats/episode_lengths") or [None] * len(returns)
        window = list(zip(returns, lengths, strict=True))
        count = values.get(f"{prefix}episodes_this_iter", values.get(f"{prefix}num_episodes"))
        # The first window's older episodes are in no other.
        count = len(window) if count is None or is_first else min(int(count), len(window))
        new = (
            window[:count]
            if self._come_first(window, count, time)
            else window[len(window) - count :]
        )
        self._before = window
        self.episodes += [{"episode_return": r, "episode_length": n, **tags} for r, n in new]
        return True

    def _come_first(self, window: list[Any], count: int, time: float | None) -> bool:
        old = len(window) - count
        if not (old and count):
            return True
        before = Counter(map(repr, self._before))
        fits_first = Counter(map(repr, window[count:])) <= before
        fits_last = Counter(map(repr, window[:old])) <= before
        if fits_first != fits_last:
            self._new_come_first = fits_first
        if self._new_come_first is None:
            if sorted(window[:count]) != sorted(window[old:]):
                self._to.notes.add("which episodes of a window are new was judged by the date")
            return time is not None and time < _REORDERED
        return self._new_come_first


def is_evaluations(names: Iterable[str]) -> bool:
    return {"timesteps", "results"} <= set(names)


def evaluation_rows(file: File) -> Iterator[tuple[int, dict[str, list[Any]]]]:
    """Each evaluation's step, and its episodes' columns."""
    with d4rl.npz_arrays(file) as arrays:
        found = {_COLUMNS.get(name, f"info/{name}"): array[:] for name, array in arrays.items()}
    for at, step in enumerate(found.pop("info/timesteps").tolist()):
        yield step, {name: values[at].ravel().tolist() for name, values in found.items()}


def read_evaluations(file: File, to: Destination) -> None:
    run = to.name_for(file, of_folder=file.base == "evaluations.npz")
    for step, columns in evaluation_rows(file):
        to.add_evals(run, (row | {"step": step} for row in tables.rows_of(columns)))
        for name, values in columns.items():
            place = {"run": run, "group": "evaluation", "step": step}
            to.add_metric(place | {"name": f"{name}_mean", "value": fmean(values)})


def is_scores(document: Mapping[str, Any]) -> bool:
    """A list of scores for each task, one for each run, as papers publish them for rliable."""
    return bool(document) and all(map(_are_numbers, document.values()))


def read_scores(file: File, to: Destination) -> None:
    rows = (
        {"env_id": task, "run": run, "episode_return": score}
        for task, scores in text.document(file).items()
        for run, score in enumerate(scores)
    )
    to.add_evals(to.name_for(file), rows)
