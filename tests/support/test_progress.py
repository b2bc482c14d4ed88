import pytest

import expstore
from expstore.errors import ArgumentError
from expstore.support.progress import reporting_share
from tests.support.batches import steps
from tests.support.envs import Scenarios

CALLS = {
    "collect": lambda store, progress: expstore.collect(
        Scenarios, store.uri + "-other", steps=12, seed=0, progress=progress
    ),
    "evaluate": lambda store, progress: expstore.evaluate(
        None, Scenarios, store, name="a", episodes=12, progress=progress
    ),
    "ring": lambda store, progress: store.ring(progress=progress),
    "read": lambda store, progress: store.read(progress=progress),
    "stats": lambda store, progress: store.stats(progress=progress),
    "fingerprint": lambda store, progress: store.fingerprint(progress=progress),
    "audit": lambda store, progress: expstore.audit(store, progress=progress),
}


@pytest.fixture
def store(store):
    with store.writer() as writer:
        writer.write(steps(12, ends="terminated"))
    return store


@pytest.mark.parametrize("call", CALLS)
def test_true_shows_a_bar_on_stderr(store, call, capsys):
    CALLS[call](store, True)
    printed = capsys.readouterr()
    assert "12/12" in printed.err
    assert printed.out == ""


@pytest.mark.parametrize("progress", [False, None, 0])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow
def test_nothing_is_shown_unless_it_is_asked_for(store, call, progress, capsys):
    CALLS[call](store, progress)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("call", CALLS)
def test_a_function_is_told_of_all_the_work_and_shows_no_bar(store, call, capsys):
    done = []
    CALLS[call](store, done.append)
    assert sum(done) == 12
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("progress", ["bar", 5, []])
@pytest.mark.parametrize("call", CALLS)
def test_anything_else_is_refused_before_any_work(store, call, progress, tmp_path):
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(ArgumentError, match="progress must be True for a bar, or a function"):
        CALLS[call](store, progress)
    assert sorted(tmp_path.rglob("*")) == files


def test_a_share_is_shown_in_per_cent_of_the_latest_total(capsys):
    with reporting_share(True, "reading") as report:
        report(1, 2)
        report(2, 8)
    assert "25/100" in capsys.readouterr().err
