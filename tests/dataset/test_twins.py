"""Cells behave as plain numbers do, wherever rows are cut, cached, evicted or drawn."""

import pickle

import polars as pl
import pytest

import expstore
from expstore import Codec, Goal
from expstore.replay import shuffled
from expstore.storage.shards.jsonl import reading
from tests.support.batches import assert_same, flat
from tests.support.cells import DTYPES, assert_stands_for, traffic, with_cells

pytestmark = pytest.mark.slow

PLANS = [
    {},
    {"n_step": 3},
    {"offsets": {"obs": [-2, 0, 5], "next_obs": [0, 1], "tokens": range(9), "blob": [-1]}},
    {"goals": {"goal": Goal(future=2, final=1, random=1)}, "offsets": {"goal": [-1, 0]}},
]
CODECS = {
    "h264": Codec("h264", gop=4),
    "av1": Codec("av1", gop=3),
    "jpeg": Codec("jpeg"),
    "png": Codec("png"),
}


def write_both(folder, codec, seed=0, count=150, **options):
    """A twin store and the real one, with the same flushes."""
    stores = [expstore.open(folder / name, "a") for name in ("twin", "real")]
    twin = stores[0].writer(**options)
    real = stores[1].writer(dtypes=DTYPES, codecs={"obs": codec}, **options)
    with twin, real:
        for number, (stream, row) in enumerate(traffic(seed, count)):
            twin.write(row, stream=stream)
            real.write(with_cells(row), stream=stream)
            if number % 47 == 20:
                twin.flush()
                real.flush()
    return [expstore.open(store.uri, "a") for store in stores]


def assert_sample_alike(twin, real):
    assert_stands_for(twin.all(), real.all())
    for plan in PLANS:
        assert_stands_for(twin.sample(60, **plan), real.sample(60, **plan))
    for options in ({"pad": "end"}, {"across_episodes": True, "pad": "start"}):
        assert_stands_for(*(ring.sample_sequences(9, 6, **options) for ring in (twin, real)))


def assert_epoch_matches(twin, real, **options):
    """An epoch has every row once, with what a ring of the twin has around it."""
    ring = twin.ring()
    held = ring.all()
    index_of = dict(
        zip(zip(held["episode"], held["t"], strict=True), held["ring_index"], strict=True)
    )
    drawn = []
    for batch in real.batches(16, **options):
        indices = [index_of[step] for step in zip(batch["episode"], batch["t"], strict=True)]
        expected = ring.take(indices, offsets=options.get("offsets"))
        del expected["has_next"], expected["ring_index"], batch["ring_index"]
        assert_stands_for(expected, batch)
        drawn += indices
    assert sorted(drawn) == list(range(len(ring)))


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("parquet", "h264"),
        ("jsonl", "h264"),
        ("jsonl", "av1"),
        ("parquet", "jpeg"),
        ("jsonl", "png"),
    ],
)
def test_every_reader_gives_the_cells_that_were_written(tmp_path, format, codec, tiny_row_groups):
    twin, real = write_both(tmp_path, CODECS[codec], format=format, max_rows=64)
    assert [len(store.files()) for store in (twin, real)] == [4, 4]
    assert_stands_for(twin.read(), real.read())
    assert_stands_for(*(store.ring(seed=1).sample_episodes(3) for store in (twin, real)))
    assert_epoch_matches(twin, real, capacity=40)


@pytest.mark.parametrize(("seed", "capacity"), [(0, None), (1, 37), (2, 37)])
def test_windows_and_goals_meet_the_same_jumps(tmp_path, seed, capacity, tiny_row_groups):
    stores = write_both(tmp_path, CODECS["h264"], seed, max_rows=50)
    twin, real = (store.ring(capacity, seed=seed) for store in stores)
    assert_sample_alike(twin, real)
    assert_sample_alike(*(pickle.loads(pickle.dumps(ring)) for ring in (twin, real)))
    # Without the camera, its jumps show only in the seams.
    rings = [store.ring(columns=["tokens"], seed=seed) for store in stores]
    assert_stands_for(*(ring.sample(99, offsets={"tokens": range(-9, 9)}) for ring in rings))


def test_a_ring_that_follows_a_live_writer_wraps_around_its_packets(tmp_path):
    stores = [expstore.open(tmp_path / name, "a") for name in ("twin", "real")]
    twin = stores[0].writer()
    real = stores[1].writer(dtypes=DTYPES, codecs={"obs/camera": CODECS["h264"]})
    rings = [store.ring(25, seed=0) for store in stores]
    with twin, real:
        for number, (stream, row) in enumerate(traffic(5, 200, streams=2), 1):
            twin.write(row, stream=stream)
            real.write(with_cells(row), stream=stream)
            if number % 20 == 0:
                twin.flush()
                real.flush()
                assert [ring.refresh() for ring in rings] == [20, 20]
                assert_sample_alike(*rings)


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_ring_takes_cells_from_add_and_saves_them(tmp_path, loads_first):
    """Loading first makes it a ring of packets. Otherwise it decodes what it loads."""
    stores = write_both(tmp_path, CODECS["h264"], count=30)
    twin = expstore.RingBuffer(40, seed=0, path=tmp_path / "twin.ring")
    real = expstore.RingBuffer(40, seed=0, path=tmp_path / "real.ring", dtypes=DTYPES)
    targets = [expstore.open(tmp_path / name, "a") for name in ("saved twin", "saved")]
    for number, (stream, row) in enumerate(traffic(1, 150)):
        if number == (0 if loads_first else 60):
            assert [twin.load(stores[0]), real.load(stores[1])] == [30, 30]
        twin.add(row, stream=stream)
        real.add(with_cells(row), stream=stream)
        if number % 10 == 9:
            assert [twin.save_latest(targets[0]), real.save_latest(targets[1])] == [10, 10]
        if number % 50 == 49:
            assert_sample_alike(twin, real)
    assert_stands_for(targets[0].read(), targets[1].read())
    assert targets[1].schema["obs/camera"].codec is None

    assert_stands_for(twin.all(), pickle.loads(pickle.dumps(real)).all())
    real.flush()
    assert_stands_for(twin.all(), expstore.RingBuffer(40, path=tmp_path / "real.ring").all())


def test_compaction_and_delete_move_packets_and_decode_none(
    tmp_path, format, tiny_row_groups, decoded_packets, monkeypatch
):
    monkeypatch.setattr(reading, "_READ_BYTES", 1000)
    twin, real = write_both(tmp_path, CODECS["h264"], format=format, max_rows=31)
    for store in (twin, real):
        store.delete(pl.col("episode") % 3 == 0)
    packets = real.steps(next_obs=True).sort("episode", "t").collect()
    fingerprint = real.fingerprint()
    assert real.compact().shards_added == 1
    real.verify()
    assert real.steps(next_obs=True).sort("episode", "t").collect().equals(packets)
    assert real.fingerprint() == fingerprint
    assert not decoded_packets
    assert_stands_for(twin.read(), real.read())
    assert_epoch_matches(twin, real, capacity=30, offsets={"obs": [-3, 0, 4]})


def test_readers_agree_to_the_last_bit_of_a_lossy_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffled, "_MOST_POOL_ROWS", 21)
    _, real = write_both(tmp_path, CODECS["h264"])
    steps = flat(real.read())
    row_of = {step: row for row, step in enumerate(zip(steps["episode"], steps["t"], strict=True))}
    for batch in map(flat, [real.ring().sample(200), *real.batches(16, capacity=999)]):
        rows = [row_of[step] for step in zip(batch["episode"], batch["t"], strict=True)]
        for name in ("obs/camera", "next_obs/camera"):
            assert_same(batch[name], steps[name][rows])


def test_mixtures_pad_to_the_longest_cell_of_all_their_parts(tmp_path):
    stores = write_both(tmp_path, CODECS["jpeg"])
    twin, real = (
        expstore.Mixture([(store.ring(seed=0), 3), (store.ring(9, seed=1), 1)]) for store in stores
    )
    for size in (1, 2, 3, 5):
        assert_stands_for(twin.sample(size, **PLANS[2]), real.sample(size, **PLANS[2]))
    twin, real = (
        expstore.Mixture([(store.ring(seed=0), 1), (store.ring(seed=1), 1)]) for store in stores
    )
    assert_stands_for(twin.sample_episodes(2), real.sample_episodes(2))
    twin, real = (
        expstore.MixedBatches([(s.batches(2, capacity=999, seed=n), n) for n in (1, 9)])
        for s in stores
    )
    for _ in range(10):
        assert_stands_for(next(twin), next(real))
