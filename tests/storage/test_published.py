"""What every way of reading a published store does: web servers, the Hub, caches, zips, links."""

import gc
import os
import pickle
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import (
    AccessDeniedError,
    DamageError,
    StorageError,
    StoreNotFoundError,
    UnreachableError,
    UnsupportedError,
)
from expstore.storage.log import checkpoints
from expstore.storage.shards import reader as shard_reader
from tests.support.batches import assert_holds, steps
from tests.support.places import Place
from tests.support.web import HubHandler, WebServer

NAME = "run [1] é"
RUNS = ["PPO", "lr=0.1"]
ROWS = 12
SERVERS = {
    "listings": {},
    "listings and ranges": {"ranges": True},
    "neither": {"listings": False},
    "ranges, and 403 for what is missing": {"listings": False, "ranges": True, "missing": 403},
    "a page for what is missing": {"listings": False, "missing": "page"},
}
WAYS = [*SERVERS, pytest.param("hub", marks=pytest.mark.slow), "cache", "zip", "links"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original") / NAME
    store = expstore.open(root, "a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "LENGTHS", (4,))
        for start, format in ((0, "jsonl"), (6, "parquet")):
            with store.writer(format=format) as writer:
                for first in (start, start + 3):
                    writer.write(steps(3, first, ends="terminated"))
                    writer.flush()
    for name in RUNS:
        with store.run(name) as run:
            run.log({"loss": 1.0})
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "site" / NAME)


@pytest.fixture
def serve(root):
    """Starts a web server for the store, and returns it with the store's place."""

    def serve(**habits):
        server = stack.enter_context(WebServer(root.parent, **habits))
        return server, Place(f"{server.endpoint}/{NAME}")

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def publish(root, serve, tmp_path):
    def publish(way):
        if way == "hub":
            server, _ = serve(ranges=True, handler=HubHandler)
            options = {"endpoint": server.endpoint, "token": False}
            return Place(f"hf://datasets/{HubHandler.repository}/{NAME}", options)
        if way == "cache":
            options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
            return Place(f"simplecache::{serve()[1].uri}", options)
        if way == "zip":
            archive = shutil.make_archive(tmp_path / "data", "zip", root.parent)
            return Place(f"zip://{NAME}::{archive}")
        if way == "links":
            shutil.copytree(root, tmp_path / "links", copy_function=link_to)
            return Place(str(tmp_path / "links"), {"follow_symlinks": True})
        return serve(**SERVERS[way])[1]

    return publish


def link_to(target, link):
    Path(link).symlink_to(target)


def has_listings(way):
    return SERVERS.get(way, {}).get("listings", True)


def append(root):
    with expstore.open(root, "a").writer() as writer:
        writer.write(steps(3, ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_the_whole_store_is_read(root, publish, way, monkeypatch):
    # This makes lazy scans ask for ranges, as they do of large shards.
    monkeypatch.setattr(shard_reader, "REQUEST_BYTES", 512)
    expected = expstore.open(root)
    store = pickle.loads(pickle.dumps(publish(way).open()))
    assert (store.version, len(store)) == (expected.version, ROWS)
    assert_holds(store.read(), steps(ROWS))
    assert store.episodes().collect().equals(expected.episodes().collect())
    assert store.steps().select(pl.sum("reward")).collect().item() == sum(range(ROWS))
    assert store.fingerprint() == expected.fingerprint()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_runs_are_found_or_else_said_to_be_out_of_sight(publish, way):
    store = publish(way).open()
    if has_listings(way):
        assert sorted(store.metrics().collect()["run"]) == store.info()["runs"] == RUNS
        store.verify()
    else:
        for call in (store.metrics, lambda: store.run("PPO").counter("steps")):
            with pytest.raises(UnsupportedError, match="listing"):
                call()
        for call in (store.info, store.verify):
            with pytest.warns(expstore.ExpstoreWarning, match="runs"):
                call()


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS[:-2])
def test_a_refresh_sees_new_commits(root, publish, way):
    store = publish(way).open()
    store.read()
    store.refresh()
    append(root)
    store.refresh()
    assert_holds(store.read(), steps(ROWS + 3))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_a_gap_in_the_log_is_not_taken_for_its_end(root, publish, way):
    shutil.rmtree(root / "_checkpoints")
    for version in (2, 3, 4):
        (root / f"_log/{version:012}.json").unlink()
    with pytest.raises(DamageError, match=r"000000000002\.json.* is missing"):
        publish(way).open()


@pytest.mark.parametrize("way", WAYS)
def test_a_wrong_address_is_an_error(publish, way):
    place = publish(way)
    place.uri = place.uri.replace(NAME, "absent").replace("/links", "/absent")
    with pytest.raises(StorageError, match=r"no store at|forbids it|sent a web page"):
        place.open()


@pytest.mark.parametrize("way", ["listings", "cache", "zip", "links"])
def test_writing_is_refused(publish, way):
    with pytest.raises(UnsupportedError, match="use mode 'r'"):
        publish(way).open("a")


@pytest.mark.parametrize(
    ("status", "error"),
    [(403, AccessDeniedError), (200, StorageError), (503, UnreachableError)],
)
@pytest.mark.parametrize("missing", [404, 403, "page"])
@pytest.mark.slow
def test_a_server_that_stops_serving_does_not_look_like_the_end_of_the_log(
    root, serve, missing, status, error
):
    server, place = serve(listings=False, missing=missing)
    store = place.open(timeout=0.05)
    append(root)
    server.intercept = lambda handler: not handler.send(status, b"<h1>Log in</h1>", "text/html")
    with pytest.raises(error):
        store.refresh()


@pytest.mark.parametrize("status", [200, 401, 403, 404])
def test_a_server_that_stops_serving_does_not_look_like_a_store_without_runs(serve, status):
    server, place = serve()
    store = place.open()
    server.intercept = lambda handler: not handler.send(status, b"<h1>Log in</h1>", "text/html")
    for call in (store.metrics, lambda: store.run("PPO").counter("steps")):
        with pytest.raises(StorageError):
            call()


def answering_for_what_is_missing(body, kind):
    """The answer honours a range, as that of a host which falls back to a file of its own does."""

    def intercept(handler):
        if Path(handler.translate_path(handler.path)).is_file():
            return False
        is_probe = handler.headers["Range"] == "bytes=0-0"
        handler.send(*((206, body[:1]) if is_probe else (200, body)), kind)
        return True

    return intercept


@pytest.mark.slow
@pytest.mark.parametrize("start", [b"\n", b"\xef\xbb\xbf"])
def test_a_home_page_need_not_start_with_its_first_tag(serve, start):
    server, place = serve(listings=False)
    server.intercept = answering_for_what_is_missing(start + b"<h1>Welcome</h1>", "text/html")
    assert len(place.open()) == ROWS


def test_a_server_that_has_every_file_is_refused(serve):
    server, place = serve(listings=False)
    server.intercept = answering_for_what_is_missing(b'{"error": "not found"}', "application/json")
    with pytest.raises(StorageError, match="answer 404 for a missing file"):
        place.open()


def test_one_forbidden_entry_is_not_the_end_of_the_log(root, serve):
    server, place = serve(listings=False)
    last = max(path.name for path in root.glob("_log/*"))
    server.intercept = lambda handler: handler.path.endswith(last) and not handler.send(403, b"")
    with pytest.raises(AccessDeniedError, match=last):
        place.open()


def test_a_listing_that_is_cut_short_hides_no_commit(serve):
    server, place = serve()
    page = b'<a href="000000000000.json">first</a> <a href="?page=2">more</a>'
    server.intercept = lambda handler: (
        handler.path.endswith("_log/") and not handler.send(200, page, "text/html")
    )
    assert len(place.open()) == ROWS


def test_a_folder_that_alone_has_no_listing_is_not_empty(serve):
    server, place = serve()
    server.intercept = lambda handler: handler.path.endswith("runs/") and not handler.send(403, b"")
    with pytest.raises(UnsupportedError, match="no listing of"):
        place.open().metrics()


def test_a_signature_goes_with_every_request_and_into_no_message(serve):
    server, place = serve()
    store = expstore.open(f"{place.uri}/?signature=hunter2")
    assert_holds(store.read(), steps(ROWS))
    assert all(path.endswith("?signature=hunter2") for path in server.requests)
    assert "hunter2" not in repr([store, store.files()])


def test_a_scan_downloads_a_shard_once_from_a_server_without_ranges(tmp_path):
    values = np.random.default_rng(0).random((100_000, 8))
    with expstore.open(tmp_path, "a").writer() as writer:
        writer.write({"obs": values, "reward": values[:, 0]})
    with WebServer(tmp_path) as server:
        scanned = expstore.open(server.endpoint).steps().collect()
    assert np.array_equal(scanned["obs"].to_numpy(), values)
    assert sum("/steps/" in path for path in server.requests) == 1


@pytest.mark.slow
def test_a_cache_downloads_each_file_once_and_drops_a_bad_copy(serve, tmp_path):
    server, place = serve()
    place = Place(f"simplecache::{place.uri}", {"cache_storage": str(tmp_path / "cache")})
    place.open().read()
    server.requests.clear()
    assert_holds(place.open().read(), steps(ROWS))
    assert not [path for path in server.requests if path.endswith((".parquet", ".jsonl"))]

    shard = next(p for p in (tmp_path / "cache").iterdir() if p.read_bytes().startswith(b"{"))
    shard.write_bytes(b"rotten")
    with pytest.raises(DamageError):
        place.open().read()
    assert_holds(place.open().read(), steps(ROWS))


def test_filling_a_cache_never_lists_it(serve, tmp_path, monkeypatch):
    _, place = serve()
    cache = tmp_path / "cache"
    listed = []
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(str(path)) or listdir(path))
    Place(f"simplecache::{place.uri}", {"cache_storage": str(cache)}).open().read()
    assert listdir(cache)
    assert str(cache) not in listed


@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")
def test_a_zip_is_read_from_a_web_server(root, serve):
    shutil.make_archive(root.parent / "data", "zip", root)
    server, _ = serve(ranges=True)
    assert_holds(expstore.open(f"zip://::{server.endpoint}/data.zip").read(), steps(ROWS))

    server, _ = serve(ranges=False)
    with pytest.raises(StorageError, match="put simplecache:: before its address"):
        expstore.open(f"zip://::{server.endpoint}/data.zip")
    store = expstore.open(f"zip://::simplecache::{server.endpoint}/data.zip")
    assert_holds(store.read(), steps(ROWS))
    # Older versions of fsspec leave their copy open, which would be blamed on a later test.
    del store
    gc.collect()


def test_a_broken_zip_on_a_web_server_is_not_an_outage(root, serve):
    (root.parent / "data.zip").write_bytes(bytes(100))
    server, _ = serve(ranges=True)
    with pytest.raises(StorageError, match="not a zip file") as raised:
        expstore.open(f"zip://::{server.endpoint}/data.zip", timeout=0.05)
    assert not isinstance(raised.value, UnreachableError)


@pytest.mark.slow
def test_a_missing_repository_is_named(publish):
    place = publish("hub")
    place.uri = place.uri.replace("someone", "nobody")
    with pytest.raises(StoreNotFoundError, match="repository not found"):
        place.open()


def test_links_are_followed_only_when_allowed(root, publish):
    uri = publish("links").uri
    with pytest.raises(StorageError, match="follow_symlinks=True"):
        expstore.open(uri)
    store = expstore.open(uri, follow_symlinks=True)
    assert_holds(store.read(), steps(ROWS))
    shutil.rmtree(root / "steps")
    with pytest.raises(StorageError, match="fetch it first"):
        store.read()
