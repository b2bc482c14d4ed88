"""S3 and the stores that speak its protocol."""

from collections.abc import Iterator
from typing import Any

from expstore.errors import AccessDeniedError, StorageError, StoreNotFoundError
from expstore.storage import failures
from expstore.storage.folder import Details, Folder

_LOST_RACE = {"PreconditionFailed", "412"}


class S3Folder(Folder):
    lists_from_a_name = True

    def _list(self, path: str, after: str) -> list[str]:
        return [name for name, _ in self._objects(path, after)]

    def _details(self, path: str) -> Iterator[tuple[str, Details]]:
        for name, item in self._objects(path, ""):
            if "Key" in item:
                yield name, Details(item["Size"], item["LastModified"].timestamp())

    def _objects(self, path: str, after: str) -> Iterator[tuple[str, dict[str, Any]]]:
        bucket, _, key = self._full(path).partition("/")
        prefix = f"{key}/" if key else ""
        position = {"StartAfter": prefix + after} if after else {}
        while True:
            page = self.fs.call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **position
            )
            for item in (*page.get("Contents", []), *page.get("CommonPrefixes", [])):
                yield (item.get("Key") or item["Prefix"]).removeprefix(prefix).rstrip("/"), item
            if not page.get("IsTruncated"):
                return
            position = {"ContinuationToken": page["NextContinuationToken"]}

    def _read(self, full: str, start: int, end: int) -> bytes:
        try:
            return super()._read(full, start, end)
        except OSError as error:
            if failures.server_code(error) != "InvalidRange":
                raise
            return b""  # The file has been cut short.

    def _write(self, full: str, data: bytes) -> None:
        self.fs.pipe_file(full, data)

    def _create(self, full: str, data: bytes) -> None:
        if self._single_writer:
            super()._create(full, data)
            return
        try:
            self.fs.pipe_file(full, data, mode="create")
        except OSError as error:
            # s3fs knows a lost race only in AWS's wording, not in MinIO's.
            if failures.server_code(error) in _LOST_RACE:
                raise FileExistsError(full) from error
            if failures.server_code(error) == "NotImplemented":
                raise self._cannot_create() from error
            raise

    def _check_missing(self, error: Exception) -> None:
        if failures.server_code(error) == "NoSuchBucket":
            raise error

    def _classify(self, error: Exception) -> tuple[type[StorageError], str]:
        if failures.server_code(error) == "NoSuchBucket":
            bucket = self.root.partition("/")[0]
            return StoreNotFoundError, f"; create the bucket {bucket!r} first, or correct its name"
        if failures.lacks_credentials(error):
            return AccessDeniedError, "; give credentials in storage_options or the AWS variables"
        return super()._classify(error)
