"""Checks that fork or take over signals, which pytest's own process must not do."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading

import numpy as np
import polars as pl

import expstore
from tests.support.batches import assert_holds, steps
from tests.support.replay import pictured


def look(ring):
    """The inodes of the ring's files, its rewards, and the indices of a sample."""
    files = [os.fstat(table.extent.file.descriptor).st_ino for table in ring._rows.tables]
    return files, ring.all()["reward"].tolist(), ring.sample(20)["ring_index"].tolist()


def work(ring, moved_on, results):
    moved_on.wait()
    seen = look(ring)
    ring.add(steps(3, 500))
    results.put((*seen, ring.last(4)["reward"].tolist()))


def share_with_workers(method, workers):
    context = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload([__name__, "expstore.replay.ring"])
    ring = expstore.RingBuffer(100, seed=0)
    ring.add(steps(100))
    moved_on = context.Event()
    results = context.Queue()
    own = look(ring)
    for _ in range(workers):
        context.Process(target=work, args=(ring, moved_on, results)).start()
    with context.Pool(1) as pool:
        pooled = pool.map(look, [ring, ring], chunksize=1)
    ring.add(steps(100, 100))
    moved_on.set()
    worked = [results.get(timeout=120) for _ in range(workers)]
    everyone = [own, *worked, *pooled]
    assert all(seen[:2] == own[:2] for seen in everyone)
    assert len({tuple(seen[2]) for seen in everyone}) == len(everyone)
    assert all(seen[3] == [99, 500, 501, 502] for seen in worked)
    assert_holds(ring.all(), steps(100, 100))


def refresh_under_forked_children(uri):
    store = expstore.open(uri, "a")
    ring = store.where(pl.col("episode") >= 0).ring(100, seed=0)
    fork = multiprocessing.get_context("fork")
    moved_on = fork.Event()
    draws = fork.Queue()

    def child():
        moved_on.wait()
        draws.put((ring.all()["reward"].tolist(), ring.sample(20)["ring_index"].tolist()))

    for _ in range(2):
        fork.Process(target=child).start()
    own = ring.sample(20)["ring_index"].tolist()
    with store.writer() as writer:
        writer.write(pictured(100, 100))
    ring.refresh()
    moved_on.set()
    assert_holds(ring.all(), pictured(100, 100))
    rows, first = draws.get(timeout=120)
    _, second = draws.get(timeout=120)
    assert rows == list(range(100))
    assert len({tuple(own), tuple(first), tuple(second)}) == 3


def fork_while_loading(uri):
    ring = expstore.RingBuffer(100)
    store = expstore.open(uri)
    loader = threading.Thread(target=lambda: [ring.load(store) for _ in range(10)])
    loader.start()
    while loader.is_alive():
        os.waitpid(os.fork() or os._exit(0), 0)
    assert_holds(ring.all(), pictured(100))


def interrupt_anywhere():
    noise = np.random.default_rng(0).integers(256, size=(997, 32, 32), dtype="u1")

    def check(ring):
        batch = ring.last(40)
        assert (batch["obs"] == noise[batch["n"]]).all()

    def handle(*_):
        check(pickle.loads(pickle.dumps(ring)))
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handle)
    for turn in range(150):
        ring = expstore.RingBuffer(None)
        ring.add({"obs": noise[:2], "n": [0, 1]})
        check(ring)
        gc.disable()  # Python drops an exception that lands in a finalizer.
        try:
            signal.setitimer(signal.ITIMER_REAL, 2e-5 * (turn + 1))
            while True:
                ring.add_step({"obs": noise[len(ring) % 997], "n": len(ring) % 997})
        except KeyboardInterrupt:
            gc.enable()
            check(ring)
            ring.add_step({"obs": noise[0], "n": 0})
            check(ring)


def add_the_last_row_again(path):
    ring = expstore.RingBuffer(9, path=path)
    ring.add(ring.last(1))
    ring.flush()


def be_killed(folder, moment):
    """A child flushes 20 rows to a pool, adds 10 more, and is killed at this moment."""

    def kill(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def child():
        ring = expstore.RingBuffer(35, path=folder / "pool")
        ring.add(pictured(20))
        ring.flush()
        ring.add(pictured(10, 20))
        if moment == "in a flush":
            os.replace = kill
            ring.flush()
        elif moment == "after the store's commit":
            flush = expstore.Writer.flush
            expstore.Writer.flush = lambda writer: kill(flush(writer))
            ring.save_latest(folder / "store")
        else:
            kill()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
