"""zarr folders and zips, as the zarr library writes them."""

import json
import pickle
import sys
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr

from expstore.errors import MissingExtraError, SourceError
from tests.support.sources import episode_rows, imported, says

RNG = np.random.default_rng(0)
DATA = {
    "state": RNG.normal(size=(23, 3)).astype(np.float32),
    "action": RNG.normal(size=(23, 2)),
    "img": RNG.integers(256, size=(23, 4, 4, 3), dtype=np.uint8),
}
ENDS = np.array([5, 16, 23])
KINDS = {
    "blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4")},
    "gzip": {"zarr_format": 2, "compressors": numcodecs.GZip(), "order": "F"},
    "zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "version 3": {"zarr_format": 3},
    "shards": {"zarr_format": 3, "shards": 12},
}


def write(path, kind="blosc", data=DATA):
    options = dict(KINDS[kind])
    root = zarr.open_group(path, mode="w", zarr_format=options.pop("zarr_format"))
    shard_rows = options.pop("shards", None)
    for name, array in data.items():
        shards = shard_rows and (shard_rows, *array.shape[1:])
        chunks = (4, *array.shape[1:])
        root.create_array(f"data/{name}", data=array, chunks=chunks, shards=shards, **options)
    root.create_array("meta/episode_ends", data=ENDS)
    return path


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_whole(store):
    got = store.read()
    assert episode_rows(store) == [(5, "truncated"), (11, "truncated"), (7, "truncated")]
    for ours, theirs in (("obs", "state"), ("action", "action"), ("img", "img")):
        np.testing.assert_array_equal(got[ours], DATA[theirs], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_and_a_zip(tmp_path, kind):
    folder = write(tmp_path / "in" / "a.zarr", kind)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, content in files_of(folder).items():
            archive.writestr(name, content)
    for source in (folder, folder.parent, tmp_path / "a.zip"):
        store, result = imported(source)
        assert_whole(store)
        assert not says(result, "absent")


def test_at_any_uri(place, tmp_path):
    for name, content in files_of(write(tmp_path / "a.zarr")).items():
        place.write(f"a.zarr/{name}", content)
    assert_whole(imported(place.uri, storage_options=place.options)[0])


def test_the_last_of_a_zips_twins_counts(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, content in files_of(write(tmp_path / "a.zarr")).items():
            archive.writestr(name, b"{}")
            with pytest.warns(UserWarning, match="Duplicate"):
                archive.writestr(name, content)
    assert_whole(imported(tmp_path / "a.zip")[0])


def test_umi_has_only_observations(tmp_path):
    data = {"camera0_rgb": DATA["img"], "robot0_eef_pos": DATA["state"]}
    store, _ = imported(write(tmp_path / "a.zarr", data=data))
    np.testing.assert_equal(store.read()["obs"], data)


def describe(folder, name, **changes):
    path = folder / "data" / "state" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Runs:
    def __reduce__(self):
        return sys.exit, ("the file's code ran",)


def test_a_codec_that_runs_code_is_refused(tmp_path):
    inner = [{"name": "bytes"}, {"name": "numcodecs.pickle", "configuration": {}}]
    sharding = {"name": "sharding_indexed", "configuration": {"codecs": inner}}
    disguised = {"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}
    for kind, name, chunk, changes in (
        ("blosc", ".zarray", "0.0", {"compressor": {"id": "pickle"}}),
        ("blosc", ".zarray", "0.0", {"compressor": None, "filters": [{"id": "pickle"}]}),
        ("shards", "zarr.json", "c/0/0", {"codecs": [sharding]}),
        ("version 3", "zarr.json", "c/0/0", {"codecs": [inner[0], disguised]}),
    ):
        folder = write(tmp_path / "a.zarr", kind)
        describe(folder, name, **changes)
        (folder / "data" / "state" / chunk).write_bytes(pickle.dumps(Runs()))
        with pytest.raises(SourceError, match="'data/state' has the codec 'pickle'"):
            imported(folder)


def test_a_codec_that_is_not_installed_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    folder = write(tmp_path / "a.zarr")
    describe(folder, ".zarray", compressor={"id": "imagecodecs_jpegxl"})
    with pytest.raises(MissingExtraError, match=r"imagecodecs_jpegxl.*pip install imagecodecs"):
        imported(folder)


def test_absent_and_damaged_chunks_are_told_of(tmp_path):
    folder = write(tmp_path / "a.zarr")
    (folder / "data" / "state" / "1.0").unlink()
    assert says(imported(folder)[1], "1 chunk of 'data/state' is absent")
    chunk = folder / "data" / "img" / "2.0.0.0"
    whole = chunk.read_bytes()
    for content in (b"torn" * 9, whole[:-30], b""):
        chunk.write_bytes(content)
        with pytest.raises(SourceError, match="'data/img' cannot be read"):
            imported(folder)


@pytest.mark.parametrize("changes", [{"shape": [10**12, 3]}, {"chunks": [10**9, 3]}])
def test_what_unpacks_to_too_much_is_refused(tmp_path, changes):
    describe(write(tmp_path / "a.zarr"), ".zarray", **changes)
    with pytest.raises(SourceError, match="more than the limit"):
        imported(tmp_path / "a.zarr")


@pytest.mark.parametrize("codec", ["blosc", "lz4", "zstd", "gzip", "zlib", "bz2"])
def test_a_chunk_that_is_larger_than_it_says_is_not_unpacked(tmp_path, codec):
    folder = write(tmp_path / "a.zarr", data={"state": DATA["state"][:4]})
    describe(folder, ".zarray", compressor={"id": codec}, shape=[23, 3])
    chunk = numcodecs.get_codec({"id": codec}).encode(bytes(2 * 10**6))
    (folder / "data" / "state" / "0.0").write_bytes(chunk)
    with pytest.raises(SourceError, match="more than the limit"):
        imported(folder, max_unpacked=10**6)
