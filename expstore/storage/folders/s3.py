"""S3 and the stores that speak its protocol."""

from collections.abc import Iterator
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any

import fsspec

from expstore.errors import AccessDeniedError, StorageError
from expstore.storage.folders import failures
from expstore.storage.folders.buckets import BucketFolder
from expstore.storage.folders.folder import Details

# With botocore's ten, parallel reads would queue for a connection and seem to get no answer.
_CONNECTIONS = 64


class S3Folder(BucketFolder):
    """A bucket that we list ourselves, since s3fs cannot start a listing after a name."""

    lists_from_a_name = True

    def _client_options(self) -> dict[str, Any]:
        options = fsspec.config.conf.get("s3", {}) | super()._client_options()
        config = {"max_pool_connections": _CONNECTIONS} | (options.get("config_kwargs") or {})
        return {**options, "config_kwargs": config}

    def start_request(self, method: str, *args: Any, **options: Any) -> Future[Any]:
        # The first use builds the client, which takes a second that is no fault of the server's.
        _ = self.fs.s3
        return super().start_request(method, *args, **options)

    def _objects(self, path: str, after: str) -> Iterator[tuple[str, Details | None]]:
        bucket, _, key = self._full(path).partition("/")
        prefix = f"{key}/" if key else ""
        position = {"StartAfter": prefix + after} if after and self.lists_from_a_name else {}
        while True:
            page = self._page(bucket, prefix, position)
            for item in page.get("Contents", []):
                details = Details(item["Size"], item["LastModified"].timestamp())
                yield item["Key"].removeprefix(prefix), details
            for item in page.get("CommonPrefixes", []):
                yield item["Prefix"].removeprefix(prefix).rstrip("/"), None
            if not page.get("IsTruncated"):
                return
            position = {"ContinuationToken": page["NextContinuationToken"]}

    def _page(self, bucket: str, prefix: str, position: dict[str, Any]) -> Any:
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **position}
        try:
            return self.request("call_s3", "list_objects_v2", **query)
        except OSError as error:
            refusals = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_IMPLEMENTED)
            if "StartAfter" not in position or failures.http_status(error) not in refusals:
                raise
        # Directory buckets can only list from the start.
        page = self._page(bucket, prefix, {})
        self.lists_from_a_name = False
        return page

    def _classify(self, error: Exception) -> tuple[type[StorageError], str]:
        if failures.lacks_credentials(error):
            return AccessDeniedError, "; give credentials in storage_options or the AWS variables"
        return super()._classify(error)
