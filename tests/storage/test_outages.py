"""A long job outlasts its storage's bad minutes, and is told at once of what will not pass."""

import logging
import threading
import time
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import expstore
from expstore.errors import AccessDeniedError, StorageError, UnreachableError
from expstore.storage.folders import retry, waiting
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.log import commit
from tests.support.batches import assert_holds, steps
from tests.support.faults import Clock
from tests.support.places import Place
from tests.support.s3 import BUCKET, KEY, refusal
from tests.support.web import WebServer


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (commit, retry):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(retry, "_last_notice", -1000)
    return clock


@pytest.fixture
def released():
    """An event for a server to hang on. It is set when the test ends."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def impatient(monkeypatch):
    """Call it once the store is open, so that a slow machine cannot fail the opening."""

    def hurry(store, seconds=0.2):
        monkeypatch.setattr(waiting, "_LEAST_SECONDS", seconds)
        store._state.log.timeout = seconds
        return store

    return hurry


def filled(place):
    with place.open("a").writer(max_rows=4) as writer:
        writer.write(steps(8, ends="terminated"))
    return place


READS = {
    "batches": lambda store: sum(len(batch["reward"]) for batch in store.batches(4, capacity=8)),
    "scan": lambda store: store.steps().select("reward").collect().height,
    "refresh": lambda store: store.refresh() or len(store),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_outlasts_a_minute_of_errors_and_says_why_it_waits(
    s3, s3_place, clock, caplog, read
):
    store = filled(s3_place).open()
    back_at = clock.now + 50
    s3.intercept = lambda request, serve: serve() if clock.now > back_at else refusal(500, "Down")
    with caplog.at_level(logging.WARNING, "expstore"):
        assert READS[read](store) == 8
    assert clock.now > back_at
    assert ["trying again for up to" in line for line in caplog.messages] == [True]


def test_a_read_gives_up_at_its_timeout_with_the_first_cause(local_place, clock):
    with WebServer(filled(local_place).uri) as server:
        store = expstore.open(server.endpoint, timeout=30)
        statuses = iter([503])
        server.intercept = lambda handler: not handler.send(next(statuses, 500), b"")
        started = clock.now
        with pytest.raises(UnreachableError, match="503"):
            store.refresh()
    assert clock.now - started == pytest.approx(30)


def test_reads_that_nobody_waits_for_are_not_retried():
    def fail():
        threads.append(threading.current_thread())
        is_retrying.set()
        raise UnreachableError("down")

    def fetch(is_down):
        return retry.retrying(fail, 30) if is_down else is_retrying.wait()

    threads = []
    is_retrying = threading.Event()
    fetched = fetch_ahead(fetch, [False, True], overlap=True)
    next(fetched)
    fetched.close()
    threads[0].join(10)
    assert not threads[0].is_alive()


def test_a_commit_gives_up_at_its_timeout(s3, s3_place, clock):
    writer = s3_place.open("a", timeout=3).writer()
    writer.write(steps(3))
    s3.intercept = lambda request, serve: (
        refusal(500, "Down") if request.method == "PUT" and "/_log/" in request.path else serve()
    )
    started = clock.now
    with pytest.raises(TimeoutError):
        writer.flush()
    assert clock.now - started == pytest.approx(3)
    s3.intercept = None
    writer.close()


def test_the_timeout_ends_a_call_that_hangs_on_s3(s3, s3_place, released, impatient):
    # The client keeps its own retries here, which would go on for minutes.
    options = {name: value for name, value in s3.options.items() if name != "config_kwargs"}
    store = Place(s3_place.uri, options).open("a")
    writer = store.writer()
    writer.write(steps(3))
    impatient(store)
    s3.intercept = lambda request, serve: released.wait(60) and refusal(500, "Down")
    for call in (writer.flush, store.refresh):
        with pytest.raises(UnreachableError, match="no answer came"):
            call()
    s3.intercept = None
    store._state.log.timeout = 60
    writer.close()
    assert_holds(s3_place.open().read(), steps(3))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["before the headers", "in the body"])
def test_the_timeout_ends_a_call_that_hangs_on_the_web(local_place, released, impatient, stage):
    def hang(handler):
        if stage == "in the body":
            handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\n{")
        return released.wait(60)

    with WebServer(filled(local_place).uri) as server:
        store = impatient(expstore.open(server.endpoint))
        server.intercept = hang
        with pytest.raises(UnreachableError, match="no answer came"):
            store.refresh()
        released.set()


class Stuck(LocalFileSystem):
    """A client that blocks, and has no time limit of its own."""

    gate = None

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("stuck://")

    def cat_file(self, *arguments, **options):
        if self.gate:
            self.gate.wait(60)
        return super().cat_file(*arguments, **options)


def test_the_timeout_ends_a_call_that_hangs_elsewhere(
    local_place, released, impatient, monkeypatch
):
    fsspec.register_implementation("stuck", Stuck, clobber=True)
    store = impatient(expstore.open(f"stuck://{filled(local_place).uri}"))
    monkeypatch.setattr(Stuck, "gate", released)
    with pytest.raises(UnreachableError, match="no answer came"):
        store.refresh()


def test_one_dead_connection_does_not_use_up_the_timeout(local_place, released, monkeypatch):
    def hang_once(handler):
        server.intercept = lambda handler: False
        released.wait(60)
        released.set()
        return True

    with WebServer(filled(local_place).uri) as server:
        store = expstore.open(server.endpoint)
        monkeypatch.setattr(waiting, "_MOST_SECONDS", 0.2)
        server.intercept = hang_once
        store.refresh()
        assert not released.is_set()
        released.set()


@pytest.mark.slow
def test_the_timeout_ends_a_download_that_stalls_on_its_way_into_a_cache(
    local_place, released, impatient
):
    def stall(handler):
        if "/steps/" not in handler.path:
            return False
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\nPAR1")
        return released.wait(60)

    with WebServer(filled(local_place).uri) as server:
        store = expstore.open(f"simplecache::{server.endpoint}")
        store.episodes().collect()
        server.intercept = stall
        with pytest.raises(UnreachableError, match=r"no answer came in 0 s"):
            impatient(store).read()
        released.set()


def with_a_large_shard(place):
    values = np.random.default_rng(0).random(100_000)
    with place.open("a").writer() as writer:
        writer.write({"reward": values})
    return values


@pytest.mark.slow
def test_a_large_download_from_the_web_may_outlast_the_timeout(local_place, impatient):
    def trickle(handler):
        if "/steps/" not in handler.path:
            return False
        data = Path(handler.translate_path(handler.path)).read_bytes()
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        for part in np.array_split(np.frombuffer(data, np.uint8), 12):
            time.sleep(0.1)
            handler.wfile.write(part)
        return True

    values = with_a_large_shard(local_place)
    with WebServer(local_place.uri) as server:
        store = expstore.open(server.endpoint)
        store.episodes().collect()
        server.intercept = trickle
        assert np.array_equal(impatient(store, 1).read()["reward"], values)


@pytest.mark.slow
def test_a_large_download_may_outlast_the_timeout_while_s3_answers(s3, s3_place, impatient):
    def until_pinged(request, serve):
        if request.headers.get("Range") == "bytes=0-0":
            pinged.set()
        elif "/steps/" in request.path:
            pinged.wait(60)
            time.sleep(0.2)
        return serve()

    pinged = threading.Event()
    values = with_a_large_shard(s3_place)
    store = s3_place.open()
    store.episodes().collect()
    s3.intercept = until_pinged
    assert np.array_equal(impatient(store, 1.5).read()["reward"], values)
    assert pinged.is_set()


def test_renewed_credentials_are_picked_up_with_the_buffered_rows(s3, tmp_path, monkeypatch):
    def issue(token):
        lines = ["[default]", f"aws_access_key_id={KEY}", "aws_secret_access_key=secret"]
        (tmp_path / "credentials").write_text("\n".join([*lines, f"aws_session_token={token}"]))

    def check_token(request, serve):
        is_valid = request.headers["X-Amz-Security-Token"] == valid
        return serve() if is_valid else refusal(400, "ExpiredToken")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    place = Place(f"s3://{BUCKET}/{uuid.uuid4().hex}", {"endpoint_url": s3.endpoint})
    s3.intercept = check_token
    issue(valid := "morning")
    writer = place.open("a").writer()
    writer.write(steps(3))

    valid = "evening"
    with pytest.raises(AccessDeniedError, match="ExpiredToken"):
        writer.flush()
    issue("evening")
    writer.close()
    assert_holds(place.open().read(), steps(3))


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (400, "InvalidToken", AccessDeniedError),
        (400, "KMS.DisabledException", StorageError),
        (403, "QuotaExceeded", StorageError),
        (507, "XMinioStorageFull", StorageError),
        (400, "InvalidArgument", StorageError),
        (400, "KMS.ThrottlingException", UnreachableError),
        (429, "TooManyRequests", UnreachableError),
    ],
)
def test_only_an_error_that_may_pass_is_retried(s3, s3_place, clock, status, code, kind):
    store = s3_place.open("a", timeout=0.2)
    s3.intercept = lambda request, serve: refusal(status, code)
    started = clock.now
    with pytest.raises(StorageError, match=code) as raised:
        store.refresh()
    assert type(raised.value) is kind
    assert (clock.now > started) == (kind is UnreachableError)


def test_a_denial_by_google_is_raised_at_once(gcs, gcs_place, clock):
    store = gcs_place.open("a")
    gcs.refusal = 403
    with pytest.raises(AccessDeniedError, match="check the credentials"):
        store.refresh()
    assert clock.now == 0


def test_a_wrong_key_for_azure_is_raised_at_once_and_not_shown(azure_place, clock):
    connection = azure_place.options["connection_string"].replace("AccountKey=", "AccountKey=AAAA")
    with pytest.raises(AccessDeniedError, match="check the credentials") as raised:
        expstore.open(azure_place.uri, storage_options={"connection_string": connection})
    assert "AAAA" not in str(raised.value)
    assert clock.now == 0
