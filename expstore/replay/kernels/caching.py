"""Keeping compiled kernels on disk where that is possible, and doing without where it is not."""

import functools
import os
import stat
import tempfile
from collections.abc import Callable
from typing import Any

from numba.core import config
from numba.core.caching import FunctionCache, NullCache

from expstore.support.notices import warn


class _Cache(FunctionCache):  # type: ignore[misc]
    """A full disk or a spent quota costs only the time to compile again."""

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_once(error.strerror)


def cache_for(function: Callable[..., Any]) -> Any:
    """Numba's cache for a function: in one of Numba's own places, or else in a temporary folder."""
    try:
        return _Cache(function)
    except RuntimeError:
        # Numba can write neither to the package nor under the home folder, as in a container.
        return _temporary_cache(function)


def _temporary_cache(function: Callable[..., Any]) -> Any:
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
