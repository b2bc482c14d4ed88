"""Writing packets of video into an MP4 file, as they are."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

from expstore.schema.codecs.ffmpeg import pyav
from expstore.schema.codecs.packets import Packet


class Mp4Writer:
    """A file with one stream, of `rate` frames a second. It is whole once it is closed."""

    def __init__(
        self, path: Path, codec_name: str, height: int, width: int, rate: Fraction
    ) -> None:
        self.frames = 0
        self.nbytes = 0
        self._period = 1 / rate
        options = {"movflags": "faststart"}
        self._container = pyav().open(str(path), "w", format="mp4", options=options)
        self._stream = self._container.add_mux_stream(codec_name, rate, height=height, width=width)
        self._stream.time_base = self._period

    def add(self, cells: Iterable[Packet]) -> None:
        """Add a frame for each cell. They must be whole clips, or go on with the last."""
        for cell in cells:
            packet = pyav().Packet(bytes(cell))
            packet.stream = self._stream
            packet.time_base = self._period
            packet.pts = packet.dts = self.frames
            packet.duration = 1
            packet.is_keyframe = cell.position == 0
            self._container.mux(packet)
            self.frames += 1
            self.nbytes += cell.nbytes

    def close(self) -> None:
        self._container.close()
