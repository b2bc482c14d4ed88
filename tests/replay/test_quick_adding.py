"""`add`, `add_step` and `add_rollout` give the same rows by the quick path as by the general."""

import errno
import itertools
import os
import pickle
import sys

import numpy as np
import pytest

import expstore
from expstore.errors import ArgumentError, SchemaError, StorageError
from expstore.schema.nesting import map_leaves
from tests.support import forms
from tests.support.batches import assert_same, steps
from tests.support.calls import count_calls
from tests.support.forms import by_general_path, outcome
from tests.support.replay import Model, back_links, stacked
from tests.support.tiers import slow

LANES = 4


def lane_steps(rng, with_next_obs):
    """The endless steps of one env, with both flags and with jumps."""
    number = int(rng.integers(1000))
    while True:
        step = {name: values[0] for name, values in steps(1, number).items()}
        step |= {flag: rng.random() < 0.1 for flag in ("terminated", "truncated")}
        if not with_next_obs:
            del step["next_obs"]
        yield step
        number += 5 if rng.random() < 0.15 else 1


def dressed(batch):
    """The batch with observations that nest, and have a picture and a string."""

    def parts(obs):
        number = obs[:, 0].astype("u2")
        picture = np.broadcast_to(number[:, None, None], (len(obs), 32, 32))
        return {"x": obs, "more": (picture, number.astype(str))}

    return batch | {name: parts(batch[name]) for name in ("obs", "next_obs") if name in batch}


def assert_like_model(ring, model):
    rows = ring.all()
    assert rows["ring_index"].tolist() == list(model.held)
    assert back_links(ring) == [model.back_links[index] for index in model.held]
    next_obs = rows["next_obs"]["x"] if isinstance(rows["next_obs"], dict) else rows["next_obs"]
    for row, index in enumerate(model.held):
        expected = model.next_obs(index)
        assert rows["reward"][row] == model.steps[index]["reward"]
        assert rows["has_next"][row] == (expected is not None)
        assert expected is None or next_obs[row].tolist() == expected.tolist()


def assert_same_rings(ring, other):
    assert_same(ring.all(), other.all())
    assert back_links(ring) == back_links(other)


@pytest.mark.parametrize("with_next_obs", [True, False])
@pytest.mark.parametrize("dress", [dict, dressed])
@pytest.mark.parametrize("capacity", [1, 3, 11])
def test_any_subset_of_envs_gives_the_same_rows_at_every_turn(
    monkeypatch, capacity, dress, with_next_obs
):
    rng = np.random.default_rng(capacity)
    lanes = [lane_steps(rng, with_next_obs) for _ in range(LANES)]
    quick = expstore.RingBuffer(capacity)
    general = expstore.RingBuffer(capacity)
    model = Model(capacity)
    general_calls = count_calls(monkeypatch, quick._intake, "_add_unfamiliar")
    for turn in range(60):
        # A stream may come twice in one batch.
        streams = rng.integers(LANES, size=rng.integers(1, 6)).tolist()
        stream = [streams, np.array(streams), np.array(streams, "u1")][turn % 3]
        if turn % 5 == 0:
            streams = stream = range(len(streams) - 1 or 1)
        elif len(set(streams)) == 1:
            stream = streams[0]
        rows = [next(lanes[lane]) for lane in streams]
        batch = dress(stacked(rows))
        if turn == 30:
            for ring in (quick, general):
                ring.add_field("mood", (), "string", default="calm")
                ring.add_field("latent", 2, "f4", default=7)
        if len(rows) == 1 and turn % 2:
            quick.add_step(map_leaves(lambda values: values[0], batch), stream=streams[0])
        else:
            quick.add(batch, stream=stream)
        general.add(by_general_path(batch), stream=stream)
        for row, lane in zip(rows, streams, strict=True):
            model.add(row, lane)
        assert_like_model(quick, model)
        assert_same_rings(quick, general)
        if turn % 8 == 0:
            quick.end(1)
            general.end(1)
            model.tails.pop(1, None)
    assert len(general_calls) <= 6


@pytest.mark.parametrize("name", forms.NAMES)
@pytest.mark.parametrize("rows", [*slow(1), 2])
def test_any_value_is_taken_or_refused_as_by_the_general_path(name, rows):
    quick = expstore.RingBuffer(1000, dtypes=forms.DECLARED)
    general = expstore.RingBuffer(1000, dtypes=forms.DECLARED)
    usual = forms.usual_batch(rows)
    quick.add(usual)
    general.add(by_general_path(usual))
    for column in forms.unusual_columns(rows):
        batch = usual | {name: column}
        assert outcome(quick.add, batch) == outcome(general.add, by_general_path(batch)), column
    for value in forms.VALUES:
        step = {key: values[0] for key, values in usual.items()} | {name: value}
        expected = outcome(general.add_step, by_general_path(step))
        assert outcome(quick.add_step, step) == expected, value
    assert_same_rings(quick, general)


def test_any_stream_is_taken_or_refused_as_by_the_general_path():
    quick = expstore.RingBuffer(100)
    general = expstore.RingBuffer(100)
    for stream in [
        *(0, "a", np.int8(1), np.array(1), True, 1.0, None, range(2), range(3), (1, 0), [], [0]),
        *([1, 0], [True, False], [0, 1.0], [0, "a"], ["a", "b"], [0, 2**63], [-1, 2**63]),
        *([0, 2**64], np.arange(3), np.zeros(2), np.zeros((2, 1), int), np.array(["a", "b"])),
    ]:
        expected = outcome(general.add, by_general_path(steps(2)), stream=stream)
        assert outcome(quick.add, steps(2), stream=stream) == expected, stream
    assert_same_rings(quick, general)


def test_other_nesting_under_the_same_keys_is_refused():
    ring = expstore.RingBuffer(10)
    ring.add({"obs": {"a": [1], "b": ([2], [3])}})
    for obs in [[1], {"a": [1]}, {"a": [1], "b": ([2],)}, {"a": [1], "b": ([2], [3]), "c": [4]}]:
        with pytest.raises(SchemaError):
            ring.add({"obs": obs})
    ring.add({"obs": {"b": ([5], [6]), "a": [4]}})
    assert ring.all()["obs"]["a"].tolist() == [1, 4]


def test_flags_that_are_declared_as_numbers_end_episodes():
    ring = expstore.RingBuffer(10, dtypes={"terminated": "f4", "truncated": "u1"})
    neither = [0, 0], [0, 0]
    for terminated, truncated in [neither, ([1, -0.0], [0, 0]), ([0, 0], [0, 1]), neither]:
        ring.add({"terminated": terminated, "truncated": truncated}, stream=range(2))
    assert ring.all()["t"].tolist() == [0, 0, 1, 1, 0, 2, 1, 0]


def test_a_full_disk_adds_nothing_and_the_same_rows_can_be_added_again(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ring = expstore.RingBuffer(None)
    ring.add(steps(64), stream=range(64))
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", fail, raising=False)
        patch.setattr(os, "pwrite", fail)
        for added in itertools.count(1):
            if failure := outcome(ring.add, steps(64, added), stream=range(64)):
                break
    assert failure[0] is StorageError
    assert len(ring) == 64 * added
    ring.add(steps(64, added), stream=range(64))
    assert back_links(ring)[-64:] == [64] * 64


def at_line(number, act):
    """A trace function that calls `act` before the line of expstore with this count is run."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(os.path.dirname(expstore.__file__)):
            return None
        if event == "line" and next(lines) == number:
            act()
        return trace

    return trace


@pytest.mark.parametrize("dress", [dict, *slow(dressed)])
def test_a_ring_that_is_copied_and_interrupted_at_any_line_goes_on_soundly(dress):
    copies = []

    def copy_and_interrupt():
        copies.append(pickle.loads(pickle.dumps(ring)))
        raise KeyboardInterrupt

    previous_trace = sys.gettrace()
    for number in itertools.count():
        ring = expstore.RingBuffer(20)
        ring.add(dress(steps(2, 0)), stream=range(2))
        ring.add(dress(steps(2, 1)), stream=range(2))
        batch = dress(steps(3, 2))
        sys.settrace(at_line(number, copy_and_interrupt))
        try:
            # This is `ring.add` without its lock, which a raising trace function could leave held.
            ring._intake.add(batch, range(3))
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.settrace(previous_trace)
        for survivor in (ring, copies.pop()):
            is_whole = len(survivor) == 7
            assert is_whole or len(survivor) == 4
            survivor.add(dress(steps(4, 3)), stream=range(4))
            links = back_links(survivor)[-4:]
            assert links == [-2, -2, 0, 0] or (is_whole and np.abs(links).tolist() == [3, 3, 3, 0])
            assert len(set(survivor.last(4)["episode"].tolist())) == 4
    assert number > 30


@pytest.mark.parametrize("with_next_obs", [True, False])
@pytest.mark.parametrize("dress", [dict, dressed])
@pytest.mark.parametrize("capacity", [2, 13])
def test_a_rollout_gives_the_rows_of_an_add_for_each_step(capacity, dress, with_next_obs):
    rng = np.random.default_rng(capacity)
    lanes = [lane_steps(rng, with_next_obs) for _ in range(LANES)]
    ring = expstore.RingBuffer(capacity)
    stepwise = expstore.RingBuffer(capacity)
    model = Model(capacity)
    for length in [1, 3, 3, 2, 9, 1, 3, 9]:
        rows = [next(lane) for _ in range(length) for lane in lanes]
        rollout = map_leaves(
            lambda values: values.reshape(-1, LANES, *values.shape[1:]), dress(stacked(rows))
        )
        ring.add_rollout(rollout)
        for start in range(0, len(rows), LANES):
            stepwise.add(by_general_path(dress(stacked(rows[start:][:LANES]))), stream=range(LANES))
        for number, row in enumerate(rows):
            model.add(row, number % LANES)
        assert_like_model(ring, model)
        assert_same_rings(ring, stepwise)


def test_a_rollouts_python_numbers_take_their_columns_dtypes():
    ring = expstore.RingBuffer(10)
    ring.add_rollout({"x": np.zeros((1, 2), "f4")})
    ring.add_rollout({"x": [[0.1, 2]]})
    ring.add_rollout({"x": np.zeros((0, 2), "f4")})
    assert_same(ring.all()["x"], np.float32([0, 0, 0.1, 2]))


@pytest.mark.parametrize(
    ("rollout", "error", "message"),
    [
        ([1], ArgumentError, "a rollout is a dict"),
        ({}, SchemaError, "no columns"),
        ({"x": np.zeros(3)}, SchemaError, r"'x': expected the leading axes \(steps, lanes\)"),
        ({"x": np.zeros((3, 2)), "y": np.zeros((2, 3))}, SchemaError, r"'x': \(3, 2\), 'y': \(2"),
        ({"x": [[1], [1, 2]]}, SchemaError, "not a regular array"),
        ({"x": np.zeros((3, 2, 5))}, SchemaError, r"expected float64, received float64\[5\]"),
        ({"x": np.zeros((3, 2)), "episode": np.zeros((3, 2))}, SchemaError, "lanes are its"),
    ],
)
def test_a_wrong_rollout_is_refused_whole(rollout, error, message):
    ring = expstore.RingBuffer(10)
    ring.add({"x": [0.5]})
    with pytest.raises(error, match=message):
        ring.add_rollout(rollout)
    assert len(ring) == 1
