"""A row that is written alone is stored the same by the quick path as by the general."""

import threading

import numpy as np
import pytest

import expstore
from expstore.errors import UsageError
from tests.support import forms
from tests.support.batches import assert_same, steps
from tests.support.calls import count_calls
from tests.support.forms import by_general_path, outcome
from tests.support.replay import stacked, traffic


@pytest.fixture
def stores(tmp_path):
    return expstore.open(tmp_path / "quick", "a"), expstore.open(tmp_path / "general", "a")


@pytest.mark.parametrize("with_next_obs", [True, False])
def test_interleaved_rows_give_the_same_steps_and_episodes(monkeypatch, stores, with_next_obs):
    quick, general = (store.writer(tags={"run": 7}, max_rows=40) for store in stores)
    general_calls = count_calls(monkeypatch, quick, "_accept")
    for number, (step, stream) in enumerate(traffic(0, 150, with_next_obs=with_next_obs)):
        batch = stacked([step]) | {"info": {"pair": ([number], [str(number)])}}
        if number % 3 == 0:
            del batch["truncated"]
        general.write(by_general_path(batch), stream=stream)
        quick.write(batch, stream=[stream] if number % 2 else stream)
        batch["obs"][:] = -1  # The writer must have made a copy.
        if number % 31 == 0:
            for writer in (quick, general):
                writer.end(1)
                writer.flush()
    quick.close()
    general.close()
    assert len(general_calls) == 2
    assert_same(stores[0].read(), stores[1].read())
    columns = ["episode", "episode_length", "episode_return", "outcome", "run"]
    ours, theirs = (store.episodes().select(columns).collect() for store in stores)
    assert ours.equals(theirs)


@pytest.mark.parametrize("name", forms.NAMES)
def test_any_value_is_taken_or_refused_as_by_the_general_path(stores, name):
    quick, general = (store.writer(dtypes=forms.DECLARED) for store in stores)
    usual = forms.usual_batch(1)
    for column in [usual[name], *forms.unusual_columns(1)]:
        batch = usual | {name: column}
        assert outcome(quick.write, batch) == outcome(general.write, by_general_path(batch)), column
    for stream in ["a", np.arange(1), 0.5, [True], range(2)]:
        expected = outcome(general.write, by_general_path(usual), stream=stream)
        assert outcome(quick.write, usual, stream=stream) == expected
    quick.close()
    general.close()
    assert_same(*(store.read(columns=["episode", "t", *usual]) for store in stores))


def test_a_closed_writer_refuses_a_familiar_row(store):
    with store.writer() as writer:
        writer.write(steps(1))
    with pytest.raises(UsageError, match="closed"):
        writer.write(steps(1, 1))


def test_a_write_in_the_middle_of_another_leaves_both_rows_whole(store):
    class WritesMeanwhile:
        def __array__(self, dtype=None, copy=None):
            other = threading.Thread(target=writer.write, args=[steps(1, 2)])
            other.start()
            other.join()
            return np.array([1.0])

    with store.writer() as writer:
        writer.write(steps(1))
        writer.write(steps(1, 1) | {"reward": WritesMeanwhile()}, stream=1)
    rows = store.read()
    assert rows["reward"].tolist() == [0, 2, 1]
    assert rows["obs"][:, 0].tolist() == [0, 2, 1]
