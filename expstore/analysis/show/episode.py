"""Reading just what is looked at of one episode."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from expstore.analysis import charts
from expstore.analysis.cameras import is_camera, rows_of
from expstore.analysis.sample import evenly_spaced, is_large, steps_at
from expstore.analysis.show.screen import Camera, Screen, pillow
from expstore.dataset.dataset import Dataset, narrowed, view_of
from expstore.dataset.filters import IdRange, Keep
from expstore.errors import NotFoundError
from expstore.schema.arrays import Array
from expstore.schema.card import Card
from expstore.schema.cells.pixels import decoded_slices
from expstore.schema.columns import Column, T
from expstore.schema.nesting import is_under, leaves, name_of
from expstore.support.notices import did_you_mean, listed, warn

_MOST_CAMERAS = 16
_MOST_PANELS = 6
_MOST_STILLS = 8
# So many stills of this size are as wide as the report's page.
_STILL_SIDE = 125
_STRIP_GAP = 2


class Strip(NamedTuple):
    """A PNG of a few of a camera's pictures side by side, and the `t` of each."""

    camera: Camera
    png: bytes
    steps: list[int]


class Episode:
    """One episode of a dataset. Raises `NotFoundError` unless it is there, with steps.

    Attributes:
        steps: How many steps it has.
        camera_columns: Its columns of pictures that have any, with those of `obs` first.
    """

    def __init__(self, dataset: Dataset, id: int) -> None:
        self._dataset = dataset
        self._id = id
        self.steps = len(dataset.episode(id, "t")["t"])
        self._selection = view_of(dataset).narrowed(IdRange(range(id, id + 1))).selection
        self._columns = self._selection.with_values()
        self.camera_columns = list(filter(is_camera, self._columns))

    def cameras(self, names: Sequence[str] = ()) -> list[Camera]:
        """The cameras with these names, or under them. The default is as many as a screen takes."""
        if not self.camera_columns:
            raise NotFoundError(f"episode {self._id} has no pixels; plot it with --output FILE.png")
        chosen = [column for name in names for column in self._named(name)] or self.camera_columns
        columns = list({column.name: column for column in chosen}.values())
        if others := [column.name for column in columns[_MOST_CAMERAS:]]:
            warn(f"there is no room for {listed(others)}; choose cameras with --camera")
        return [Camera.judged_by(c, self._stills(c)[1]) for c in columns[:_MOST_CAMERAS]]

    def _named(self, name: str) -> list[Column]:
        if columns := [column for column in self.camera_columns if is_under(column.name, name)]:
            return columns
        known = [column.name for column in self.camera_columns]
        raise NotFoundError(
            f"episode {self._id} has no camera {name!r}{did_you_mean(name, known)}; "
            f"it has {listed(known)}"
        )

    def frames(self, cameras: list[Camera], steps: Array) -> Iterator[Any]:
        """Pillow's image of the cameras at each of these steps. The next one overwrites it."""
        screen = Screen(cameras)
        columns = [camera.column for camera in cameras]
        for encoded in steps_at(self._selection, columns, steps):
            for block in decoded_slices(encoded, columns):
                for row in range(block.rows):
                    step = block.slice(row, row + 1)
                    for number, column in enumerate(columns):
                        if column.name in step.values:
                            screen.show(number, step[column.name][0])
                    yield screen.image

    def strip(self, column: Column) -> Strip:
        """A film strip of one of `camera_columns`."""
        steps, rows = self._stills(column)
        camera = Camera.judged_by(column, rows)
        width, height = camera.fitted(_STILL_SIDE, _STILL_SIDE)
        pitch = width + _STRIP_GAP
        image = pillow().new("RGB", (pitch * len(rows), height), "white")
        for number, row in enumerate(rows):
            image.paste(camera.image(row, (width, height)), (number * pitch, 0))
        file = io.BytesIO()
        image.save(file, "PNG")
        return Strip(camera, file.getvalue(), steps.tolist())

    def _stills(self, column: Column) -> tuple[Array, list[Array]]:
        """A few evenly spaced steps of those at which a camera has a picture, and their rows."""
        steps = np.arange(self.steps)
        if not self._selection.without_nulls([column]):
            blocks = self._selection.blocks([T, column], verify=True)
            steps = np.concatenate([block["t"][block.mask(column.name)] for block in blocks])
        steps = steps[evenly_spaced(len(steps), _MOST_STILLS)]
        blocks = steps_at(self._selection, [column], steps)
        return steps, [row for block in blocks for row in rows_of(column, block[column.name])]

    def plot(self) -> tuple[Any | None, list[str]]:
        """A figure of the observations, actions and rewards, and the names of those that it lacks.

        It lacks text, large arrays, columns with gaps or with no finite value, and what finds no
        room. If that leaves nothing, there is no figure.
        """
        wanted = [c for c in self._columns if c.path[0] in ("obs", "action", "reward")]
        small = [column for column in wanted if column.kind.is_numeric and not is_large(column)]
        read = [column.name for column in self._selection.without_nulls(small)[:_MOST_PANELS]]
        batch = self._dataset.episode(self._id, ["t", *read])
        t = batch.pop("t")
        columns = {name_of(path): values for path, values in leaves(batch)}
        drawn = {name: values for name, values in columns.items() if charts.has_points(values)}
        card = Card.of(self._dataset.card)
        names = {column.name: card.element_names(column) for column in small}
        figure = charts.over_steps(t, drawn, names) if drawn else None
        return figure, [column.name for column in wanted if column.name not in drawn]


def best_episode(dataset: Dataset) -> int:
    """The id of the episode with steps that has the highest return, or else the highest so far."""
    ids = view_of(dataset).selection.ids
    if not len(ids):
        raise NotFoundError("there is no episode with steps to show")
    rows = narrowed(dataset, Keep(ids)).episodes().fill_nan(None)
    ranked = rows.sort(
        "episode_return", "partial_return", descending=True, nulls_last=True, maintain_order=True
    )
    return int(ranked.head(1).collect()["episode"][0])
