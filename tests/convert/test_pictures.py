"""Importing, copying and exporting columns of pictures that have a codec."""

import base64
import io
import json
import sys
import tracemalloc

import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import expstore
from expstore import Codec
from expstore.convert.ingest import recoding
from expstore.errors import ArgumentError, SchemaError, SourceError
from expstore.schema.cells import pixels
from tests.support.batches import assert_same
from tests.support.commands import run
from tests.support.plain_lists import mean_errors
from tests.support.scenes import as_file, filmed
from tests.support.sources import imported, pack, says, write_lines

STEPS = 12
FRAMES = {"front": filmed(STEPS + 1), "wrist": filmed(STEPS + 1, speed=2, seed=1)}
FRONT = FRAMES["front"]
TARGETS = {"d4rl": "x.hdf5", "npz": "x.npz", "minari": "x-v0", "rllib": "x", "parquet": "x"}
CONTENT = ["obs", "next_obs", "action", "reward", "terminated"]


def episode(start=0, stop=STEPS):
    t = np.arange(start, stop)
    return {
        "obs": {name: frames[t] for name, frames in FRAMES.items()} | {"arm": t / 2},
        "next_obs": {name: frames[t + 1] for name, frames in FRAMES.items()} | {"arm": (t + 1) / 2},
        "action": t,
        "reward": t / 4,
        "terminated": t == STEPS - 1,
    }


def cameras(path, codecs=None, **options):
    """Two episodes, in shards that cut through them."""
    store = expstore.open(path, "a")
    with store.writer(codecs=codecs, max_rows=9, **options) as writer:
        writer.write(episode())
        writer.write(episode())
    return store


def codecs_of(store):
    return {name: column.codec.name for name, column in store.schema.items() if column.codec}


def packets(store, name="obs/front"):
    return store.steps().sort("episode", "t").collect()[name].to_list()


def assert_is_filmed(store):
    """Each picture is nearer to its own frame than to a neighbour, and nothing jumps."""
    store.verify()
    steps = store.read()
    for name, frames in FRAMES.items():
        for root, shift in (("obs", 0), ("next_obs", 1)):
            assert mean_errors(steps[root][name], frames[steps["t"] + shift]).max() < 4
        goes_on = ~steps["terminated"][:-1]
        assert (steps["next_obs"][name][:-1] == steps["obs"][name][1:])[goes_on].all()


@pytest.mark.slow
@pytest.mark.parametrize("format", TARGETS)
def test_every_importer_encodes_the_pictures_under_a_name(tmp_path, format):
    expstore.export_data(cameras(tmp_path / "a"), tmp_path / TARGETS[format], format=format)
    store, result = imported(
        tmp_path / TARGETS[format], codecs={"obs": "h264", "obs/wrist": "jpeg"}
    )
    assert codecs_of(store) == {"obs/front": "h264", "obs/wrist": "jpeg"}
    assert not says(result, "detail")
    assert_is_filmed(store)


@pytest.mark.slow
@pytest.mark.parametrize("format", TARGETS)
def test_every_export_gives_the_pictures_that_a_reader_gets(tmp_path, format, monkeypatch):
    monkeypatch.setattr(pixels, "_SLICE_BYTES", 5 * FRONT[0].nbytes)
    source = cameras(tmp_path / "a", {"obs/front": Codec("h264", gop=5), "obs/wrist": "jpeg"})
    expstore.export_data(source, tmp_path / TARGETS[format], format=format)
    store, _ = imported(tmp_path / TARGETS[format])
    assert_same(store.read(CONTENT), source.read(CONTENT))
    assert codecs_of(store) == ({"obs/wrist": "jpeg"} if format == "parquet" else {})


def test_parquet_keeps_picture_files_and_their_layout(tmp_path):
    source = expstore.open(tmp_path / "a", "a")
    with source.writer(codecs={"obs": "png"}) as writer:
        writer.write({"obs": FRONT.transpose(0, 3, 1, 2)})
    expstore.export_data(source, tmp_path / "x", format="parquet")
    files = pl.read_parquet(tmp_path / "x")["obs"]
    assert (np.asarray(Image.open(io.BytesIO(files[3]))) == FRONT[3]).all()
    store, _ = imported(tmp_path / "x")
    assert store.schema == source.schema
    assert packets(store, "obs") == files.to_list()


def test_minari_gets_encoded_infos_and_the_one_of_the_reset(tmp_path):
    source = expstore.open(tmp_path / "a", "a")
    with source.writer(codecs={"info": "png", "reset_info": "png"}) as writer:
        writer.write(episode(0, 1) | {"info/view": FRONT[1:2], "reset_info/view": FRONT[:1]})
        writer.write(episode(1) | {"info/view": FRONT[2:]})
    expstore.export_data(source, tmp_path / "x-v0", format="minari")
    with h5py.File(tmp_path / "x-v0/data/main_data.hdf5") as file:
        assert (file["episode_0/infos/view"][()] == FRONT).all()


@pytest.mark.parametrize("shards", ["parquet", "jsonl"])
def test_a_copy_moves_packets_with_no_library_and_only_once(tmp_path, monkeypatch, shards):
    codecs = {"obs/front": Codec("h264", gop=5), "obs/wrist": "jpeg"}
    source = cameras(tmp_path / "a", codecs, format=shards)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "av", None)
        patch.setitem(sys.modules, "simplejpeg", None)
        store, result = imported(source)
        assert expstore.import_data(tmp_path / "a", store).steps == 0
    assert (result.notes, store.fingerprint()) == ([], source.fingerprint())
    assert packets(store) == packets(source)
    # To name the codec that a column has already is no reason to encode it again.
    named, _ = imported(source, codecs={"obs/front": "h264"})
    assert named.fingerprint() == source.fingerprint()


def test_an_export_with_codecs_shrinks_a_store(tmp_path):
    source = cameras(tmp_path / "a")
    run("export", tmp_path / "a", tmp_path / "b", "--format=expstore", "--codec=obs=h264,gop=6")
    store = expstore.open(tmp_path / "b")
    assert store.schema["obs/wrist"].codec == Codec("h264", gop=6).with_defaults()
    assert store.info()["bytes"] < source.info()["bytes"] / 5
    assert_is_filmed(store)


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["jpeg", Codec("h264", crf=20)])
def test_one_camera_is_encoded_again_and_the_other_moved(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(recoding, "_PIECE_BYTES", 2 * FRONT[0].nbytes)
    source = cameras(tmp_path / "a", {"obs": Codec("h264", crf=15, gop=5)})
    store, result = imported(source, codecs={"obs/wrist": codec})
    assert [note.split("'")[1] for note in result.notes if "a second time" in note] == ["obs/wrist"]
    assert packets(store) == packets(source)
    assert packets(store, "obs/wrist") != packets(source, "obs/wrist")
    assert_is_filmed(store)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "ours", "note"),
    [
        ("h264", None, "without further loss"),
        ("h264", "png", "without further loss"),
        ("jpeg", "h264", "a second time"),
        ("png", "h264", "loses detail"),
        (None, "h264", "lost detail"),
        (Codec("h264", gop=7), "h264", None),
    ],
)
def test_a_merge_takes_the_stores_codec_and_says_what_that_costs(tmp_path, theirs, ours, note):
    source = cameras(tmp_path / "a", theirs and {"obs": theirs})
    store = cameras(tmp_path / "b", ours and {"obs": ours})
    result = expstore.import_data(source, store)
    assert says(result, note) if note else not result.notes
    assert_is_filmed(store)
    if note in (None, "without further loss"):
        copies = store.where(pl.col("copied_from").is_not_null())
        assert_same(copies.read(CONTENT), source.read(CONTENT))


def test_an_encoded_copy_of_an_unfinished_episode_is_replaced(tmp_path):
    source = expstore.open(tmp_path / "a", "a")
    with source.writer() as writer:
        writer.write(episode(0, 5))
        writer.flush()
        store, _ = imported(expstore.open(tmp_path / "a"), codecs={"obs": "h264"})
        writer.write(episode(5))
    expstore.import_data(tmp_path / "a", store)
    assert store.episodes().collect()["episode_length"].to_list() == [STEPS]


@pytest.mark.slow
@pytest.mark.parametrize("format", [*TARGETS, "expstore"])
def test_a_long_episode_is_never_decoded_at_once(tmp_path, monkeypatch, format):
    # A store's writer and Minari's spaces take some 20 MB, however short the episode is.
    count = 500 if format in ("expstore", "minari") else 100
    monkeypatch.setattr(pixels, "_SLICE_BYTES", 2**20)
    monkeypatch.setattr(recoding, "_PIECE_BYTES", 2**20)
    frames = np.zeros((count, 256, 256, 3), np.uint8)
    source = expstore.open(tmp_path / "a", "a")
    with source.writer(codecs={"obs": Codec("h264", gop=10)}) as writer:
        writer.write({"obs": frames, "action": np.arange(count), "reward": np.ones(count)})
    codecs = {"obs": "jpeg"} if format == "expstore" else None
    tracemalloc.start()
    try:
        target = tmp_path / TARGETS.get(format, "x")
        expstore.export_data(source, target, format=format, codecs=codecs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < frames.nbytes / 2


def table_of_files(path, files, container):
    rewards = [1.0] * len(files)
    if container == "jsonl":
        rows = ({"obs": base64.b64encode(file).decode(), "reward": 1.0} for file in files)
        path.write_text("\n".join(map(json.dumps, rows)))
    elif container == "hdf5":
        with h5py.File(path, "w") as root:
            root["rewards"] = rewards
            dataset = root.create_dataset("observations", len(files), h5py.vlen_dtype(np.uint8))
            for row, file in enumerate(files):
                dataset[row] = np.frombuffer(file, np.uint8)
    else:
        images = [{"bytes": file, "path": "frame"} for file in files]
        cells = images if container == "hugging face" else files
        pq.write_table(pa.table({"obs": cells, "reward": rewards}), path)
    return path


@pytest.mark.parametrize("container", ["parquet", "hugging face", "jsonl", "hdf5"])
@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_picture_files_are_stored_untouched(tmp_path, container, format):
    files = [as_file(frame, format) for frame in FRONT]
    path = table_of_files(tmp_path / "x", files, container)
    store, result = imported(path, codecs={"obs": format})
    assert packets(store, "obs") == files
    assert says(result, "file names") == (container == "hugging face")
    # The column's codec need not be named again.
    expstore.import_data(path, store, again=True)
    assert packets(store, "obs") == files * 2


def test_picture_files_can_become_video(tmp_path):
    path = table_of_files(tmp_path / "x", [as_file(f, "png") for f in FRONT], "parquet")
    store, result = imported(path, codecs={"obs": "h264"})
    assert says(result, "decoded from png and encoded as h264")
    assert np.abs(store.read()["obs"].astype(int) - FRONT).mean() < 4


@pytest.mark.parametrize("container", ["parquet", "hugging face"])
def test_undeclared_files_are_refused_with_the_codec_to_name(tmp_path, container):
    path = table_of_files(tmp_path / "x", [as_file(f, "jpeg") for f in FRONT], container)
    with pytest.raises(SchemaError, match="--codec obs=jpeg"):
        imported(path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([b"\xff\x00"], "no PNG or JPEG file"),
        ([as_file(FRONT[0], "png"), as_file(FRONT[0, :9], "png")], "received other bytes"),
        ([as_file(FRONT[0], "png")[:200]], "received other bytes"),
        ([as_file(FRONT[0], "png"), None], "only paths"),
    ],
    ids=["no picture", "another size", "cut short", "a path"],
)
def test_files_that_are_not_the_columns_pictures_are_refused(tmp_path, files, message):
    path = table_of_files(tmp_path / "x", files, "hugging face")
    with pytest.raises(SchemaError, match=message):
        expstore.import_data(path, tmp_path / "a", codecs={"obs": "png"})
    assert expstore.open(tmp_path / "a").version == 0


def test_minaris_jpeg_files_are_not_encoded_again(tmp_path):
    files = [as_file(frame, "jpeg") for frame in FRONT]
    with h5py.File(tmp_path / "main_data.hdf5", "w") as root:
        group = root.create_group("episode_0")
        group["actions"] = group["rewards"] = np.ones(STEPS)
        dataset = group.create_dataset("observations", len(files), h5py.vlen_dtype(np.uint8))
        for row, file in enumerate(files):
            dataset[row] = np.frombuffer(file, np.uint8)
    store, _ = imported(tmp_path / "main_data.hdf5", codecs={"obs": "jpeg"})
    assert packets(store, "obs") == files[:-1]
    assert store.steps(next_obs=True).collect()["next_obs"].to_list() == files[1:]


def test_pictures_in_text_are_encoded(tmp_path):
    rows = ({"obs": frame.tolist(), "reward": 1} for frame in FRONT[:3])
    write_lines(tmp_path / "rows.jsonl", *rows)
    batch = {"type": "SampleBatch", "obs": pack(FRONT[:3]), "t": [0, 1, 2], "eps_id": [5] * 3}
    write_lines(tmp_path / "batch.json", batch)
    for name in ("rows.jsonl", "batch.json"):
        store, _ = imported(tmp_path / name, codecs={"obs": "png"})
        assert codecs_of(store) == {"obs": "png"}
        assert (store.read()["obs"] == FRONT[:3]).all()


@pytest.mark.parametrize("shards", ["parquet", "jsonl"])
def test_a_lone_shard_of_video_is_refused(tmp_path, shards):
    with expstore.open(tmp_path / "a", "a").writer(codecs={"obs": "h264"}, format=shards) as writer:
        writer.write({"obs": FRONT, "reward": np.ones(len(FRONT))})
    (shard,) = (tmp_path / "a/steps").iterdir()
    with pytest.raises(SourceError, match=r"a shard of a store.*import the store's folder"):
        imported(shard)


def test_mistakes_in_codecs_are_named(tmp_path):
    source = cameras(tmp_path / "a")
    with pytest.raises(ArgumentError, match="an export to npz cannot encode pictures"):
        expstore.export_data(source, tmp_path / "x", format="npz", codecs={"obs": "h264"})
    with pytest.raises(SchemaError, match="'obs/arm' is float64, which is no picture"):
        expstore.export_data(source, tmp_path / "x", format="expstore", codecs={"obs/arm": "png"})
    assert not (tmp_path / "x").exists()
    with pytest.raises(SchemaError, match="stored with no codec"):
        expstore.import_data(source, cameras(tmp_path / "b"), codecs={"obs": "h264"})
    with pytest.warns(expstore.ExpstoreWarning, match="no effect for 'obs/frnt'"):
        imported(source, codecs={"obs/frnt": "h264"})


def test_alohas_files_are_whole_episodes_whose_padded_jpegs_are_kept(tmp_path):
    files = [as_file(np.full((16, 24, 3), 40 * number, np.uint8), "JPEG") for number in range(4)]
    for number in range(2):
        own = files[2 * number :][:2]
        rows = [np.frombuffer(file.ljust(2000 + number, b"\0"), np.uint8) for file in own]
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file.update({"observations/images/top": rows, "compress_len": [list(map(len, own))]})
            file.update({"observations/qpos": np.ones((2, 14)), "action": np.ones((2, 14))})
    store, result = imported(tmp_path)
    assert store.episodes().collect()["outcome"].to_list() == ["truncated"] * 2
    assert packets(store, "obs/images/top") == files
    assert store.read()["obs"]["images"]["top"].shape == (4, 16, 24, 3)
    assert says(result, "red and blue")
