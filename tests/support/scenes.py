"""Pictures like a real camera's, with many shades and a little noise."""

import io

import numpy as np
from PIL import Image


def filmed(steps, height=48, width=64, *, speed=1, seed=0):
    """A camera that pans over a landscape by `speed` pixels a step."""
    rng = np.random.default_rng(seed)
    y, x, channel = np.ogrid[:height, : width + speed * steps, :3]
    phases = rng.uniform(0, 6, 2)
    scene = 128 + 60 * np.sin(x / 9 + phases[0] + channel / 2) + 50 * np.cos(y / 7 + phases[1])
    frames = np.stack([scene[:, speed * t : speed * t + width] for t in range(steps)])
    return (frames + rng.normal(0, 2, frames.shape)).round().clip(0, 255).astype(np.uint8)


def as_file(pixels, format):
    """The bytes of a picture file, as Pillow writes it."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()
