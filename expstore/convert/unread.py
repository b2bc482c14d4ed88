"""Formats that we know and do not read, so that a refusal can name one and say what to do."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from expstore.convert.sources.files import SourceFile


class _Known(NamedTuple):
    what: str
    advice: str
    # A file is of this format if its first bytes match `head`, and its path ends like `name`.
    head: bytes = b""
    name: str = ""


_UNPACK = "unpack it first, or zip it"
_AS_ARRAYS = "save its arrays with np.savez, and import that"
_AS_TABLE = "save its steps as Parquet or CSV, and import that"
_NO_STEPS = "it holds weights, and no steps"
_TENSORDICT = "part of a memory-mapped TensorDict, as TorchRL saves"
# An earlier line wins, so the marks of whole folders come first.
_KNOWN = (
    _Known(
        "part of a model of Stable-Baselines3",
        f"{_NO_STEPS}; import the file of save_replay_buffer, or monitor.csv",
        name="_stable_baselines3_version",
    ),
    _Known("part of an Excel workbook", "save the sheet as CSV", name=r"xl/workbook\.(xml|bin)"),
    _Known(
        "part of an OpenDocument spreadsheet", "save the sheet as CSV", rb"application/vnd\.oasis"
    ),
    _Known("part of a Keras model", _NO_STEPS, name=r"\.keras/config\.json"),
    _Known("part of a Lance dataset", _AS_TABLE, name=r"data/[^/]*\.lance"),
    _Known(_TENSORDICT, _AS_ARRAYS, name=r"\.memmap"),
    _Known(_TENSORDICT, _AS_ARRAYS, rb'.*("dtype": ?"torch\.|tensordict\.)', r"meta\.json"),
    _Known(
        "an Arrow file, as Hugging Face's save_to_disk writes",
        "save it with to_parquet, and import that",
        rb"ARROW1|\xff{4}.{4}\x10\0\0\0",
    ),
    _Known(
        "an ArrayRecord file",
        "if it is a shard of RLDS, make TFRecord of it with tfds convert_format",
        rb"\x83\xafp\xd1\r\x88J\?",
    ),
    _Known("a ROS bag", _AS_TABLE, rb"#ROSBAG V"),
    _Known("a ROS 2 bag", _AS_TABLE, rb"SQLite format 3\0", r"\.db3"),
    _Known("an MCAP recording", _AS_TABLE, rb"\x89MCAP"),
    _Known("an SQLite database", _AS_TABLE, rb"SQLite format 3\0"),
    _Known("an old Excel workbook, or another Office file", "save it as CSV", rb"\xd0\xcf\x11\xe0"),
    _Known("a MATLAB file", f"load it with scipy.io.loadmat, {_AS_ARRAYS}", rb"MATLAB 5\.0 MAT"),
    _Known("a safetensors file", f"unless it is a model, {_AS_ARRAYS}", rb'.{4}\0{4}\{ *"'),
    _Known("an ONNX model", _NO_STEPS, rb"\x08", r"\.onnx"),
    _Known("a TensorFlow checkpoint", _NO_STEPS, name=r"\.data-[0-9]{5}-of-[0-9]{5}"),
    _Known(
        "a compressed joblib file",
        "load it with joblib, and save it with pickle.dump",
        rb"\x78[\x01\x5e\x9c\xda]",
        r"\.(joblib|pkl|z)",
    ),
    _Known("a tar archive", _UNPACK, rb".{257}ustar"),
    _Known("a 7z archive", _UNPACK, rb"7z\xbc\xaf"),
    _Known("a RAR archive", _UNPACK, rb"Rar!\x1a"),
    _Known("compressed with zstd", _UNPACK, rb"\x28\xb5\x2f\xfd"),
    _Known("compressed with xz", _UNPACK, rb"\xfd7zXZ"),
    _Known("compressed with bzip2", _UNPACK, rb"BZh[1-9]1AY&SY"),
    _Known("compressed with LZ4", _UNPACK, rb"\x04\x22\x4d\x18"),
    _Known("a pointer of Git LFS", "fetch the file with git lfs pull", rb"version https://git-lfs"),
    _Known(
        "a video",
        "it has no actions or rewards, so import the dataset that it belongs to",
        rb"\0.{3}ftyp|\x1a\x45\xdf\xa3|RIFF.{4}AVI |GIF8[79]a",
    ),
    _Known(
        "one NumPy array",
        "save observations, actions and rewards together with np.savez",
        rb"\x93NUMPY.{4,6}\{'descr': '.[^O]",
    ),
)


def recognised(files: Iterable[SourceFile]) -> tuple[SourceFile, str] | None:
    """The most telling of the files that are of such a format, and why it is not imported."""
    files = list(files)
    for known in _KNOWN:
        for file in files:
            has_name = re.search(f"(?:{known.name})$", file.name)
            if has_name and re.match(known.head, file.head, re.DOTALL):
                return file, f"it is {known.what}, which cannot be imported; {known.advice}"
    return None
