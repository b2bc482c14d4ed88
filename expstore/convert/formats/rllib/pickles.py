"""Reading the pickles in RLlib's cells, without running anything that they name.

They hold NumPy arrays in plain containers, and there may be one for each step. So this uses
Python's unpickler in C and refuses all else. `containers.inert` reads any pickle, but takes several
times as long.

NumPy's own constructors are not handed out either: a crafted dtype or state can make them read
raw bytes as pointers.
"""

import io
import math
import pickle
import pickletools
from collections.abc import Callable
from typing import Any

import numpy as np

from expstore.convert.containers.inert.arrays import plain_dtype
from expstore.convert.sources.files import Limit
from expstore.schema.arrays import Array, DType

# The size of an opcode's argument is a negative code if it varies.
_SIZES = {ord(opcode.code): opcode.arg.n if opcode.arg else 0 for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_STOP, _PUT, _LONG_BINPUT = pickle.STOP + pickle.PUT + pickle.LONG_BINPUT


class _DType:
    """A pickle gets this stand-in where it asks for a dtype, and can set only its byte order."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = plain_dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _real(stand_in: Any) -> DType:
    if type(stand_in) is not _DType:
        raise ValueError("an array has no dtype")
    return stand_in.dtype


class _Array(np.ndarray[Any, Any]):
    """An array that checks a pickle's state before NumPy sees it."""

    def __setstate__(self, state: Any) -> None:
        *_, shape, stand_in, is_fortran, data = state
        dtype = _real(stand_in)
        count = math.prod(shape)
        if len(data) != (count if dtype.hasobject else count * dtype.itemsize):
            raise ValueError("an array's data does not match its shape")
        super().__setstate__((1, shape, dtype, is_fortran, data))


def _from_buffer(data: Any, stand_in: Any, shape: Any, order: Any, axes: Any = None) -> Array:
    array = np.frombuffer(bytes(data) if len(data) < 64 else data, _real(stand_in))
    return array.reshape(shape).transpose(axes) if axes else array.reshape(shape, order=order)


def _scalar(stand_in: Any, data: Any) -> Any:
    # Python 2 wrote bytes as text.
    raw = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(raw, _real(stand_in), 1)[0]


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise ValueError(f"it asks for the codec {encoding!r}")
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


_ADMITTED: dict[str, Callable[..., Any] | None] = {
    "numpy.dtype": _DType,
    "numpy.ndarray": None,  # It is only ever an argument of `_reconstruct`.
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.list": list,
    "builtins.dict": dict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *_: {},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        home = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{home}.{name}" not in _ADMITTED:
            raise ValueError(
                f"its pickle needs {module}.{name}, and only NumPy arrays and plain containers "
                "are loaded"
            )
        return _ADMITTED[f"{home}.{name}"]


def _check_memo(data: bytes) -> None:
    """Refuse a huge index into the memo, for which the unpickler would allocate a huge table.

    `pickletools.genops` would find such an index too, but copies every array on its way.
    """
    at = 0
    while at < len(data) and (code := data[at]) in _SIZES:
        if code == _STOP:
            return
        start = at + 1
        size = _SIZES[code]
        if size >= 0:
            at = start + size
        elif width := _LENGTH_BYTES.get(size):
            at = start + width + int.from_bytes(data[start : start + width], "little")
        else:
            at = data.find(b"\n", start) + 1 or len(data)
            if code in pickle.GLOBAL + pickle.INST:
                at = data.find(b"\n", at) + 1 or len(data)
        if code == _LONG_BINPUT and int.from_bytes(data[start:at], "little") > len(data):
            break
        if code == _PUT and int(data[start:at]) > len(data):
            break
    raise ValueError("its pickle is damaged")


def _unshared_size(value: Any, known: dict[int, int]) -> int:
    """About how many bytes the value takes once each of its references is a copy."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return 8 + value.nbytes
    if isinstance(value, str | bytes):
        return 8 + len(value)
    if not isinstance(value, dict | list | tuple | set | frozenset | np.ndarray):
        return 8
    if id(value) not in known:
        members = value.flat if isinstance(value, np.ndarray) else value
        members = [*value, *value.values()] if isinstance(value, dict) else members
        known[id(value)] = 8 + sum(_unshared_size(member, known) for member in members)
    return known[id(value)]


def load(data: bytes, limit: Limit) -> Any:
    """Unpickle the data. Raises `ValueError` if it is damaged, too large, or not admitted."""
    _check_memo(data)
    try:
        value = _Unpickler(io.BytesIO(data), encoding="latin1").load()
    except pickle.UnpicklingError as error:
        raise ValueError(f"its pickle is damaged: {error}") from error
    limit.check(_unshared_size(value, {}))
    return value
