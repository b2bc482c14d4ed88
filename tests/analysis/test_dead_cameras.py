"""The audit finds black and frozen cameras, and leaves still scenes and games alone."""

import av
import gymnasium as gym
import numpy as np
import pytest

import expstore
from tests.support.scenes import filmed
from tests.support.sources import FIELD

DROID = FIELD / "droid"
STEPS = 60


@pytest.fixture(params=[None, "png", "jpeg", "h264", "av1"])
def codec(request):
    return request.param


def found(store, codec, episodes, **more):
    """Write episodes of cameras by name, and give each (episode, column, fault, t, steps)."""
    options = {"codecs": {f"obs/{name}": codec for name in episodes[0]}} if codec else {}
    with store.writer(**options) as writer:
        for obs in episodes:
            writer.write_episode({"obs": obs, **more})
    rows = expstore.audit(store).filter(check="camera")
    faults = rows["message"].str.extract("(black|frozen)")
    return rows.select("episode", "column", faults, "t", "steps").rows()


def assert_about(rows, expected, codec):
    """Video tells where a fault starts and ends only to within a few key frames."""
    assert [row[:3] for row in rows] == [row[:3] for row in expected]
    slack = 6 if codec in ("h264", "av1") else 0
    np.testing.assert_allclose([r[3:] for r in rows], [r[3:] for r in expected], atol=slack)


def with_faults(frames):
    """Episodes in which a camera is sound, frozen throughout, frozen for a while, and covered."""
    frozen, stalled, covered, unplugged = (frames.copy() for _ in range(4))
    frozen[:] = frames[7]
    stalled[15:50] = frames[15]
    covered[30:] = np.random.default_rng(0).integers(0, 12, frames[30:].shape)
    unplugged[:] = 0
    return [frames, frozen, stalled, covered, unplugged]


FAULTS = [
    (1, "obs/wrist", "frozen", 0, STEPS),
    (2, "obs/wrist", "frozen", 15, 35),
    (3, "obs/wrist", "black", 30, 30),
    (4, "obs/wrist", "black", 0, STEPS),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "shaped",
    [lambda f: f, lambda f: f[..., 0], lambda f: f.transpose(0, 3, 1, 2)],
    ids=["colour", "grey", "channels first"],
)
def test_faults_are_found_and_a_still_scene_is_none(store, codec, shaped):
    still = shaped(filmed(STEPS, speed=0))
    episodes = [{"wrist": shaped(f), "front": still} for f in with_faults(filmed(STEPS, speed=3))]
    assert_about(found(store, codec, episodes), FAULTS, codec)


def real_frames(camera):
    """Takes every second pixel, since averaging would smooth the camera's noise away."""
    with av.open(DROID / f"{camera}.mp4") as movie:
        frames = [frame.to_ndarray(format="rgb24") for frame in movie.decode(video=0)]
    return np.stack([frame[::2, ::2] for frame in frames])


@pytest.mark.slow
@pytest.mark.skipif(not DROID.exists(), reason="needs the real footage")
@pytest.mark.filterwarnings("ignore:the pictures in .* barely shrink")
def test_real_footage(store, codec):
    fixed, wrist = real_frames("fixed"), real_frames("wrist")
    episodes = [{"wrist": f, "fixed": fixed[:STEPS]} for f in with_faults(wrist[:STEPS])]
    episodes.append({"wrist": wrist, "fixed": fixed})
    assert_about(found(store, codec, episodes), FAULTS, codec)


def test_a_camera_that_never_worked_is_found_in_short_episodes_too(store, codec):
    episodes = [{"wrist": filmed(1, seed=seed).repeat(30, axis=0)} for seed in range(2)]
    expected = [(number, "obs/wrist", "frozen", 0, 30) for number in range(2)]
    assert found(store, codec, episodes) == expected


def test_with_few_key_frames_a_camera_must_move_in_another_episode(store):
    moving, still = filmed(30), filmed(30, speed=0)
    episodes = [{"wrist": frames, "front": still} for frames in (moving, moving[:1].repeat(30, 0))]
    action = np.random.default_rng(0).normal(size=30)
    rows = found(store, expstore.Codec("h264", gop=30), episodes, action=action)
    assert rows == [(1, "obs/wrist", "frozen", 0, 30)]


def test_a_depth_camera(store):
    depths = [f[..., 0] * np.uint16(20) for f in with_faults(filmed(STEPS))]
    depths[3][30:] = 0
    assert found(store, None, [{"wrist": frames} for frames in depths]) == FAULTS


def drawn(places):
    """A white square at each of these places."""
    frames = np.zeros((len(places), 32, 96, 3), np.uint8)
    for frame, place in zip(frames, places, strict=True):
        frame[8:24, place : place + 16] = 255
    return frames


@pytest.mark.slow
def test_a_drawing_is_frozen_only_if_the_world_moves_on_for_a_whole_episode(store, codec):
    moving, resting, stuck = (drawn(np.arange(STEPS).clip(0, most)) for most in (STEPS, 9, 0))
    episodes = [{"camera": frames, "map": stuck} for frames in (moving, resting, stuck)]
    action = np.random.default_rng(0).normal(size=STEPS)
    assert found(store, codec, episodes, action=action) == [(2, "obs/camera", "frozen", 0, STEPS)]


def test_goals_masks_and_slow_cameras_are_no_fault(store, codec):
    obs = {
        "goal_image": filmed(1).repeat(STEPS, axis=0),
        "slow": filmed(STEPS // 4, speed=0).repeat(4, axis=0),
    }
    if codec in (None, "png"):
        obs["mask"] = drawn(range(STEPS))[..., 0] // 255
    assert found(store, codec, [obs]) == []


def breakout():
    import ale_py

    gym.register_envs(ale_py)
    return gym.make("ALE/Breakout-v5", max_episode_steps=100)


def maze(wrapper):
    from minigrid import wrappers

    env = getattr(wrappers, wrapper)(gym.make("MiniGrid-FourRooms-v0"))
    return wrappers.ImgObsWrapper(env)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "codec"),
    [
        pytest.param(breakout, None, id="Atari"),
        pytest.param(breakout, "h264", id="Atari in h264"),
        pytest.param(lambda: maze("RGBImgPartialObsWrapper"), None, id="drawn grid"),
        pytest.param(lambda: maze("RGBImgPartialObsWrapper"), "h264", id="drawn grid in h264"),
        pytest.param(lambda: maze("FullyObsWrapper"), None, id="symbolic grid"),
    ],
)
def test_games_that_rest_raise_no_alarm(store, codec, make):
    options = {"codecs": {"obs": codec}} if codec else {}
    for policy in (None, lambda obs: 2, lambda obs: 0):
        expstore.collect(make, store, policy=policy, episodes=1, seed=0, **options)
    assert expstore.audit(store, skip=["constant"]).rows() == []
