"""Any pickle is read as data, within the limits, and nothing that it names is run."""

import collections
import dataclasses
import enum
import io
import os
import pickle
import random
import sys
import tracemalloc
import zipfile
from contextlib import nullcontext, suppress

import numpy as np
import pytest

from expstore.convert.containers.inert import files
from expstore.convert.containers.inert.values import loaded
from expstore.convert.sources.files import Limit, SourceFile
from expstore.errors import SourceError
from tests.support.sources import imported

Pair = collections.namedtuple("Pair", "first second")


class Move(enum.IntEnum):
    LEFT = 3


@dataclasses.dataclass
class Plain:
    x: object


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def source(data, limit=2**30):
    def opened():
        return nullcontext(io.BytesIO(data))

    return SourceFile("a.pkl", "a.pkl", len(data), opened, Limit(limit), None)


def load(data, limit=2**30):
    with files.opened(source(data, limit)) as value:
        return loaded(value)


def saved(value, **options):
    import torch

    stream = io.BytesIO()
    torch.save(value, stream, **options)
    return stream.getvalue()


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("rows", [2, 2000])
def test_arrays_are_what_pickle_gives(protocol, rows):
    cube = np.arange(rows * 12).reshape(rows, 3, 4)
    arrays = [cube, cube.T, cube[:, ::2], cube.transpose(1, 0, 2), np.asfortranarray(cube)]
    arrays += [cube.astype(">f4"), cube[:0], cube > 5, cube.astype("U5"), np.array(2.5)]
    with files.opened(source(pickle.dumps(arrays, protocol))) as value:
        for ours, theirs in zip(value, arrays, strict=True):
            np.testing.assert_array_equal(loaded(ours), theirs)
            if theirs.ndim:
                np.testing.assert_array_equal(ours[1:2], theirs[1:2])


@pytest.mark.parametrize("protocol", range(6))
def test_objects_are_their_data(protocol):
    loop = []
    loop.append(loop)
    pairs = [
        (collections.deque([1, 2], maxlen=5), [1, 2]),
        (collections.OrderedDict(a=1), {"a": 1}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (Pair(1, {2}), (1, [2])),
        (Plain(np.float32(1.5)), {"x": 1.5}),
        (Move.LEFT, 3),
        (np.array([[{"a": b"x"}], [None]]), [[{"a": b"x"}], [None]]),
        (b"x" * 20_000, b"x" * 20_000),
        ({(1, 2): 3}, {"(1, 2)": 3}),
        (np.zeros(2, "M8[s]"), "<array of M8>"),
        (loop, ["<itself>"]),
        *[(Slotted(1), {"x": 1})] * (protocol > 1),
    ]
    given, expected = map(list, zip(*pairs, strict=True))
    assert load(pickle.dumps(given, protocol)) == expected


def test_nothing_is_imported_or_called(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    for data in (
        b"cplanted\nf\n)R.",
        b"(iplanted\nf\n.",
        b"(cplanted\nf\no.",
        b"cplanted\nf\n)\x81.",
    ):
        assert load(data) == "<planted.f>"
    assert load(pickle.dumps(Calls(os.mkdir, (str(tmp_path / "ran"),)))) == "<posix.mkdir>"
    assert "planted" not in sys.modules
    assert not (tmp_path / "ran").exists()


def doubled(value, wrap, times=50):
    for _ in range(times):
        value = wrap(value)
    return value


def object_array(shape, cells):
    make, arguments, _ = np.array([None]).__reduce__()
    return Calls(make, arguments, (1, shape, np.dtype(object), False, cells))


WIDE = list(range(20_000))
TEXT = "x" * 100_000
HOSTILE = {
    "lists": doubled([1.0], lambda inner: [inner, inner]),
    "dicts": doubled({"a": 1}, lambda inner: {"a": inner, "b": inner}),
    "arrays": [np.zeros(10**5)] * 10**4,
    "copies": [Calls(list, (WIDE,)) for _ in range(10**4)],
    "bytes": [Calls(bytes, (TEXT, "latin1")) for _ in range(10**4)],
    "empty rows": object_array((10**12, 0), []),
    "short": object_array((10**6,), []),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE)
def test_what_would_exhaust_memory_is_refused(tmp_path, name):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"obs": HOSTILE[name], "reward": [1.0, 2.0]}))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"more than the limit|damaged"):
            load((tmp_path / "a.pkl").read_bytes(), 10**7)
        assert tracemalloc.get_traced_memory()[1] < 5 * 10**7
    finally:
        tracemalloc.stop()
    with pytest.raises(SourceError, match=r"more than the limit|damaged"):
        imported(tmp_path / "a.pkl", max_unpacked=10**7)


def test_keys_and_sizes_cannot_hang_or_crash_it():
    with pytest.raises(ValueError, match="more than the limit"):
        load(b"\x80\x02}N" + b"2\x86" * 60 + b"Ns.")
    assert "too deep" in str(load(b"\x80\x02}N" + b"\x85" * 200_000 + b"Ns."))
    assert load(b"\x80\x02Nr\xff\xff\xff\x7f.") is None
    for opcode in (pickle.BYTEARRAY8, pickle.BINBYTES8, pickle.BINUNICODE8):
        with pytest.raises(ValueError, match="cut short"):
            load(b"\x80\x05" + opcode + (2**40).to_bytes(8, "little") + b".")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["zip", "deflated", "legacy", "pickle"])
@pytest.mark.parametrize("rows", [6, 3000])
def test_tensors_are_what_torch_gives(form, rows):
    import torch

    base = torch.randn(rows, 4, 3, generator=torch.Generator().manual_seed(0))
    tensors = [base, base[2:, 1], base.permute(2, 0, 1), base[::2, :, 1:], base[3, 2, 1], base[:0]]
    tensors += [base[:1].expand(rows, 4, 3), base.reshape(12, rows).T, torch.nn.Parameter(base)]
    tensors += [base > 0, base.bfloat16()[1:], base.bfloat16()[0, 0, 0], base.half(), base.long()]
    # The older forms cannot hold this dtype, and PyTorch 2.5 cannot save it at all.
    if form in ("zip", "deflated") and torch.__version__ >= "2.6":
        tensors.append(base.abs().to(torch.uint16))
    data = saved(tensors, _use_new_zipfile_serialization=form != "legacy")
    if form == "pickle":
        data = pickle.dumps(tensors)
    if form == "deflated":
        stream = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w", 8) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        data = stream.getvalue()
    with files.opened(source(data)) as value:
        for ours, tensor in zip(value, tensors, strict=True):
            theirs = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
            np.testing.assert_array_equal(loaded(ours), theirs, strict=True)
            if theirs.ndim:
                np.testing.assert_array_equal(ours[1:3], theirs[1:3], strict=True)


@pytest.mark.slow
def test_a_changed_byte_of_a_tensor_is_noticed(tmp_path):
    import torch

    data = bytearray(saved({"obs": torch.zeros(10**4), "reward": torch.zeros(10**4)}))
    data[20_000] ^= 1
    (tmp_path / "a.pt").write_bytes(data)
    with pytest.raises(SourceError, match="CRC"):
        imported(tmp_path / "a.pt")


def mutations(data, count):
    rng = random.Random(0)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(changed))
            other = rng.randrange(len(data))
            pieces = [rng.randbytes(1), data[other : other + rng.randint(0, 12)]]
            changed[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice(pieces)
        yield bytes(changed)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_damaged_pickle_is_read_or_refused(protocol):
    value = [np.ones((2, 2)).T, np.array([None]), np.int8(1), Pair(1, {2}), Plain({"a": b"b"})]
    for data in mutations(pickle.dumps([*value, collections.deque([1])], protocol), 1000):
        with suppress(ValueError):
            load(data, 10**6)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["legacy", "pickle"])
def test_damaged_tensors_are_read_or_refused(form):
    import torch

    value = {"obs": torch.ones(3, 2).T[1:], "reward": torch.ones(2).bfloat16()}
    legacy = saved(value, _use_new_zipfile_serialization=False)
    for data in mutations(legacy if form == "legacy" else pickle.dumps(value), 2000):
        with suppress(ValueError):
            load(data, 10**6)
