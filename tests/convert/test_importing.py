"""What holds for every format: one commit, once, from anywhere, safely, in bounded memory."""

import gzip
import io
import json
import os
import pickle
import threading
import time
import zipfile

import h5py
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import expstore
from expstore.convert.formats.rllib import pickles
from expstore.convert.sources.files import Limit
from expstore.errors import ArgumentError, SourceError, SourceNotFoundError, StaleUploadError
from expstore.storage.log import checkpoints
from expstore.upkeep import vacuuming
from expstore.writer.pipeline import commit_at_end
from tests.support.batches import assert_same, run_python
from tests.support.commands import run
from tests.support.sources import (
    episode_rows,
    imported,
    pack,
    pack_bytes,
    rllib_batch,
    says,
    write_lines,
)

EPISODES = [rllib_batch(id, 0, 3, ends="terminateds") for id in range(4)]
ARRAYS = {"observations": np.zeros((4, 2)), "rewards": np.ones(4), "terminals": np.arange(4) == 3}


def test_a_file_a_folder_a_glob_and_archives_at_any_uri(place, tmp_path):
    files = [write_lines(tmp_path / "in" / f"{n}.bin", EPISODES[n]).read_bytes() for n in range(4)]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("../../escape.json", files[2])
        zipped.writestr("/abs/3.gz", gzip.compress(files[3]))
        zipped.writestr("__MACOSX/._3", b"\0")
    written = {"0.a": files[0], "sub/1.a": gzip.compress(files[1]), "z.b": archive.getvalue()}
    for name, data in (written | {"notes.txt": b"hello"}).items():
        place.write(name, data)
    escaped = place.uri.replace("[", "[[]")
    for source, ids in {
        f"{place.uri}/0.a": {0},
        f"{place.uri}/z.b": {2, 3},
        place.uri: {0, 1, 2, 3},
        f"{escaped}/**/*.a": {0, 1},
    }.items():
        store, result = imported(source, storage_options=place.options)
        assert set(store.episodes().collect()["source_episode"]) == ids
        assert says(result, "notes.txt") == (source == place.uri)
    assert not list(tmp_path.parent.glob("escape*"))


def test_the_same_content_is_imported_once_even_after_checkpoints(store, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    source = write_lines(tmp_path / "a.json", *EPISODES)
    assert expstore.import_data(source, store).steps == 12
    store.snapshot("one")
    store.snapshot("two")
    version = store.version
    source = source.rename(tmp_path / "moved.json")
    result = expstore.import_data(source, store.uri)
    assert (result.steps, result.version) == (0, version)
    assert says(result, "imported before")
    assert expstore.import_data(source, store, again=True).steps == 12


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("cut", [0, 1, 30])
def test_a_file_that_has_grown_adds_its_new_lines(store, tmp_path, cut):
    source = write_lines(tmp_path / "a.json", *EPISODES[:2])
    os.truncate(source, source.stat().st_size - cut)
    expstore.import_data(source, store)
    assert says(expstore.import_data(write_lines(source, *EPISODES), store), "had grown")
    assert store.episodes().collect()["source_episode"].to_list() == [0, 1, 2, 3]


def test_episodes_go_on_in_a_folder_that_has_grown(store, tmp_path):
    batches = [EPISODES[0], *(rllib_batch(9, t, t + 1, numbered=False) for t in (0, 1))]
    for number, batch in enumerate(
        [*batches, rllib_batch(9, 2, 3, ends="truncateds", numbered=False)]
    ):
        expstore.import_data(write_lines(tmp_path / f"in/{number}.json", batch).parent, store)
    assert episode_rows(store, "episode_return") == [(3, "terminated", 3), (3, "truncated", 3)]
    assert store.episodes().collect()["episode"][0] == 0
    assert expstore.import_data(tmp_path / "in/2.json", store).steps == 0
    store.verify()


def test_imports_that_race_add_it_once(store, tmp_path):
    source, barrier = write_lines(tmp_path / "a.json", *EPISODES), threading.Barrier(2)

    def work():
        waits = [barrier.wait]
        expstore.import_data(source, store.uri, progress=lambda *_: waits and waits.pop()(60))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    store.refresh()
    assert len(store) == 12
    assert len(os.listdir(f"{store.uri}/steps")) == 1


def test_a_failed_import_leaves_no_row_no_column_and_no_file(local_place, tmp_path):
    write_lines(tmp_path / "in/1.csv", "episode_return,episode_length", "1,2")
    write_lines(tmp_path / "in/2.json", *EPISODES)
    write_lines(tmp_path / "in/3.json", rllib_batch(9, 0, 1, obs=[[1, 2, 3]]))
    store, seen = local_place.open("a"), set()
    with pytest.raises(TypeError, match=r"3.json: column 'obs': expected float32\[2\]"):
        expstore.import_data(tmp_path / "in", store)
    assert (store.info()["episodes"], len(store.schema)) == (0, 4)
    assert all(path.startswith("_log") for path in local_place.paths())

    (tmp_path / "in/3.json").unlink()
    expstore.import_data(
        tmp_path / "in", store, progress=lambda *_: seen.add(local_place.open().info()["episodes"])
    )
    assert (seen, store.info()["episodes"]) == ({0}, 5)
    assert store.log()["operation"].to_list().count("import") == 1


@pytest.mark.parametrize("grace", [0, 10**6])
def test_a_long_import_beside_a_vacuum_loses_nothing(store, tmp_path, monkeypatch, grace):
    commit = commit_at_end.CommitAtEnd.commit

    def vacuum_and_commit(*arguments):
        orphan = tmp_path / "run [1] é" / "steps" / f"{'0' * 32}.parquet"
        orphan.touch()
        os.utime(orphan, (0, 0))
        time.sleep(0.02)
        expstore.open(store.uri, "a").vacuum(grace)
        commit(*arguments)

    monkeypatch.setattr(commit_at_end, "UPLOAD_SECONDS", 0)
    monkeypatch.setattr(vacuuming, "ORPHAN_SECONDS", 0)
    monkeypatch.setattr(commit_at_end.CommitAtEnd, "commit", vacuum_and_commit)
    source = write_lines(tmp_path / "a.json", *EPISODES)
    if grace:
        expstore.import_data(source, store)
    else:
        with pytest.raises(StaleUploadError):
            expstore.import_data(source, store)
    store.verify()
    assert len(store) == (12 if grace else 0)


class Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_files_code_is_run(tmp_path):
    bad = Runs(tmp_path / "ran")
    (tmp_path / "pool.pkl").write_bytes(gzip.compress(pickle.dumps(ARRAYS | {"infos": bad})))
    write_lines(tmp_path / "a.json", rllib_batch(0, 0, 1, obs=pack(np.array([bad]))))
    np.savez(tmp_path / "a.npz", **ARRAYS, infos=np.array([bad] * 4))
    item = msgpack.packb({"rewards": {b"nd": True, b"kind": b"O", b"data": pickle.dumps(bad)}})
    pq.write_table(pa.table({"item": [item]}), tmp_path / "a.parquet")
    assert says(imported(tmp_path / "pool.pkl")[1], "left out, as they are not steps: infos")
    assert imported(tmp_path / "a.npz")[0].read()["info"].tolist() == ["<posix.mkdir>"] * 4
    for name, cause in {"a.json": "line 1: .*posix.mkdir", "a.parquet": "objects"}.items():
        with pytest.raises(SourceError, match=f"{name}.*{cause}"):
            imported(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", range(6))
def test_the_unpickler_gives_what_pickle_gives(protocol):
    cube = np.arange(24).reshape(2, 3, 4)
    arrays = [cube, cube.T, cube[:, ::2], cube.transpose(1, 0, 2), cube.astype(">f4"), cube[:0]]
    value = {"arrays": arrays, "objects": np.array([{"a": np.float32(1.5)}, None]), "set": {b"x"}}
    loaded = pickles.load(pickle.dumps(value, protocol), Limit(2**20))
    for ours, theirs in zip(loaded["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert (loaded["objects"].tolist(), loaded["set"]) == ([{"a": 1.5}, None], {b"x"})


def test_the_unpickler_refuses_what_would_crash_numpy_or_exhaust_memory():
    class Short:
        def __reduce__(self):
            make, arguments, _ = np.array([None]).__reduce__()
            return make, arguments, (1, (10**6,), np.dtype(object), False, [])

    class Pointers:
        def __reduce__(self):
            return np.ndarray, ((1,), np.dtype(object), b"12345678")

    for data in (pickle.dumps(Short()), pickle.dumps(Pointers()), b"\x80\x02Nr\xff\xff\xff\x7f."):
        with pytest.raises((ValueError, TypeError)):
            pickles.load(data, Limit(2**20))
    doubled = [1.0]
    for _ in range(40):
        doubled = [doubled, doubled]
    with pytest.raises(ValueError, match="unpacks to more"):
        pickles.load(pickle.dumps(doubled), Limit(2**30))


@pytest.mark.slow
def test_what_unpacks_to_too_much_is_refused(tmp_path):
    zeros = ARRAYS | {"observations": np.zeros((4, 10**6))}
    (tmp_path / "gzip").write_bytes(gzip.compress(pickle.dumps(zeros)))
    np.savez_compressed(tmp_path / "a.npz", **zeros)
    for has_size in (True, False):
        packed = pack_bytes(pickle.dumps(zeros["observations"]), store_size=has_size)
        write_lines(tmp_path / f"lz4-{has_size}", rllib_batch(0, 0, 4, obs=packed))
    with h5py.File(tmp_path / "unwritten", "w") as file:
        file.create_dataset("observations", (10**12, 2), "f4", chunks=(10, 2))
    for source in tmp_path.iterdir():
        with pytest.raises(SourceError, match="more than the limit of 1,000,000 bytes"):
            imported(source, max_unpacked=10**6)


def test_hdf5_links_to_other_files_are_not_followed(tmp_path):
    with h5py.File(tmp_path / "private", "w") as file:
        file["secret"] = np.arange(4.0)
    with h5py.File(tmp_path / "data", "w") as file:
        file.update(ARRAYS)
        file["link"] = h5py.ExternalLink(tmp_path / "private", "/")
        file["soft"] = h5py.SoftLink("/link/secret")
        file.create_dataset("raw", (4,), "u1", external=[(tmp_path / "private", 0, 4)])
        layout = h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource(tmp_path / "private", "secret", (4,))
        file.create_virtual_dataset("virtual", layout)
    with pytest.warns(expstore.ExpstoreWarning, match="a link, not data"):
        store, result = imported(tmp_path / "data")
    assert (result.skipped, len(store.schema)) == (4, 6)


@pytest.mark.parametrize(
    ("content", "options", "error", "message"),
    [
        (None, {}, SourceNotFoundError, "no file at"),
        (b"", {}, SourceError, "is empty"),
        (bytes(range(200)), {}, SourceError, "no format"),
        (b'{"hist_stats": {"episode_reward": [1,', {}, SourceError, "cut short"),
        (b"PAR1 torn", {}, SourceError, "Parquet"),
        (b"a,b\n1,2\n", {}, SourceError, "'a', 'b' are.*--map"),
        (b"score\n1\n", {"format": "minari"}, SourceError, "is table, not minari"),
        (b"score\n1\n", {"format": "xml"}, ArgumentError, "format must be one of"),
        (b"score\n1\n", {"done_as": "over"}, ArgumentError, "done_as must be one of"),
    ],
)
def test_a_mistake_names_its_cause_and_makes_no_store(tmp_path, content, options, error, message):
    if content is not None:
        (tmp_path / "source").write_bytes(content)
    with pytest.raises(error, match=message):
        expstore.import_data(tmp_path / "source", tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


def test_flat_arrays_in_every_container(tmp_path):
    obs = np.arange(14, dtype=np.float32).reshape(7, 2)
    arrays = {
        "observations": np.asfortranarray(obs),
        "next_observations": obs + 2,
        "actions": np.arange(7),
        "rewards": np.ones((7, 1), np.float32),
        "terminals": np.float32([0, 1, 0, 0, 0, 0, 0]),
        "infos/x": np.arange(7.0),
    }
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    (tmp_path / "a.pkl").write_bytes(gzip.compress(pickle.dumps(arrays)))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays | {"metadata/policy/weights": np.zeros((7, 3))})
    stores = [imported(source, time_limit=3)[0] for source in tmp_path.iterdir()]
    for store in stores:
        assert episode_rows(store) == [(2, "terminated"), (3, "truncated"), (2, "unfinished")]
        assert_same(store.read(), stores[0].read())
    assert_same(stores[0].read()["next_obs"], obs + 2)


def test_softlearning_episodes_continue_across_checkpoints(tmp_path):
    pool = {
        "observations": {"pixels": np.arange(5, dtype=np.uint8)[:, None]},
        "rewards": np.ones((5, 1)),
        "terminals": np.array([[0], [1], [0], [0], [0]], bool),
        "episode_index_forwards": np.array([[0], [1], [0], [1], [2]]),
        "episode_index_backwards": np.array([[1], [0], [2], [1], [0]]),
    }
    for number, rows in ((9, slice(0, 3)), (10, slice(3, 5))):
        part = {k: v[rows] for k, v in pool.items() if k != "observations"}
        part["observations"] = {"pixels": pool["observations"]["pixels"][rows]}
        folder = tmp_path / f"checkpoint_{number}"
        folder.mkdir()
        (folder / "replay_pool.pkl").write_bytes(gzip.compress(pickle.dumps(part)))
        (folder / "checkpoint.pkl").write_bytes(pickle.dumps(Runs(tmp_path / "ran")))
    store, _ = imported(tmp_path)
    assert episode_rows(store) == [(2, "terminated"), (3, "truncated")]
    assert store.read()["obs"]["pixels"].ravel().tolist() == [0, 1, 2, 3, 4]
    assert not (tmp_path / "ran").exists()


def write_batches(path, format, batches):
    """Each has 100 steps and 4 MB of observations, and takes little room in the file."""
    obs = np.zeros((100, 40_000), np.uint8)
    obs[:, :100] = np.random.default_rng(0).integers(256, size=(100, 100))
    if format == "json":
        packed = {"obs": pack(obs), "new_obs": pack(np.roll(obs, -1, axis=0))}
        return write_lines(path, *(rllib_batch(id, 0, 100, **packed) for id in range(batches)))
    with h5py.File(path, "w") as file:
        file["rewards"] = np.zeros(100 * batches)
        shape = (100 * batches, 40_000)
        data = file.create_dataset("observations", shape, "u1", chunks=obs.shape, compression="lzf")
        data[:100] = obs
        for start in range(100, len(data), 100):
            data.id.write_direct_chunk((start, 0), data.id.read_direct_chunk((0, 0))[1])
    return path


@pytest.mark.slow
@pytest.mark.parametrize("format", ["json", "hdf5"])
def test_five_times_the_input_takes_the_same_memory(tmp_path, format):
    code = """
        import re, sys, expstore
        for source in sys.argv[1:]:
            print(expstore.import_data(source, source + "-store").steps)
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    sources = [write_batches(tmp_path / str(batches), format, batches) for batches in (16, 80)]
    few, first_peak, many, second_peak = map(int, run_python(code, *sources).stdout.split())
    assert (few, many) == (1600, 8000)
    # Holding on to the second file's observations would take 256 MB more than the first's.
    assert (second_peak - first_peak) * 1024 < 128 * 10**6


@pytest.mark.parametrize("name", ["info.json", "metadata.json", "features.json"])
def test_a_description_over_the_limit_is_refused_by_name(tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"text": "x" * 2000}))
    with pytest.raises(SourceError, match=f"{name}: it unpacks to more than"):
        imported(tmp_path, max_unpacked=1000)


def test_the_command_does_not_call_all_arrays_d4rls(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    arguments = ("import", tmp_path / "a.npz", tmp_path / "store", "--dry-run")
    assert run(*arguments).stdout.endswith(" (arrays in HDF5 or npz)\n")
    assert json.loads(run(*arguments, "--json").stdout)["formats"] == ["d4rl"]
