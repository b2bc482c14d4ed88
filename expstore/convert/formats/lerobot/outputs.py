"""How a column is written as a feature: as numbers or text, as picture files, or as video."""

import math
from fractions import Fraction
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from expstore.convert.containers.mp4_output import Mp4Writer
from expstore.convert.formats.lerobot.statistics import Statistics
from expstore.convert.options import Notes
from expstore.errors import SchemaError
from expstore.schema.arrays import Array, as_cells
from expstore.schema.cells.pixels import pixels_of
from expstore.schema.codecs.packets import Clip, Packet
from expstore.schema.columns import Column, coder_of, gop_of
from expstore.storage.records.documents import Document
from expstore.support.cores import map_on_all_cores

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_IN_CHUNK = 1000
DATA_FILE_MB = 100
VIDEO_FILE_MB = 200
# LeRobot compares times as float32, which beyond 1,024 seconds is coarser than its tolerance.
_MOST_SECONDS = 1000
_TASK_BYTES = 32 * 2**20
# A camera's statistics are of about so many pictures of each episode, and so many pixels of each.
_SAMPLED_PICTURES = 8
_SAMPLED_PIXELS = 4096


def place_of(file_number: int) -> dict[str, int]:
    """Where a file with this number is, as the templates of paths say it."""
    chunk, file = divmod(file_number, FILES_IN_CHUNK)
    return {"chunk_index": chunk, "file_index": file}


class Output:
    """A feature of numbers or text. `column` is as the dataset has it."""

    def __init__(self, name: str, column: Column, element_names: list[str] | None = None) -> None:
        self.name = name
        self.column = column
        self._element_names = element_names or None
        self._statistics_shape = column.shape[-1:] or (1,)
        self._statistics: Statistics | None = None

    def description(self) -> Document:
        """The feature's entry in `info.json`."""
        dtype = "string" if self.column.is_string else self.column.dtype.name
        return {"dtype": dtype, "shape": self.column.shape or (1,), "names": self._element_names}

    def stored(self, values: Array) -> Array:
        """An episode's values in the store, as the dataset has them."""
        return values

    def arrow(self, values: Array) -> pa.Array | None:
        """Some `stored` values for the table of frames, if the feature is in that."""
        if self.column.is_string:
            return pa.array(values.ravel().tolist(), pa.string())
        array = pa.array(values.ravel())
        if len(self.column.shape) == 1 and self.column.size > 1:
            return pa.FixedSizeListArray.from_arrays(array, self.column.size)
        # LeRobot reads tensors from lists whose lengths are not in their type.
        for size in reversed(self.column.shape if len(self.column.shape) > 1 else ()):
            array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size), array)
        return array

    def add_episode(self, values: Array) -> Document:
        """Take an episode's `stored` values. Returns what its record says of the feature."""
        if self.column.is_string:
            return {}
        sample = self._sample(values)
        of_episode = Statistics(self._statistics_shape[0])
        self._statistics = self._statistics or Statistics(self._statistics_shape[0])
        of_episode.add(sample)
        self._statistics.add(sample)
        summary = of_episode.summary(self._statistics_shape)
        return {f"stats/{self.name}/{name}": value for name, value in summary.items()}

    def statistics(self) -> Document | None:
        """Those of all the episodes, unless the feature is text."""
        return self._statistics.summary(self._statistics_shape) if self._statistics else None

    def close(self) -> None:
        """Finish any file of the feature's own."""

    def _sample(self, values: Array) -> Array:
        return values


class ImageOutput(Output):
    """A feature of PNG or JPEG files. The store's `source` is encoded if it is not `column`."""

    def __init__(self, name: str, column: Column, source: Column) -> None:
        super().__init__(name, column)
        self._source = source
        self._coder = coder_of(column)
        self._coder.require()
        self.height, self.width, channels, _ = self._coder.layout
        # LeRobot makes RGB of any video.
        self._channels = 3 if self._coder.is_video else channels
        self._statistics_shape = (self._channels, 1, 1)

    def description(self) -> Document:
        shape = (self.height, self.width, self._channels)
        return {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}

    def stored(self, values: Array) -> Array:
        if self._source == self.column:
            return values
        gop = gop_of(self.column)
        rows = gop * max(1, _TASK_BYTES // (gop * self.column.row_bytes))
        tasks = [values[start : start + rows] for start in range(0, len(values), rows)]
        return as_cells(list(chain.from_iterable(map_on_all_cores(self._encoded, tasks))))

    def _encoded(self, values: Array) -> list[Packet]:
        pixels = list(pixels_of(self._source, values) if self._source.codec else values)
        gop = gop_of(self.column)
        clips = self._coder.encode([pixels[at : at + gop] for at in range(0, len(pixels), gop)])
        return [cell for packets in clips for cell in Clip(self._coder, packets).cells()]

    def arrow(self, values: Array) -> pa.Array | None:
        files = pa.array(map(bytes, values), pa.binary())
        paths = pa.nulls(len(values), pa.string())
        return pa.StructArray.from_arrays([files, paths], ["bytes", "path"])

    def _sample(self, values: Array) -> Array:
        """Some pixels of some key frames, from 0 to 1."""
        keys = values[[cell.position == 0 for cell in values]]
        pictures = pixels_of(self.column, keys[:: math.ceil(len(keys) / _SAMPLED_PICTURES)])
        stride = math.ceil(math.sqrt(self.height * self.width / _SAMPLED_PIXELS))
        pixels = np.stack([self._coder.layout.pixels(row)[::stride, ::stride] for row in pictures])
        shares = pixels / np.iinfo(pixels.dtype).max
        return np.broadcast_to(shares, (*shares.shape[:-1], self._channels))


class VideoOutput(ImageOutput):
    """A feature in MP4 files under `folder`. Its `height` and `width` include any padding."""

    def __init__(self, name: str, column: Column, source: Column, folder: Path, fps: float) -> None:
        super().__init__(name, column, source)
        self._folder = folder
        self._fps = fps
        self._rate = Fraction(fps).limit_denominator(10_000)
        self._files = 0
        self._file: Mp4Writer | None = None

    def description(self) -> Document:
        info = {
            "video.height": self.height,
            "video.width": self.width,
            "video.codec": self._coder.codec.name,
            "video.pix_fmt": "yuv420p",
            "video.is_depth_map": False,
            "video.fps": self._fps,
            "video.channels": self._channels,
            "has_audio": False,
        }
        return super().description() | {"dtype": "video", "info": info}

    def arrow(self, values: Array) -> None:
        return None

    def add_episode(self, values: Array) -> Document:
        statistics = super().add_episode(values)
        (frame,) = self._coder.decode([bytes(values[0])])
        if self._files and (frame.height, frame.width) != (self.height, self.width):
            raise SchemaError(
                f"only some of the frames of {self.column.name!r} are padded, and LeRobot needs "
                f"one size; pass --codec {self.column.name}=png"
            )
        self.height, self.width = frame.height, frame.width
        file = self._file_with_room(len(values))
        start = file.frames
        file.add(values)
        place = place_of(self._files - 1) | {
            "from_timestamp": float(start / self._rate),
            "to_timestamp": float(file.frames / self._rate),
        }
        return {f"videos/{self.name}/{key}": value for key, value in place.items()} | statistics

    def note_padding(self, notes: Notes) -> None:
        """Say so if the frames that were added are larger than the pictures."""
        if (self.height, self.width) != self._coder.layout[:2]:
            notes.add(
                f"{self._coder.codec.name} pads the frames of {self.column.name!r}, so LeRobot has "
                f"them {self.height} high and {self.width} wide; --codec {self.column.name}=png "
                "keeps their size"
            )

    def _file_with_room(self, frames: int) -> Mp4Writer:
        file = self._file
        is_small = file is not None and file.nbytes < VIDEO_FILE_MB * 2**20
        if file and is_small and (file.frames + frames) / self._rate <= _MOST_SECONDS:
            return file
        self.close()
        path = self._folder / VIDEO_PATH.format(video_key=self.name, **place_of(self._files))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = Mp4Writer(path, self._coder.codec.name, self.height, self.width, self._rate)
        self._files += 1
        return self._file

    def close(self) -> None:
        if file := self._file:
            self._file = None
            file.close()
