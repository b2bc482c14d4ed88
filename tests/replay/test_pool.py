"""A stand-alone ring: what it accepts, and how it is pickled, saved and loaded."""

import pickle

import numpy as np
import pytest

import expstore
from expstore.errors import SchemaError, StorageError
from expstore.schema.nesting import map_leaves
from tests.support.batches import assert_holds, assert_same, flat, steps
from tests.support.replay import filled, stacked, traffic
from tests.support.tiers import slow


def row(batch, number):
    return map_leaves(lambda values: values[number], batch)


def without_keys(batch):
    return {name: v for name, v in batch.items() if name not in ("episode", "t", "ring_index")}


@pytest.mark.parametrize("capacity", [1, 2, 7, 30, None])
@pytest.mark.parametrize("chunk", [1, 4, 25])
def test_any_fields_come_back_through_wrap_around(capacity, chunk):
    rng = np.random.default_rng(0)
    written = {
        "goal": {"at": rng.random((25, 2, 3)).astype("f2"), "pair": (np.arange(25, dtype="u8"),)},
        "words": np.array([f"w{n}" for n in range(25)]),
        "odd": np.resize(np.array([np.nan, -0.0, np.inf], "f4"), 25),
        "mask": rng.random((25, 5)) < 0.5,
    }
    ring = expstore.RingBuffer(capacity)
    for start in range(0, 25, chunk):
        if chunk == 1:
            ring.add_step(row(written, start))
        else:
            ring.add(row(written, slice(start, start + chunk)))
        held = slice(max(0, min(start + chunk, 25) - (capacity or 25)), start + chunk)
        assert_holds(ring.all(), row(written | {"ring_index": np.arange(25)}, held))


def test_take_gives_rows_in_the_shape_of_the_indices():
    ring = expstore.RingBuffer(5)
    ring.add(steps(8))
    for indices in ([7, 3, 3], np.array([[4, 5], [6, 7]], "u1"), 6, []):
        assert_holds(
            ring.take(indices), {k: v[np.array(indices, int), ...] for k, v in steps(8).items()}
        )
    for index, reason in [(2, "evicted"), (8, "never filled"), (-1, "never filled")]:
        with pytest.raises(IndexError, match=f"{index} was {reason}; the ring holds 3 to 7"):
            ring.take([4, index])
    with pytest.raises(TypeError, match="integers"):
        ring.take([True, False])


@pytest.mark.parametrize("columns", ["obs", ["obs/a", "obs/b"], lambda name: name[:4] == "obs/"])
def test_columns_are_a_name_a_list_or_a_predicate(columns):
    ring = expstore.RingBuffer(5)
    ring.add({"obs": {"a": [1, 2], "b": [3, 4]}, "reward": [5, 6]})
    for batch in (
        ring.all(columns=columns),
        ring.take([0], columns=columns),
        ring.sample(2, columns=columns),
        ring.sample_sequences(1, 2, columns=columns),
    ):
        assert set(flat(without_keys(batch))) == {"obs/a", "obs/b"}


@pytest.mark.parametrize("capacity", [3, 100])
def test_a_field_added_later_has_its_default_wherever_it_was_not_given(capacity):
    def part(start, **obs):
        given = steps(2, start, ends="truncated")
        return {
            "obs": {"x": given["obs"], **obs},
            "next_obs": {"x": given["next_obs"], **obs},
            "truncated": given["truncated"],
        }

    ring = expstore.RingBuffer(capacity)
    ring.add_field("early", (), "int8", default=-1)
    ring.add(part(0))
    ring.sample(1)
    ring.add_field("late", 2, "float32", default=[1.5, 2.5])
    ring.add_field("obs/y", (), "uint8", default=7)
    ring.add_field("note", (), "string")
    ring.add(part(2, y=[1, 1]) | {"late": np.zeros((2, 2), "f4"), "early": [4, 5]})
    for number in range(2):
        ring.add_step(row(part(4), number))
    y = np.array([7, 7, 1, 1, 7, 7], "u1")
    expected = {
        "obs": {"x": steps(6)["obs"], "y": y},
        "next_obs": {"x": steps(6)["next_obs"], "y": y},
        "early": np.array([-1, -1, 4, 5, -1, -1], "i1"),
        "late": np.array([[1.5, 2.5]] * 2 + [[0, 0]] * 2 + [[1.5, 2.5]] * 2, "f4"),
        "note": np.array([""] * 6),
    }
    assert_holds(ring.all(), row(expected, slice(-capacity, None)))
    assert "late" in ring.sample(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("reward", (), "f4"), "already has"),
        (("next_obs", (), "f4"), "next_obs"),
        (("obs/x", (), "f4"), "both an array"),
        (("x", (0,), "f4"), "shape"),
        (("x", (), object), "use one of"),
        (("x", (), "u1", 300), "outside the range"),
        (("x", (2,), "f4", [1, 2, 3]), r"expected float32\[2\]"),
    ],
)
def test_a_bad_field_is_refused(arguments, message):
    ring = expstore.RingBuffer(5)
    ring.add(steps(2))
    before = ring.all()
    with pytest.raises(expstore.ExpstoreError, match=message):
        ring.add_field(*arguments)
    assert_same(ring.all(), before)


VALUES = [
    *(True, 3, -3, 2**40, 2**63, 2**70, 0.1, 1e300, float("nan"), "a", None, [1], {"x": 1}, (1,)),
    *(np.bool_(1), np.uint8(3), np.int64(2**60 + 1), np.float32(0.1), np.float64(0.1)),
    *(np.float64(1e300), np.array(2, "i2"), np.array(0.1), np.ones(1, "f4"), np.ma.array(1.0)),
]


@pytest.mark.parametrize("name", ["x", "reward", "terminated"])
@pytest.mark.parametrize(
    "dtype", ["float32", *slow("bool", "uint8", "int64", "float16", "float64")]
)
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_familiar_step_is_judged_as_a_first_one_is(name, dtype, is_declared):
    def outcome(add_first, value):
        ring = expstore.RingBuffer(2, dtypes={name: dtype} if is_declared else None)
        add_first(ring, np.zeros(1, dtype))
        try:
            ring.add_step({name: value})
        except SchemaError:
            assert len(ring) == 1
            return None
        return ring.all()[name].tobytes()

    for value in VALUES:
        quick = outcome(lambda ring, first: ring.add_step({name: first[0]}), value)
        assert quick == outcome(lambda ring, first: ring.add({name: first}), value), value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros(3, "f4")}, r"expected float32\[2\], received float32\[3\]"),
        ({"next_obs": np.zeros(2, "f8")}, "permit rounding"),
        ({"new": 1}, "add_field"),
        ({"action": ...}, "lack the ring's column 'action'"),
    ],
)
def test_a_refused_step_leaves_the_episode_as_it_was(change, message):
    ring = expstore.RingBuffer(9)
    for number in range(4):
        step = row(steps(4), number)
        ring.add_step(step)
        with pytest.raises(SchemaError, match=message):
            ring.add_step({k: v for k, v in (step | change).items() if v is not ...})
    assert_holds(ring.sample_sequences(1, 4), row(steps(4) | {"t": np.arange(4)}, None))


def test_declared_dtypes_round_and_must_name_a_column():
    ring = expstore.RingBuffer(9, dtypes={"obs": "float32", "terminated": "float32"})
    for number in range(3):
        ring.add_step({"obs": np.full(2, number / 10), "next_obs": np.full(2, (number + 1) / 10)})
    expected = np.repeat(np.arange(1, 4, dtype="f4")[:, None] / 10, 2, 1)
    assert_holds(ring.all(), {"next_obs": expected, "terminated": np.zeros(3, "f4")})
    with pytest.raises(KeyError, match="no column 'obz'"):
        expstore.RingBuffer(9, dtypes={"obz": "float32"}).add(steps(1))


def test_end_parts_episodes_and_inputs_are_copied():
    ring = expstore.RingBuffer(9)
    obs = np.zeros(1)
    for number in range(4):
        obs[0] = number
        ring.add_step({"obs": obs}, stream="a")
        if number == 1:
            ring.end("a")
    batch = ring.all()
    assert batch["episode"].tolist() == [0, 0, 1, 1]
    assert batch["next_obs"][:, 0].tolist() == [1, 1, 3, 3]
    assert batch["has_next"].tolist() == [True, False, True, False]


@pytest.mark.parametrize("count", [0, 5, 30])
def test_a_pickle_is_a_copy_that_goes_on_alike(count):
    pairs = list(traffic(0, count + 8))
    ring, _ = filled(12, pairs[:count], dtypes={"obs": "float16"})
    ring.add_field("note", (), "string", default="none")
    copy = pickle.loads(pickle.dumps(ring))
    assert_same(copy.all(), ring.all())
    for target in (ring, copy):
        for step, stream in pairs[count:]:
            target.add_step(step, stream=stream)
    assert_same(copy.all(), ring.all())
    assert_same(copy.sample(20, n_step=3), ring.sample(20, n_step=3))


def test_a_pickle_holds_only_the_filled_part():
    ring = expstore.RingBuffer(10**7)
    for step, stream in traffic(0, 20):
        ring.add_step(step, stream=stream)
    assert len(pickle.dumps(ring)) < ring.nbytes + 2500


@pytest.mark.parametrize("with_next_obs", [True, False])
def test_saves_add_up_to_what_a_writer_would_have_stored(place, memory_place, with_next_obs):
    store = place.open("a")
    direct = expstore.open(f"{memory_place.uri} direct", "a")
    ring = expstore.RingBuffer(16)
    pairs = list(traffic(0, 60, with_next_obs=with_next_obs))
    with direct.writer() as writer:
        for number, (step, stream) in enumerate(pairs):
            ring.add_step(step, stream=stream)
            writer.write(stacked([step]), stream=stream)
            if number % 15 == 14:
                assert (ring.save_latest(store), ring.save_latest(store)) == (15, 0)

    def by_reward(dataset):
        batch = dataset.read()
        del batch["episode"]
        return row(batch, np.argsort(batch["reward"]))

    assert_same(by_reward(store), by_reward(direct))
    assert len(store.episodes().collect()) == len(direct.episodes().collect())


def test_evicted_unsaved_rows_are_an_error_and_never_bridged(store):
    ring = expstore.RingBuffer(3)
    ring.add({"obs": [0, 1]})
    ring.save_latest(store.uri)
    ring.add({"obs": [2, 3, 4, 5, 6]})
    with pytest.raises(RuntimeError, match="2 rows were evicted before they were saved"):
        ring.save_latest(store)
    assert ring.save_latest(store, allow_gaps=True) == 3
    saved = store.read()
    assert saved["obs"].tolist() == [0, 1, 4, 5, 6]
    assert saved["has_next"].tolist() == [True, False, True, True, False]
    assert store.episodes().collect()["is_fragment"].to_list() == [None, True]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_save_that_failed_stores_each_row_once_when_repeated(
    store, tmp_path, monkeypatch, elsewhere
):
    ring = expstore.RingBuffer(20)
    ring.add(steps(5))

    def refuse(self, path, data):
        raise StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(type(store._state.log.folder), "write", refuse)
        with pytest.raises(OSError, match="disk is full"):
            ring.save_latest(store)
    ring.add(steps(3, 5))
    target = expstore.open(tmp_path / "other", "a") if elsewhere else store
    assert ring.save_latest(target) == 8
    assert_holds(target.read(), steps(8) | {"t": np.arange(8)})


def test_loading_brings_a_pool_back_and_is_not_saved_again(store):
    ring = expstore.RingBuffer(20)
    ring.add(steps(4, ends="terminated") | {"note": list("abcd")})
    ring.save_latest(store)
    ring.add_field("late", (), "int8", default=5)
    ring.add(steps(3, 4) | {"note": list("efg"), "late": [1, 2, 3]})
    ring.save_latest(store)

    again = expstore.RingBuffer(20)
    again.add_field("late", (), "int8", default=5)
    assert again.load(store.uri) == 7
    assert_same(again.all(), ring.all())
    again.add(steps(2, 7) | {"note": list("hi")})
    assert again.load(store) == 7
    assert again.all()["episode"].tolist() == [0] * 4 + [1] * 3 + [2] * 2 + [3] * 4 + [4] * 3
    assert (again.save_latest(store), len(store)) == (2, 9)

    small = expstore.RingBuffer(2, dtypes={"reward": "float32"})
    assert small.load(store, fill={"late": 0}) == 2
    assert_holds(small.all(), {"reward": np.array([7, 8], "f4"), "late": np.array([5, 5], "i1")})


def test_loading_what_does_not_fit_adds_nothing(store):
    with store.writer() as writer:
        writer.write(steps(3))
    for own, message in [({"goal": [1]}, "'goal'"), ({"reward": np.ones(1, "f4")}, "rounding")]:
        ring = expstore.RingBuffer(9)
        ring.add(steps(1) | own)
        with pytest.raises(SchemaError, match=message):
            ring.load(store)
        assert len(ring) == 1


def test_a_datasets_ring_takes_online_steps_beside_its_own(store, memory_place):
    with store.writer() as writer:
        writer.write(steps(3))
        writer.flush()
        ring = store.ring(seed=0)
        ring.add(steps(3, 100))
        writer.write(steps(3, 3))
    assert ring.refresh() == 3
    assert ring.sample_sequences(1, 6)["reward"].tolist() == [[0, 1, 2, 3, 4, 5]]
    assert len(set(ring.all()["episode"])) == 2
    online = memory_place.open("a")
    assert ring.save_latest(online) == 3
    assert_holds(online.read(), steps(3, 100))
    ring.add(steps(2, 103))
    assert (ring.save_latest(store), ring.refresh(), len(store)) == (2, 0, 8)
    with pytest.raises(SchemaError, match="no column 'next_obs'"):
        store.ring(columns=["obs", "action", "reward"]).add(steps(1))


def test_fields_of_every_width_come_back():
    random = np.random.default_rng(0)
    batch = {f"w{n}": random.integers(256, size=(150, n), dtype=np.uint8) for n in range(1, 131)}
    ring = expstore.RingBuffer(150)
    ring.add(batch)
    drawn = ring.sample(200)
    for name, values in batch.items():
        np.testing.assert_array_equal(drawn[name], values[drawn["ring_index"]], name)
