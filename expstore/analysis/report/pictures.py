"""An episode to look at: its frames, or else a plot."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from expstore.analysis.report import charts
from expstore.dataset.dataset import Dataset, narrowed, view_of
from expstore.dataset.filters import IdRange, Keep
from expstore.dataset.reading.selection import Selection
from expstore.dataset.reading.transitions import transitions
from expstore.errors import NotFoundError, require
from expstore.schema.arrays import Array
from expstore.schema.columns import Column, T
from expstore.schema.nesting import leaves, name_of
from expstore.support.notices import listed, warn

_SMALLEST_SIDE = 5
_MOST_FRAMES, _STRIP_FRAMES = 2000, 10
_FRAME_MILLISECONDS = 50
_MOST_PANELS = 6


def picture_column(dataset: Dataset, id: int) -> Column | None:
    """The episode's first of bytes that has a height and a width, with `obs` before any other."""
    return next(filter(_is_picture, _episode(dataset, id).with_values()), None)


def _is_picture(column: Column) -> bool:
    if column.dtype != np.uint8 or not 2 <= len(column.shape) <= 4:
        return False
    return sorted(column.shape)[-2] >= _SMALLEST_SIDE


def other_pictures(dataset: Dataset, id: int, shown: Column) -> list[str]:
    """The names of the episode's cameras besides this one."""
    held = _episode(dataset, id).with_values()
    return [column.name for column in held if _is_picture(column) and column != shown]


def _episode(dataset: Dataset, id: int) -> Selection:
    return view_of(dataset).narrowed(IdRange(range(id, id + 1))).selection


def _frame(row: Array) -> Array:
    """Grey or RGB, with no opaque alpha. Of a stack, the newest frame."""
    while row.ndim > 3:
        row = row[-1]
    if row.ndim == 3:
        row = np.moveaxis(row, 0, -1) if row.shape[0] < row.shape[-1] else row
        is_colour = row.shape[-1] == 3 or (row.shape[-1] == 4 and (row[..., 3] == 255).all())
        return row[..., :3] if is_colour else row[..., -1]
    return row


def _frames(dataset: Dataset, id: int, column: Column, most: int, height: int) -> list[Any]:
    """At most so many, evenly spaced, and enlarged to about this height."""
    images = require("PIL.Image", extra="report")
    selection = _episode(dataset, id)
    wanted, frames = np.linspace(0, selection.rows - 1, min(most, selection.rows)).round(), []
    for block in transitions(selection, [T, column], verify=True):
        for row in block.filter(np.isin(block["t"], wanted)).values.get(column.name, ()):
            image = images.fromarray(np.ascontiguousarray(_frame(row)))
            image.thumbnail((4 * height, 2 * height))
            zoom = max(1, height // image.height)
            frames.append(image.resize((image.width * zoom, image.height * zoom), images.NEAREST))
    return frames


def animation(dataset: Dataset, id: int, column: Column) -> bytes | None:
    """A GIF, unless the episode has no frames. It warns of steps and cameras that it skips."""
    frames, file = _frames(dataset, id, column, _MOST_FRAMES, 256), io.BytesIO()
    if not frames:
        return None
    if others := other_pictures(dataset, id, column):
        warn(f"only {column.name!r} is played, and not {listed(others)}; episode({id}) has them")
    if (steps := _episode(dataset, id).rows) > _MOST_FRAMES:
        warn(
            f"the GIF has {len(frames):,} of {steps:,} steps, evenly spaced; episode({id}) has all"
        )
    options = {"append_images": frames[1:], "duration": _FRAME_MILLISECONDS, "loop": 0}
    frames[0].save(file, "GIF", save_all=True, **options)
    return file.getvalue()


def filmstrip(dataset: Dataset, id: int, column: Column) -> bytes | None:
    """A PNG, unless the episode has no frames."""
    frames, file = _frames(dataset, id, column, _STRIP_FRAMES, 96), io.BytesIO()
    if not frames:
        return None
    pitch, height = frames[0].width + 2, frames[0].height
    strip = require("PIL.Image", extra="report").new("RGB", (pitch * len(frames), height), "white")
    for number, frame in enumerate(frames):
        strip.paste(frame, (number * pitch, 0))
    strip.save(file, "PNG", optimize=True)
    return file.getvalue()


def plot(dataset: Dataset, id: int) -> tuple[Any, list[str]]:
    """A figure of the episode's observations, actions and rewards over its steps.

    It also returns the names of those that the figure lacks: text, images and other large arrays,
    columns with gaps, and any that there is no room for.
    """
    selection = _episode(dataset, id)
    wanted = [c for c in selection.with_values() if c.path[0] in ("obs", "action", "reward")]
    drawable = [column for column in wanted if column.kind.is_numeric and not column.kind.is_packed]
    drawn = [column.name for column in selection.without_nulls(drawable)[:_MOST_PANELS]]
    batch = dataset.episode(id, ["t", *drawn])
    figure = charts.over_steps({name_of(path): values for path, values in leaves(batch)})
    return figure, [column.name for column in wanted if column.name not in drawn]


def best_episode(dataset: Dataset) -> int:
    """Of those with steps, the one with the highest return, or else with the highest so far."""
    ids = view_of(dataset).selection.ids
    if not len(ids):
        raise NotFoundError("there is no episode with steps to show")
    rows = narrowed(dataset, Keep(ids)).episodes().fill_nan(None)
    ranked = rows.sort(
        "episode_return", "partial_return", descending=True, nulls_last=True, maintain_order=True
    )
    return int(ranked.head(1).collect()["episode"][0])
