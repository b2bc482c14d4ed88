"""Seven rows, under a limit of a million, are there however the writer ends."""

import errno
import os
import threading

import pytest

import expstore
from expstore.storage.local import LocalFolder
from tests.support.batches import assert_holds, eventually, run_python, steps
from tests.support.places import Place

START = """
import multiprocessing, os, sys, threading, time, expstore
from tests.support.batches import steps
def write():
    writer = expstore.open({uri!r}, "a", storage_options={options!r}).writer(format={format!r})
    writer.write(steps(7))
    return writer
"""
ENDINGS = {
    "falls off the end": "write()",
    "sys.exit": "write(); sys.exit(3)",
    "uncaught exception": "write(); 1 / 0",
    "ctrl-c": "write(); os.kill(os.getpid(), 2); time.sleep(60)",
    "killed after a flush": "write().flush(); os.kill(os.getpid(), 9)",
    "in a forked worker": "multiprocessing.get_context('fork').Process(target=write).start()",
    "forked with rows buffered": "writer = write(); os.wait() if os.fork() else writer.close()",
}


def test_rows_are_there_after_close(place, format):
    writer = place.open("a").writer(format=format)
    writer.write(steps(7))
    writer.close()
    writer.close()
    assert_holds(place.open().read(), steps(7))
    for call in (lambda: writer.write(steps(1)), writer.flush, writer.end):
        with pytest.raises(expstore.ExpstoreError, match="closed"):
            call()


def test_rows_are_there_after_an_exception(place, format):
    def work():
        with place.open("a").writer(format=format) as writer:
            writer.write(steps(7))
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        work()
    assert_holds(place.open().read(), steps(7))


@pytest.mark.parametrize("ending", ENDINGS)
def test_rows_are_there_with_no_close(local_place, format, ending):
    run_python(START.format(**vars(local_place), format=format) + ENDINGS[ending], check=False)
    assert_holds(local_place.open().read(), steps(7))


def test_rows_from_a_thread_that_outlives_the_main_one_are_there(local_place):
    late = "writer = write(); threading.Timer(0.5, lambda: writer.write(steps(2, 7))).start()"
    run_python(START.format(**vars(local_place), format="parquet") + late)
    assert_holds(local_place.open().read(), steps(9))


def test_rows_reach_s3_at_exit_when_its_name_must_be_resolved(s3, s3_place):
    by_name = {"endpoint_url": s3.endpoint.replace("127.0.0.1", "localhost")}
    connecting = {"connector_args": {"use_dns_cache": False}}
    options = s3.options | {"client_kwargs": by_name, "config_kwargs": connecting}
    result = run_python(
        START.format(uri=s3_place.uri, options=options, format="parquet") + "write()"
    )
    assert result.stderr == ""
    assert_holds(s3_place.open().read(), steps(7))


def test_a_failure_at_exit_is_reported(local_place):
    ending = f"write(); open({local_place.uri + '/steps'!r}, 'w').close()"
    result = run_python(START.format(**vars(local_place), format="parquet") + ending)
    assert result.stderr.count("were NOT stored at exit") == 1


def test_a_forked_child_cannot_use_its_parents_writer(local_place):
    ending = "writer = write(); os.wait() if os.fork() else writer.write(steps(1))"
    result = run_python(START.format(**vars(local_place), format="parquet") + ending)
    assert "make a new one after forking" in result.stderr
    assert len(local_place.open()) == 7


@pytest.fixture
def full_disk(monkeypatch):
    is_full, write = threading.Event(), LocalFolder._write

    def maybe_write(*arguments):
        if is_full.is_set():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*arguments)

    monkeypatch.setattr(LocalFolder, "_write", maybe_write)
    is_full.set()
    return is_full


def test_a_background_failure_is_raised_by_the_next_call_and_loses_nothing(store, full_disk):
    writer = store.writer(max_rows=5)
    writer.write(steps(7))
    eventually(lambda: writer._appender.background.failure)
    with pytest.raises(OSError, match="No space left") as raised:
        writer.write(steps(1, 99))
    assert raised.value.errno == errno.ENOSPC
    with pytest.raises(expstore.ExpstoreError, match="No space left"):
        writer.close()
    full_disk.clear()
    writer.write(steps(2, 7))
    writer.close()
    assert_holds(store.read(), steps(9))


def test_close_tries_again_after_a_failure_that_nobody_has_seen(store, full_disk):
    writer = store.writer(max_rows=5)
    writer.write(steps(7))
    eventually(lambda: writer._appender.background.failure)
    full_disk.clear()
    with pytest.warns(expstore.ExpstoreWarning, match="No space left"):
        writer.close()
    assert_holds(store.read(), steps(7))


def test_a_failing_writer_stops_accepting_rows(store, full_disk):
    accepted = 0
    with store.writer(max_rows=1) as writer:
        for _ in range(30):
            try:
                writer.write(steps(1, accepted))
                accepted += 1
            except OSError:
                continue
        assert accepted == 2
        full_disk.clear()
    assert_holds(store.read(), steps(2))


def test_a_closed_writer_leaves_no_thread():
    before = set(threading.enumerate())
    with Place.in_memory().open("a").writer() as writer:
        writer.write(steps(1))
        started = set(threading.enumerate()) - before
    assert started
    eventually(lambda: not any(thread.is_alive() for thread in started))
