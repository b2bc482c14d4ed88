"""One job may use several processes and threads on a store that allows only a single writer."""

import threading
import time

import pytest

import expstore


@pytest.fixture
def store(s3_place):
    return s3_place.open("a", single_writer=True)


def test_the_workers_of_a_collection_lose_no_commit(store, s3, s3_place):
    def take_30_ms(request, serve):
        # Without its condition, a second create overwrites the first.
        request.environ.pop("HTTP_IF_NONE_MATCH", None)
        time.sleep(0.03)
        return serve()

    s3.intercept = take_30_ms
    collected = expstore.collect("CartPole-v1", store, steps=3000, workers=3, max_rows=200, seed=0)
    s3.intercept = None
    assert len(collected) == len(store) == len(s3_place.open().read()["t"]) == 3000
    store.verify()


def test_a_slow_publisher_does_not_overwrite_what_another_has_published(store, s3, s3_place):
    is_slow = threading.Event()

    def delay_the_first_write(request, serve):
        request.environ.pop("HTTP_IF_NONE_MATCH", None)
        if request.method == "PUT" and not is_slow.is_set():
            is_slow.set()
            time.sleep(0.5)
        return serve()

    s3.intercept = delay_the_first_write
    with store.run("r") as slow, store.run("r") as quick:
        slow.increment("n", 1)
        flushing = threading.Thread(target=slow.flush)
        flushing.start()
        assert is_slow.wait(60)
        quick.increment("n", 10)
        quick.flush()
        flushing.join()
    with s3_place.open().run("r") as run:
        assert run.counter("n") == 11
