"""Sorting the many exceptions of storage clients by what can be done about them."""

import errno
import re
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from zipfile import BadZipFile

from expstore.errors import AccessDeniedError, StorageError, StoreNotFoundError, UnreachableError

# These match the error codes of S3, of its lookalikes and of Azure.
_BUSY_CODE = re.compile(
    "Throttl|SlowDown|RequestTimeout|KMSInternal|BadDigest|IncompleteBody|SHA256Mismatch"
)
_LASTING_CODE = re.compile(r"Quota|^KMS\.|StorageFull")
_BAD_TOKEN_CODES = {"InvalidToken", "ExpiredToken", "TokenRefreshRequired"}
_NO_BUCKET_CODES = {"NoSuchBucket", "ContainerNotFound"}

# Exceptions are known by name here, because the libraries that define them are optional.
_NO_CREDENTIALS = {
    "ClientAuthenticationError",
    "DefaultCredentialsError",
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
}
_WRONG_CALLS = {"InvalidURL", "ParamValidationError"}
_MISTAKES = (
    AssertionError,
    AttributeError,
    BadZipFile,
    FileExistsError,
    ImportError,
    IsADirectoryError,
    LookupError,
    NotImplementedError,
    TypeError,
    ValueError,
    Warning,
)
_LASTING_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS}

_DENIED_STATUSES = {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}
_BUSY_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS}
_LASTING_SERVER_STATUSES = {HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.INSUFFICIENT_STORAGE}


def classify(error: Exception) -> type[StorageError]:
    """Our error for a remote file system's. Only an `UnreachableError` is worth another try."""
    code = _server_code(error)
    if _BUSY_CODE.search(code):
        return UnreachableError
    if _LASTING_CODE.search(code):
        return StorageError
    if isinstance(error, FileNotFoundError) or is_missing_bucket(error):
        return StoreNotFoundError
    if _is_denial(error):
        return AccessDeniedError
    return UnreachableError if may_pass(error) else StorageError


def is_missing_bucket(error: Exception) -> bool:
    return _server_code(error) in _NO_BUCKET_CODES


def lacks_credentials(error: Exception) -> bool:
    return any(type(cause).__name__ in _NO_CREDENTIALS for cause in _causes(error))


def _server_code(error: Exception) -> str:
    """The server's own name for the error, such as "NoSuchBucket", or "" if it gave none."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, Mapping):
            return str(response.get("Error", {}).get("Code") or "")
        if code := getattr(cause, "error_code", None):
            # Azure's client gives the codes that it knows as members of an enum.
            return str(getattr(code, "value", code))
    return ""


def http_status(error: Exception) -> int | None:
    """The status of the server's answer, which each client keeps under another name."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, Mapping):
            candidates = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            candidates = [getattr(response, "status_code", None), getattr(cause, "status", None)]
            if type(cause).__name__ == "HttpError":
                candidates.append(getattr(cause, "code", None))
        for status in candidates:
            if isinstance(status, int) and status >= HTTPStatus.MULTIPLE_CHOICES:
                return status
    return None


def _is_denial(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or http_status(error) in _DENIED_STATUSES
        or _server_code(error) in _BAD_TOKEN_CODES
        or lacks_credentials(error)
        # For a 403, gcsfs raises a plain OSError with this word.
        or str(error).startswith("Forbidden")
    )


def may_pass(error: Exception) -> bool:
    """Whether this looks like a failure of the network, or of a server that is busy or down."""
    status = http_status(error)
    if status is None:
        is_mistake = isinstance(error, _MISTAKES) or type(error).__name__ in _WRONG_CALLS
        return not is_mistake and getattr(error, "errno", None) not in _LASTING_ERRNOS
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return status not in _LASTING_SERVER_STATUSES
    return status in _BUSY_STATUSES


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those behind it, since fsspec's clients wrap those of their libraries."""
    while error is not None:
        yield error
        error = error.__cause__
