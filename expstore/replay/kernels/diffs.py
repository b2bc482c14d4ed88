"""The records that frames (see `frames`) are kept in: a header, and then the frame's data.

A *keyframe*'s data is its pixels. Any other frame's is a *diff*: the 4-byte words in which it
differs from an earlier frame, its *parent*. A diff has the words' values, and then a code byte for
each word. A code's upper seven bits are the distance from the word before. Its lowest bit is set if
the word takes the next value, and clear if it repeats the last, as along a line of one colour. A
longer distance is bridged by listing unchanged words.

A frame is known by its *reference*, which is the offset of its data in the heap.
"""

from typing import Any

from expstore.replay.kernels.compiling import helper
from expstore.replay.kernels.primitives import copy, load8, load32, load64, store8, store32, store64

NO_FRAME = 0
HEADER_BYTES = 32
# These are the offsets of the header's fields from the data. All but the first two have 32 bits.
PARENT = -32
SPENT = -24  # The bytes taken by its parent and that one's children, up to this one.
FAMILY = -16  # How many frames those are.
FINGERPRINT = -12  # A hash of its pixels.
VALUES = -8  # How many values its data has.
CODES = -4  # How many codes follow them.

# Unchanged stretches are skipped this many bytes at a time, so scratch frames are padded to it.
STRETCH = 32
_FARTHEST = 127
_BRIDGE = _FARTHEST - STRETCH // 4


@helper
def parent_of(heap: Any, frame: int) -> int:
    parent: int = load64(heap.address + frame + PARENT)
    return parent


@helper
def size_of(heap: Any, frame: int) -> int:
    """The bytes of a frame's record, with its header."""
    data = heap.address + frame
    size: int = HEADER_BYTES + 4 * load32(data + VALUES) + load32(data + CODES)
    return size


@helper
def write_keyframe(heap: Any, data: int, pixels: int) -> None:
    words = (heap.frame_bytes + 3) // 4
    copy(data, pixels, 4 * words)
    store64(data + PARENT, NO_FRAME)
    store32(data + VALUES, words)
    store32(data + CODES, 0)


@helper
def write_diff(heap: Any, data: int, pixels: int, parent: int, codes: int, limit: int) -> bool:
    """Write how `pixels` differ from those at `parent`, unless that takes over `limit` bytes.

    Returns whether the diff fitted. It may write a tenth of a frame beyond the limit. `codes` is
    scratch space.
    """
    values = count = 0
    last_word = -1
    last_value = 1 << 32  # No word has this value.
    for start in range(0, heap.frame_bytes, STRETCH):
        differences = 0
        for offset in range(0, STRETCH, 8):
            differences |= load64(pixels + start + offset) ^ load64(parent + start + offset)
        if not differences:
            continue
        if HEADER_BYTES + 4 * values + count > limit:
            return False
        while (start + STRETCH) // 4 - 1 - last_word > _FARTHEST:
            last_word += _BRIDGE
            value = load32(pixels + 4 * last_word)
            store32(data + 4 * values, value)
            store8(codes + count, _BRIDGE << 1 | (value != last_value))
            values += value != last_value
            count += 1
            last_value = value
        # Each word is written, and kept only if it differs: branches here could not be predicted.
        for word in range(start // 4, (start + STRETCH) // 4):
            value = load32(pixels + 4 * word)
            differs = value != load32(parent + 4 * word)
            is_new = differs & (value != last_value)
            store32(data + 4 * values, value)
            store8(codes + count, (word - last_word) << 1 | is_new)
            values += is_new
            count += differs
            last_word, last_value = (word, value) if differs else (last_word, last_value)
    copy(data + 4 * values, codes, count)
    store32(data + VALUES, values)
    store32(data + CODES, count)
    return HEADER_BYTES + 4 * values + count <= limit


@helper
def _apply_diff(heap: Any, frame: int, pixels: int) -> None:
    """Turn the parent's `pixels` into the frame's."""
    data = heap.address + frame
    codes = data + 4 * load32(data + VALUES)
    # These are the addresses of the last value that was read and the last word that was written.
    value, word = data - 4, pixels - 4
    end = codes + load32(data + CODES)
    # Codes are taken eight at a time, so that the loop unrolls.
    for group in range(codes, end - 7, 8):
        eight = load64(group)
        for shift in range(0, 64, 8):
            value, word = _apply_code(eight >> shift & 255, value, word)
    for place in range(end - (end - codes & 7), end):
        value, word = _apply_code(load8(place), value, word)


@helper
def _apply_code(code: int, value: int, word: int) -> tuple[int, int]:
    value += 4 * (code & 1)
    word += 4 * (code >> 1)
    copy(word, value, 4)
    return value, word


@helper
def as_parent(heap: Any, frame: int) -> int:
    """Decode a keyframe or its child on the canvas, unless it is there, and return that address."""
    key = parent_of(heap, frame)
    if heap.remembered != frame:
        copy(heap.canvas, heap.address + (key if key else frame), heap.frame_bytes)
        if key:
            _apply_diff(heap, frame, heap.canvas)
        heap.remembered = frame
    canvas: int = heap.canvas
    return canvas


@helper
def decode(heap: Any, frame: int, pixels: int) -> None:
    """Write a frame's pixels to the address `pixels`, which must have room for whole words."""
    parent = parent_of(heap, frame)
    if parent:
        copy(pixels, as_parent(heap, parent), heap.frame_bytes)
        _apply_diff(heap, frame, pixels)
    else:
        copy(pixels, heap.address + frame, heap.frame_bytes)
