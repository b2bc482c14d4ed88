"""Turning pictures into references to frames.

A picture is a number of planes along its first or last axis, and each plane is one frame. A plane
that has the same bits as one of the picture before it shares that frame, which is all there is to
detecting a stack.
"""

from typing import Any

import numba
import numpy as np

from expstore.replay.kernels import diffs
from expstore.replay.kernels.diffs import HEADER_BYTES, NO_FRAME, decode, parent_of, size_of
from expstore.replay.kernels.links import FIRST_FINAL, RING, final_at, row_at
from expstore.replay.kernels.primitives import (
    as_pointer,
    copy,
    equal,
    helper,
    kernel,
    load32,
    load64,
    move,
    record,
    store32,
    store64,
)
from expstore.schema.arrays import Array

HEAP = record(
    "address",
    "offset",  # Of a picture's references in a row.
    "has_finals",
    "planes",
    "frame_bytes",
    "item_bytes",  # Of one plane's part of a pixel, if the planes are interleaved, or else 0.
    "record_bytes",  # The most that a frame takes.
    "page_bytes",
    "cursor",  # Where the next frame goes, in the page that ends at `page_end`.
    "page_end",
    "free_pages",
    "needed_until",  # The address of an integer for each page: the last row that needs it.
    "free",  # The address of a stack of `free_pages` page numbers.
    # The address of spaces of `scratch_bytes`: 2 * planes to work in, and as many for the planes
    # of the last two pictures, whose references are at `recent`. The newer's start at `turn`.
    "scratch",
    "scratch_bytes",
    "recent",
    "turn",
    "canvas",  # The address of one more, with the pixels of the frame `remembered`.
    "remembered",
)
FRAMES_PER_PAGE = 24


@kernel
def encode(header: Array, heap_header: Array, addresses: Array, places: Array, first: int) -> int:
    """Keep the pictures of rows that are about to be appended at `places`, from the `first` on.

    `addresses` has those of the pictures and of their references, each for the rows and for their
    finals. Returns the row at which pages ran out, or else -1.
    """
    pictures, frames, previous, endings = addresses[0], addresses[1], places[0], places[1]
    ring, heap = header.view(RING)[0], heap_header.view(HEAP)[0]
    picture_bytes, frames_bytes = heap.planes * heap.frame_bytes, heap.planes * 8
    for number in range(first, len(previous)):
        if heap.free_pages <= 2 * heap.planes // FRAMES_PER_PAGE:
            return number
        # With no row of its own before it, the newest row is the most likely to look like it.
        before = previous[number] if previous[number] >= ring.start else ring.stop + number - 1
        if before >= ring.stop:
            ending = endings[before - ring.stop] if heap.has_finals else -1
            side, place = (1, ending) if ending >= 0 else (0, before - ring.stop)
            known = frames[side] + place * frames_bytes
        elif before >= ring.start:
            row = row_at(ring, before)
            is_final = heap.has_finals and load32(row) <= FIRST_FINAL
            known = (final_at(ring, load32(row)) if is_final else row) + heap.offset
        else:
            known = 0

        for side in range(2 if heap.has_finals and endings[number] >= 0 else 1):
            place = endings[number] if side else number
            target = frames[side] + place * frames_bytes
            _keep(heap, pictures[side] + place * picture_bytes, known, target, ring.stop + number)
            known = target
    return -1


@helper
def _keep(heap: Any, picture: int, known: int, target: int, row: int) -> None:
    """Write a picture's references to `target`, given those of the one before it at `known`."""
    heap.turn = heap.planes - heap.turn
    for plane in range(heap.planes):
        store64(heap.recent + 8 * (heap.turn + plane), NO_FRAME)
    for plane in range(heap.planes):
        pixels = _recent_pixels(heap, heap.turn + plane)
        _extract(heap, picture, plane, pixels)
        frame = _find(heap, pixels, known, heap.planes if known else 0, plane)
        if frame == NO_FRAME:
            # A stack starts out with copies of its first frame.
            frame = _find(heap, pixels, target, plane, plane - 1)
        if frame == NO_FRAME:
            frame = _write(heap, pixels, load64(known + 8 * plane) if known else NO_FRAME)
        store64(target + 8 * plane, frame)
        store64(heap.recent + 8 * (heap.turn + plane), frame)
        while frame != NO_FRAME:
            store64(heap.needed_until + 8 * ((frame - HEADER_BYTES) // heap.page_bytes), row)
            frame = parent_of(heap, frame)


@helper
def _recent_pixels(heap: Any, slot: int) -> int:
    address: int = heap.scratch + (2 * heap.planes + slot) * heap.scratch_bytes
    return address


@helper
def _find(heap: Any, pixels: int, frames: int, count: int, first: int) -> int:
    """Which of the references at `frames` has these pixels, if any.

    Trying the same plane `first` gives equal pictures equal references, which links rely on.
    """
    fingerprint = -1
    for turn in range(count):
        frame: int = load64(frames + 8 * ((first + turn) % count))
        slot = 0
        while slot < 2 * heap.planes and load64(heap.recent + 8 * slot) != frame:
            slot += 1
        if slot < 2 * heap.planes:
            theirs = _recent_pixels(heap, slot)
        else:
            if fingerprint < 0:
                fingerprint = _fingerprint(pixels, heap.scratch_bytes // 4)
            if fingerprint != load32(heap.address + frame + diffs.FINGERPRINT):
                continue
            theirs = heap.scratch
            decode(heap, frame, theirs)
        if equal(pixels, theirs, heap.frame_bytes):
            return frame
    return NO_FRAME


@helper
def _write(heap: Any, pixels: int, neighbour: int) -> int:
    """Keep a new frame, as a keyframe, a keyframe's child or its grandchild.

    Frames drift away from a parent. One gets no more children once the next would cost more than
    the mean of the family so far, itself included: from there on, starting afresh is cheaper.
    """
    if heap.cursor + heap.record_bytes > heap.page_end:
        heap.free_pages -= 1
        heap.cursor = load64(heap.free + 8 * heap.free_pages) * heap.page_bytes
        heap.page_end, heap.remembered = heap.cursor + heap.page_bytes, NO_FRAME
    frame: int = heap.cursor + HEADER_BYTES
    data = heap.address + frame

    parent, sibling = neighbour, NO_FRAME
    if parent and parent_of(heap, parent) and parent_of(heap, parent_of(heap, parent)):
        parent, sibling = parent_of(heap, parent), parent
    while parent != NO_FRAME:
        spent = load64(heap.address + sibling + diffs.SPENT) if sibling else size_of(heap, parent)
        family = load32(heap.address + sibling + diffs.FAMILY) if sibling else 1
        limit = min(spent // family, heap.frame_bytes * 3 // 4)
        if diffs.write_diff(heap, data, pixels, diffs.as_parent(heap, parent), heap.scratch, limit):
            store64(data + diffs.PARENT, parent)
            store64(data + diffs.SPENT, spent + size_of(heap, frame))
            store32(data + diffs.FAMILY, min(family + 1, 2**30))
            break
        parent, sibling = parent_of(heap, parent), parent
    if parent == NO_FRAME:
        diffs.write_keyframe(heap, data, pixels)
    store32(data + diffs.FINGERPRINT, _fingerprint(pixels, heap.scratch_bytes // 4))
    heap.cursor += size_of(heap, frame)
    return frame


@helper
def _fingerprint(pixels: int, count: int) -> int:
    """Tells most different frames apart without decoding them."""
    words, total = numba.carray(as_pointer(pixels), count, np.uint32), np.uint32(0)
    for n in range(count):
        mixed = np.uint32(words[n] ^ (words[n] >> np.uint32(15)))
        total = np.uint32(total + np.uint32(mixed * np.uint32(2 * n + 1)))
    return int(total >> np.uint32(1))


@helper
def _extract(heap: Any, picture: int, plane: int, pixels: int) -> None:
    size, planes, item = heap.frame_bytes, heap.planes, heap.item_bytes
    if not item:
        copy(pixels, picture + plane * size, size)
    elif item == 1 and planes == 4:
        source = numba.carray(as_pointer(picture), size, np.uint32)
        target, shift = numba.carray(as_pointer(pixels), size, np.uint8), np.uint32(8 * plane)
        for n in range(size):
            target[n] = source[n] >> shift
    else:
        for offset in range(0, size, item):
            move(pixels + offset, picture + offset * planes + plane * item, item)
