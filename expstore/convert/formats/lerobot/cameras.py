"""The pictures of a video feature, episode by episode, on their way into a store."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from expstore.convert.containers.cells import DescribedCells
from expstore.convert.containers.mp4 import Video
from expstore.convert.formats.lerobot.metadata import Span
from expstore.convert.formats.lerobot.tables import Run
from expstore.convert.ingest import recoding
from expstore.convert.ingest.destination import Destination
from expstore.schema.arrays import Array
from expstore.schema.codecs.codec import Codec
from expstore.schema.codecs.layout import layout_of
from expstore.schema.codecs.packets import linked
from expstore.schema.columns import Column, coder_of, is_lossy
from expstore.schema.nesting import Path

_NO_FRAME = -1


class Shot(NamedTuple):
    """The frame of a video for each step of an episode. It is a range if they are consecutive."""

    video: Video
    frames: range | Array

    @staticmethod
    def of(video: Video, span: Span, run: Run, fps: float) -> "Shot":
        """Frames and steps pair off if they are as many. Otherwise their times decide."""
        times = video.times
        timestamps = run.timestamps
        first, stop = 0, len(times)
        if span.stop is not None:
            period = float(times[1] - times[0]) if len(times) > 1 else 1 / fps
            first, stop = np.searchsorted(times, np.array([span.start, span.stop]) - period / 2)
        if stop - first == len(timestamps):
            return Shot(video, range(first, stop) if run.is_unbroken else np.arange(first, stop))
        shown = times[first:stop]
        if not len(shown):
            return Shot(video, np.full(len(timestamps), _NO_FRAME))
        wanted = span.start + timestamps
        nearest = np.searchsorted((shown[:-1] + shown[1:]) / 2, wanted)
        # A camera may be slower than the steps, and then several of them share a frame.
        reach = 0.75 * np.diff(shown).max(initial=1 / fps)
        frames = np.where(np.abs(shown[nearest] - wanted) < reach, first + nearest, _NO_FRAME)
        found = frames[frames != _NO_FRAME]
        are_consecutive = (frames[: len(found)] == frames[0] + np.arange(len(found))).all()
        if len(found) and are_consecutive and run.is_unbroken:
            # Any steps after these are beyond the video's end.
            return Shot(video, range(found[0], found[-1] + 1))
        return Shot(video, frames)

    @property
    def misfit(self) -> str:
        """Why the episode's packets cannot be stored as they are, or ""."""
        if self.video.misfit:
            return self.video.misfit
        if not isinstance(self.frames, range):
            return "it does not have one frame for each step"
        return "" if self.video.is_key[self.frames.start] else "an episode starts off a key frame"

    @property
    def found(self) -> int:
        """The number of steps that have a frame."""
        return int(np.count_nonzero(np.asarray(self.frames) != _NO_FRAME))


class Camera:
    """Gives the cells of one column. It settles that column first, from all the `shots`.

    `exported` is the column that the video was made from, if we wrote it.
    """

    def __init__(
        self, path: Path, shots: Sequence[Shot], exported: Column | None, destination: Destination
    ) -> None:
        video = shots[0].video
        for other in (shot.video for shot in shots):
            if (other.dtype, other.shape) != (video.dtype, video.shape):
                raise ValueError(
                    f"{other.file.name} has pictures of shape {other.shape}, and "
                    f"{video.file.name} of shape {video.shape}"
                )
        self._pixels = Column(path, video.dtype, exported.shape if exported else video.shape)
        self._exported = exported
        options = destination.options
        self._codecs = options.codecs
        # These options may make a final observation of a row, which must then be a key frame.
        self._is_realigned = options.align not in (None, "taken") or options.boundaries is not None
        self.column = self._settled(shots, destination)
        destination.transaction.define([self.column])
        self._cursors: dict[bool, _Cursor] = {}

    def _settled(self, shots: Sequence[Shot], destination: Destination) -> Column:
        """A new column has the video's codec only if that can hold every episode as it is."""
        packed = [self._packed(shot) for shot in shots]
        source = packed[0] if packed[0] and len(set(packed)) == 1 else self._pixels
        column = recoding.store_column(source, destination.transaction.schema, self._codecs)
        column = replace(column, codec=column.codec and column.codec.with_defaults())
        decoded = [shot for shot in shots if not self._can_move(shot, column)]
        if decoded:
            reason = next(filter(None, (shot.misfit for shot in decoded)), "")
            fate = f"encoded as {column.codec}, which loses detail"
            if not is_lossy(column):
                fate = "stored without further loss, which takes far more room"
            if column.codec is None and column.name not in destination.transaction.schema:
                fate += f" than --codec {column.name}=h264 would"
            destination.notes.add(
                f"# episode(s) of {column.name!r} [was|were] decoded and {fate}"
                + (f"; the video could not be kept, since {reason}" if reason else ""),
                len(decoded),
            )
        return column

    def _packed(self, shot: Shot) -> Column | None:
        """The column that could hold the shot's packets, if there is one."""
        if shot.misfit or self._is_realigned:
            return None
        known = self._exported and self._exported.codec
        name = shot.video.codec_name
        return replace(self._pixels, codec=known if known and known.name == name else Codec(name))

    def _can_move(self, shot: Shot, column: Column) -> bool:
        source = self._packed(shot)
        return source is not None and not recoding.needs_decoding(source, column, self._codecs)

    def row_bytes(self, shot: Shot) -> int:
        """About how much memory a cell takes."""
        if self._can_move(shot, self.column):
            return shot.video.file.size // len(shot.video.times)
        return self._pixels.row_bytes

    def rows_inside_clips(self, shot: Shot) -> Array:
        """The steps that must come in one call of `cells` with the step before them."""
        if not self._can_move(shot, self.column):
            return np.empty(0, np.int64)
        return np.flatnonzero(~shot.video.is_key[shot.frames])

    def cells(self, shot: Shot, start: int, stop: int) -> list[Any]:
        """The packets or the pictures of these steps, with None where the video has no frame."""
        moves = self._can_move(shot, self.column)
        cursor = self._cursors.setdefault(moves, _Cursor(of_packets=moves))
        frames = list(shot.frames[start:stop])
        frames += [_NO_FRAME] * (stop - start - len(frames))
        found = [frame for frame in frames if frame != _NO_FRAME]
        items: Iterator[Any] = (cursor.at(shot.video, frame) for frame in found)
        if moves:
            items = iter(linked(coder_of(self.column), items))
        else:
            items = (self._as_row(shot.video.pixels(item)) for item in items)
        cells = [None if frame == _NO_FRAME else next(items) for frame in frames]
        return DescribedCells(self.column, cells) if moves else cells

    def _as_row(self, pixels: Array) -> Array:
        """The picture without the padding and the colour that an export of ours has given it."""
        layout = layout_of(self._pixels.shape, (1, 3))
        if layout is None or pixels.shape == self._pixels.shape:
            return pixels
        row: Array = self._pixels.empty(1)[0]
        layout.pixels(row)[...] = pixels[: layout.height, : layout.width, : layout.channels]
        return row

    def close(self) -> None:
        for cursor in self._cursors.values():
            cursor.close()


class _Cursor:
    """A place in a video. It never seeks, since episodes come in the order of their videos."""

    def __init__(self, *, of_packets: bool) -> None:
        self._play = Video.packets if of_packets else Video.frames
        self._video: Video | None = None
        self._items: Generator[Any] | None = None
        self._number = _NO_FRAME
        self._item: Any = None

    def at(self, video: Video, number: int) -> Any:
        """The packet or the frame with this number."""
        if self._items is None or video is not self._video or number < self._number:
            self.close()
            self._video = video
            self._items = self._play(video)
            self._number = _NO_FRAME
        while self._number < number:
            self._item = next(self._items, None)
            self._number += 1
            if self._item is None:
                raise ValueError(f"{video.file.name} is damaged: it has no frame {self._number}")
        return self._item

    def close(self) -> None:
        if self._items:
            self._items.close()
