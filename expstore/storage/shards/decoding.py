"""What a failure to decode a file says about that file.

Arrow's exceptions do not tell by their type. A corrupt page and a codec that got no memory are
both an `OSError`, so only the message can. A message that we do not know proves nothing. Few need
knowing, because what happens to a file after it was written is found by its checksum.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from expstore.errors import ExpstoreError, StorageError
from expstore.storage.records.documents import MalformedError, as_damage

# This is tried first, because Arrow nests messages: "Couldn't deserialize thrift: std::bad_alloc".
_LACK_OF_RESOURCES = re.compile("alloc|memory|thread|resource|(create|init) failed", re.IGNORECASE)
_BAD_BYTES = re.compile(
    "Parquet magic bytes not found"
    "|Parquet file size is"
    "|CRC checksum verification failed"
    "|Couldn't deserialize thrift"
    "|Invalid (base64|flatbuffers|page header|UTF8|or truncated)"
    "|Unexpected end of stream"
    "|do not match num_values"
    "|ZSTD decompress.* (Unknown frame descriptor|Src size is incorrect)"
    "|Truncated compressed stream"
    "|[Cc]orrupt"
)


class UndecodedError(StorageError):
    """Arrow failed for a reason that may lie in the file, in the machine or in Arrow."""


@contextmanager
def decoding(location: str) -> Iterator[None]:
    """Name this file in the errors of decoding it, and call them damage only if they prove it.

    Raises `DamageError` for bad bytes, `TooLargeError` for lack of memory or threads, and
    `UndecodedError` for any other failure in Arrow. Errors in our own code pass through.
    """
    with as_damage(location):
        try:
            yield
        except ExpstoreError:
            raise
        except (OSError, pa.ArrowException) as error:
            raise _explained(error, location) from error


def _explained(error: Exception, location: str) -> Exception:
    reason = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, MemoryError) or _LACK_OF_RESOURCES.search(reason):
        return MemoryError(reason)
    if _BAD_BYTES.search(reason):
        return MalformedError(reason)
    return UndecodedError(
        f"cannot decode {location}: {reason}; that does not prove it damaged, so try again or "
        "with another version of pyarrow. To give the file up, move it out of the store and repair"
    )
