"""Every deliberate error is an `ExpstoreError`, and also the built-in a caller would expect."""

import importlib
import sys
from types import ModuleType


class ExpstoreError(Exception):
    """The base of every error that expstore raises on purpose."""


class ArgumentError(ExpstoreError, ValueError, TypeError):
    """An argument has a wrong value or type."""


class SchemaError(ExpstoreError, ValueError, TypeError):
    """Data does not fit its column. Nothing of it was written."""


class UsageError(ExpstoreError, RuntimeError, ValueError):
    """The call is not possible in this state: closed, not reset, or empty."""


class QueryError(ExpstoreError, ValueError):
    """Polars could not run an expression or an SQL query."""


class SourceError(ExpstoreError, ValueError):
    """A file to import is damaged, ambiguous or of no known format. Nothing was imported."""


class NotFoundError(ExpstoreError, KeyError, ValueError):
    """There is no such column, episode, version or slot."""

    def __str__(self) -> str:
        # KeyError would wrap the message in quotes.
        return Exception.__str__(self)


class EvalExistsError(ExpstoreError, FileExistsError, ValueError):
    """There is already an evaluation of this name."""


class VacuumedError(NotFoundError):
    """The files of this version were removed by `vacuum`."""


class NotHeldError(NotFoundError, IndexError):
    """A ring has evicted the row with this index, or never had it."""


class TooLargeError(ExpstoreError, MemoryError):
    """The result does not fit in memory."""


class StorageError(ExpstoreError, OSError):
    """The file system failed."""


class UnreachableError(StorageError, ConnectionError):
    """Remote storage failed in a way that may pass."""


class AccessDeniedError(StorageError, PermissionError):
    """The credentials or permissions do not allow it, or the store was opened read-only."""


class StoreNotFoundError(StorageError, FileNotFoundError):
    """There is no store, or no bucket, at this location."""


class NotAStoreError(StoreNotFoundError, ValueError):
    """The location holds something other than a store."""


class StoreExistsError(StorageError, FileExistsError):
    """Mode "x" found a store already there."""


class SourceNotFoundError(StorageError, FileNotFoundError):
    """There is nothing to import at this location."""


class TargetExistsError(StorageError, FileExistsError):
    """An export would overwrite something."""


class CommitUnknownError(StorageError, TimeoutError):
    """A commit may or may not have landed. A writer's next `flush()` finds out."""


class StaleUploadError(StorageError):
    """Files waited so long for their commit that a vacuum may have removed them."""


class DamageError(StorageError, ValueError):
    """A file of the store is missing, or is not what was written."""


class UnsupportedError(ExpstoreError, NotImplementedError):
    """The store needs a newer expstore, or the file system or space cannot be used."""


class MissingExtraError(ExpstoreError, ImportError):
    """An optional dependency is not installed."""


class WorkerError(ExpstoreError, RuntimeError):
    """A worker process died, or the policy or env that it ran failed."""


class ExpstoreWarning(UserWarning):
    """Something was skipped or looks like a mistake, and the work went on."""


def check_platform() -> None:
    """Raise on Windows, before some import fails there with a message that explains nothing."""
    if sys.platform == "win32":
        raise UnsupportedError("expstore runs on Linux and macOS; on Windows, use it inside WSL")


def require(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed; install expstore with its '{extra}' extra, "
            f"as in its clone: pip install '.[{extra}]'"
        ) from error
