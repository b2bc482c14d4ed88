"""Audits, reports and movies of encoded pictures, variable-length arrays and bytes."""

import tracemalloc
from collections import Counter

import av
import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import expstore
from expstore.analysis import charts
from expstore.schema.codecs.table import CODERS
from tests.support.commands import run
from tests.support.scenes import filmed

STEPS = 24
DTYPES = {"obs/things": "float32[*,2]", "action": "int32[*]", "blob": "bytes"}


@pytest.fixture(params=list(CODERS))
def codec(request):
    return request.param


def episode(seed, camera_seed=None):
    rng = np.random.default_rng(seed)
    camera = filmed(STEPS, speed=2, seed=seed if camera_seed is None else camera_seed)
    things = [rng.normal(size=(t % 4, 2)).astype(np.float32) for t in range(STEPS)]
    return {
        "obs": {"camera": camera, "things": things, "state": rng.normal(size=STEPS)},
        "action": [rng.integers(9, size=t % 3, dtype=np.int32) for t in range(STEPS)],
        "blob": [rng.bytes(t) for t in range(STEPS)],
        "terminated": np.arange(STEPS) == STEPS - 1,
    }


def write(store, episodes, codec, **options):
    codecs = {"obs/camera": codec} if codec else None
    with store.writer(codecs=codecs, dtypes=DTYPES, **options) as writer:
        for batch in episodes:
            writer.write_episode(batch)
    return store


def findings(store, **options):
    found = expstore.audit(store, **{"skip": "time_limit"} | options)
    return found.select("check", "episode", "t", "column").rows()


@pytest.fixture
def painted(monkeypatch):
    """Counts the pictures that are decoded to pixels."""
    counts = Counter()
    for name, coder in CODERS.items():

        def paint(self, frame, out, original=coder.paint, name=name):
            counts[name] += 1
            original(self, frame, out)

        monkeypatch.setattr(coder, "paint", paint)
    return counts


@pytest.mark.slow
def test_sound_data_has_no_finding_and_few_pictures_are_decoded(store, codec, format, painted):
    write(store, map(episode, range(3)), codec, format=format, max_rows=40)
    assert findings(store, skip=["time_limit", "camera"]) == []
    assert not painted
    assert findings(store) == []
    assert 0 < painted[codec] <= 3 * STEPS / 2 + 2


def test_faults_in_cells_are_found(store, format):
    episodes = [episode(seed) | {"blob": [b"same"] * STEPS} for seed in range(2)]
    episodes[1]["obs"]["things"][5][0, 1] = np.inf
    episodes[1]["obs"]["things"][7][2, 0] = np.nan
    assert findings(write(store, episodes, "jpeg", format=format)) == [
        ("not_finite", 1, 5, "obs/things"),
        ("not_finite", 1, 7, "obs/things"),
        ("constant", 0, 0, "blob"),
    ]


def test_a_jump_in_an_encoded_camera_is_found_and_no_other(store, codec):
    frames = filmed(STEPS + 1)
    following = frames[1:].copy()
    following[10] = frames[0]
    with store.writer(codecs={"obs": codec}, max_rows=7) as writer:
        for t in range(STEPS):
            writer.write({"obs": frames[t : t + 1], "next_obs": following[t : t + 1]})
    assert findings(store) == [("teleport", 0, 10, "obs")]


@pytest.mark.slow
def test_duplicates_are_found_however_their_pictures_were_coded(store, codec, tmp_path):
    other_cell = episode(0)
    other_cell["action"][1] += 1
    write(store, [episode(0), episode(0, camera_seed=5), other_cell, episode(1), episode(0)], codec)
    assert findings(store) == [("duplicate", 4, 0, None)]
    lossless = write(expstore.open(tmp_path / "other", "x"), [episode(0, 6), episode(1)], None)
    assert findings(store, against=lossless) == [("duplicate", id, 0, None) for id in (3, 4)]
    [message] = expstore.audit(lossless, against=store)["message"]
    assert message.startswith(f"it has the same steps as episode 3 of {store.uri}, as far as")


class Panning(gym.Env):
    """Its camera pans over the landscape of the seed, plus `mistake`."""

    observation_space = gym.spaces.Box(0, 250, (48, 64, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, mistake=0):
        self.mistake = mistake

    def reset(self, *, seed=None, options=None):
        self.frames = filmed(3 * STEPS + 1, seed=seed).clip(0, 250)
        self.t = self.place = 0
        return self.frames[0], {}

    def step(self, action):
        self.t += 1
        self.place += int(action) + 1
        frame = self.frames[self.place] // (1 + self.mistake * (self.t > 9))
        return frame, 1.0, self.t == STEPS, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "codec",
    [*CODERS, expstore.Codec("jpeg", quality=1), expstore.Codec("h264", crf=51, gop=30)],
    ids=str,
)
def test_replay_sees_through_lossy_coding(store, codec):
    expstore.collect(Panning, store, episodes=2, seed=0, codecs={"obs": codec})
    assert findings(store, replay=True, env=Panning) == []
    differences = findings(store, replay=True, env=lambda: Panning(mistake=1))
    assert differences == [("replay", id, 9, "next_obs") for id in (0, 1)]


@pytest.mark.slow
def test_the_report_and_a_movie(store, codec, tmp_path, monkeypatch, painted):
    figures = []
    monkeypatch.setattr(charts, "encoded", lambda figure, _: figures.append(figure) or b"")
    write(store, map(episode, range(3)), codec)
    page = expstore.report(store.where(pl.col("episode") > 0))
    assert page.count("data:image/png") == 2
    titles = {axes.get_title("left") for figure in figures for axes in figure.axes}
    assert {"obs/state", "obs/camera", "obs/things", "length of action"} <= titles

    painted.clear()
    run("show", store.uri, 2, "-o", tmp_path / "a.mp4")
    assert painted[codec] <= STEPS + 8
    with av.open(tmp_path / "a.mp4") as movie:
        played = np.stack([frame.to_ndarray(format="rgb24") for frame in movie.decode(video=0)])
    assert np.abs(played[:, 2::5, 2::5] - episode(2)["obs"]["camera"].astype(int)).mean() < 6

    painted.clear()
    assert "lacks" in run("show", store.uri, "-o", tmp_path / "a.svg").stderr
    assert not painted


@pytest.mark.slow
def test_a_long_episode_is_never_decoded_all_at_once(store):
    frames = np.zeros((100, 480, 640, 3), np.uint8)
    with store.writer(codecs={"obs": "jpeg"}) as writer:
        for _ in range(8):
            writer.write({"obs": frames})
    tracemalloc.start()
    found = findings(store, skip="constant")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == [("camera", 0, 0, "obs")]
    assert peak < 8 * frames.nbytes / 3


def test_takes_of_a_still_scene_are_no_duplicates(store):
    still = filmed(2 * STEPS, speed=0)
    with store.writer(codecs={"obs": "h264"}) as writer:
        for frames in (still[:STEPS], still[STEPS:], filmed(STEPS), filmed(STEPS)):
            writer.write_episode({"obs": frames})
    assert findings(store) == [("duplicate", 3, 0, None)]


class Echo(gym.Env):
    """It observes its last action, which must be of its space. From step 3 on it may lie."""

    def __init__(self, lies=False):
        numbers = gym.spaces.Box(-1, 1, (2,))
        self.observation_space = self.action_space = gym.spaces.Dict(
            graph=gym.spaces.Graph(numbers, gym.spaces.Discrete(3)),
            items=gym.spaces.Sequence(gym.spaces.Dict(at=numbers)),
            tokens=gym.spaces.Sequence(gym.spaces.Discrete(9), stack=True),
        )
        self.lies = lies

    def reset(self, *, seed=None, options=None):
        self.t = 0
        graph = gym.spaces.GraphInstance(np.zeros((1, 2), np.float32), None, None)
        return {"graph": graph, "items": (), "tokens": np.int64([1])}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        if self.lies and self.t > 3:
            action = action | {"items": action["items"][1:]}
        return action, 0.5, False, self.t == 6, {}


def test_replay_of_sequences_and_graphs(store):
    expstore.collect(Echo, store, episodes=1, seed=0)
    assert findings(store, replay=True, env=Echo) == []
    differences = findings(store, replay=True, env=lambda: Echo(lies=True))
    assert differences == [("replay", 0, 3, "next_obs/items/at")]
