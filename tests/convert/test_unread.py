"""Formats that are known and not read are refused by their names."""

import bz2
import io
import lzma
import sqlite3
import tarfile
import zipfile
import zlib
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy

from expstore.errors import SourceError
from tests.support.sources import imported, says

CSV = b"obs,action,reward,done\n1,0,1,1\n"


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def zipped(files):
    def write(stream):
        with zipfile.ZipFile(stream, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)

    return written(write)


def arrow(new_writer):
    def write(stream):
        table = pa.table({"reward": [1.0]})
        with new_writer(stream, table.schema) as writer:
            writer.write(table)

    return written(write)


def tar(stream):
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table steps (reward real)")
        return connection.serialize()


# The length of this header is 128, so the file starts as a pickle does.
TENSORS = safetensors.numpy.save({"w" * 70: np.zeros(2)})
META = b'{"obs": {"device": "cpu", "shape": [3], "dtype": "torch.float32"}, "shape": [3]}'
FILES = {
    "a.bag": (b"#ROSBAG V2.0\nE\0\0\0", "ROS bag"),
    "a.db3": (database(), "ROS 2 bag"),
    "a.db": (database(), "SQLite"),
    "a.mcap": (b"\x89MCAP0\r\n\x01", "MCAP"),
    "a.safetensors": (TENSORS, "safetensors"),
    "a.mat": (b"MATLAB 5.0 MAT-file Platform: posix".ljust(128), "MATLAB.*loadmat"),
    "a.xlsx": (
        zipped({"_rels/.rels": "<a/>", "xl/workbook.xml": "<a/>", "b.xml": "<a/>"}),
        "Excel",
    ),
    "ppo.zip": (zipped({"data": "{}", "_stable_baselines3_version": "2.9"}), "Baselines3.*weights"),
    "a.arrow": (arrow(pa.ipc.new_stream), "Arrow.*to_parquet"),
    "a.feather": (arrow(pa.ipc.new_file), "Arrow"),
    "a.joblib": (zlib.compress(CSV), "joblib"),
    "a.tar.gz": (written(tar), "tar archive.*unpack"),
    "a.7z": (b"7z\xbc\xaf\x27\x1c\0\4", "7z"),
    "a.zst": (pa.compress(CSV, "zstd", asbytes=True), "zstd.*unpack"),
    "a.xz": (lzma.compress(CSV), "xz"),
    "a.bz2": (bz2.compress(CSV), "bzip2"),
    "a.pkl": (b"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "git lfs pull"),
    "a.mp4": (b"\0\0\0 ftypisom\0\0\2\0", "video"),
    "a.npy": (written(lambda stream: np.save(stream, np.zeros(3))), "one NumPy array"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_refused_by_its_format(tmp_path, name):
    content, message = FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SourceError, match=f"{name}.*: it is .*{message}"):
        imported(tmp_path / name)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"meta.json": META, "obs.memmap": b"1,2\n", "a.mp4": b"\0\0\0 ftyp"},
            "TorchRL",
        ),
        ({"data/0.lance": b"\1LANC", "_versions/1.manifest": b"\1LANC"}, "Lance"),
        ({"state.json": b'{"_split": null}', "data-0.arrow": FILES["a.arrow"][0]}, "save_to_disk"),
    ],
)
def test_a_folder_is_refused_by_its_format(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SourceError, match=f": it is .*{message}"):
        imported(tmp_path)


def test_beside_steps_such_files_are_only_noted(tmp_path):
    assert TENSORS.startswith(b"\x80")
    for name, (content, _) in FILES.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "steps.mat").write_bytes(CSV)
    _, result = imported(tmp_path, strict=True)
    assert result.steps == 1
    assert says(result, "were ignored")
