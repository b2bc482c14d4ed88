"""Where one camera's pictures of one episode are black, and where they stay the same."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from expstore.analysis.cameras import Levels, brightness, picture_in, rows_of, thumbnail
from expstore.schema.arrays import Array
from expstore.schema.columns import Column, coder_of, has_video, is_lossy
from expstore.schema.successors import same_bits

FEWEST_BLACK = 5
# A covered sensor gives noise below this level.
_DARK = 32
# A picture must last for half of its episode, but at least the first and at most the second number.
_FEWEST_FROZEN = (10, 20)
# The brightness of real footage has about 6 to 7.5 bits of entropy, and that of most games under 5.
_PHOTOGRAPH_BITS = 5.5
# Coding moves no cell of such a thumbnail by more than this.
_THUMBNAIL_SIDE = 8
_CODING_ERROR = 5
# Key frames that stay the same for so many steps are not just those of a camera with a low rate.
# H.264 seldom keeps even a frozen picture the same for longer.
_SHORTEST_STALLS = {"h264": 4, "av1": 8}
# Where H.264 starts, stops or meets motion, it changes its quality for about this many steps.
_SETTLING_STEPS = 16
_COMPARED_VALUES = 1000
# Among fewer key frames than this, H.264 may never give the same one twice.
_FEWEST_KEYS = 20
# Of a frozen camera's other frames, it then repeats the one before for at least this share.
_FROZEN_REPEATS = 0.7


class Footage(NamedTuple):
    """A mark for each picture that is among several black ones, or many frozen ones, in a row."""

    is_black: Array
    is_frozen: Array
    ever_changes: bool
    # Nothing changes in the whole episode, but the key frames are too few to prove it frozen.
    may_be_frozen: bool = False


class _Glance(NamedTuple):
    """What is kept of a decoded picture of a video."""

    is_black: bool
    checksum: int
    thumbnail: Array
    some_values: Array


def examine(camera: Column, values: Array) -> Footage:
    """Look at a camera's values in one episode. Of a sound camera, only some are decoded."""
    fewest_frozen = int(np.clip(len(values) // 2, *_FEWEST_FROZEN))
    if has_video(camera):
        return _examine_video(camera, values, fewest_frozen)
    repeats = same_bits(values[1:], values[:-1])
    is_frozen = np.zeros(len(values), bool)
    for start, stop in _stretches(repeats, fewest_frozen - 1):
        is_frozen[start : stop + 1] = True
    is_black = np.zeros(len(values), bool)
    # Any stretch that is long enough has one of these pictures.
    if any(_is_black(camera, row) for row in rows_of(camera, values[::FEWEST_BLACK])):
        is_black = _lasting([_is_black(camera, row) for row in rows_of(camera, values)])
    return Footage(is_black, is_frozen, ever_changes=not repeats.all())


def _examine_video(camera: Column, cells: Array, fewest_frozen: int) -> Footage:
    """Video hides a sensor's noise between key frames, and adds its own errors to a frozen picture.

    But each key frame is coded afresh. So noise makes every one new, and only a frozen camera gives
    the very same one again.
    """
    is_key = np.array([cell.position == 0 for cell in cells])
    glances = _glances(camera, cells[is_key])
    ever_changes = len(list(_rests(glances))) > 1
    is_frozen = np.zeros(len(cells), bool)
    codec = coder_of(camera).codec.name
    has_repeat = _has_repeat(glances)
    has_few_keys = codec == "h264" and len(glances) < _FEWEST_KEYS <= len(cells)
    # Where every other frame is a key frame, even a few of them would have shown a repeat.
    is_suspect = has_few_keys and not ever_changes and (has_repeat or is_key.mean() < 0.5)
    if not (is_suspect or has_repeat or any(glance.is_black for glance in glances)):
        return Footage(np.zeros(len(cells), bool), is_frozen, ever_changes)

    glances = _glances(camera, cells)
    rests = list(_rests(glances))
    for start, stop in rests:
        keys = np.flatnonzero(is_key[start:stop])
        frozen = _frozen_part(glances[start:stop], keys, _SHORTEST_STALLS[codec])
        if len(frozen) >= fewest_frozen:
            is_frozen[start + frozen.start : start + frozen.stop] = True
    is_black = _lasting([glance.is_black for glance in glances])
    repeats = np.diff([glance.checksum for glance in glances])[~is_key[1:]] == 0
    may_be_frozen = is_suspect and len(rests) == 1 and bool(repeats.mean() >= _FROZEN_REPEATS)
    return Footage(is_black, is_frozen, len(rests) > 1, may_be_frozen)


def _frozen_part(rest: list[_Glance], keys: Array, shortest_stall: int) -> range:
    """The part of a rest in which the camera is frozen. Its key frames are at `keys`."""
    if not _has_repeat([rest[key] for key in keys]):
        return range(0)
    # H.264 keeps adjusting its quality, so most key frames of one picture are only nearly the same.
    values = np.array([rest[key].some_values for key in keys], np.int16)
    changes = np.abs(np.diff(values, axis=0)).mean(axis=1)
    stalls = np.array([keys[[*ends]] for ends in _stretches(changes <= changes.max() / 3, 1)])
    if not len(stalls) or not (np.diff(stalls) >= shortest_stall).any():
        return range(0)
    first, last = stalls.min(), stalls.max()
    margin = _SETTLING_STEPS + 2 * np.diff(keys).max()
    is_to_the_end = len(rest) - last <= margin
    return range(0 if first <= margin else first, len(rest) if is_to_the_end else last + 1)


def _has_repeat(glances: list[_Glance]) -> bool:
    return len({glance.checksum for glance in glances}) < len(glances)


def _glances(camera: Column, cells: Array) -> list[_Glance]:
    compared = np.random.default_rng(0).integers(camera.size, size=_COMPARED_VALUES)
    return [
        _Glance(
            _is_black(camera, row),
            zlib.crc32(row.data),
            thumbnail(row, _THUMBNAIL_SIDE),
            row.ravel()[compared],
        )
        for row in rows_of(camera, cells)
    ]


def _rests(glances: list[_Glance]) -> Iterator[tuple[int, int]]:
    """Where each *rest* starts and stops: a stretch whose pictures all look like its first."""
    start = 0
    for number, glance in enumerate(glances):
        if np.abs(glance.thumbnail - glances[start].thumbnail).max() > _CODING_ERROR:
            yield start, number
            start = number
    yield start, len(glances)


def _stretches(marks: Array, fewest: int) -> Iterator[tuple[int, int]]:
    """Where each stretch of at least so many true marks starts and stops."""
    if np.count_nonzero(marks) >= fewest:
        edges = np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2)
        yield from ((start, stop) for start, stop in edges.tolist() if stop - start >= fewest)


def _lasting(blacks: list[bool]) -> Array:
    """The marks of black pictures, less those of too short a stretch."""
    is_black = np.zeros(len(blacks), bool)
    for start, stop in _stretches(np.array(blacks), FEWEST_BLACK):
        is_black[start:stop] = True
    return is_black


def _is_black(camera: Column, row: Array) -> bool:
    picture = picture_in(row)
    if picture.max() >= _DARK:
        return False
    if is_lossy(camera):
        return True
    # A mask of labels has low values too, but in patches. A dark sensor is even, or all noise.
    edges = (picture[:, 1:] != picture[:, :-1]).mean()
    return bool(edges > 0.3 or (picture == picture[0, 0]).all())


def is_photograph(row: Array) -> bool:
    """Whether a picture has the many shades of real footage."""
    picture = picture_in(row)
    if picture.dtype != np.uint8:
        picture = Levels.spanning(picture).applied_to(picture)
    counts = np.bincount(brightness(picture).astype(np.uint8).ravel())
    shares = counts[counts > 0] / counts.sum()
    return bool(-(shares * np.log2(shares)).sum() >= _PHOTOGRAPH_BITS)
