"""Columns with a codec: what they take, what they cost, and what they refuse."""

import io
import struct
import sys
import tracemalloc
import zlib
from collections import Counter

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import expstore
from expstore import Codec, Goal
from expstore.errors import ArgumentError, DamageError, MissingExtraError, SchemaError
from expstore.replay import shuffled
from expstore.storage.shards.parquet import cutting, files
from expstore.writer.pipeline import clip_encoder, live
from tests.support import forgery
from tests.support.batches import assert_same, warns_once
from tests.support.cells import numbers_in, picture
from tests.support.scenes import as_file


def film(count, start=0):
    """One episode, whose pictures spell their numbers."""
    pictures = np.stack([picture(number) for number in range(start, start + count + 1)])
    return {"obs": pictures, "reward": np.ones(count), "terminated": np.arange(count) == count - 1}


def filmed(store, codec, count, episodes=1, **options):
    with store.writer(codecs={"obs": codec}, **options) as writer:
        for episode in range(episodes):
            writer.write_episode(film(count, episode * (count + 1)))
    store.refresh()
    return store


@pytest.mark.parametrize("codec", ["png", "jpeg", "h264", "av1"])
@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 1), (1, 9, 7), (3, 9, 7), (9, 7, 3)])
def test_pictures_come_back_in_the_shape_that_was_written(store, codec, shape):
    greys = np.arange(40, 200, 40, dtype=np.uint8)
    pictures = np.broadcast_to(greys.reshape(4, *[1] * len(shape)), (4, *shape))
    with store.writer(codecs={"depth": codec}) as writer:
        writer.write({"depth": pictures})
    store.refresh()
    for found in (store.read()["depth"], store.ring().all()["depth"]):
        assert (found.dtype, found.shape) == (pictures.dtype, pictures.shape)
        np.testing.assert_allclose(found.astype(int), pictures, atol=0 if codec == "png" else 4)


@pytest.mark.parametrize("codec", ["png", "jpeg"])
def test_files_are_stored_untouched_beside_arrays(store, format, codec):
    files = [as_file(picture(number), codec) for number in range(4)]
    with store.writer(format=format, codecs={"obs": codec}) as writer:
        writer.write({"obs": files[:2], "next_obs": files[1:3]})
        writer.write({"obs": pa.array(files[2:3]), "next_obs": [bytearray(files[3])]})
        writer.write({"obs": [picture(9)]}, stream=1)
    store.refresh()
    assert store.steps().collect()["obs"].to_list()[:3] == files[:3]
    assert numbers_in(store.read()["next_obs"]).tolist() == [1, 2, 3, 9]
    assert store.ring().sample_sequences(1, 3)["t"].tolist() == [[0, 1, 2]]


def test_a_ring_saves_the_files_that_it_was_given_as_they_are(store):
    ring = expstore.RingBuffer(9)
    ring.load(filmed(store, "jpeg", 2))
    file = as_file(picture(7), "jpeg")
    ring.add({"obs": [file], "next_obs": [file], "reward": [1.0]})
    assert ring.save_latest(store) == 1
    assert store.steps().collect()["obs"][-1] == file


def test_a_column_keeps_its_codec(store):
    filmed(store, Codec("h264", gop=5), 3)
    with store.writer() as writer:
        writer.write_episode(film(3, start=4))
    store.writer(codecs={"obs": "h264"}).close()
    for other in ("av1", Codec("h264", gop=6)):
        with pytest.raises(SchemaError, match=r"'obs' is stored as h264\(crf=\d+, gop=5\), not as"):
            store.writer(codecs={"obs": other})
    store.refresh()
    assert store.schema["obs"].codec == Codec("h264", gop=5).with_defaults()
    assert numbers_in(store.read()["obs"]).tolist() == [0, 1, 2, 4, 5, 6]


def test_a_column_that_another_writer_made_lossless_takes_no_codec(store):
    with store.writer(codecs={"obs": "jpeg"}) as late:
        with store.writer() as early:
            early.write_episode(film(2))
        with pytest.raises(SchemaError, match="is stored with no codec"):
            late.write_episode(film(2))


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    file = as_file(picture(0), "png")
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("codec", "rows", "message"),
    [
        ("h264", np.zeros((1, 8, 8), np.float32), "float32.* is no picture for h264"),
        ("jpeg", np.zeros((1, 8), np.uint8), "is no picture for jpeg"),
        ("jpeg", np.zeros((1, 8, 8), np.uint16), "is no picture for jpeg"),
        ("h264", [picture(0), picture(0)[1:]], "h264 takes pictures of one size"),
        ("png", ["text"], "is no picture for png"),
        ("h264", [as_file(picture(0), "jpeg")], "h264 takes pictures as arrays"),
        ("jpeg", [as_file(picture(0), "png")], "expected a jpeg file"),
        ("jpeg", [b""], "expected a jpeg file"),
        ("png", [as_file(picture(0), "png")[:-30]], "received other bytes"),
        ("jpeg", [as_file(picture(0), "jpeg")[:-30]], "expected a jpeg file"),
        ("png", [as_file(picture(0), "png"), as_file(picture(0)[1:], "png")], "other bytes"),
        ("png", [as_file(picture(0), "png"), huge_png()], "received other bytes"),
        ("png", [huge_png()], "a row must hold between"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_picture_is_refused_and_nothing_is_lost(store, codec, rows, message):
    with store.writer(codecs={"camera": codec}) as writer:
        writer.write({"reward": [1.0]})
        with pytest.raises(SchemaError, match=message):
            writer.write({"camera": rows})
        writer.write({"reward": [2.0], "camera": [picture(5)]})
    store.refresh()
    steps = store.read(fill={"camera": 0})
    assert steps["reward"].tolist() == [1.0, 2.0]
    assert numbers_in(steps["camera"]).tolist() == [0, 5]
    assert_same(store.ring(fill={"camera": 0}).all()["camera"], steps["camera"])


def test_a_codec_that_no_column_gets_is_reported(store):
    with warns_once("for 'ob' .did you mean 'obs'"), store.writer(codecs={"ob": "png"}) as writer:
        writer.write_episode(film(1))
    with warns_once("no part of that is a picture"), store.writer(codecs={"arm": "png"}) as writer:
        writer.write({"arm": {"angle": [0.5]}})
    with pytest.raises(ArgumentError, match="'next_obs' has the codec of 'obs'"):
        store.writer(codecs={"next_obs": "png"})


def test_without_the_extra_only_pictures_are_refused(store, monkeypatch):
    filmed(store, "h264", 5, episodes=2, max_rows=4)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingExtraError, match="video"):
        store.writer(codecs={"other": "av1"})
    with store.writer() as writer:
        with pytest.raises(MissingExtraError, match="video"):
            writer.write_episode(film(2))
        writer.write({"reward": [3.0]})
    assert store.compact().shards_added == 1
    assert store.read(columns="reward")["reward"].sum() == 13


def test_small_columns_decode_no_picture(store, format, decoded_packets):
    filmed(store, "h264", 20, episodes=3, format=format, max_rows=25)
    plan = {"offsets": {"reward": range(4)}, "goals": {"goal": Goal(future=1, column="reward")}}
    store.ring().sample(9, columns=["reward"], **plan)
    assert sum(len(b["t"]) for b in store.batches(9, capacity=30, columns="reward", **plan)) == 60
    assert store.sql("select sum(reward) from steps").item() == 60
    assert store.stats(columns="reward")["reward"]["count"] == 60
    assert len(store.where(pl.col("episode_return") > 0)) == 60
    assert not decoded_packets
    assert store.stats(columns="obs")["obs"]["count"] == 60
    assert len(decoded_packets) == 60


def test_a_ring_decodes_only_as_far_as_the_drawn_picture(store, decoded_packets):
    ring = filmed(store, Codec("h264", gop=8), 40).ring()
    assert not decoded_packets
    ring.take([18, 18, 17], columns=["obs", "next_obs"])
    assert decoded_packets == store.steps().collect()["obs"].to_list()[16:20]
    assert ring.nbytes < 40 * picture(0).nbytes // 4


def test_batches_are_not_overwritten_and_out_takes_pictures(store):
    ring = filmed(store, "h264", 30).ring(seed=0)
    batches = [ring.sample(4) for _ in range(9)]
    for batch in batches:
        assert numbers_in(batch["obs"]).tolist() == batch["t"].tolist()
    pictures = batches[0]["next_obs"]
    ring.sample(4, out=batches[0])
    assert numbers_in(pictures).tolist() == (batches[0]["t"] + 1).tolist()


def test_an_epoch_decodes_each_clip_about_once_and_resumes(store, decoded_packets, monkeypatch):
    monkeypatch.setattr(shuffled, "_MOST_POOL_ROWS", 100)
    filmed(store, Codec("h264", gop=8), 96, episodes=5)
    batches = store.batches(32, capacity=999, columns="obs")
    first = next(batches)
    state = batches.state_dict()
    epoch = numbers_in(np.concatenate([batch["obs"] for batch in [first, *batches]]))
    assert len(set(epoch.tolist())) == len(epoch) == 480
    # Only a clip that lies across the end of a pool is decoded twice.
    assert 480 <= len(decoded_packets) <= 480 + 4 * 8
    assert max(Counter(zip(first["episode"], first["t"] // 8, strict=True)).values()) < 8
    assert len(set(first["episode"].tolist())) > 2

    resumed = store.batches(7, capacity=999, columns="obs")
    resumed.load_state_dict(state)
    assert_same(numbers_in(np.concatenate([batch["obs"] for batch in resumed])), epoch[32:])


@pytest.mark.slow
def test_many_streams_of_large_pictures_still_make_whole_clips(store, monkeypatch):
    """A chunk has only one row of each stream here, and memory must not grow with the rows."""
    monkeypatch.setattr(live, "_CHUNK_BYTES", 2**18)
    frames = np.zeros((4, 128, 128, 3), np.uint8)
    with store.writer(codecs={"obs": Codec("h264", gop=5)}) as writer:
        writer.write({"obs": frames, "next_obs": frames + 1}, stream=np.arange(4))
        tracemalloc.start()
        for t in range(1, 100):
            writer.write({"obs": frames + t, "next_obs": frames + t + 1}, stream=np.arange(4))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30 * frames.nbytes
    (path,) = expstore.open(store.uri).files()
    shard = pq.read_table(path)
    coder = expstore.schema.columns.coder_of(expstore.open(store.uri).schema["obs"])
    assert sum(map(coder.is_key, shard["obs"].to_pylist())) == 4 * 20
    assert len(shard["final_obs"].drop_null()) == 4


@pytest.mark.parametrize("damage", ["cut short", "no key frame"])
def test_a_damaged_packet_raises(memory_place, damage):
    store = filmed(memory_place.open("a"), Codec("h264", gop=3), 3)
    table = pq.read_table(io.BytesIO(memory_place.read(memory_place.paths("steps")[0])))
    key, *others = table["obs"].to_pylist()
    packets = [key[: len(key) // 2] if damage == "cut short" else others[0], *others]
    table = table.set_column(table.column_names.index("obs"), "obs", pa.array(packets))
    forgery.forge(memory_place, "steps", forgery.parquet(table, use_dictionary=False))
    store = memory_place.open()
    for read in (
        store.read,
        lambda: store.ring().all(),
        lambda: list(store.batches(3, capacity=9)),
    ):
        with pytest.raises(DamageError, match="is damaged"):
            read()
    assert store.read(columns="reward")["reward"].sum() == 3


def noise(count):
    return np.random.default_rng(0).integers(100, 140, (count, 240, 320, 3), np.uint8)


@pytest.mark.slow
def test_a_lossless_camera_that_barely_shrinks_is_told_once_what_would(store):
    advice = r"'obs/wrist' barely shrink.* about 6\d%.*codecs=\{'obs/wrist': 'h264'\}"
    with warns_once(advice), store.writer() as writer:
        for _ in range(4):
            writer.write({"obs": {"wrist": noise(50), "screen": noise(50) // 200}})
            writer.flush()
    assert len(expstore.open(store.uri)) == 200


@pytest.mark.parametrize(("gop", "streams"), [(1000, 1), (5, 20)])
def test_large_rows_that_waited_for_their_clips_can_be_read(store, monkeypatch, gop, streams):
    """The masks compress to nothing, so only their raw size can call for more row groups."""
    monkeypatch.setattr(files, "MAX_BLOCK_BYTES", 2**22)
    for module in (cutting, clip_encoder):
        monkeypatch.setattr(module, "MAX_UNCUT_BYTES", 2**19)
    masks = np.zeros((1, 256, 256), np.uint8)
    with store.writer(codecs={"camera": Codec("h264", gop=gop)}) as writer:
        for number in range(100):
            step = {"camera": [picture(number)], "mask": masks}
            writer.write(step, stream=number * streams // 100)
    store.refresh()
    assert numbers_in(store.read()["camera"]).tolist() == list(range(100))


@pytest.mark.slow
def test_rows_that_wait_for_their_clips_are_held_at_most_twice(store, monkeypatch):
    monkeypatch.setattr(live, "_CHUNK_BYTES", 2**19)
    masks = np.zeros((4, 256, 256), np.uint8)
    step = {"camera": np.stack([picture(1)] * 4), "mask": masks}
    with store.writer(codecs={"camera": Codec("h264", gop=1000)}) as writer:
        tracemalloc.start()
        for _ in range(100):
            writer.write(step, stream=np.arange(4))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 2.4 * 100 * masks.nbytes


@pytest.mark.parametrize("chunk_bytes", [1, 2**20])
def test_a_jump_in_another_part_of_obs_adds_none_to_a_camera(store, monkeypatch, chunk_bytes):
    monkeypatch.setattr(live, "_CHUNK_BYTES", chunk_bytes)
    noise = np.random.default_rng(0).integers(0, 20, (13, 15, 48, 3), np.uint8)
    frames = film(12)["obs"] + noise
    with store.writer(codecs={"obs": Codec("h264", gop=4)}) as writer:
        for t in range(12):
            obs = {"camera": frames[t : t + 1], "goal": [t // 2]}
            writer.write({"obs": obs, "next_obs": obs | {"camera": frames[t + 1 : t + 2]}})
    store.refresh()
    steps = store.read()
    assert numbers_in(steps["next_obs"]["camera"]).tolist() == list(range(1, 13))
    assert_same(steps["next_obs"]["camera"][:-1], steps["obs"]["camera"][1:])


@pytest.mark.parametrize("codec", ["jpeg", Codec("h264", gop=3)])
def test_a_frozen_camera_keeps_no_evicted_packets(store, codec):
    ring = store.ring(40)
    noise = np.random.default_rng(0).integers(0, 256, (100, 32, 32, 3), np.uint8)
    sizes = []
    with store.writer(codecs={"camera": codec}) as writer:
        for frames in np.split(noise, 10):
            writer.write({"camera": frames * 0}, stream=0)
            writer.write({"camera": frames}, stream=1)
            writer.flush()
            ring.refresh()
            sizes.append(ring.nbytes)
    assert sizes[-1] < 1.5 * sizes[2]
