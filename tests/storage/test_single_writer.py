"""File systems that cannot create a file only if it is absent."""

import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import expstore
from expstore.errors import ArgumentError, CommitUnknownError, UnreachableError, UnsupportedError
from expstore.storage.folders import turns, waiting
from tests.support.batches import assert_holds, steps
from tests.support.places import Place


class Unfamiliar(LocalFileSystem):
    """It is slow, and shows a file while it is being written."""

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("unfamiliar://")

    def pipe_file(self, path, value, **_):
        with open(path, "wb") as file:
            time.sleep(0.003)
            file.write(value)


@pytest.fixture
def unfamiliar(tmp_path):
    fsspec.register_implementation("unfamiliar", Unfamiliar, clobber=True)
    return Place(f"unfamiliar://{tmp_path}/store")


@pytest.fixture
def no_hard_links(local_place, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def slow_rename(*paths, rename=os.rename):
        time.sleep(0.003)
        rename(*paths)

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "rename", slow_rename)
    return local_place


@pytest.fixture
def s3_without_conditions(s3, s3_place):
    def ignore(request, serve):
        request.environ.pop("HTTP_IF_NONE_MATCH", None)
        return serve()

    s3.intercept = ignore
    return s3_place


@pytest.fixture
def gcs_without_conditions(gcs, gcs_place):
    gcs.honours_preconditions = False
    return gcs_place


@pytest.mark.parametrize(
    "kind",
    [
        "unfamiliar",
        "no_hard_links",
        pytest.param("s3_without_conditions", marks=pytest.mark.slow),
        pytest.param("gcs_without_conditions", marks=pytest.mark.slow),
    ],
)
def test_it_needs_a_single_writer_whose_threads_then_lose_nothing(request, kind):
    place = request.getfixturevalue(kind)
    with pytest.raises(UnsupportedError, match="single_writer=True"):
        place.open("a")

    def write(number):
        with place.open("a", single_writer=True).writer() as writer:
            for part in range(3):
                writer.write(steps(2, 6 * number + 2 * part))
                writer.flush()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    assert sorted(place.open().read()["reward"]) == list(range(18))


def test_the_promise_can_be_a_storage_option(no_hard_links):
    uri = no_hard_links.uri
    with expstore.open(uri, "a", storage_options={"single_writer": True}).writer() as writer:
        writer.write(steps(3))
    assert_holds(expstore.open(uri).read(), steps(3))
    with pytest.raises(ArgumentError, match="must be a bool"):
        expstore.open(uri, "a", storage_options={"single_writer": "no"})


def test_a_slot_that_cannot_be_looked_at_is_not_taken_to_be_free(unfamiliar, monkeypatch):
    def failing(*_, **__):
        raise ConnectionError("the network is down")

    store = unfamiliar.open("a", single_writer=True, timeout=0.05)
    unfamiliar.open("a", single_writer=True).snapshot("first")
    with monkeypatch.context() as patch:
        patch.setattr(Unfamiliar, "info", failing)
        with pytest.raises(TimeoutError, match="the network is down"):
            store.writer().write(steps(1))
    assert list(unfamiliar.open().snapshots()) == ["first"]


def test_a_commit_that_hangs_cannot_land_over_a_later_one(unfamiliar, monkeypatch):
    def hang_once(system, path, value, **_):
        monkeypatch.setattr(Unfamiliar, "pipe_file", pipe_file)
        released.wait(60)
        pipe_file(system, path, value)

    pipe_file = Unfamiliar.pipe_file
    released = threading.Event()
    first, second = (unfamiliar.open("a", single_writer=True, timeout=0.1) for _ in range(2))
    with monkeypatch.context() as hurried:
        hurried.setattr(waiting, "_LEAST_SECONDS", 0.2)
        monkeypatch.setattr(Unfamiliar, "pipe_file", hang_once)
        with pytest.raises(CommitUnknownError):
            first.snapshot("first")
    with pytest.raises(UnreachableError, match="another writer on this machine"):
        second.snapshot("second")
    released.set()
    unfamiliar.open("a", single_writer=True).snapshot("third")
    assert list(unfamiliar.open().snapshots()) == ["first", "third"]


def test_the_timeout_ends_the_wait_for_a_turn(unfamiliar):
    store = unfamiliar.open("a", single_writer=True, timeout=0.05)
    with (
        turns.turn(store._state.log.folder.root, to_write=True),
        pytest.raises(UnreachableError, match="another writer on this machine"),
    ):
        store.snapshot("blocked")
