"""Importing LeRobot's datasets. PyAV's own reading of each video is the reference."""

import json
import shutil

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import expstore
from expstore.convert.containers.cells import shaped
from expstore.convert.formats.lerobot import reading
from expstore.errors import SourceError
from tests.support import lerobot
from tests.support.lerobot import (
    AV1,
    CAMERA,
    H264,
    REORDERED,
    TASKS,
    played,
    videos_of,
    write_dataset,
    write_video,
)
from tests.support.plain_lists import mean_errors
from tests.support.scenes import filmed
from tests.support.sources import FIELD, episode_rows, imported, needs_field, says

TOP = "obs/images/top"


def pictures(dataset):
    return dataset.read([TOP])["obs"]["images"]["top"]


def codec_name(store):
    codec = store.schema[TOP].codec
    return codec and codec.name


@pytest.mark.parametrize(
    ("version", "encoder", "codec"),
    [("v2.0", H264, "h264"), ("v2.1", AV1, "av1"), ("v3.0", H264, "h264")],
)
def test_a_dataset_comes_in_whole_with_its_packets(tmp_path, monkeypatch, version, encoder, codec):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 1)
    source = write_dataset(tmp_path / "set", version, encoder=encoder)
    store, result = imported(source)
    steps = store.read()
    assert (result.formats, result.steps, result.skipped) == (["lerobot"], 16, 0)
    assert not says(result, "ignored")
    assert codec_name(store) == codec
    np.testing.assert_array_equal(steps["obs"]["images"]["top"], played(source))
    assert steps["obs"]["state"][:, 1].tolist() == steps["t"].tolist()
    assert steps["action"][:, 0].tolist() == list(range(16))
    assert episode_rows(store, "task", "grade", "source_episode") == [
        (5, "truncated", TASKS[0], 0, 0),
        (7, "truncated", TASKS[1], 1, 1),
        (4, "truncated", TASKS[0], 2, 2),
    ]
    names = {"obs/state": ["e", "f"], "action": ["row"]}
    assert store.card == {"fps": 10, "robot_type": "arm", "names": names}
    batch = store.ring().sample(32)
    rows = batch["action"][:, 0].astype(int)
    np.testing.assert_array_equal(batch["obs"]["images"]["top"], played(source)[rows])


def test_a_video_whose_tags_are_not_utf8_is_read(tmp_path):
    source = write_dataset(tmp_path / "set", "v2.1")
    expected = played(source)
    video = videos_of(source)[0]
    assert b"VideoHandler" in video.read_bytes()
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    np.testing.assert_array_equal(pictures(imported(source)[0]), expected)


def test_a_zip_of_a_dataset_is_the_dataset(tmp_path):
    source = write_dataset(tmp_path / "set", "v3.0")
    store, _ = imported(shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "set"))
    assert store.fingerprint() == imported(source)[0].fingerprint()


@pytest.mark.parametrize(
    ("encoder", "options", "reason"),
    [
        (REORDERED, {"keys": (5, 12)}, "its frames are reordered"),
        (("libx264", {"g": "250", "bf": "0"}), {}, "starts off a key frame"),
        (("mpeg4", {}), {}, "it is mpeg4 in yuv420p"),
        (H264, {"keys": (5, 12), "format": "yuv444p"}, "it is h264 in yuv444p"),
    ],
)
def test_video_that_a_store_cannot_hold_is_decoded_with_no_loss(tmp_path, encoder, options, reason):
    source = write_dataset(tmp_path / "set", "v3.0")
    write_video(videos_of(source)[0], filmed(16, 64, 80), encoder, **options)
    store, result = imported(source)
    assert codec_name(store) is None
    assert says(result, reason)
    np.testing.assert_array_equal(pictures(store), played(source))


def test_a_named_codec_encodes_only_the_episodes_whose_packets_do_not_fit(tmp_path):
    source = write_dataset(tmp_path / "set", "v2.1")
    write_video(videos_of(source)[1], filmed(7, 64, 80), REORDERED)
    store, result = imported(source, codecs={"obs": "h264"})
    errors = mean_errors(pictures(store), played(source))
    assert (errors > 0).tolist() == [False] * 5 + [True] * 7 + [False] * 4
    assert errors.max() < 5
    assert says(result, f"1 episode of {TOP!r} was decoded and encoded as h264")


@pytest.mark.slow
def test_a_long_clip_is_decoded_a_piece_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 2**18)
    encoder = ("libx264", {"g": "2000", "bf": "0", "preset": "ultrafast"})
    source = write_dataset(tmp_path / "set", "v3.0", [1100], encoder=encoder)
    store, result = imported(source, max_unpacked=2**19)
    assert says(result, "more than 1,000 frames apart")
    np.testing.assert_array_equal(pictures(store), played(source))


def test_steps_find_their_frames_by_time_if_the_camera_has_another_rate(tmp_path):
    source = write_dataset(tmp_path / "set", "v2.1", [5])
    write_video(videos_of(source)[0], filmed(15, 64, 80), fps=30)
    store, result = imported(source)
    np.testing.assert_array_equal(pictures(store), played(source)[::3])
    assert says(result, "does not have one frame for each step")


def test_a_row_that_becomes_a_final_observation_keeps_its_picture(tmp_path):
    source = write_dataset(tmp_path / "set", "v2.1", [6])
    store, _ = imported(source, align="final")
    np.testing.assert_array_equal(store.read()["next_obs"]["images"]["top"], played(source)[1:])


def test_a_partial_download_gives_what_it_has_and_says_what_is_missing(tmp_path):
    source = write_dataset(tmp_path / "set", "v2.1", [5, 7, 4, 3, 6])
    whole = played(source)
    _, pointer, short, _, _ = videos_of(source)
    pointer.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    write_video(short, filmed(3, 64, 80))
    (source / "data/chunk-001/episode_000003.parquet").unlink()
    store, result = imported(source)
    assert says(result, "1 of the dataset's 5 episodes")
    assert says(result, f"1 episode is missing the video of {CAMERA!r}")
    assert says(result, f"1 step is not in the video of {CAMERA!r}")
    assert [row[2] for row in episode_rows(store, "lacks_video")] == [None, True, True, None]
    assert codec_name(store) == "h264"
    complete = store.where("lacks_video is null")
    np.testing.assert_array_equal(pictures(complete), np.concatenate([whole[:5], whole[-6:]]))


def test_videos_that_no_metadata_places_are_missing(tmp_path):
    source = write_dataset(tmp_path / "set", "v3.0")
    shutil.rmtree(source / "meta/episodes")
    store, result = imported(source)
    assert (result.steps, TOP in store.schema) == (16, False)
    assert says(result, "'meta/episodes' is missing")


def test_a_download_that_has_gone_on_adds_only_its_new_episodes(tmp_path):
    whole = write_dataset(tmp_path / "whole", "v2.1")
    source = shutil.copytree(whole, tmp_path / "set", ignore=shutil.ignore_patterns("chunk-001"))
    store, _ = imported(source)
    assert expstore.import_data(source, store).steps == 0
    shutil.copytree(whole, source, dirs_exist_ok=True)
    assert expstore.import_data(source, store).steps == 4
    np.testing.assert_array_equal(pictures(store), played(whole))
    other = expstore.import_data(write_dataset(tmp_path / "other", "v3.0"), store)
    assert (other.steps, says(other, "had changed")) == (16, False)


@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_image_features_keep_their_files(tmp_path, format):
    files = lerobot.image_files(filmed(16), format)
    features = {"wrist_image": {"dtype": "image", "shape": [48, 64, 3]}}
    extra = {"wrist_image": files}
    source = write_dataset(tmp_path / "set", "v2.0", encoder=None, extra=extra, features=features)
    store, _ = imported(source)
    assert store.schema["obs/wrist_image"].codec.name == format
    expstore.export_data(store, tmp_path / "steps", format="parquet")
    stored = pl.read_parquet(tmp_path / "steps")["obs/wrist_image"]
    assert stored.to_list() == [cell["bytes"] for cell in files]


def test_features_get_our_names_and_flags_do_not_split_episodes(tmp_path):
    extra = {
        "next.reward": [[0.5], [1.0], [2.0], [0.0], [0.0]],
        # PushT sets this on each episode's last two frames.
        "next.done": [False, True, True, False, False],
        "next.success": [False, False, True, False, False],
        "is_first": [True, False, False, True, False],
        "action.joints": [[1, 2]] * 5,
        "observation.state.gripper": [0.0] * 5,
        "task_index": [0, 0, 1, 1, 1],
    }
    source = write_dataset(tmp_path / "set", "v3.0", [3, 2], encoder=None, extra=extra)
    store, result = imported(source, done_as="terminated")
    assert {"action.joints", "obs/state.gripper", "info/success"} <= store.schema.keys()
    assert episode_rows(store, "episode_return") == [(3, "terminated", 3.5), (2, "truncated", 0)]
    assert says(result, "1 step had 'done' set before the episode's end")
    assert store.read(["task"])["task"].tolist() == [TASKS[0]] * 2 + [TASKS[1]] * 3


def test_a_tensor_keeps_its_shape_if_its_type_is_known_to_arrow():
    class Tensor(pa.ExtensionType):
        """It stands for `Array2D` of Hugging Face's `datasets`, which LeRobot imports."""

        shape = (2, 3)

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            return cls(storage_type, "tensor")

    lists = pa.array(np.arange(12).reshape(2, 2, 3).tolist())
    tensors = pa.ExtensionArray.from_storage(Tensor(lists.type, "tensor"), lists)
    assert shaped(tensors, pa.field("grid", tensors.type)).equals(lists)


def test_map_takes_the_names_of_features(tmp_path):
    source = write_dataset(tmp_path / "set", "v3.0")
    videos_of(source)[0].write_bytes(b"never opened")
    store, _ = imported(source, rename={CAMERA: "", "observation.state": "obs"})
    assert [column.name for column in store.schema.observations()] == ["obs"]
    assert store.card["names"]["obs"] == ["e", "f"]


def test_no_step_bridges_missing_frames(tmp_path):
    extra = {"frame_index": [0, 1, 2, 7, 8, 9]}
    source = write_dataset(tmp_path / "set", "v2.1", [6], extra=extra)
    store, _ = imported(source)
    assert episode_rows(store) == [(3, "unfinished"), (3, "truncated")]
    np.testing.assert_array_equal(pictures(store), played(source))


def change_info(source, **values):
    path = source / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda source: change_info(source, codebase_version="v1.6"), "only v2 and v3"),
        (lambda source: change_info(source, fps=0), "'fps' must be above 0"),
        (lambda source: shutil.rmtree(source / "data"), "has no tables"),
        (lambda source: videos_of(source)[1].write_text("#EXTM3U"), r"000001\.mp4: it is damaged"),
        (lambda source: write_video(videos_of(source)[1], filmed(7)), "pictures of shape"),
        (
            lambda source: (source / "meta/tasks.jsonl").write_text('{"task_index":0,"task":"a"}'),
            "has no task_index 1",
        ),
    ],
)
def test_a_broken_dataset_is_refused_with_the_cause(tmp_path, spoil, message):
    source = write_dataset(tmp_path / "set", "v2.1")
    spoil(source)
    with pytest.raises(SourceError, match=message):
        imported(source)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*skipped, as it cannot be read")
@pytest.mark.parametrize("encoder", [H264, AV1, REORDERED])
def test_a_damaged_file_is_refused_or_gives_a_store_that_reads(tmp_path, encoder):
    source = write_dataset(tmp_path / "set", "v3.0", encoder=encoder)
    rng = np.random.default_rng(0)
    refused = 0
    for path in [*videos_of(source) * 30, *sorted((source / "meta").rglob("*.*")) * 8]:
        sound = path.read_bytes()
        damaged = np.frombuffer(sound, np.uint8).copy()
        damaged[rng.integers(len(sound), size=3)] = rng.integers(256, size=3)
        path.write_bytes(damaged[: rng.choice([len(sound)] * 3 + [len(sound) - 99])].tobytes())
        try:
            store, _ = imported(source, max_unpacked=2**24)
            store.steps().collect()
        except SourceError:
            refused += 1
        path.write_bytes(sound)
    assert refused


@needs_field
def test_a_real_partial_download():
    store, result = imported(FIELD / "lerobot-v21-partial")
    assert (result.episodes, result.steps) == (3, 1215)
    assert says(result, "97 of the dataset's 100 episodes")
    assert says(result, "3 episodes are missing the video of 'observation.images.cam_high'")
    assert store.card["names"]["action"][3] == "kLeftElbow"


@needs_field
@pytest.mark.slow
def test_a_real_dataset_makes_a_round_trip_in_the_same_pixels_and_about_the_same_bytes(tmp_path):
    source = FIELD / "lerobot-v3-video"
    result = expstore.import_data(source, tmp_path / "store")
    store = expstore.open(tmp_path / "store")
    assert (result.episodes, result.steps) == (20, 1000)
    assert store.read(["action"])["action"].sum() == pytest.approx(-190.343, abs=1e-3)
    expstore.export_data(store, tmp_path / "again", format="lerobot")
    front = "observation.images.front"
    assert np.array_equal(played(tmp_path / "again", front), played(source, front))
    for folder in ("store", "again"):
        assert lerobot.bytes_in(tmp_path / folder) < 1.1 * lerobot.bytes_in(source)
