import errno
import fcntl
import os
import stat
import traceback

import pytest

import expstore
from expstore.storage.folders.folder import without_credentials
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


@pytest.mark.parametrize("service", ["gcs", "azure"])
def test_a_missing_bucket_elsewhere_is_named(request, service):
    place = request.getfixturevalue(f"{service}_place")
    place.uri = place.uri.replace(BUCKET, "absent")
    with pytest.raises(FileNotFoundError, match="create the bucket 'absent'"):
        place.open("a")


def test_an_azure_address_keeps_its_container():
    address = "abfs://container@account.dfs.core.windows.net/run"
    assert without_credentials(f"{address}?sig=hunter2") == address


def test_a_bucket_that_cannot_list_from_a_name_works(s3, s3_place):
    s3.intercept = lambda request, serve: (
        refusal(501, "NotImplemented") if "start-after" in request.args else serve()
    )
    reader = s3_place.open("a")
    with s3_place.open("a").writer() as writer:
        writer.write(steps(3))
    reader.refresh()
    assert_holds(reader.read(), steps(3))


@pytest.mark.parametrize("system", ["folders cannot be synced", "macOS", "macOS on a network disk"])
def test_syncs_work_on_other_systems(local_place, monkeypatch, system):
    def fsync(descriptor):
        if system == "folders cannot be synced" and stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        calls.add("fsync")

    def full_fsync(descriptor, command):
        if system == "macOS on a network disk":
            raise OSError(errno.ENOTSUP, "Operation not supported")
        calls.add(command)

    calls = set()
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    if system.startswith("macOS"):
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", "F_FULLFSYNC", raising=False)
        monkeypatch.setattr(fcntl, "fcntl", full_fsync)
    with local_place.open("a").writer() as writer:
        writer.write(steps(3))
    assert_holds(local_place.open().read(), steps(3))
    assert calls == {"F_FULLFSYNC" if system == "macOS" else "fsync"}


def test_windows_gets_one_sentence():
    result = run_python(
        """
        import sys, typer, rich.console
        sys.platform, sys.modules["fcntl"] = "win32", None
        import expstore
        for use in ("expstore.open", "expstore.RingBuffer", "import expstore.adapters.torch"):
            try:
                exec(use)
            except expstore.errors.UnsupportedError as error:
                print(error)
        from expstore.cli import main
        sys.argv[1:] = ["demo"]
        main()
        """,
        check=False,
    )
    sentence = "expstore runs on Linux and macOS; on Windows, use it inside WSL\n"
    assert (result.stdout, result.stderr) == (sentence * 3, f"error: {sentence}")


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
        child.start()
        child.join()
    """)
    assert len(s3_place.open()) == 3
