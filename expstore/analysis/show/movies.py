"""Writing an episode as a GIF or an MP4, a frame at a time."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from expstore.analysis.sample import evenly_spaced
from expstore.analysis.show.episode import Episode
from expstore.analysis.show.screen import Camera, pillow
from expstore.errors import ArgumentError
from expstore.schema.codecs import ffmpeg
from expstore.support.notices import warn
from expstore.support.progress import Advance

_DEFAULT_FPS = 20
_SLOWEST_FPS = 0.01
_FASTEST_FPS = 10_000
_MOST_GIF_FRAMES = 2000
_GIF_COLOURS = 256
# A GIF counts time in ticks, and browsers slow down any frame that lasts only one.
_TICKS_A_SECOND = 100
_FASTEST_GIF_FPS = 50
_MOST_TICKS = 65_535


def checked_fps(fps: Any, source: str) -> float | None:
    """Steps a second, or None if none are given. `source` says where the value came from."""
    if fps is None:
        return None
    if type(fps) in (int, float) and _SLOWEST_FPS <= fps <= _FASTEST_FPS:
        return float(fps)
    raise ArgumentError(
        f"{source} must be a number from {_SLOWEST_FPS} to {_FASTEST_FPS:,}, got {fps!r:.80}"
    )


def write_mp4(
    path: Path, episode: Episode, cameras: list[Camera], fps: float | None, advance: Advance
) -> None:
    """Write every step as H.264, which all browsers and players take."""
    av = ffmpeg.pyav()
    rate = Fraction(fps or _DEFAULT_FPS).limit_denominator(1001)
    frames = episode.frames(cameras, np.arange(episode.steps))
    # Given a name, FFmpeg would take one with a colon for an address.
    with path.open("wb") as file, av.open(file, "w", format="mp4") as movie:
        stream = movie.add_stream("libx264", rate, {"crf": "18", "preset": "veryfast"})
        encoder = stream.codec_context
        encoder.pix_fmt = "yuv420p"
        encoder.colorspace = ffmpeg.BT601
        for t, image in enumerate(frames):
            if t == 0:
                encoder.width, encoder.height = image.size
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            frame.pts = t
            movie.mux(stream.encode(frame))
            advance(1)
        movie.mux(stream.encode(None))


def write_gif(
    path: Path, episode: Episode, cameras: list[Camera], fps: float | None, advance: Advance
) -> None:
    """Write as many evenly spaced steps as a GIF can show, and warn if that is not all.

    With `fps` it lasts as long as the episode did, whatever it leaves out.
    """
    count = min(episode.steps, _MOST_GIF_FRAMES)
    seconds = episode.steps / fps if fps else count / _DEFAULT_FPS
    count = max(1, min(count, int(seconds * _FASTEST_GIF_FPS + 1e-9)))
    if count < episode.steps:
        warn(f"the GIF has {count:,} of {episode.steps:,} steps, evenly spaced; an .mp4 has all")
    # Rounding each frame's end, and not its length, keeps the errors from adding up.
    ends = np.linspace(0, seconds * _TICKS_A_SECOND, count + 1).round()
    ticks = np.diff(ends).clip(_TICKS_A_SECOND // _FASTEST_GIF_FPS, _MOST_TICKS)
    shown = evenly_spaced(episode.steps, count)
    passed = np.diff(shown, append=episode.steps)
    # Pillow's `save` would hold every frame in memory.
    gif = pillow("GifImagePlugin")
    with path.open("wb") as file:
        for number, (patch, corner) in enumerate(_patches(episode.frames(cameras, shown))):
            if number == 0:
                file.writelines(gif.getheader(patch.copy(), info={"loop": 0})[0])
            milliseconds = int(ticks[number]) * 1000 // _TICKS_A_SECOND
            options = {"duration": milliseconds, "disposal": 1, "include_color_table": True}
            file.writelines(gif.getdata(patch, corner, **options))
            advance(int(passed[number]))
        file.write(b";")


def _patches(frames: Iterator[Any]) -> Iterator[tuple[Any, tuple[int, int]]]:
    """The part of each frame that differs from the one before, in 256 colours, and its corner."""
    previous = None
    for image in frames:
        box = (0, 0, *image.size)
        if previous is not None:
            box = pillow("ImageChops").difference(image, previous).getbbox() or (0, 0, 1, 1)
        left, top, _, _ = box
        yield _in_gif_colours(image.crop(box)), (left, top)
        previous = image.copy()


def _in_gif_colours(image: Any) -> Any:
    """The image with a palette, which is exact if it has few enough colours."""
    if image.getcolors(_GIF_COLOURS):
        return image.quantize(_GIF_COLOURS)
    # Choosing from all the colours of a photograph would take a large part of a second.
    palette = image.resize((96, 96), pillow().NEAREST).quantize(_GIF_COLOURS)
    return image.quantize(palette=palette, dither=pillow().Dither.NONE)


WRITERS = {"mp4": write_mp4, "gif": write_gif}
