"""Reading a video file, as packets that a store can hold or as pictures.

Frames are numbered from 0, in the order in which they are shown.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from expstore.convert.sources.files import SourceFile, reading
from expstore.schema.arrays import Array, DType
from expstore.schema.codecs.codec import Codec
from expstore.schema.codecs.coder import BadPacketError
from expstore.schema.codecs.ffmpeg import pyav
from expstore.schema.codecs.table import coder_for
from expstore.schema.codecs.video import VideoCoder
from expstore.schema.kinds.table import DTYPES
from expstore.schema.limits import MAX_CLIP_PACKETS

# These are the codecs that a store has, and FFmpeg's filters that put their packets in its form.
_FILTERS = {"h264": "h264_mp4toannexb", "av1": "null"}


@dataclass(frozen=True, eq=False)
class Video:
    """What one pass over a video file has found."""

    file: SourceFile
    codec_name: str
    # These describe a decoded picture.
    dtype: DType
    shape: tuple[int, ...]
    # This has the second at which each frame is shown.
    times: Array
    # Why a store cannot hold the packets, or "" if it can. Only then is `is_key` complete.
    misfit: str
    is_key: Array

    def packets(self) -> Generator[bytes]:
        """The packet of each frame, if there is no `misfit`."""
        with _opened(self.file) as stream:
            yield from _in_our_form(stream, _demuxed(stream))

    def frames(self) -> Generator[Any]:
        """Each frame, for `pixels`. Raises `SourceError` where the file is damaged."""
        with _opened(self.file) as stream:
            stream.codec_context.options = {
                "err_detect": "crccheck+explode",
                "max_pixels": str(min(self.file.limit.most, 2**31 - 1)),
            }
            for frame in stream.container.decode(stream):
                if frame.is_corrupt or (frame.height, frame.width) != self.shape[:2]:
                    raise ValueError("one of its frames is damaged, or is of another size")
                yield frame

    def pixels(self, frame: Any) -> Array:
        """The frame as an array of this video's dtype and shape."""
        colour = "rgb24" if self.dtype == np.uint8 else "rgb48le"
        pixels: Array = frame.to_ndarray(format=colour if self.shape[2:] else None)
        return pixels


def scanned(file: SourceFile) -> Video:
    """Go through a file. Packets that a store could hold are decoded, to prove that they can be."""
    with _opened(file) as stream:
        name = stream.codec_context.codec.canonical_name
        dtype, shape = _picture_of(stream)
        file.limit.check(dtype.itemsize * int(np.prod(shape)))
        stamps: list[int] = []
        hidden: list[int] = []
        is_key: list[bool] = []

        def noted() -> Iterator[Any]:
            for packet in _demuxed(stream):
                (hidden if packet.is_discard else stamps).append(packet.pts)
                yield packet

        packets = noted()
        pixel_format = stream.codec_context.format.name
        misfit = f"it is {name} in {pixel_format}"
        if name in _FILTERS and pixel_format in ("yuv420p", "yuvj420p"):
            coder = coder_for(Codec(name), dtype, shape)
            if isinstance(coder, VideoCoder):
                misfit = _misfit(coder, _in_our_form(stream, packets), is_key)
        for _ in packets:
            pass  # The times of the frames after a misfit are needed too.
        if len(stamps) + len(hidden) < stream.frames:
            raise ValueError("it is cut short; download it again")
        if stamps != sorted(stamps):
            misfit = "its frames are reordered"
        elif hidden:
            misfit = "it has frames that are not shown"
        times = np.sort(stamps) * float(stream.time_base)
    return Video(file, name, dtype, shape, times, misfit, np.array(is_key, bool))


def _misfit(coder: VideoCoder, packets: Iterator[bytes], is_key: list[bool]) -> str:
    """Why these packets cannot be stored, or "". It appends to `is_key` as it goes."""

    def noted() -> Iterator[bytes]:
        for packet in packets:
            is_key.append(coder.is_key(packet))
            yield packet

    try:
        coder.check(noted())
    except BadPacketError as error:
        return str(error)
    if np.diff(np.flatnonzero([True, *is_key[1:], True])).max() > MAX_CLIP_PACKETS:
        return f"its key frames are more than {MAX_CLIP_PACKETS:,} frames apart"
    return ""


def _picture_of(stream: Any) -> tuple[DType, tuple[int, ...]]:
    """Pictures are RGB, unless they are grey with more than 8 bits, as depth is."""
    decoder = stream.codec_context
    size = (decoder.height, decoder.width)
    components = decoder.format.components
    if components[0].bits <= 8:
        return DTYPES["uint8"], (*size, 3)
    return DTYPES["uint16"], (size if len(components) == 1 else (*size, 3))


def _demuxed(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise ValueError("it is cut short; download it again")
        if packet.size:
            yield packet


def _in_our_form(stream: Any, packets: Iterator[Any]) -> Iterator[bytes]:
    name = _FILTERS[stream.codec_context.codec.canonical_name]
    rewriter = pyav().BitStreamFilterContext(name, stream)
    for packet in packets:
        yield b"".join(map(bytes, rewriter.filter(packet)))


@contextmanager
def _opened(file: SourceFile) -> Iterator[Any]:
    """The file's first video stream. Any error names the file."""
    av = pyav()
    # PyAV 18 would refuse a file whose title is not UTF-8. Later ones do not, and lack the option.
    lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    with reading(file.location), file.seekable() as source:
        try:
            # If FFmpeg chose the format, it could take a playlist and open what that names.
            with av.open(source, "r", format="mp4", **lenient) as container:
                streams = container.streams.video
                if not (streams and streams[0].codec_context and streams[0].codec_context.format):
                    raise ValueError("it has no video that can be decoded")
                yield streams[0]
        except av.FFmpegError as error:
            raise ValueError(f"it is damaged, or is no MP4 file ({error.strerror})") from error
