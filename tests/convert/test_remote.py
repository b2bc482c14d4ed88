"""Imports and exports outlast their storage's bad minutes, and never take a failure for a lack."""

import threading

import pytest

import expstore
from expstore.convert.sources import remote
from expstore.errors import StorageError, TargetExistsError, UnreachableError
from expstore.storage.folders import retry, waiting
from tests.support.batches import assert_holds, steps
from tests.support.faults import Clock
from tests.support.s3 import refusal
from tests.support.sources import imported
from tests.support.web import WebServer

pytestmark = pytest.mark.slow
STEPS = steps(3, ends="terminated")
TABLES = {
    "logs/a/x.csv": b"obs,terminated\n1,true\n",
    "logs/b/x.csv": b"obs,terminated\n2,true\n",
    "logs/b/deeper/x.csv": b"obs,terminated\n3,true\n",
}


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "time", Clock())


@pytest.fixture
def filled(store):
    with store.writer() as writer:
        writer.write(STEPS)
    return store


def observations(source, **options):
    return sorted(imported(source, **options)[0].read()["obs"].tolist())


def write_tables(place):
    for path, content in TABLES.items():
        place.write(path, content)


def fail_each_request_once(s3):
    failed = set()

    def intercept(request, serve):
        key = (request.method, request.full_path)
        if key in failed:
            return serve()
        failed.add(key)
        return refusal(500, "Down")

    s3.intercept = intercept


@pytest.mark.parametrize(
    ("source", "expected"),
    [("logs", [1, 2, 3]), ("logs/*/x.csv", [1, 2]), ("logs/**/deeper", [3])],
)
def test_an_import_from_s3_outlasts_errors(s3, s3_place, source, expected):
    # The usual place has brackets in its name, which a glob would read as a choice.
    s3_place.uri = s3_place.uri.rpartition("/")[0]
    write_tables(s3_place)
    fail_each_request_once(s3)
    assert observations(f"{s3_place.uri}/{source}", storage_options=s3_place.options) == expected


def test_an_export_to_s3_outlasts_errors(s3, s3_place, filled):
    options = {"format": "parquet", "storage_options": s3_place.options}
    s3_place.write("part-00007.parquet", b"of an earlier export")
    fail_each_request_once(s3)
    with pytest.raises(TargetExistsError):
        expstore.export_data(filled, s3_place.uri, **options)
    expstore.export_data(filled, s3_place.uri, overwrite=True, **options)
    s3.intercept = None
    assert s3_place.paths() == ["part-00000.parquet"]
    assert_holds(imported(s3_place.uri, storage_options=s3_place.options)[0].read(), STEPS)


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_the_stores_timeout_ends_a_transfer_that_hangs(s3, s3_place, filled, monkeypatch, method):
    def hang(request, serve):
        if request.method == method and request.path.endswith(".csv"):
            released.wait(60)
        return serve()

    released = threading.Event()
    s3_place.write("a.csv", TABLES["logs/a/x.csv"])
    uri = f"{s3_place.uri}/a.csv"
    options = {"storage_options": s3_place.options}
    store = expstore.open(filled.uri, "a", timeout=0.01)
    monkeypatch.setattr(waiting, "_LEAST_SECONDS", 0.5)
    s3.intercept = hang
    transfers = {
        "GET": lambda: expstore.import_data(uri, store, **options),
        "PUT": lambda: expstore.export_data(store, uri, format="csv", overwrite=True, **options),
    }
    try:
        with pytest.raises(UnreachableError, match="no answer came"):
            transfers[method]()
    finally:
        released.set()


def test_a_file_that_is_replaced_between_two_requests_is_refused(s3, s3_place, monkeypatch):
    def replace_in_the_middle(request, serve):
        if request.method == "GET" and request.headers.get("Range", "bytes=0-")[6] != "0":
            s3.intercept = None
            s3_place.write("a.csv", content.replace(b"1", b"2"))
        return serve()

    content = b"obs,terminated\n" + b"1,true\n" * 3000
    s3_place.write("a.csv", content)
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 1000)
    s3.intercept = replace_in_the_middle
    with pytest.raises(StorageError, match="changed as it was read"):
        imported(s3_place.uri, storage_options=s3_place.options)


@pytest.mark.parametrize("ranges", [False, True])
def test_a_file_that_takes_many_requests_comes_from_the_web(filled, tmp_path, monkeypatch, ranges):
    expstore.export_data(filled, tmp_path / "a.hdf5", format="d4rl")
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 8000)
    with WebServer(tmp_path, ranges=ranges) as server:
        assert_holds(imported(f"{server.endpoint}/a.hdf5")[0].read(), STEPS)


def test_a_folder_on_the_web_comes_whole_or_not_at_all(local_place):
    def drop_each_request_twice(handler):
        return server.requests.count(handler.path) <= 2

    def hide_one_folder(handler):
        return handler.path == "/logs/b/" and not handler.send(404, b"")

    write_tables(local_place)
    with WebServer(local_place.uri) as server:
        server.intercept = drop_each_request_twice
        assert observations(f"{server.endpoint}/logs") == [1, 2, 3]
        server.intercept = hide_one_folder
        with pytest.raises(StorageError, match=r"no listing of .*/logs/b"):
            imported(f"{server.endpoint}/logs")


def test_a_web_server_that_is_down_is_not_said_to_lack_the_file(tmp_path, store):
    with WebServer(tmp_path) as server:
        server.intercept = lambda handler: not handler.send(503, b"")
        with pytest.raises(UnreachableError, match="503"):
            expstore.import_data(f"{server.endpoint}/a.csv", store)
