"""Pictures come back from a ring bit for bit, and take little room in it."""

import pickle

import numpy as np
import pytest

import expstore
from tests.support.batches import assert_holds, assert_same
from tests.support.replay import Model, add, stacked
from tests.support.tiers import slow


def film(rng, count, shape, dtype="u1"):
    """A noisy background that sometimes changes, with a few spots and lines that always do."""
    frames = np.empty((count, *shape), dtype)
    for number, frame in enumerate(frames.reshape(count, -1)):
        if number % 60 == 0:
            background = rng.integers(200, size=frame.size)
        background[rng.integers(frame.size, size=2)] = 201
        frame[:] = background
        frame[rng.integers(frame.size) :][: rng.integers(40)] = rng.integers(256)
        frame[-1] = number % 3
    return frames


def stacks(frames, depth, join):
    padded = np.concatenate([np.repeat(frames[:1], depth - 1, 0), frames])
    return np.stack([join(list(padded[n : n + depth])) for n in range(len(frames))])


LAYOUTS = {
    "first": ((40, 40), "u1", 4, np.stack),
    "last": ((40, 40), "u1", 4, lambda frames: np.stack(frames, -1)),
    "three last": ((40, 40), "u1", 3, lambda frames: np.stack(frames, -1)),
    "newest first": ((40, 40), "u1", 4, lambda frames: np.stack(frames[::-1])),
    "odd size": ((35, 37), "u1", 4, np.stack),
    "odd size last": ((35, 37), "u1", 2, lambda frames: np.stack(frames, -1)),
    "colour frames": ((24, 24, 3), "u1", 4, np.stack),
    "colour planes first": ((3, 40, 40), "u1", 3, np.concatenate),
    "colour planes last": ((40, 40, 3), "u1", 4, lambda frames: np.concatenate(frames, -1)),
    "floats last": ((20, 20), "f4", 4, lambda frames: np.stack(frames, -1)),
    "no stack": ((50, 50), "u1", 1, np.concatenate),
}


def episodes_of(obs, ends):
    flags = np.zeros(len(obs) - 1, bool)
    return {"obs": obs[:-1], "next_obs": obs[1:], "terminated": flags, "truncated": flags | ends}


# Every layout is added in batches and step by step. The extremes of capacity need only a few.
SWEEP = [
    ("first", 40, 90),
    ("last", 40, 90),
    *slow(*((layout, 40, 90) for layout in LAYOUTS if layout not in ("first", "last"))),
    *slow(*((layout, 40, 1) for layout in LAYOUTS)),
    *slow(
        *(
            (layout, capacity, chunk)
            for layout in ("first", "last", "no stack")
            for capacity, chunk in [(1, 1), (3, 5), (500, 16)]
        )
    ),
]


@pytest.mark.parametrize(("layout", "capacity", "chunk"), SWEEP)
def test_pictures_come_back_bit_for_bit_through_eviction(layout, capacity, chunk):
    shape, dtype, depth, join = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    films = [stacks(film(rng, 200, shape, dtype), depth, join) for _ in range(3)]
    pairs = []
    places = [0, 0, 0]
    for stream in rng.choice(3, size=270, p=[0.55, 0.4, 0.05]).tolist():
        obs, next_obs = films[stream][places[stream] : places[stream] + 2]
        step = {"obs": obs, "next_obs": next_obs, "terminated": rng.random() < 0.03}
        pairs.append((step | {"truncated": False, "map": next_obs[::-1]}, stream))
        places[stream] += 2 if rng.random() < 0.05 else 1

    ring = expstore.RingBuffer(capacity, seed=0)
    model = Model(capacity)
    for start in range(0, len(pairs), chunk):
        add(ring, model, pairs[start : start + chunk])
        if start % 30 == 0:
            assert_holds(ring.all(), stacked([model.steps[n] for n in model.held]))
            ring = pickle.loads(pickle.dumps(ring)) if start % 90 == 0 else ring

    batch = ring.sample_sequences(30, 3, pad="end")
    for indices, padding, obs in zip(
        batch["ring_index"], batch["is_padding"], batch["next_obs"], strict=True
    ):
        assert indices[~padding].tolist() == model.path(indices[0], 3)
        assert_same(obs[~padding], np.stack([model.next_obs(n) for n in indices[~padding]]))
        assert not obs[padding].any()


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "no stack"])
@pytest.mark.parametrize("chunk", [*slow(1), 500])
def test_frames_of_noise_are_held_once_and_cost_no_more_than_raw(layout, chunk):
    shape, dtype, depth, join = LAYOUTS[layout]
    frames = np.random.default_rng(0).integers(256, size=(501, *shape), dtype="u1").astype(dtype)
    written = episodes_of(stacks(frames, depth, join), False)
    ring = expstore.RingBuffer(400)
    for start in range(0, 500, chunk):
        ring.add({name: values[start : start + chunk] for name, values in written.items()})
    assert_holds(ring.all(), {name: values[-400:] for name, values in written.items()})
    assert ring.nbytes / 400 < 1.12 * frames[0].nbytes + 80


def test_the_file_stops_growing_while_a_quiet_stream_holds_on_to_old_frames():
    rng = np.random.default_rng(0)
    ring = expstore.RingBuffer(50)
    still = rng.integers(256, size=(40, 40), dtype="u1")
    sizes = []
    for number in range(4000):
        ring.add_step({"obs": rng.integers(256, size=(40, 40), dtype="u1")})
        if number % 20 == 0:
            ring.add_step({"obs": still}, stream=1)
            assert_same(ring.last(1)["obs"][0], still)
        sizes.append(sum(table.array.nbytes for table in ring._rows.tables))
    assert sizes[-1] == sizes[500] < 4 * 50 * still.nbytes


def test_frames_that_differ_in_any_one_byte_are_told_apart():
    frames = np.zeros((1030, 1, 1030), "u1")
    frames[np.arange(1030), 0, np.arange(1030)] = 128
    ring = expstore.RingBuffer(None)
    ring.add({"obs": frames})
    assert_same(ring.all()["obs"], frames)


def test_a_field_can_be_added_beside_pictures():
    obs = stacks(film(np.random.default_rng(0), 21, (40, 40)), 4, np.stack)
    ring = expstore.RingBuffer(8)
    ring.add({"image": obs[:10]})
    ring.add_field("obs", obs.shape[1:], "uint8", default=3)
    ring.add({"image": obs[10:14], "obs": obs[:4]})
    assert_holds(
        ring.all(), {"image": obs[6:14], "obs": np.concatenate([np.full_like(obs[:4], 3), obs[:4]])}
    )


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, -1])
def test_an_atari_step_takes_under_a_kilobyte(store, axis):
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    env = gym.make("ALE/MsPacman-v5", obs_type="grayscale")
    frames = [env.reset(seed=0)[0]] + [env.step(n // 9 % 9)[0] for n in range(400)]
    obs = stacks(np.stack(frames)[:, :168:2, 38:122], 4, lambda frames: np.stack(frames, axis))
    written = episodes_of(obs, np.arange(400) == 399)
    with store.writer(max_rows=150) as writer:
        writer.write(written)
    ring = store.ring(seed=0)
    batch = ring.sample(64, n_step=3)
    assert_holds(batch, {"obs": obs[batch["t"]], "next_obs": obs[np.minimum(batch["t"] + 3, 400)]})
    assert ring.nbytes / len(ring) < 1000
