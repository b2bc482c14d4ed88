"""`expstore show`, whose files are read back with PyAV and Pillow."""

import contextlib
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from expstore.analysis.show import episode, movies
from tests.support.batches import steps
from tests.support.commands import run
from tests.support.scenes import filmed

LABEL, GAP = 22, 4


def write(store, obs):
    with store.writer() as writer:
        writer.write_episode({"obs": obs})


def played(path):
    """A movie's frames in RGB, and how many seconds it lasts."""
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            frames = [
                (np.array(frame.convert("RGB")), frame.info["duration"])
                for frame in ImageSequence.Iterator(gif)
            ]
        pictures, milliseconds = zip(*frames, strict=True)
        assert min(milliseconds) >= 20
        return np.stack(pictures), Fraction(sum(milliseconds), 1000)
    with av.open(path) as movie:
        pictures = [frame.to_ndarray(format="rgb24") for frame in movie.decode(video=0)]
        return np.stack(pictures), len(pictures) / movie.streams.video[0].average_rate


def error(shown, expected):
    return np.abs(shown.astype(float) - expected).mean()


@pytest.fixture(params=["gif", "mp4"])
def output(request, tmp_path):
    return tmp_path / f"a:b.{request.param}"


@pytest.mark.slow
def test_cameras_play_side_by_side_or_as_chosen(store, output):
    colour, other = filmed(4, 256, 171, speed=9), filmed(4, 256, 200, speed=9, seed=1)
    write(store, {"first": colour.transpose(0, 3, 1, 2), "<b>$" + "long" * 99: other[..., 0]})
    assert "episode 0, of 4 steps" in run("show", store.uri, "-o", output).stdout
    frames, _ = played(output)
    assert frames.shape == (4, LABEL + 256, 376, 3)
    assert error(frames[:, LABEL:, :171], colour) < 5
    assert error(frames[:, LABEL:, 171 + GAP : 375], other[..., :1]) < 5
    assert frames[0, :LABEL, :171].max() > 200 < frames[0, :LABEL, 175:].max()

    run("show", store.uri, "-o", output, "--overwrite", "--camera", "obs/first")
    frames, _ = played(output)
    assert frames.shape == (4, 256, 172, 3)
    assert error(frames[:, :, :171], colour) < 5


@pytest.mark.parametrize(
    ("card", "option", "seconds"),
    [(None, (), Fraction(3, 2)), (30, (), 1), (30, ("--fps", 7.5), 4), (1e9, ("--fps", 0.5), 60)],
)
def test_the_rate_is_the_option_or_the_cards(store, output, card, option, seconds):
    write(store, np.zeros((30, 8, 8), np.uint8))
    store.describe(fps=card)
    run("show", store.uri, "-o", output, *option)
    frames, lasts = played(output)
    assert (len(frames), lasts) == (30, seconds)


@pytest.mark.parametrize(("most", "fps", "shown", "seconds"), [(3, 1, 3, 10), (99, 100, 5, 0.1)])
def test_a_gif_that_skips_steps_keeps_the_time(
    store, tmp_path, monkeypatch, most, fps, shown, seconds
):
    monkeypatch.setattr(movies, "_MOST_GIF_FRAMES", most)
    write(store, np.arange(100, 110, dtype=np.uint8)[:, None, None] + np.zeros((8, 8), np.uint8))
    said = run("show", store.uri, "-o", tmp_path / "a.gif", "--fps", fps).stderr
    assert f"{shown} of 10 steps" in said
    frames, lasts = played(tmp_path / "a.gif")
    assert (len(frames), float(lasts)) == (shown, seconds)
    assert frames[[0, -1], 0, 0, 0].tolist() == [100, 109]


RAMP = np.arange(32)[:, None] + np.zeros((2, 32, 32), int)


@pytest.mark.parametrize(
    ("obs", "top", "bottom"),
    [
        (np.full((2, 8, 8, 4), [255, 0, 0, 255], np.uint8), [255, 0, 0], [255, 0, 0]),
        (np.stack([RAMP, RAMP * 8], axis=1).astype(np.uint8), [0] * 3, [248] * 3),
        ((RAMP * 900).astype(np.uint16), [0] * 3, [255] * 3),
        (np.where(RAMP, RAMP / 100, np.nan), [0] * 3, [255] * 3),
        (RAMP[:, :8, :8].astype(np.uint8), [0] * 3, [255] * 3),
    ],
    ids=["rgba", "stack", "depth", "float", "symbols"],
)
def test_pictures_of_every_sort_can_be_seen(store, tmp_path, obs, top, bottom):
    write(store, obs)
    run("show", store.uri, "-o", tmp_path / "a.gif")
    frames, _ = played(tmp_path / "a.gif")
    assert frames.shape == (2, 256, 256, 3)
    assert frames[0, [0, -1], 0].tolist() == [top, bottom]


def test_a_camera_with_gaps_holds_its_last_picture(store, tmp_path):
    with store.writer() as writer:
        for t in range(40):
            picture = {"slow": np.full((1, 8, 8), 100 + t, np.uint8)} if t % 13 == 2 else {}
            writer.write({"reward": [0.0], **picture})
    run("show", store.uri, "-o", tmp_path / "a.gif")
    frames, _ = played(tmp_path / "a.gif")
    assert frames[2:, 0, 0, 0].tolist() == [102] * 13 + [115] * 13 + [128] * 12


def test_many_cameras_wrap_and_the_rest_are_named(store, tmp_path):
    write(store, {f"c{n:02}": np.full((1, 8, 8), 100 + n, np.uint8) for n in range(17)})
    assert "no room for 'obs/c16'" in run("show", store.uri, "-o", tmp_path / "a.gif").stderr
    [frame], _ = played(tmp_path / "a.gif")
    centres = frame[LABEL + 128 :: LABEL + 256, 128 :: 256 + GAP, 0]
    assert centres.shape == (3, 7)
    assert centres.ravel()[:16].tolist() == list(range(100, 116))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_episode(store, tmp_path):
    frames = np.zeros((25, 512, 512, 3), np.uint8)
    with store.writer() as writer:
        for _ in range(20):
            writer.write({"camera": frames})
    tracemalloc.start()
    run("show", store.uri, "-o", tmp_path / "a.mp4")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * frames.nbytes / 3
    with av.open(tmp_path / "a.mp4") as movie:
        assert movie.streams.video[0].frames == 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--camera", "obs/wirst"), "no camera 'obs/wirst' (did you mean 'obs/wrist'?)"),
        (("--fps", 0), "--fps must be a number from"),
        (("--fps", "nan"), "--fps must be a number from"),
        ((), "the card's fps must be a number from 0.01 to 10,000, got 20000"),
        (("-o", "a.avi"), "must end in .mp4, .gif, .png or .svg"),
        (("-o", "a.png", "--fps", 3), "are for movies"),
        (("-o", "a.png"), "no numbers to plot; play it"),
    ],
)
def test_mistakes_are_named_and_write_nothing(store, tmp_path, options, message):
    write(store, {"wrist": filmed(2)})
    if not options:
        store.describe(fps=20_000)
    (folder := tmp_path / "empty").mkdir()
    with contextlib.chdir(folder):
        assert message in " ".join(run("show", store.uri, *options, code=1).stderr.split())
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_an_episode_without_pictures_is_plotted(store, tmp_path, monkeypatch):
    monkeypatch.setattr(episode, "_MOST_PANELS", 2)
    with store.writer() as writer:
        writer.write_episode(steps(5))
        writer.write_episode(steps(2) | {"frame": filmed(2)})
    with contextlib.chdir(tmp_path):
        assert "lacks 'reward'" in run("show", store.uri, 0).stderr
        assert "has no pixels" in run("show", store.uri, 0, "-o", "a.mp4", code=1).stderr
        run("show", store.uri, 1)
    with Image.open(tmp_path / "episode-0.png") as plot:
        assert len(plot.getcolors(10**6)) > 10
    assert (tmp_path / "episode-1.gif").exists()
