"""Compiling kernels, and keeping them on disk wherever that is possible."""

import functools
import os
import stat
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import config
from numba.core.caching import FunctionCache, NullCache

from expstore.support.notices import warn

_Function = TypeVar("_Function", bound=Callable[..., Any])
# This changes whenever any file of this package does.
_REVISION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, when it is first called."""
    # Numba names a cache after the function, and would not notice a changed helper in another file.
    function.__qualname__ += f"_{_REVISION:08x}"
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # This is all that `cache=True` does, but that raises wherever its cache cannot be written.
    compiled._cache = _cache_for(function)
    return cast(_Function, compiled)


def helper(function: _Function) -> _Function:
    """Compile a function into each kernel that calls it. Python cannot call it."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(error_model="numpy", forceinline=True, **unwrapped)(function))


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, except that a full disk or a spent quota is only a warning."""

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_once(error.strerror)


def _cache_for(function: Callable[..., Any]) -> Any:
    """Numba's cache for a function: in one of Numba's own places, or else in a temporary folder."""
    with suppress(RuntimeError):
        return _Cache(function)
    # Numba can write neither to the package nor under the home folder, as in a container.
    configured = config.CACHE_DIR
    try:
        config.CACHE_DIR = _private_folder()
        return _Cache(function)
    except (OSError, RuntimeError):
        _warn_once("there is no folder of this user's to write to")
        return NullCache()
    finally:
        config.CACHE_DIR = configured


def _private_folder() -> str:
    """A cache holds code that will be run, so no other user may be able to write to it."""
    path = os.path.join(tempfile.gettempdir(), f"expstore-kernels-{os.getuid()}")
    os.makedirs(path, mode=0o700, exist_ok=True)
    status = os.lstat(path)
    is_own_folder = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    if not is_own_folder or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users may write to {path}")
    return path


@functools.cache
def _warn_once(reason: str) -> None:
    warn(
        f"the ring's compiled kernels cannot be kept on disk ({reason}), so each process compiles "
        "them again; set NUMBA_CACHE_DIR to a folder that can be written to"
    )
