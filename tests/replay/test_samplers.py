"""N-step returns and sequences, checked against plain Python, and the table of plans."""

from collections import Counter

import numpy as np
import pytest

import expstore
from expstore.replay.sampling.plans import table
from expstore.replay.sampling.plans.sequences import Sequences
from tests.support.batches import assert_same, steps, warns_once
from tests.support.reference import samplers
from tests.support.replay import (
    Model,
    add,
    assert_frequencies,
    filled,
    stacked,
    traffic,
    windows_in,
)
from tests.support.tiers import slow

sweep = pytest.mark.parametrize("capacity", [5, *slow(1, 2, 3, 16, 200)])
both_ways = pytest.mark.parametrize("with_next_obs", [True, False])
rare_windows = pytest.mark.filterwarnings("ignore:.*can never be drawn:expstore.ExpstoreWarning")


def check_n_step(sampler, model, n, gamma=0.5):
    paths = {index: path for index in model.held if (path := model.path(index, n))}
    if not paths:
        with pytest.raises(ValueError, match="cannot sample"):
            sampler.sample(1, n_step=n)
        return
    batch = sampler.sample(40 * len(paths), n_step=n, gamma=gamma)
    assert set(batch["ring_index"]) == set(paths)
    expected = {
        index: {
            "obs": model.steps[index]["obs"],
            "action": model.steps[index]["action"],
            "reward": sum(gamma**k * model.steps[i]["reward"] for k, i in enumerate(path)),
            "next_obs": model.next_obs(path[-1]),
            "terminated": model.steps[path[-1]]["terminated"],
            "truncated": model.steps[path[-1]]["truncated"],
            **({"n_step_discount": gamma ** len(path)} if n > 1 else {}),
        }
        for index, path in paths.items()
    }
    table = stacked(list(expected.values()))
    rows = np.searchsorted(list(expected), batch["ring_index"])
    assert_same({name: batch[name] for name in table}, {k: v[rows] for k, v in table.items()})


def check_windows(sampler, ring, model, length, pad):
    expected = model.windows(length, pad)
    if not expected:
        with pytest.raises(ValueError, match="cannot sample"):
            sampler.sample_sequences(1, length, pad=pad)
        return
    batch = sampler.sample_sequences(40 * len(expected), length, pad=pad)
    assert set(windows_in(batch)) == expected
    assert ("is_padding" in batch) == (pad is not None)
    padding = batch.pop("is_padding", np.zeros(batch["t"].shape, bool))
    batch.pop("importance_weight", None)
    rows = ring.take(batch["ring_index"][~padding])
    for name, values in batch.items():
        assert_same(values[~padding], rows[name], name)
        assert not values[padding].any()


@rare_windows
@sweep
@both_ways
@samplers
@pytest.mark.parametrize("chunk", [1, 7])
def test_samplers_agree_with_plain_python_as_the_ring_turns(capacity, with_next_obs, wrap, chunk):
    ring = expstore.RingBuffer(capacity, seed=0)
    model = Model(capacity)
    # One for each kind of batch, so that each carries what it has learnt across additions.
    kept = [wrap(ring) for _ in range(3)]
    # The larger rings turn three times, except for the largest, which never fills.
    pairs = list(traffic(capacity, min(14 + 3 * capacity, 49), with_next_obs=with_next_obs))
    for start in range(0, len(pairs), chunk):
        add(ring, model, pairs[start : start + chunk])
        check_n_step(kept[0], model, 1)
        check_n_step(kept[0], model, 3)
        check_windows(kept[1], ring, model, 3, None)
        for pad in (None, "start", "end"):
            check_windows(kept[2], ring, model, 4, pad)


@samplers
@pytest.mark.parametrize("episode", [7, 8, 9])
@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_episodes_one_shorter_and_one_longer_than_the_capacity(wrap, episode, ends):
    ring = expstore.RingBuffer(8, seed=0)
    model = Model(8)
    sampler = wrap(ring)
    for number in range(3 * episode):
        step = {name: values[0] for name, values in steps(1, number).items()}
        flags = {"terminated": False, "truncated": False, ends: number % episode == episode - 1}
        add(ring, model, [(step | flags, 0)])
        for length in (7, 8, 9):
            check_n_step(sampler, model, length)
            check_windows(sampler, ring, model, length, None)


@pytest.mark.slow
@both_ways
def test_walks_follow_interleaved_episodes_across_shards(store, with_next_obs):
    pairs = list(traffic(1, 50, with_next_obs=with_next_obs))
    model = Model(50)
    with store.writer(max_rows=1) as writer:
        for step, stream in pairs:
            writer.write(stacked([step]), stream=stream)
            model.add(step, stream)
    ring = store.ring(seed=0)
    check_n_step(ring, model, 4)
    for pad in (None, "start", "end"):
        check_windows(ring, ring, model, 5, pad)


@pytest.mark.parametrize("columns", ["reward", "obs/still", "obs", ["next_obs/still"]])
@pytest.mark.parametrize("max_rows", [1000, *slow(1, 7)])
def test_jumps_stop_a_walk_whatever_columns_the_ring_holds(memory_place, columns, max_rows):
    pairs = list(traffic(4, 40))
    store = memory_place.open("a")
    ring = store.ring(columns=columns, seed=0)
    written = stacked([step for step, _ in pairs])
    for name in ("obs", "next_obs"):
        written[name] = {"still": np.zeros(40), "moving": written[name]}
    with store.writer(max_rows=max_rows) as writer:
        writer.write(written, stream=[stream for _, stream in pairs])
    ring.refresh()
    expected = store.ring(seed=0).sample_sequences(3000, 3)
    assert set(windows_in(ring.sample_sequences(3000, 3))) == set(windows_in(expected))


def test_a_large_reward_is_summed_like_any():
    ring = expstore.RingBuffer(2, seed=0)
    ring.add({"reward": np.ones((2, 16, 16), "f4")})
    batch = ring.sample(20, n_step=2, gamma=1)
    assert (batch["reward"] == 2 - batch["t"][:, None, None]).all()


@pytest.mark.slow
@rare_windows
@samplers
@pytest.mark.parametrize("pad", [None, "start", "end"])
@pytest.mark.parametrize("length", [2, 9])
def test_every_window_is_equally_likely(wrap, pad, length):
    ring, model = filled(150, traffic(2, 400, with_next_obs=False))
    sampler = wrap(ring)
    expected = model.windows(length, pad)
    # Small batches are drawn by rejection, until misses have paid for a list.
    batches = [sampler.sample_sequences(size, length, pad=pad) for size in [3] * 300 + [20_000]]
    for part in (batches[:-1], batches):
        counts = Counter(window for batch in part for window in windows_in(batch))
        assert counts.keys() <= expected
        assert_frequencies([counts[window] for window in expected], [1] * len(expected))


@samplers
def test_n_step_rows_are_equally_likely_to_the_end_of_each_episode(wrap):
    ring, _ = filled(100, traffic(3, 250))
    drawn = wrap(ring).sample(100_000, n_step=5)["ring_index"]
    assert_frequencies(np.bincount(drawn - 150, minlength=100), np.ones(100))


@pytest.mark.slow
@samplers
def test_the_only_long_window_in_a_large_ring_is_found(wrap):
    ring = expstore.RingBuffer(200_000, seed=0)
    ends = np.arange(200_000) % 10 == 9
    ends[500:540] = False
    ring.add(steps(200_000) | {"truncated": ends})
    with warns_once("can never be drawn"):
        assert set(wrap(ring).sample_sequences(8, 50)["ring_index"][:, 0]) == {500}
    with pytest.raises(ValueError, match="no 51 consecutive steps"):
        wrap(ring).sample_sequences(8, 51)


def test_n_step_sums_each_part_of_a_reward_in_its_own_dtype():
    ring = expstore.RingBuffer(10, seed=0)
    ring.add({"reward": np.array([[1, 10], [2, 20], [4, 40]], "f4")})
    out = ring.sample(50, n_step=2, gamma=0.5)
    assert ring.sample(50, n_step=2, gamma=0.5, out=out) is out
    assert_same(out["reward"], np.array([[2, 20], [4, 40], [4, 40]], "f4")[out["t"]])
    assert_same(out["n_step_discount"], np.array([0.25, 0.25, 0.5], "f4")[out["t"]])


def test_sequences_keep_nesting_and_pad_strings():
    ring = expstore.RingBuffer(10, seed=0)
    ring.add({"obs": {"word": ["a"], "pair": ([1], [2.0])}, "terminated": [True]})
    batch = ring.sample_sequences(1, 2, pad="start")
    assert batch["next_obs"]["word"].tolist() == [["", "a"]]
    assert_same(batch["obs"]["pair"], (np.array([[0, 1]]), np.array([[0, 2.0]])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ring: ring.sample(1, n_step=0), "n_step"),
        (lambda ring: ring.sample(1, n_step=2, gamma=1.5), "gamma"),
        (lambda ring: ring.sample(1, n_step=2, gamma=float("nan")), "gamma"),
        (lambda ring: ring.sample(1, n_step=2), "'reward' is int8"),
        (lambda ring: ring.sample_sequences(1, 0), "length"),
        (lambda ring: ring.sample_sequences(1, 2, pad=True), "pad"),
        (lambda ring: ring.sample_sequences(1, 2, pad="end"), "adds a column 'is_padding'"),
        (lambda ring: ring.sample(10**14), "memory"),
        (lambda ring: ring.sample(1, n_step=True), "n_step"),
        (lambda ring: expstore.Mixture([(ring, 1)]).sample(1, out=ring.sample(1)), "option 'out'"),
        (lambda ring: ring.sample(1, length=2), "sample has no option 'length'"),
        (lambda ring: ring.sample_sequences(1, 2, n_step=2), "has no option 'n_step'"),
    ],
)
def test_bad_requests_are_named(call, message):
    ring = expstore.RingBuffer(10, dtypes={"reward": "int8"})
    ring.add({"reward": [1, 2, 3], "is_padding": [0, 0, 0]})
    with pytest.raises(expstore.ExpstoreError, match=message):
        call(ring)


every_sampler = pytest.mark.parametrize(
    "wrap",
    [
        lambda ring: ring,
        expstore.Prioritized,
        lambda ring: expstore.Mixture([(ring, 1), (expstore.Prioritized(ring), 1)]),
    ],
    ids=["ring", "per", "mixture"],
)


@every_sampler
def test_a_misspelt_option_is_a_type_error(wrap):
    with pytest.raises(TypeError, match=r"no option 'n_steps' \(did you mean 'n_step'"):
        wrap(expstore.RingBuffer(10)).sample(1, n_steps=2)


@every_sampler
def test_a_line_in_the_table_gives_every_sampler_a_plan(wrap, monkeypatch):
    def with_burn_in(length, pad, burn_in):
        return Sequences(length + burn_in, pad)

    monkeypatch.setitem(table.PLANS, ("sample_sequences", "burn_in"), with_burn_in)
    ring = expstore.RingBuffer(10, seed=0)
    ring.add(steps(5))
    sampler = wrap(ring)
    assert sampler.sample_sequences(2, 3, burn_in=2)["t"].tolist() == [[0, 1, 2, 3, 4]] * 2
    assert sampler.sample_sequences(2, 3)["t"].shape == (2, 3)


def test_type_checkers_know_every_option_that_selects_a_plan():
    options = {option for _, option in table.PLANS if option}
    assert options <= table.PlanOptions.__optional_keys__ | table.SequenceOptions.__optional_keys__


def test_gamma_may_change_from_one_batch_to_the_next():
    ring = expstore.RingBuffer(10, seed=0)
    ring.add({"reward": [1.0, 1.0]})
    for gamma in (0.5, 0.25):
        assert set(ring.sample(50, n_step=2, gamma=gamma)["reward"]) == {1, 1 + gamma}


def test_a_mixture_draws_through_a_subclass_s_own_methods():
    class Negated(expstore.RingBuffer):
        def sample(self, batch_size, **options):
            return super().sample(batch_size, **options) | {"reward": np.full(batch_size, -1.0)}

    ring = Negated(10)
    ring.add(steps(5))
    nested = expstore.Mixture([(expstore.Mixture([(ring, 1)]), 1)])
    assert nested.sample(4)["reward"].tolist() == [-1] * 4
