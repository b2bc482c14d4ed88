"""Reading a LeRobot dataset.

A first pass finds the episodes and checks their videos, since a column's codec is settled for good
by its first rows. The second joins the rows of each episode to its frames, a piece at a time.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from expstore.convert import names
from expstore.convert.containers import chunks, mp4
from expstore.convert.containers.cells import child_path
from expstore.convert.formats.lerobot import features, tables
from expstore.convert.formats.lerobot.cameras import Camera, Shot
from expstore.convert.formats.lerobot.features import COUNTERS, DONE, TASK, TIMESTAMP
from expstore.convert.formats.lerobot.metadata import EpisodeRecord, Metadata
from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.names import ALL_FLAGS
from expstore.convert.sources.files import SourceFile, reading
from expstore.schema.arrays import Array
from expstore.schema.card import Card
from expstore.schema.nesting import Path, name_of
from expstore.storage.records.documents import Document
from expstore.support.cores import map_on_all_cores
from expstore.support.notices import listed

_PIECE_BYTES = 16 * 2**20


@dataclass
class _Episode:
    run: tables.Run
    record: EpisodeRecord
    # These are by camera, and only for the videos that are at hand.
    shots: dict[str, Shot] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.run.timestamps)


def read(info_file: SourceFile, destination: Destination) -> None:
    """Read a dataset, given its `info.json`."""
    metadata = Metadata.of(info_file)
    if not metadata.data_paths:
        raise ValueError(
            "the dataset's folder 'data' has no tables; download them (in a Git clone, with "
            "'git lfs pull'), and import the folder that holds 'data' and 'meta'"
        )
    _Reader(metadata, destination).read(info_file)


class _Reader:
    def __init__(self, metadata: Metadata, destination: Destination) -> None:
        self._metadata = metadata
        self._destination = destination
        self._notes = destination.notes
        self._fps = Card.of(metadata.info).fps or 0.0
        if not self._fps:
            raise ValueError(f"its 'fps' must be above 0, and is {metadata.info.get('fps')!r:.80}")
        self._tasks = metadata.tasks()
        self._exported, self._own_card = metadata.own_export()
        self._episodes = {path: self._episodes_in(path) for path in metadata.data_paths}
        self._paths = self._column_paths()
        self._cameras: dict[str, Camera] = {}

    def read(self, info_file: SourceFile) -> None:
        files = self._metadata.files
        episodes = [episode for some in self._episodes.values() for episode in some]
        self._note_gaps(episodes)
        with ExitStack() as stack:
            for feature in filter(self._paths.__contains__, self._metadata.video_features):
                if shots := self._find_shots(feature, episodes):
                    exported = self._exported.get(feature)
                    camera = Camera(self._paths[feature], shots, exported, self._destination)
                    self._cameras[feature] = stack.enter_context(closing(camera))
            size = sum(file.size for file in files.values())
            steps = sum(episode.length for episode in episodes)
            done = 0
            for path, some in self._episodes.items():
                rows = tables.Rows(files[path])
                row_bytes = files[path].size // max(1, sum(episode.length for episode in some))
                with reading(files[path].location):
                    for episode in some:
                        self._add(episode, rows, row_bytes)
                        done += episode.length
                        info_file.reached(size * done // steps)
        self._destination.cards.add(self._card())

    def _episodes_in(self, path: str) -> list[_Episode]:
        metadata = self._metadata
        with reading(metadata.files[path].location):
            runs = tables.runs_in(metadata.files[path], self._fps)
        if len(runs) == 1 and (number := metadata.number_in(path)) is not None:
            runs = [runs[0]._replace(number=number)]
        return [_Episode(run, metadata.episodes.get(run.number, EpisodeRecord())) for run in runs]

    def _column_paths(self) -> dict[str, Path]:
        """Where each feature goes that is kept. The user's names come before ours."""
        metadata = self._metadata
        found: dict[str, None] = {}
        for path in metadata.data_paths:
            found |= dict.fromkeys(chunks.parquet_columns(metadata.files[path])[0])
        found |= dict.fromkeys(metadata.video_features)
        # These say no more than a row's place does.
        implied = {"__index_level_0__", *COUNTERS}
        runs = (episode.run for some in self._episodes.values() for episode in some)
        if self._tasks and (TASK in self._exported or not all(run.has_one_task for run in runs)):
            found[TASK] = None
        if "task_index" in found and not self._tasks:
            self._notes.add("the texts of the tasks are missing, so 'task_index' is kept")
            implied.remove("task_index")
        if self._exported:
            implied |= {TIMESTAMP, DONE} - self._exported.keys()
        kept = {feature: feature for feature in found if feature not in implied}
        renamed = self._destination.steps.renamed(kept)
        pictures = [k for k, v in metadata.features.items() if v.get("dtype") in ("image", "video")]
        untouched = [feature for name, feature in renamed.items() if name == feature]
        ours = features.our_names(untouched, pictures)
        paths = {feature: child_path(ours.get(feature, name)) for name, feature in renamed.items()}
        self._exported = {k: column for k, column in self._exported.items() if k in untouched}
        return paths | {feature: column.path for feature, column in self._exported.items()}

    def _note_gaps(self, episodes: list[_Episode]) -> None:
        promised = self._metadata.info.get("total_episodes") or 0
        if len(episodes) < promised:
            self._notes.add(
                f"{promised - len(episodes):,} of the dataset's {promised:,} episodes are missing"
            )
        if self._metadata.video_features and not self._metadata.episodes:
            self._notes.add("'meta/episodes' is missing, without which no video can be placed")
        for feature in self._metadata.video_features:
            if (self._metadata.features[feature].get("info") or {}).get("has_audio"):
                self._notes.add(f"the sound of {feature!r} was left out")
        if unread := self._metadata.unread_paths():
            self._notes.add(f"{listed(unread)} had no meaning to the import")

    def _find_shots(self, feature: str, episodes: list[_Episode]) -> list[Shot]:
        """Give each episode its shot from this camera, and note what is missing."""
        files = self._metadata.files
        filmed: dict[str, list[_Episode]] = defaultdict(list)
        for episode in episodes:
            span = episode.record.spans.get(feature)
            if span and span.path in files:
                filmed[span.path].append(episode)
        videos = map_on_all_cores(mp4.scanned, [files[path] for path in filmed])
        for video, some in zip(videos, filmed.values(), strict=True):
            for episode in some:
                shot = Shot.of(video, episode.record.spans[feature], episode.run, self._fps)
                self._notes.add(
                    f"# step(s) [is|are] not in the video of {feature!r}, and [has|have] a null; "
                    "see the tag lacks_video",
                    episode.length - shot.found,
                )
                episode.shots[feature] = shot
        shots = [episode.shots[feature] for episode in episodes if feature in episode.shots]
        fate = "which [has|have] nulls; see the tag lacks_video" if shots else "so it has no column"
        self._notes.add(
            f"# episode(s) [is|are] missing the video of {feature!r}, {fate}",
            len(episodes) - len(shots),
        )
        return shots

    def _add(self, episode: _Episode, rows: tables.Rows, row_bytes: int) -> None:
        destination = self._destination
        tags: dict[str, Any] = dict(episode.record.tags)
        found = (episode.shots[k].found if k in episode.shots else 0 for k in self._cameras)
        if min(found, default=episode.length) < episode.length:
            tags["lacks_video"] = True
        for start, stop in self._pieces(episode, row_bytes):
            table = rows.take(stop - start)
            cells = {
                feature: self._cells(feature, table[feature])
                for feature in table.column_names
                if feature in self._paths and feature not in self._metadata.video_features
            }
            for feature, shot in episode.shots.items():
                cells[feature] = self._cameras[feature].cells(shot, start, stop)
            if self._tasks and "task_index" in table.column_names:
                tasks = self._texts(tables.numbers("task_index", table["task_index"]))
                tags.setdefault(TASK, tasks[0])
                if TASK in self._paths:
                    cells.setdefault(TASK, tasks)
            exported = {self._paths[k]: cells.pop(k) for k in self._exported if k in cells}
            columns = {name_of(self._paths[feature]): cells[feature] for feature in cells}
            self._mark_end(columns, stop - start, is_last=stop == episode.length)
            columns["episode"] = np.full(stop - start, episode.run.number)
            if not episode.run.is_unbroken:
                columns["t"] = tables.numbers("frame_index", table["frame_index"])
            facts = {**tags, **destination.tags}
            destination.steps.add(columns, facts, exported=exported or None, layout=Layout())

    def _pieces(self, episode: _Episode, row_bytes: int) -> Iterator[tuple[int, int]]:
        """The bounds of pieces that take little memory, and that cut no clip."""
        may_cut = np.ones(episode.length + 1, bool)
        for feature, shot in episode.shots.items():
            row_bytes += self._cameras[feature].row_bytes(shot)
            may_cut[self._cameras[feature].rows_inside_clips(shot)] = False
        cuts = np.flatnonzero(may_cut)
        wanted = np.arange(0, episode.length, max(1, _PIECE_BYTES // max(1, row_bytes)))
        bounds = np.unique([*cuts[np.searchsorted(cuts, wanted)], episode.length])
        for shot in episode.shots.values():
            shot.video.file.limit.check(int(np.diff(bounds).max()) * row_bytes)
        return pairwise(bounds.tolist())

    def _cells(self, feature: str, cells: pa.ChunkedArray) -> Any:
        exported = self._exported.get(feature)
        if tables.is_image(cells.type):
            files = tables.image_cells(self._paths[feature], cells, exported)
            self._notes.add(
                f"# picture(s) of {feature!r} [is|are] not embedded, and [has|have] a null",
                files.count(None),
            )
            return files
        if exported and exported.shape == (1,):
            return pa.FixedSizeListArray.from_arrays(cells.combine_chunks(), 1)
        return cells

    def _texts(self, indices: Array) -> list[str]:
        if unknown := set(indices.tolist()) - self._tasks.keys():
            raise ValueError(f"the dataset's list of tasks has no task_index {min(unknown)}")
        return [self._tasks[index] for index in indices.tolist()]

    def _mark_end(self, columns: dict[str, Any], rows: int, *, is_last: bool) -> None:
        """LeRobot's own boundaries decide, as they do when it reads the dataset."""
        is_end = (np.arange(rows) == rows - 1) & is_last
        for flag in filter(columns.__contains__, ALL_FLAGS):
            given = tables.numbers(flag, columns[flag]) != 0
            if early := np.count_nonzero(given & ~is_end):
                self._notes.add(
                    f"# step(s) had {flag!r} set before the episode's end; see 'source_{flag}'",
                    early,
                )
                columns[f"source_{flag}"] = given
            columns[flag] = given & is_end
        # In our exports, an episode with no flag was unfinished.
        columns[names.ENDS if self._exported else names.OVER] = is_end

    def _card(self) -> Document:
        info = self._metadata.info
        schema = self._destination.transaction.schema
        elements = {}
        for feature, path in self._paths.items():
            column = schema.get(name_of(path))
            given = features.element_names(self._metadata.features.get(feature, {}).get("names"))
            # Other lists name the axes, as ["height", "width", "channels"] does.
            if column and len(given) == column.size:
                elements[column.name] = given
        card = {"fps": info["fps"], "robot_type": info.get("robot_type"), "names": elements or None}
        return self._own_card | {key: value for key, value in card.items() if value is not None}
