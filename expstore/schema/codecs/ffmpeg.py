"""Moving arrays and bytes into and out of PyAV, for the codecs that FFmpeg implements."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from expstore.errors import require
from expstore.schema.arrays import Array, DType
from expstore.schema.codecs.coder import BadPacketError
from expstore.schema.codecs.layout import Layout

# This is FFmpeg's number for the matrix by which PyAV converts colours. Players may guess another.
BT601 = 6
# Steps have no rate of their own, but what a crf means depends on one.
_FRAME_RATE = 30
# A decoder counts the padding of its buffers as pixels. It adds less than this to a side.
_MOST_PADDING = 128
_NO_PICTURE = "the packet holds no picture, or its video's frames are out of order"

_threads_opening: set[int] = set()


def _wait_for_openings() -> None:
    """FFmpeg opens an encoder under a global lock, which a forked child would find held forever."""
    while _threads_opening - {threading.get_ident()}:
        time.sleep(0.001)


os.register_at_fork(before=_wait_for_openings, after_in_child=_threads_opening.clear)


@cache
def pyav() -> Any:
    """The module `av`."""
    return require("av", extra="video")


def new_encoder(name: str, height: int, width: int, format: str, **attributes: object) -> Any:
    """An open encoder that works on one thread, so that its bytes are the same on any cores."""
    encoder = pyav().CodecContext.create(name, "w")
    encoder.height = height
    encoder.width = width
    encoder.pix_fmt = format
    encoder.framerate = Fraction(_FRAME_RATE)
    encoder.time_base = Fraction(1, _FRAME_RATE)
    encoder.thread_count = 1
    for attribute, value in attributes.items():
        setattr(encoder, attribute, value)
    _threads_opening.add(threading.get_ident())
    try:
        with _keeping_priority():
            encoder.open()
    finally:
        _threads_opening.discard(threading.get_ident())
    return encoder


@contextmanager
def _keeping_priority() -> Iterator[None]:
    """Under root, SVT-AV1 makes the thread that opens it a real-time one, which starves all else.

    The threads and processes that it starts afterwards would inherit that.
    """
    if sys.platform != "linux":
        yield
        return
    policy = os.sched_getscheduler(0)
    priority = os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, priority)


def new_decoder(name: str, layout: Layout, options: dict[str, str]) -> Any:
    """A decoder that stops at damage, and allocates no picture much larger than the layout's.

    It has no threads of its own, so it still works in a forked child.
    """
    most_pixels = (layout.height + _MOST_PADDING) * (layout.width + _MOST_PADDING)
    decoder = pyav().CodecContext.create(name, "r")
    decoder.thread_count = 1
    decoder.options = {
        "err_detect": "crccheck+bitstream+buffer+explode",
        "max_pixels": str(most_pixels),
        **options,
    }
    return decoder


def decode_all(decoder: Any, packets: Sequence[bytes]) -> list[Any]:
    """The frame of each packet. The decoder is then as good as new, unless this raises."""
    return list(decode_each(decoder, packets))


def decode_each(decoder: Any, packets: Iterable[bytes]) -> Iterator[Any]:
    """As `decode_all`, but it holds few frames at a time."""
    owed: deque[int] = deque()
    try:
        for number, data in enumerate(packets):
            owed.append(number)
            yield from _in_order(decoder.decode(_packet_of(data, number)), owed)
        # A decoder holds frames back if the headers allow reordering, even where there is none.
        # dav1d also keeps whatever follows a packet's first frame, until it is asked for more.
        yield from _in_order(decoder.decode(None), owed)
    except pyav().FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise BadPacketError(
            f"the packet is damaged, or its picture is too large ({error.strerror})"
        ) from error
    if owed:
        raise BadPacketError(_NO_PICTURE)
    decoder.flush_buffers()


def _packet_of(data: bytes, number: int) -> Any:
    if not data:
        raise BadPacketError("the packet is empty")
    # Decoders read a little past a packet's end, and only a packet that FFmpeg allocates has room.
    packet = pyav().Packet(len(data))
    packet.update(data)
    packet.pts = number
    return packet


def _in_order(frames: list[Any], owed: deque[int]) -> list[Any]:
    """Check that these are the frames of the next packets in `owed`, and take those off it."""
    for frame in frames:
        if not owed or frame.pts is None or frame.pts < owed[0]:
            raise BadPacketError("the packet holds several pictures")
        if frame.pts > owed.popleft():
            raise BadPacketError(_NO_PICTURE)
        if frame.is_corrupt:
            raise BadPacketError("the packet is damaged")
    return frames


def pixels_of(plane: Any, dtype: DType, channels: int) -> Array:
    """A view of one plane of a frame, with the shape (height, width, channels)."""
    shape = (plane.height, plane.width, channels)
    strides = (plane.line_size, channels * dtype.itemsize, dtype.itemsize)
    return np.ndarray(shape, dtype, plane, strides=strides)
