"""Turning pictures into references to frames, and back.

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
from expstore.replay.kernels.machine import (
    address_of,
    as_pointer,
    copy,
    equal,
    helper,
    kernel,
    load32,
    load64,
    move,
    prefetch_span,
    record,
    store32,
    store64,
)
from expstore.schema.columns import Array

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
    "scratch",  # The address of 2 * planes + 2 spaces of `scratch_bytes`.
    "scratch_bytes",
    "canvas",  # The address of one more, with the pixels of the frame `remembered`.
    "remembered",
)
FRAMES_PER_PAGE = 16


@kernel
def encode(
    header: Array,
    heap_header: Array,
    pictures: Array,
    frames: Array,
    previous: Array,
    endings: Array,
    first: int,
) -> int:
    """Keep the pictures of rows that are about to be appended, from the `first` on.

    `pictures` and `frames` each hold two addresses, for the rows and for their finals. The other
    arrays are those of `append`. Returns the row at which it stopped, early if pages ran out.
    """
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
    return len(previous)


@helper
def _keep(heap: Any, picture: int, known: int, target: int, row: int) -> None:
    """Write a picture's references to `target`, given those of the one before it at `known`."""
    pixels = heap.scratch
    for plane in range(heap.planes):
        _extract(heap, picture, plane, pixels)
        fingerprint = _fingerprint(pixels, heap.scratch_bytes // 4)
        frame = _find(heap, pixels, fingerprint, known, heap.planes if known else 0, plane)
        if frame == NO_FRAME:
            # A stack starts out with copies of its first frame.
            frame = _find(heap, pixels, fingerprint, target, plane, plane - 1)
        if frame == NO_FRAME:
            frame = _write(heap, pixels, load64(known + 8 * plane) if known else NO_FRAME)
            store32(heap.address + frame + diffs.FINGERPRINT, fingerprint)
        store64(target + 8 * plane, frame)
        while frame != NO_FRAME:
            store64(heap.needed_until + 8 * ((frame - HEADER_BYTES) // heap.page_bytes), row)
            frame = parent_of(heap, frame)


@helper
def _find(heap: Any, pixels: int, fingerprint: int, frames: int, count: int, first: int) -> int:
    """Which of the references at `frames` has these pixels, if any.

    Trying the same plane `first` gives equal pictures equal references, which links rely on.
    """
    for turn in range(count):
        frame: int = load64(frames + 8 * ((first + turn) % count))
        if load32(heap.address + frame + diffs.FINGERPRINT) == fingerprint:
            decode(heap, frame, pixels + heap.scratch_bytes)
            if equal(pixels, pixels + heap.scratch_bytes, heap.frame_bytes):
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
        limit = min(spent // family + 2 * diffs.STRETCH, heap.frame_bytes * 3 // 4)
        codes = pixels + heap.scratch_bytes
        if diffs.write_diff(heap, data, pixels, diffs.as_parent(heap, parent), codes, limit):
            store64(data + diffs.PARENT, parent)
            store64(data + diffs.SPENT, spent + size_of(heap, frame))
            store32(data + diffs.FAMILY, min(family + 1, 2**30))
            break
        parent, sibling = parent_of(heap, parent), parent
    if parent == NO_FRAME:
        diffs.write_keyframe(heap, data, pixels)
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


@kernel
def paint(heap_header: Array, frames: Array, out: Array, other_out: Array) -> None:
    """Decode `frames` of (sides, pictures, planes). A second side goes to `other_out`.

    The sides are `obs` and `next_obs`, which share most of their frames.
    """
    heap = heap_header.view(HEAP)[0]
    sides, count, planes = frames.shape
    size, is_direct = heap.frame_bytes, heap.item_bytes == 0 and heap.frame_bytes % 4 == 0
    painted, places = np.empty(sides * planes, np.int64), np.empty(sides * planes, np.int64)
    for n in range(count):
        _look_ahead(heap, frames, n)
        for side in range(sides):
            picture = address_of(other_out if side else out) + n * planes * size
            for plane in range(planes):
                slot, frame, twin = side * planes + plane, frames[side, n, plane], 0
                while twin < slot and painted[twin] != frame:
                    twin += 1
                scratch = heap.scratch + (2 + slot) * heap.scratch_bytes
                painted[slot], places[slot] = (
                    frame,
                    picture + plane * size if is_direct else scratch,
                )
                if twin < slot and is_direct:
                    copy(places[slot], places[twin], size)
                elif twin < slot:
                    places[slot] = places[twin]
                elif frame == NO_FRAME:
                    numba.carray(as_pointer(places[slot]), size, np.uint8)[:] = 0
                else:
                    decode(heap, frame, places[slot])
            if not is_direct:
                _assemble(heap, places[side * planes :], picture)


@helper
def _look_ahead(heap: Any, frames: Array, n: int) -> None:
    """Start fetching the records of the next pictures, each once its child can have arrived."""
    sides, count, planes = frames.shape
    if n + 3 < count:
        for side in range(sides):
            for plane in range(planes):
                prefetch_span(heap.address + frames[side, n + 3, plane] - HEADER_BYTES, 256)
    if n + 2 < count and frames[0, n + 2, 0]:
        prefetch_span(heap.address + parent_of(heap, frames[0, n + 2, 0]) - HEADER_BYTES, 512)
    if n + 1 < count and frames[0, n + 1, 0]:
        parent = parent_of(heap, frames[0, n + 1, 0])
        if parent:
            prefetch_span(heap.address + parent_of(heap, parent), 1024)


@helper
def _assemble(heap: Any, places: Array, picture: int) -> None:
    size, planes, item = heap.frame_bytes, heap.planes, heap.item_bytes
    if item == 1 and 3 <= planes <= 4:
        _interleave(places, planes, size, picture)
        return
    for plane in range(planes):
        if not item:
            copy(picture + plane * size, places[plane], size)
        else:
            for offset in range(0, size, item):
                move(picture + offset * planes + plane * item, places[plane] + offset, item)


@helper
def _interleave(places: Array, planes: int, size: int, picture: int) -> None:
    """Colour images and stacks of four, spelt out so that they are vectorised."""
    first = numba.carray(as_pointer(places[0]), size, np.uint8)
    second = numba.carray(as_pointer(places[1]), size, np.uint8)
    third = numba.carray(as_pointer(places[2]), size, np.uint8)
    last = numba.carray(as_pointer(places[planes - 1]), size, np.uint8)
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
