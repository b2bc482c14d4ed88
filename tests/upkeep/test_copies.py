"""Stores that were copied, cloned or mounted. What has not arrived is not lost."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import expstore
from expstore.errors import DamageError, ExpstoreWarning, StorageError
from expstore.storage.log import checkpoints
from expstore.upkeep import confirmation, vacuuming
from tests.support.batches import ROOT, assert_holds, steps, warns_once
from tests.support.commands import run
from tests.support.places import contents
from tests.support.web import WebServer

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture(autouse=True)
def _short_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))


def fill(path, shards, **options):
    """Each shard is a commit, and holds an episode of two steps."""
    store = expstore.open(path, "a")
    with store.writer(**options) as writer:
        commit(writer, len(store), shards)
    return store


def commit(writer, start, shards):
    for number in range(shards):
        writer.write_episode(steps(2, start + 2 * number))
        writer.flush()


@pytest.mark.parametrize(
    ("shards", "gone", "sign"),
    [
        (3, 2, "2 of the 3 files in .*steps are missing"),
        (24, 11, "11 of the 24 files in .*steps are missing"),
    ],
)
@pytest.mark.slow
def test_repair_does_not_empty_a_partial_copy_unless_told_to(tmp_path, shards, gone, sign):
    store = fill(tmp_path, shards)
    for file in store.files()[-gone:]:
        os.remove(file)
    before = contents(tmp_path)
    assert re.search(f"{sign}.*--accept-missing", run("repair", tmp_path, "--yes", code=1).stderr)
    with pytest.warns(ExpstoreWarning, match=sign):
        assert store.repair(dry_run=True).steps == 2 * gone
    assert contents(tmp_path) == before

    run("repair", tmp_path, "--yes", "--accept-missing")
    assert_holds(expstore.open(tmp_path).read(), steps(2 * (shards - gone)))


@pytest.mark.parametrize("folder", ["steps", "episodes"])
def test_a_folder_that_is_not_there_is_no_proof(tmp_path, folder):
    store = fill(tmp_path, 1)
    shutil.rmtree(tmp_path / folder)
    with pytest.raises(DamageError, match=f"the whole of .*{folder} is missing"):
        store.repair()


def test_a_file_under_a_copying_tools_name_is_not_lost(tmp_path):
    store = fill(tmp_path, 3)
    shard = Path(store.files()[0])
    unfinished = shard.rename(shard.with_name(f".{shard.name}.x7Yq2z"))
    with pytest.raises(DamageError, match=f"has {unfinished.name} in place of"):
        store.repair()
    unfinished.unlink()
    assert store.repair().episodes == [0]


@pytest.mark.parametrize("arrives", [20, None], ids=["more of it", "all of it"])
def test_repair_waits_to_see_whether_a_file_is_still_arriving(tmp_path, monkeypatch, arrives):
    store = fill(tmp_path, 3)
    shard = Path(store.files()[0])
    data = shard.read_bytes()
    shard.write_bytes(data[:10])
    monkeypatch.setattr(confirmation, "sleep", lambda seconds: shard.write_bytes(data[:arrives]))
    with pytest.raises(StorageError, match="if the store is being copied"):
        store.repair()
    assert expstore.open(tmp_path).version == store.version == 4


def test_a_disk_that_is_unmounted_during_a_repair_loses_nothing(tmp_path):
    root = tmp_path / "mounted"
    store = fill(root, 2)

    def unmount(_):
        if root.exists():
            root.rename(tmp_path / "unmounted")

    with pytest.raises(StorageError, match="check that its disk is mounted"):
        store.repair(progress=unmount, accept_missing=True)
    assert not root.exists()


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 10)])
def test_vacuum_keeps_old_shards_while_the_one_that_replaced_them_is_absent(tmp_path, harm):
    store = fill(tmp_path, 2)
    earlier = store.version
    store.compact()
    harm(*store.files())
    with pytest.raises(DamageError, match="vacuum keeps the shards that it replaced"):
        store.vacuum(0)
    assert_holds(expstore.open(tmp_path, version=earlier).read(), steps(4))


@pytest.fixture
def ahead_of_its_log(tmp_path, monkeypatch):
    """A copy of `live` that has the files and a checkpoint of four commits that its log lacks."""
    monkeypatch.setattr(vacuuming, "ORPHAN_SECONDS", 0)
    with fill(tmp_path / "live", 2).writer() as writer:
        shutil.copytree(tmp_path / "live" / "_log", tmp_path / "copy" / "_log")
        commit(writer, 4, 4)
    for folder in ("_checkpoints", "steps", "episodes"):
        shutil.copytree(tmp_path / "live" / folder, tmp_path / "copy" / folder)
    return tmp_path / "copy"


@pytest.mark.filterwarnings("ignore::expstore.ExpstoreWarning")
def test_vacuum_keeps_the_files_of_commits_that_a_copy_lacks(ahead_of_its_log, tmp_path):
    before = contents(ahead_of_its_log)
    with pytest.raises(DamageError, match="copy _log again"):
        expstore.open(ahead_of_its_log, "a").vacuum(0)
    assert contents(ahead_of_its_log) == before
    shutil.copytree(tmp_path / "live" / "_log", ahead_of_its_log / "_log", dirs_exist_ok=True)
    store = expstore.open(ahead_of_its_log, "a")
    assert store.vacuum(0).files == []
    assert_holds(store.read(), steps(12))


@pytest.mark.filterwarnings("ignore::expstore.ExpstoreWarning")
def test_repair_removes_the_checkpoints_that_are_ahead_of_the_log(ahead_of_its_log):
    store = expstore.open(ahead_of_its_log, "a")
    store.verify()
    repair = store.repair()
    assert (len(repair.damaged), repair.episodes) == (1, [])
    assert len(list(ahead_of_its_log.glob("_checkpoints/*-*"))) == 1
    assert not store.repair()
    assert store.vacuum(0).files
    assert_holds(fill(ahead_of_its_log, 4).read(), steps(12))


def test_the_backup_recipe_works_beside_a_writer(tmp_path):
    [recipe] = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/upkeep.md").read_text(), re.DOTALL)
    # After each folder the script waits while more commits land, and a checkpoint among them.
    hooks = 'cp() { command cp "$@"; echo; read; }; expstore() { :; }\n'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    store = fill(tmp_path / "cartpole", 3)
    with store.run("r") as training:
        training.log({"loss": 1})
    with (
        store.writer() as writer,
        subprocess.Popen(["bash", "-ec", hooks + recipe], cwd=tmp_path, **pipes) as script,
    ):
        while script.stdout.readline():
            commit(writer, len(store), 4)
            script.stdin.write(b"\n")
    assert script.returncode == 0
    assert run("verify", tmp_path / "backup").stderr == ""
    restored = len(expstore.open(tmp_path / "backup"))
    assert 6 < restored < len(store)
    backup = fill(tmp_path / "backup", 1)
    assert_holds(backup.read(), steps(restored + 2))
    assert backup.metrics().collect().height == 1


def test_verify_names_a_run_whose_states_vanished_under_a_copy(tmp_path):
    store = expstore.open(tmp_path, "a")
    with store.run("r") as training:
        training.log({"loss": 1})
    for state in tmp_path.glob("runs/r/*.json"):
        state.unlink()
    with warns_once("run 'r' has files but no state"):
        store.verify()


def git(*arguments):
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", *settings, *arguments], check=True, capture_output=True, env=environment)


def commit_to_git(root):
    for command in (["init"], ["add", "-A"], ["commit", "-m", "Store"]):
        git("-C", root, *command)


@needs_git
@pytest.mark.parametrize(("format", "shards"), [("jsonl", 1), ("parquet", 2)])
@pytest.mark.filterwarnings("ignore:.*core.autocrlf")
def test_line_ends_that_git_changed_are_explained_and_not_repaired(tmp_path, format, shards):
    """Git changes the JSONL shard of the first store, and the checkpoint of the second."""
    fill(tmp_path / "origin", shards, format=format)
    commit_to_git(tmp_path / "origin")
    git("clone", "-c", "core.autocrlf=true", tmp_path / "origin", tmp_path / "clone")
    before = contents(tmp_path / "clone")
    store = expstore.open(tmp_path / "clone", "a")
    for call in (store.verify, store.repair, store.compact if format == "jsonl" else store.vacuum):
        with pytest.raises(DamageError, match=r"core\.autocrlf=false.*'\* -text'") as raised:
            call()
        assert "repair" not in str(raised.value).replace(str(tmp_path), "")
    assert contents(tmp_path / "clone") == before

    (tmp_path / "origin" / ".gitattributes").write_text("* -text\n")
    commit_to_git(tmp_path / "origin")
    git("clone", "-c", "core.autocrlf=true", tmp_path / "origin", tmp_path / "cured")
    expstore.open(tmp_path / "cured").verify()


def test_changed_line_ends_hide_no_real_damage(tmp_path):
    [shard] = map(Path, fill(tmp_path, 1, format="jsonl").files())
    shard.write_bytes(shard.read_bytes().replace(b"\n", b"\r\n").replace(b"1", b"7"))
    assert expstore.open(tmp_path).repair(dry_run=True).episodes == [0]
    entry = tmp_path / "_log" / "000000000002.json"
    entry.write_bytes(entry.read_bytes().replace(b"\n", b"\r\n").replace(b'"rows":2', b'"rows":3'))
    with pytest.raises(DamageError, match="its checksum differs"):
        expstore.open(tmp_path)


@pytest.mark.parametrize("pattern", ["steps/*", "episodes/*", "_log/*"])
def test_a_git_lfs_pointer_is_explained_and_not_repaired(tmp_path, pattern):
    fill(tmp_path, 1)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
    max(tmp_path.glob(pattern)).write_text(pointer)
    for call in (lambda store: store.steps().collect(), lambda store: store.repair()):
        with pytest.raises(DamageError, match="git lfs pull"):
            call(expstore.open(tmp_path, "a"))


def test_verify_without_listings_checks_the_logs_files_and_says_what_it_left_out(tmp_path):
    shards = fill(tmp_path / "store", 3).files()
    with WebServer(tmp_path, listings=False) as server:
        store = expstore.open(f"{server.endpoint}/store")
        with warns_once("runs and checkpoints were not checked"):
            store.verify()
        os.remove(shards[1])
        with warns_once("cannot be listed"), pytest.raises(DamageError, match="is missing"):
            store.verify()
