"""How kernels are compiled, and the operations on plain addresses that they are made of."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from expstore.replay.kernels.caching import cache_for
from expstore.schema.arrays import Array, DType

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

# Changes whenever any kernel does.
_REVISION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel(function: _Function) -> _Function:
    """For functions that Python calls."""
    # Numba names a cache after the function, and would not notice a changed helper in another file.
    function.__qualname__ += f"_{_REVISION:08x}"
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # This is all that `cache=True` does, but that raises wherever its cache cannot be written.
    compiled._cache = cache_for(function)
    return cast(_Function, compiled)


def helper(function: _Function) -> _Function:
    """For functions that only kernels call."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(error_model="numpy", forceinline=True, **unwrapped)(function))


def record(*names: str) -> DType:
    """Named integers. Kernels take them as plain arrays, which Numba accepts much faster."""
    return np.dtype([(name, np.int64) for name in names])


def _pointer(builder: Any, address: Any, kind: Any = _BYTE) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _loader(kind: Any) -> Any:
    def load(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = builder.load(_pointer(builder, arguments[0], kind), align=1)
            return (builder.zext if kind is _BYTE else builder.sext)(value, _INT64)

        return types.int64(types.int64), emit

    return intrinsic(load)


def _storer(kind: Any) -> Any:
    def store(_: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointer = _pointer(builder, arguments[0], kind)
            builder.store(builder.trunc(arguments[1], kind), pointer, align=1)

        return types.void(types.int64, types.int64), emit

    return intrinsic(store)


def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [_pointer(builder, address) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


def _equal(_: Any, left: Any, right: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = [_pointer(builder, address) for address in arguments[:2]]
        kind = ir.FunctionType(_INT32, [pointers[0].type, pointers[1].type, _INT64])
        memcmp = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        return builder.icmp_signed("==", builder.call(memcmp, [*pointers, arguments[2]]), _INT32(0))

    return types.boolean(types.int64, types.int64, types.int64), emit


def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _pointer(builder, arguments[0])
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, as data, into the second level of cache: that can wait for far more lines
        # at once than the first, which nearly halves the time of a gather.
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(types.int64), emit


def _stream_line(_: Any, target: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [_pointer(builder, address, ir.VectorType(_INT64, 8)) for address in arguments]
        store = builder.store(builder.load(pointers[1], align=1), pointers[0], align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(types.int64, types.int64), emit


def _fence(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


def _as_pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _pointer(builder, arguments[0])

    return types.voidptr(types.int64), emit


# load(address) -> int, unsigned for a byte and signed otherwise; store(address, value)
load8, load32, load64 = map(_loader, (_BYTE, _INT32, _INT64))
store8, store32, store64 = map(_storer, (_BYTE, _INT32, _INT64))
copy = intrinsic(_copy)  # copy(target, source, size)
equal = intrinsic(_equal)  # equal(left, right, size) -> bool
prefetch = intrinsic(_prefetch)  # prefetch(address), which never faults
stream_line = intrinsic(_stream_line)  # stream_line(aligned target, source), of 64 bytes
fence = intrinsic(_fence)
as_pointer = intrinsic(_as_pointer)  # For `numba.carray`: only loops over arrays are vectorised.


@helper
def address_of(array: Array) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@helper
def move(target: int, source: int, size: int) -> None:
    """Copies of a constant size compile to a few instructions, where others call `memcpy`.

    A size between two constants is covered from both ends, with an overlap.
    """
    if size == 8:
        copy(target, source, 8)
    elif size == 1:
        copy(target, source, 1)
    elif size == 4:
        copy(target, source, 4)
    elif 16 <= size <= 32:
        copy(target, source, 16)
        copy(target + size - 16, source + size - 16, 16)
    else:
        copy(target, source, size)


@helper
def stream(target: int, source: int, size: int) -> None:
    """A copy past the caches, which need not read the target first. A `fence` must follow."""
    head = min(-target & 63, size)
    tail = head + (size - head & -64)
    copy(target, source, head)
    for offset in range(head, tail, 64):
        stream_line(target + offset, source + offset)
    copy(target + tail, source + tail, size - tail)


@helper
def prefetch_span(address: int, size: int) -> None:
    for line in range(address & -64, address + size, 64):
        prefetch(line)


@helper
def uniform(random: Array) -> float:
    """In [0, 1), from the SplitMix64 generator whose state is `random[0]`."""
    random[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = random[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return float(np.int64(bits >> np.uint64(11)) * 2.0**-53)
