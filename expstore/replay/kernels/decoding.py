"""Decoding references to frames into the pictures of a batch."""

from typing import Any

import numba
import numpy as np

from expstore.replay.kernels.compiling import helper, kernel
from expstore.replay.kernels.diffs import HEADER_BYTES, NO_FRAME, decode, parent_of, size_of
from expstore.replay.kernels.frames import HEAP
from expstore.replay.kernels.primitives import (
    address_of,
    as_pointer,
    copy,
    copy_past_cache,
    fence,
    move,
    prefetch_bytes,
)
from expstore.schema.arrays import Array

# Outputs this large are *streamed*, or written past the caches, which they would leave anyway.
_STREAMED_BYTES = 4 * 2**20
_PREFETCHED_BYTES = 8192
# Streamed planes are interleaved this many pixels at a time.
_STRIP = 2048


@kernel
def decode_pictures(heap_header: Array, frames: Array, out: Array, other_out: Array) -> None:
    """Decode the references in `frames`, of shape (sides, pictures, planes), into `out`.

    A second side goes to `other_out`. The sides are `obs` and `next_obs`, which share most of their
    frames, so a frame is decoded only if no earlier plane of the row, its *twin*, has it.
    """
    heap = heap_header.view(HEAP)[0]
    sides, count, planes = frames.shape
    size = heap.frame_bytes
    is_streamed = sides * len(out) >= _STREAMED_BYTES
    # For each plane of one row, these have its reference and the address of its decoded pixels.
    decoded = np.empty(sides * planes, np.int64)
    places = np.empty(sides * planes, np.int64)
    strip = np.empty(4 * _STRIP, np.uint8)
    for n in range(count):
        _look_ahead(heap, frames, n)
        for side in range(sides):
            picture = address_of(other_out if side else out) + n * planes * size
            for plane in range(planes):
                slot = side * planes + plane
                frame = frames[side, n, plane]
                twin = 0
                while twin < slot and decoded[twin] != frame:
                    twin += 1
                target = picture + plane * size
                scratch = heap.scratch + slot * heap.scratch_bytes
                is_direct = not (heap.item_bytes or is_streamed or size % 4)
                decoded[slot] = frame
                places[slot] = places[twin] if twin < slot else target if is_direct else scratch
                if twin == slot and frame == NO_FRAME:
                    numba.carray(as_pointer(places[slot]), size, np.uint8)[:] = 0
                elif twin == slot:
                    decode(heap, frame, places[slot])
                if not heap.item_bytes and places[slot] != target:
                    _deliver(target, places[slot], size, is_streamed)
            if heap.item_bytes:
                _interleave(
                    heap, places[side * planes :], picture, address_of(strip) if is_streamed else 0
                )
    fence()


@helper
def _deliver(target: int, source: int, size: int, is_streamed: bool) -> None:
    if is_streamed:
        copy_past_cache(target, source, size)
    else:
        copy(target, source, size)


@helper
def _look_ahead(heap: Any, frames: Array, n: int) -> None:
    """Prefetch for the three pictures after the nth.

    A header gives its record's size and parent. So a picture's headers are fetched three pictures
    early, its records two, and their parents one.
    """
    sides, count, planes = frames.shape
    if n + 3 < count:
        for side in range(sides):
            for plane in range(planes):
                _fetch_header(heap, frames[side, n + 3, plane])
    if n + 2 < count:
        for side in range(sides):
            for plane in range(planes):
                frame = frames[side, n + 2, plane]
                if frame and (side == 0 or plane == planes - 1):
                    _fetch(heap, frame)
                    _fetch_header(heap, parent_of(heap, frame))
    if n + 1 < count and frames[0, n + 1, 0]:
        oldest = parent_of(heap, frames[0, n + 1, 0])
        newest = parent_of(heap, frames[sides - 1, n + 1, planes - 1])
        if newest and newest != oldest:
            _fetch(heap, newest)
        if oldest:
            _fetch(heap, oldest)
            key = parent_of(heap, oldest)
            if key:
                prefetch_bytes(heap.address + key, min(heap.frame_bytes, _PREFETCHED_BYTES))


@helper
def _fetch_header(heap: Any, frame: int) -> None:
    prefetch_bytes(heap.address + frame - HEADER_BYTES, HEADER_BYTES)


@helper
def _fetch(heap: Any, frame: int) -> None:
    prefetch_bytes(heap.address + frame, min(size_of(heap, frame), _PREFETCHED_BYTES))


@helper
def _interleave(heap: Any, places: Array, picture: int, strip: int) -> None:
    """Weave the planes at `places` into a picture. It is streamed through `strip`, if not 0."""
    size = heap.frame_bytes
    planes = heap.planes
    item = heap.item_bytes
    if item == 1 and 3 <= planes <= 4:
        for start in range(0, size, _STRIP):
            pixels = min(_STRIP, size - start)
            target = picture + start * planes
            if strip:
                _interleave_bytes(places, planes, start, pixels, strip)
                copy_past_cache(target, strip, pixels * planes)
            else:
                _interleave_bytes(places, planes, start, pixels, target)
        return
    for plane in range(planes):
        for offset in range(0, size, item):
            move(picture + offset * planes + plane * item, places[plane] + offset, item)


@helper
def _interleave_bytes(places: Array, planes: int, start: int, size: int, picture: int) -> None:
    """Weave three or four planes of bytes. Each case is spelt out, so that it is vectorised."""
    first = numba.carray(as_pointer(places[0] + start), size, np.uint8)
    second = numba.carray(as_pointer(places[1] + start), size, np.uint8)
    third = numba.carray(as_pointer(places[2] + start), size, np.uint8)
    last = numba.carray(as_pointer(places[planes - 1] + start), size, np.uint8)
    out = numba.carray(as_pointer(picture), size * planes, np.uint8)
    if planes == 3:
        for n in range(size):
            at = np.uint64(3 * n)
            out[at], out[at + np.uint64(1)], out[at + np.uint64(2)] = first[n], second[n], last[n]
    else:
        for n in range(size):
            at = np.uint64(4 * n)
            out[at], out[at + np.uint64(1)] = first[n], second[n]
            out[at + np.uint64(2)], out[at + np.uint64(3)] = third[n], last[n]
