"""Rings under forks, signals and kills. The checks themselves are in `with_processes.py`."""

import os

import pytest

import expstore
from tests.support.batches import assert_holds, run_python, steps
from tests.support.processes import checking_process
from tests.support.replay import pictured

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def check():
    with checking_process("tests.replay") as check:
        yield check


@pytest.mark.usefixtures("usual_exit")
def test_a_pool_comes_back_from_its_path_after_an_exit(tmp_path):
    code = """
        import sys, expstore
        from tests.support.replay import pictured
        ring = expstore.RingBuffer(25, path=sys.argv[1])
        ring.add(pictured(20))
        ring.flush()
        ring.add(pictured(10, 20))
    """
    assert not run_python(code, tmp_path / "pool").stderr
    ring = expstore.RingBuffer(25, path=tmp_path / "pool")
    ring.add(pictured(10, 30))
    assert_holds(ring.all(), pictured(25, 15))
    assert ring.last(11)["t"].tolist() == [29, *range(10)]


def test_signal_handlers_may_save_a_ring_or_interrupt_it_anywhere(check):
    check("with_processes:interrupt_anywhere")


@pytest.mark.parametrize(("moment", "files"), [("between calls", 1), ("in a flush", 2)])
def test_a_killed_pool_comes_back_as_of_its_flush_and_clears_up(check, tmp_path, moment, files):
    check("with_processes:be_killed", tmp_path, moment)
    assert len(os.listdir(tmp_path)) == files
    ring = expstore.RingBuffer(35, path=tmp_path / "pool")
    assert_holds(ring.all(), pictured(20))
    assert os.listdir(tmp_path) == ["pool"]


def test_a_kill_just_after_the_stores_commit_doubles_nothing(check, tmp_path):
    check("with_processes:be_killed", tmp_path, "after the store's commit")
    ring = expstore.RingBuffer(35, path=tmp_path / "pool")
    assert (len(ring), ring.save_latest(tmp_path / "store")) == (20, 0)
    assert_holds(expstore.open(tmp_path / "store").read(), pictured(30))


def test_a_pool_that_another_process_took_over_is_not_overwritten(check, tmp_path):
    ring = expstore.RingBuffer(9, path=tmp_path / "pool")
    ring.add(steps(2))
    ring.flush()
    check("with_processes:add_the_last_row_again", tmp_path / "pool")
    ring.add(steps(2, 2))
    with pytest.raises(RuntimeError, match="taken over by another ring"):
        ring.flush()
    del ring
    assert expstore.RingBuffer(9, path=tmp_path / "pool").all()["reward"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1), ("forkserver", 1)])
def test_workers_map_one_copy_and_draw_their_own_batches(check, method, workers):
    check("with_processes:share_with_workers", method, workers)


def test_forking_while_another_thread_loads(check, with_pictures):
    check("with_processes:fork_while_loading", with_pictures.uri)


def test_forked_children_draw_their_own_batches_from_rows_that_stay_put(check, with_pictures):
    check("with_processes:refresh_under_forked_children", with_pictures.uri)
