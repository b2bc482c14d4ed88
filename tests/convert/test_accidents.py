"""Exports that meet a full disk, a kill, or a folder that someone has looked at."""

import errno
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest

import expstore
from expstore.convert.containers import hdf5_output
from expstore.errors import StorageError, TargetExistsError
from tests.support.batches import ROOT, python_command, steps
from tests.support.commands import run
from tests.support.places import contents
from tests.support.sources import imported, says


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A store whose every export is larger than 200 kB."""
    store = expstore.open(tmp_path_factory.mktemp("source"), "x")
    noise = np.random.default_rng(0).random((20, 50, 40))
    with store.writer() as writer:
        for number, values in enumerate(noise):
            episode = steps(50, 50 * number, ends="truncated") | {"noise": values}
            writer.write_episode(episode, tags={"note": values.tobytes().hex()[:20_000]})
    return store


def export(source, target, format="parquet", **options):
    return expstore.export_data(source, target, format=format, **options)


ON_A_SMALL_DISK = """
    import os, resource, shutil, sys
    from tests.support.commands import run

    store, disk, is_mounted = sys.argv[1:]
    formats = ["d4rl", "npz", "minari", "rllib", "parquet", "csv", "expstore"]
    jobs = [("export", store, f"{disk}/new/out-v0", "--format", format) for format in formats]
    for suffix in ("parquet", "csv", "json"):
        jobs.append(("query", store, "select * from steps", "-o", f"{disk}/out.{suffix}"))
    for free in (100_000, 10_000):
        with open(f"{disk}/filler", "ab") as filler:
            if is_mounted:
                filler.write(bytes(shutil.disk_usage(disk).free - free))
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (free, free))
        for job in jobs:
            [line] = run(*job, code=1).stderr.splitlines()
            assert ("No space left" if is_mounted else "File too large") in line, line
            assert os.listdir(disk) == ["filler"], job
"""


@pytest.mark.slow
def test_a_full_disk_gives_one_line_and_leaves_nothing(source, tmp_path):
    """The disk is a small tmpfs where one may be mounted, and else a limit on file sizes."""
    mount = 'mount -t tmpfs -o size=200k none "$0" && exec "$@"'
    mounting = ["unshare", "-rm", "sh", "-c", mount, tmp_path]
    can_mount = (
        shutil.which("unshare")
        and not subprocess.run([*mounting, "true"], capture_output=True).returncode
    )
    command = python_command(ON_A_SMALL_DISK, source.uri, tmp_path, "yes" if can_mount else "")
    done = subprocess.run(
        [*mounting, *command] if can_mount else command,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_hdf5_reads_back_what_the_disk_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "full")

    values = np.arange(10**5)
    with pytest.raises(OSError, match="full"), hdf5_output.created(tmp_path / "a") as output:  # noqa: PT012
        output.root["before"] = values
        monkeypatch.setattr(os, "pwrite", refuse)
        output.root["after"] = -values
        found = [output.root[name][:].tolist() for name in ("before", "after")]
    assert found == [values.tolist(), (-values).tolist()]


def test_hdf5_is_whole_though_the_disk_takes_a_little_at_a_time(source, tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:1000], at))
    export(source, tmp_path / "a", "d4rl")
    with h5py.File(tmp_path / "a") as file:
        np.testing.assert_array_equal(file["noise"], source.read()["noise"])


@pytest.mark.parametrize("format", ["d4rl", "minari"])
def test_ctrl_c_cannot_break_into_a_write_of_hdf5(source, tmp_path, monkeypatch, format):
    """HDF5 would take it for a failed write, and crash."""
    handlers = set()

    def pwrite(*arguments, original=os.pwrite):
        handlers.add(signal.getsignal(signal.SIGINT))
        return original(*arguments)

    monkeypatch.setattr(os, "pwrite", pwrite)
    export(source, tmp_path / "out", format)
    assert handlers
    assert signal.getsignal(signal.SIGINT) not in handlers


STUCK_EXPORTS = """
    import os, sys, threading
    from pathlib import Path
    import expstore
    from expstore.cli.output import output_file

    store, folder = sys.argv[1:]
    arrived = threading.Semaphore(0)

    def stop_here(*_):
        arrived.release()
        threading.Event().wait()

    def export(target, **options):
        expstore.export_data(store, target, **options)

    def query():
        with output_file(Path(folder, "query.csv")) as path:
            path.write_text("half")
            stop_here()

    os.replace = stop_here
    for job in (
        lambda: export(f"{folder}/half.npz", format="npz", progress=stop_here),
        lambda: export(f"{folder}/store", format="expstore", progress=stop_here),
        lambda: export("memory://far", format="parquet", progress=stop_here),
        query,
        lambda: export(f"{folder}/out", format="parquet", overwrite=True),
    ):
        threading.Thread(target=job, daemon=True).start()
        assert arrived.acquire(timeout=100)
    print("stuck", flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_the_next_export_tidies_up_after_a_kill_but_not_before(source, tmp_path, monkeypatch):
    folder = tmp_path / "exports"
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    export(source, folder / "out", table="episodes")
    earlier = contents(folder)

    command = python_command(STUCK_EXPORTS, source.uri, folder)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"stuck\n"
        assert len(list(tmp_path.glob("*/.expstore-*"))) == 5
        assert not (folder / "out").exists()
        live = contents(tmp_path)
        export(source, folder / "other", "csv")
        export(source, "memory://near", "csv", overwrite=True)
        (folder / "other").unlink()
        assert contents(tmp_path) == live
        process.kill()

    with pytest.raises(TargetExistsError):
        export(source, folder / "out")
    export(source, "memory://near", "csv", overwrite=True)
    assert contents(tmp_path) == earlier
    assert (os.listdir(folder), os.listdir(temporary)) == (["out"], [])


def leftover(parent, number=0, **owner):
    """What a process leaves if it is killed while it writes."""
    folder = parent / f".expstore-{number:032}"
    (folder / "new").mkdir(parents=True)
    (folder / "new/part-00000.parquet").write_text("half")
    described = {"target": "out", "host": socket.gethostname()} | owner
    (folder / "owner").write_text(json.dumps(described))
    return folder


def age(folder):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (0, 0))


def test_what_is_not_proved_to_be_ours_and_abandoned_stays(source, tmp_path):
    leftover(tmp_path, 1, host="another machine")
    age(leftover(tmp_path, 2, target="../elsewhere"))
    (leftover(tmp_path, 3) / "owner").write_text("somebody's notes")
    (leftover(tmp_path, 4) / "owner").unlink()
    leftover(tmp_path, 5).rename(tmp_path / ".expstore-earlier_")
    (tmp_path / f".expstore-{6:032}").symlink_to(leftover(tmp_path / "elsewhere"))
    superseded = leftover(tmp_path, 7)
    shutil.copytree(superseded / "new", superseded / "old")
    shutil.copytree(superseded / "new", tmp_path / "out")
    kept = contents(tmp_path)

    age(leftover(tmp_path, 8, host="another machine"))
    leftover(tmp_path, 9)
    result = export(source, tmp_path / "new.csv", "csv")
    (tmp_path / "new.csv").unlink()
    assert contents(tmp_path) == kept
    assert says(result, ".expstore-earlier_ may be from a killed export")
    assert says(result, f"{superseded} is from a killed export, and was left as it is")


def test_a_query_puts_a_target_back_and_says_so(source, tmp_path):
    (leftover(tmp_path) / "old").mkdir()
    done = run("query", source.uri, "select 1 from episodes", "-o", tmp_path / "a.csv")
    assert "out was put back" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["a.csv", "out"]


def test_a_file_system_without_locks_links_or_syncs_of_folders(source, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "not supported")

    fsync = os.fsync
    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "fsync", lambda f: unsupported() if os.path.isdir(f) else fsync(f))
    perhaps_live = leftover(tmp_path)
    for _ in range(2):
        export(source, tmp_path / "out", table="episodes", overwrite=True)
    assert set(tmp_path.iterdir()) == {perhaps_live, tmp_path / "out"}


@pytest.mark.parametrize("error", [OSError(errno.EIO, "broken"), KeyboardInterrupt()])
def test_a_failure_between_the_renames_keeps_the_old_export(source, tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    export(source, tmp_path / "out", table="episodes")
    earlier = contents(tmp_path)
    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(StorageError if isinstance(error, OSError) else KeyboardInterrupt):
        export(source, tmp_path / "out", overwrite=True)
    assert (contents(tmp_path), os.listdir(tmp_path)) == (earlier, ["out"])


@pytest.mark.parametrize("format", ["parquet", "minari", "expstore"])
def test_what_a_file_manager_leaves_does_not_stop_overwrite(source, tmp_path, format):
    target = tmp_path / "out-v0"
    export(source.where(pl.col("episode") < 2), target, format)
    for folder in (target, *filter(Path.is_dir, target.iterdir())):
        for name in (".DS_Store", "._data"):
            (folder / name).write_bytes(b"\0")
    export(source.where(pl.col("episode") < 1), target, format, overwrite=True)
    assert len(imported(target)[0]) == 50


def test_a_pipe_is_not_overwritten(source, tmp_path):
    pipe = tmp_path / "pipe.csv"
    os.mkfifo(pipe)
    for job in (["export", source.uri], ["query", source.uri, "select 1 from episodes", "-o"]):
        assert "a device or a pipe" in run(*job, pipe, "--overwrite", code=1).stderr
    assert pipe.is_fifo()


@pytest.mark.slow
def test_no_file_of_a_store_is_overwritten(source, tmp_path):
    other = shutil.copytree(source.uri, tmp_path / "other")
    with expstore.open(other, "a").run("learner") as learner:
        learner.log({"loss": 1.0})
    link = tmp_path / "link"
    link.symlink_to(other)
    query = ["query", source.uri, "select 1 from episodes", "--format", "csv", "-o"]
    before = contents(other)
    assert len(before) > 5

    for path in before:
        for job in (["export", source.uri, "--format", "csv"], query):
            refusal = run(*job, link / path.relative_to(other), "--overwrite", code=1).stderr
            assert f"one of the files of the store at {other}" in refusal
    assert contents(other) == before

    (other / "episodes/mine.csv").write_text("an earlier result")
    run(*query, other / "episodes/mine.csv", "--overwrite")
    assert len(pl.read_csv(other / "episodes/mine.csv")) == 20


def test_a_folder_that_cannot_be_listed_is_not_overwritten(source, tmp_path, monkeypatch):
    def scandir(path, original=os.scandir):
        if str(path).endswith("private"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path)

    (tmp_path / "out/private").mkdir(parents=True)
    (tmp_path / "out/private/thesis.tex").write_text("years of work")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        with pytest.raises(PermissionError, match="cannot list"):
            export(source, tmp_path / "out", overwrite=True)
    assert (tmp_path / "out/private/thesis.tex").exists()
