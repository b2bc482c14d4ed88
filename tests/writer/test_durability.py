"""Seven rows, under a limit of a million, are there however the writer ends."""

import errno
import os
import threading

import pytest

import expstore
from expstore.storage.folders.local import LocalFolder
from tests.support.batches import assert_holds, assert_same, eventually, run_python, steps
from tests.support.places import Place

START = """
import gc, multiprocessing, os, sys, threading, time, warnings, expstore
from tests.support.batches import steps
uri = {uri!r}
def write(rows=7, **more):
    writer = expstore.open(uri, "a", storage_options={options!r}).writer(format={format!r}, **more)
    writer.write(steps(rows))
    return writer
"""
# To save imports, each ending runs in a child of one interpreter. It goes through all of Python's
# exit, which is quicker if the collector leaves those imports alone.
IN_CHILDREN = """
write().close()
gc.freeze()
for uri, ending in {endings!r}:
    if not os.fork():
        print("ending", file=sys.stderr, flush=True)
        exec(ending)
        break
    os.wait()
"""
ENDINGS = {
    "sys.exit": "write(); sys.exit(3)",
    "uncaught exception": "write(); 1 / 0",
    "ctrl-c": "write(); os.kill(os.getpid(), 2); time.sleep(60)",
    "killed after a flush": "write().flush(); os.kill(os.getpid(), 9)",
    "in a forked worker": "multiprocessing.get_context('fork').Process(target=write).start()",
    "forked with rows buffered": "writer = write(); os.wait() if os.fork() else writer.close()",
    "forked and written to": "writer = write(); os.wait() if os.fork() else writer.write(steps(1))",
    "written on by a late thread": (
        "writer = write(3); threading.Timer(0.2, lambda: writer.write(steps(4, 3))).start()"
    ),
    "with a warning that is an error": (
        "warnings.simplefilter('error'); write(dtypes={'acton': 'int64'})"
    ),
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


@pytest.mark.slow
def test_rows_are_there_when_a_script_falls_off_the_end(local_place, format):
    run_python(START.format(**vars(local_place), format=format) + "write()")
    assert_holds(local_place.open().read(), steps(7))


@pytest.mark.slow
def test_rows_are_there_however_else_it_ends_or_their_loss_is_reported(local_place, tmp_path):
    endings = ENDINGS | {"failing": "write(); open(uri + '/steps', 'w').close()"}
    children = IN_CHILDREN.format(
        endings=[(str(tmp_path / n), code) for n, code in endings.items()]
    )
    result = run_python(START.format(**vars(local_place), format="parquet") + children)
    for name in ENDINGS:
        assert_same(expstore.open(tmp_path / name).read(list(steps(7))), steps(7), name)
    said = dict(zip(endings, result.stderr.split("ending\n")[1:], strict=True))
    assert "make a new one after forking" in said["forked and written to"]
    assert "'acton'" in said["with a warning that is an error"]
    assert (
        said["failing"].count("were NOT stored at exit") == result.stderr.count("NOT stored") == 1
    )


@pytest.mark.usefixtures("usual_exit")
def test_rows_reach_s3_at_exit_when_its_name_must_be_resolved(s3, s3_place):
    by_name = {"endpoint_url": s3.endpoint.replace("127.0.0.1", "localhost")}
    connecting = {"connector_args": {"use_dns_cache": False}}
    options = s3.options | {"client_kwargs": by_name, "config_kwargs": connecting}
    result = run_python(
        START.format(uri=s3_place.uri, options=options, format="parquet") + "write()"
    )
    assert result.stderr == ""
    assert_holds(s3_place.open().read(), steps(7))


@pytest.fixture
def full_disk(monkeypatch):
    is_full = threading.Event()
    write = LocalFolder._write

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
    eventually(lambda: writer._pipeline.background.failure)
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
    eventually(lambda: writer._pipeline.background.failure)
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
