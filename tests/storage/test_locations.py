import errno
import os
import traceback

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import expstore
from tests.support.batches import assert_holds, run_python, steps
from tests.support.s3 import BUCKET, refusal


@pytest.mark.parametrize(
    "name", ["plain", "with space", "run[1]", "é 日本", "a::b", "100%", "x?y*", "k=v"]
)
@pytest.mark.parametrize("form", ["relative", "home", "pathlib", "file", "escaped", "slash"])
def test_every_spelling_of_a_local_path_is_the_same_store(tmp_path, monkeypatch, name, form):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "new" / name
    uri = {
        "relative": f"new/{name}",
        "home": f"~/new/{name}",
        "pathlib": path,
        "file": f"file://{path}",
        "escaped": path.as_uri(),
        "slash": f"{path}/",
    }[form]
    store = expstore.open(uri, "a")
    monkeypatch.chdir("/")
    with store.writer() as writer:
        writer.write(steps(3))
    assert os.listdir(tmp_path / "new") == [name]
    assert_holds(expstore.open(path).read(), steps(3))
    assert store.steps().collect()["reward"].to_list() == [0, 1, 2]


@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_file_is_not_a_store(tmp_path, mode):
    (tmp_path / "data.pkl").write_text("x")
    with pytest.raises(expstore.errors.NotAStoreError, match=r"data\.pkl"):
        expstore.open(tmp_path / "data.pkl", mode)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"uri": ""}, "path or a URI"),
        ({"uri": None}, "path or a URI"),
        ({"uri": "nope://x"}, "unknown protocol"),
        ({"uri": "memory://x", "mode": "w"}, "unknown mode 'w'"),
        ({"uri": "memory://x", "mode": "a", "version": 1}, "can only be read"),
        ({"uri": "memory://x", "storage_options": "key"}, "must be a dict"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(expstore.errors.ArgumentError, match=message):
        expstore.open(**arguments)


@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_missing_bucket_is_named(s3, mode):
    with pytest.raises(FileNotFoundError, match="create the bucket 'absent'"):
        expstore.open("s3://absent/store", mode, storage_options=s3.options)


@pytest.mark.parametrize("mode", ["r", "a"])
def test_wrong_credentials_are_named_and_not_shown(s3, mode):
    options = s3.options | {"key": "wrong-key", "secret": "hunter2"}
    with pytest.raises(PermissionError, match="check the credentials") as raised:
        expstore.open(f"s3://{BUCKET}/store", mode, storage_options=options)
    assert isinstance(raised.value, expstore.ExpstoreError)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_s3_that_ignores_the_condition_is_refused(s3, s3_place):
    def ignore(request, serve):
        request.environ.pop("HTTP_IF_NONE_MATCH", None)
        return serve()

    s3.intercept = ignore
    with pytest.raises(NotImplementedError, match="single_writer=True"):
        s3_place.open("a")
    with s3_place.open("a", single_writer=True).writer() as writer:
        writer.write(steps(3))
    assert len(s3_place.open()) == 3


def test_a_disk_without_hard_links_needs_a_single_writer(local_place, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(NotImplementedError, match="single_writer=True"):
        local_place.open("a")
    with local_place.open("a", single_writer=True).writer() as writer:
        writer.write(steps(3))
    assert len(local_place.open()) == 3


class Unfamiliar(LocalFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("unfamiliar://")


def test_an_unfamiliar_file_system_is_read_and_needs_a_single_writer(tmp_path):
    fsspec.register_implementation("unfamiliar", Unfamiliar, clobber=True)
    uri = f"unfamiliar://{tmp_path}/store"
    with pytest.raises(NotImplementedError, match="single_writer=True"):
        expstore.open(uri, "a")
    with expstore.open(uri, "a", single_writer=True).writer() as writer:
        writer.write(steps(3))
    assert_holds(expstore.open(uri).read(), steps(3))


def test_read_only_credentials_are_refused_when_opening_to_write(s3, s3_place):
    s3_place.open("a")
    s3.intercept = lambda request, serve: (
        serve() if request.method == "GET" else refusal(403, "AccessDenied")
    )
    assert len(s3_place.open()) == 0
    with pytest.raises(PermissionError, match="AccessDenied"):
        s3_place.open("a")


def test_a_store_on_s3_works_in_a_forked_child(s3_place):
    run_python(f"""
        import multiprocessing, expstore
        from tests.support.batches import steps
        store = expstore.open({s3_place.uri!r}, "a", storage_options={s3_place.options!r})
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=lambda: store.writer().write(steps(3)))
        child.start(), child.join()
    """)
    assert len(s3_place.open()) == 3
