"""Codecs whose packets depend on the earlier ones of their clip.

Colour is stored as players expect it: yuv420p in the limited range, with the matrix of BT.601. Grey
is stored as luma in the full range, so that all 256 levels survive.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from expstore.errors import UnsupportedError
from expstore.schema.arrays import Array, DType
from expstore.schema.codecs import ffmpeg
from expstore.schema.codecs.codec import Codec
from expstore.schema.codecs.coder import BadPacketError, Coder

# These are FFmpeg's numbers.
_LIMITED_RANGE = 1
_FULL_RANGE = 2

_NO_COLOUR = 128
_STORED_FORMATS = ("yuv420p", "yuvj420p")


class VideoCoder(Coder):
    """Its frames are PyAV's, in YUV, so a frame that is only passed through is never converted."""

    is_video = True
    library = "av"
    encoder_name: ClassVar[str]
    decoder_name: ClassVar[str]
    decoder_options: ClassVar[dict[str, str]]
    shortest_coded_side: ClassVar[int]

    def __init__(self, codec: Codec, dtype: DType, shape: tuple[int, ...]) -> None:
        super().__init__(codec, dtype, shape)
        self._coded_height = self._padded(self.layout.height)
        self._coded_width = self._padded(self.layout.width)
        self._is_grey = self.layout.channels == 1
        # A thread takes one of these, and puts it back. That needs no lock, so it survives a fork.
        self._idle_decoders: list[Any] = []
        self._idle_reformatters: list[Any] = []

    def _padded(self, side: int) -> int:
        """Colour has half the resolution, so a coded side is even."""
        return max(side + side % 2, self.shortest_coded_side)

    @abstractmethod
    def _encoder_options(self) -> dict[str, str]:
        """Options under which the encoder makes a key frame where it is told to, and only there."""

    def _stored(self, packet: bytes) -> bytes:
        """What is worth keeping of a packet that the encoder made."""
        return packet

    def encode(self, clips: Sequence[Sequence[Array]]) -> list[list[bytes]]:
        starts_clip = [position == 0 for clip in clips for position in range(len(clip))]
        rows = [row for clip in clips for row in clip]
        packets = self._encode_rows(rows, starts_clip) if rows else []
        stored = [self._stored(bytes(packet)) for packet in packets]
        is_in_order = [packet.pts for packet in packets] == list(range(len(rows)))
        if not is_in_order or list(map(self.is_key, stored)) != starts_clip:
            raise UnsupportedError(
                f"{self.encoder_name} in PyAV {ffmpeg.pyav().__version__} reordered frames or "
                "moved key frames; install another version of the package av"
            )
        remaining = iter(stored)
        return [list(islice(remaining, len(clip))) for clip in clips]

    def _encode_rows(self, rows: list[Array], starts_clip: list[bool]) -> list[Any]:
        av = ffmpeg.pyav()
        encoder = ffmpeg.new_encoder(
            self.encoder_name,
            self._coded_height,
            self._coded_width,
            "yuv420p",
            colorspace=ffmpeg.BT601,
            color_range=_FULL_RANGE if self._is_grey else _LIMITED_RANGE,
            options=self._encoder_options(),
        )
        reformatter = av.video.reformatter.VideoReformatter()
        packets = []
        for position, row in enumerate(rows):
            frame = self._frame_of(row, reformatter)
            frame.pts = position
            if starts_clip[position]:
                frame.pict_type = av.video.frame.PictureType.I
            packets += encoder.encode(frame)
        packets += encoder.encode(None)
        return packets

    def _frame_of(self, row: Array, reformatter: Any) -> Any:
        """The row in YUV, with its last line and column repeated up to the coded size."""
        format = "yuv420p" if self._is_grey else "rgb24"
        frame = ffmpeg.pyav().VideoFrame(self._coded_width, self._coded_height, format)
        first_plane, *colour_planes = frame.planes
        height, width, channels, _ = self.layout
        pixels = ffmpeg.pixels_of(first_plane, self.dtype, channels)
        pixels[:height, :width] = self.layout.pixels(row)
        pixels[:height, width:] = pixels[:height, width - 1 : width]
        pixels[height:] = pixels[height - 1]
        if self._is_grey:
            for plane in colour_planes:
                np.frombuffer(plane, np.uint8).fill(_NO_COLOUR)
            return frame
        return reformatter.reformat(
            frame, format="yuv420p", dst_color_range=_LIMITED_RANGE, threads=1
        )

    def decode(self, packets: Sequence[bytes]) -> list[Any]:
        # A decoder would make up whatever the first frame refers to.
        if packets and not self.is_key(packets[0]):
            raise BadPacketError(f"the clip does not start with a key frame of {self.codec.name}")
        try:
            decoder = self._idle_decoders.pop()
        except IndexError:
            decoder = ffmpeg.new_decoder(self.decoder_name, self.layout, self.decoder_options)
        frames = ffmpeg.decode_all(decoder, packets)
        # A decoder that raised is in an unknown state, and is not put back.
        self._idle_decoders.append(decoder)
        return [self._checked(frame) for frame in frames]

    def check(self, packets: Iterable[bytes]) -> None:
        """Raise `BadPacketError` unless `decode` would take these clips, however long they are."""
        decoder = ffmpeg.new_decoder(self.decoder_name, self.layout, self.decoder_options)
        for frame in ffmpeg.decode_each(decoder, packets):
            self._checked(frame)

    def _checked(self, frame: Any) -> Any:
        height, width, _, _ = self.layout
        # Another program's stream may lack the padding.
        if frame.height not in (height, self._coded_height) or (
            frame.width not in (width, self._coded_width)
        ):
            raise BadPacketError(
                f"the picture is {frame.height} high and {frame.width} wide, "
                f"not {height} and {width}"
            )
        if frame.format.name not in _STORED_FORMATS:
            raise BadPacketError(f"the picture's format is {frame.format.name}, not yuv420p")
        return frame

    def paint(self, frame: Any, out: Array) -> None:
        try:
            reformatter = self._idle_reformatters.pop()
        except IndexError:
            reformatter = ffmpeg.pyav().video.reformatter.VideoReformatter()
        format = "gray" if self._is_grey else "rgb24"
        try:
            converted = reformatter.reformat(frame, format=format, threads=1)
        except OSError as error:
            raise BadPacketError(f"the picture's colours cannot be converted ({error})") from error
        self._idle_reformatters.append(reformatter)
        height, width, channels, _ = self.layout
        pixels = ffmpeg.pixels_of(converted.planes[0], self.dtype, channels)
        self.layout.pixels(out)[...] = pixels[:height, :width]
