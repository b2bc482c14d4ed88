"""Sources and targets in places that cannot do all that a disk or S3 can."""

import errno
import os
import shutil

import pytest

import expstore
from expstore.errors import SourceError, SourceNotFoundError, UnsupportedError
from tests.support.batches import assert_holds, steps
from tests.support.commands import run
from tests.support.sources import imported, says, write_lines
from tests.support.web import WebServer

STEPS = steps(3, ends="terminated")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with a store, a zip of it, and a folder of tables."""
    folder = tmp_path_factory.mktemp("site")
    store = expstore.open(folder / "stores/one", "x")
    with store.writer() as writer, store.run("lr=0.1") as logged:
        writer.write(STEPS)
        logged.log({"loss": 0.5})
    shutil.make_archive(folder / "all", "zip", folder / "stores", "one")
    write_lines(folder / "tables/a.csv", "obs,terminated", "1,true")
    return folder


@pytest.mark.slow
def test_a_store_comes_whole_from_a_web_server_a_cache_or_a_zip(site):
    with WebServer(site) as server:
        above = f"{server.endpoint}/stores/"
        url = f"{above}one"
        for source in (url, above, f"simplecache::{url}", f"zip://one::{site}/all.zip"):
            store, _ = imported(source)
            assert_holds(store.read(), STEPS)
            assert store.info()["runs"] == ["lr=0.1"]
        for source in ("tables/", "tables/a.csv"):
            assert len(imported(f"{server.endpoint}/{source}")[0]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("missing", [404, 403, "page"])
def test_without_listings_the_steps_come_and_the_runs_are_said_not_to(site, store, missing):
    with WebServer(site, listings=False, missing=missing) as server:
        with pytest.raises(SourceError, match=r"any runs in .* no listing"):
            expstore.import_data(f"{server.endpoint}/stores/one", store, strict=True)
        with pytest.warns(expstore.ExpstoreWarning, match=r"any runs in .* no listing"):
            expstore.import_data(f"{server.endpoint}/stores/one", store)
        assert len(imported(f"{server.endpoint}/tables/a.csv")[0]) == 1
    assert_holds(store.read(), STEPS)


@pytest.mark.slow
def test_a_folder_without_a_listing_is_not_called_empty(site):
    with (
        WebServer(site, listings=False) as server,
        pytest.raises(SourceNotFoundError, match="or the server gives no listing"),
    ):
        imported(f"{server.endpoint}/tables")


def test_a_store_on_s3_is_read_through_an_outage(site, s3, s3_place):
    from tests.support.s3 import refusal

    expstore.import_data(site / "stores/one", s3_place.open("x"))
    failures = [refusal(500, "InternalError")] * 6
    s3.intercept = lambda request, serve: (
        failures.pop() if failures and "/steps/" in request.path else serve()
    )
    assert_holds(imported(s3_place.uri, storage_options=s3_place.options)[0].read(), STEPS)
    assert not failures


def test_what_cannot_be_listed_or_followed_on_a_disk_is_named(site, tmp_path, monkeypatch):
    def scandir(path, original=os.scandir):
        if str(path).endswith("private"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return original(path)

    shutil.copytree(site / "tables", tmp_path / "private")
    (tmp_path / "linked.csv").symlink_to(site / "tables/a.csv")
    (tmp_path / "not fetched.csv").symlink_to(site / "absent")
    (tmp_path / "folder").symlink_to(site / "tables")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.warns(expstore.ExpstoreWarning, match="private: skipped, as it cannot be listed"):
        store, result = imported(tmp_path)
    assert len(store) == 1
    assert says(result, "2 links to a folder or to nothing were not followed")
    with pytest.raises(PermissionError, match="private"):
        imported(tmp_path / "private")


def test_single_writer_reaches_a_store_on_a_disk_without_hard_links(site, tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    source = site / "stores/one"
    with pytest.raises(UnsupportedError, match="single_writer"):
        expstore.export_data(source, tmp_path / "a", format="expstore")
    assert not list(tmp_path.iterdir())

    options = {"single_writer": True}
    expstore.export_data(source, tmp_path / "a", format="expstore", storage_options=options)
    expstore.import_data(source, tmp_path / "b", storage_options=options)
    flag = "--storage-option=single_writer=true"
    run("export", source, tmp_path / "c", "--format=expstore", flag)
    run("import", source, tmp_path / "d", flag)
    for name in "abcd":
        copy = expstore.open(tmp_path / name)
        assert_holds(copy.read(), STEPS)
        assert copy.info()["runs"] == ["lr=0.1"]


def test_a_store_of_links_is_exported_to_one_of_files(site, tmp_path):
    shutil.copytree(site / "stores/one", tmp_path / "links", copy_function=os.symlink)
    flag = "--storage-option=follow_symlinks=true"
    run("export", tmp_path / "links", tmp_path / "files", "--format=expstore", flag)
    assert_holds(expstore.open(tmp_path / "files").read(), STEPS)
