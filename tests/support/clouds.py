"""A pytest plugin with emulators of Google's and Azure's storage, on loopback."""

import base64
import http.server
import logging
import os
import re
import shutil
import subprocess
import uuid
from functools import partial
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.places import Place
from tests.support.web import Serving

BUCKET = "experience"

# Without these, the clients look for a metadata address or report their use to their makers.
for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "HF_"))]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_GCE_CHECK="true",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
)


class GcsServer(Serving):
    """gcp-storage-emulator, with the one precondition that it lacks added in front of it."""

    def __init__(self):
        from gcp_storage_emulator import exceptions, server
        from gcp_storage_emulator.handlers import buckets
        from gcp_storage_emulator.storage import Storage

        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        self.honours_preconditions = True
        # A status with which every request is answered.
        self.refusal = None
        owner = self

        class Handler(server.RequestHandler):
            def do_GET(self):  # noqa: N802
                self.send_error(owner.refusal) if owner.refusal else super().do_GET()

            def do_POST(self):  # noqa: N802
                query = parse_qs(urlsplit(self.path).query)
                if not owner.honours_preconditions or query.get("ifGenerationMatch") != ["0"]:
                    return super().do_POST()
                request = server.Request(self, "POST")
                try:
                    self.storage.get_file_obj(BUCKET, request.data["meta"]["name"])
                except exceptions.NotFound:
                    request.set_match(re.search("/b/(?P<bucket_name>[^/]+)", self.path))
                    response = server.Response(self)
                    server.objects.insert(request, response, self.storage)
                    return response.close()
                return self.send_error(412)

        storage = Storage(use_memory_fs=True)
        buckets.create_bucket(BUCKET, storage)
        # It serves one request at a time, which makes the check and the write one step.
        super().__init__(http.server.HTTPServer, partial(Handler, storage))
        self.options = {"token": "anon", "project": "tests", "endpoint_url": self.endpoint}


@pytest.fixture(scope="session")
def gcs_server():
    with GcsServer() as server:
        yield server


@pytest.fixture
def gcs(gcs_server):
    yield gcs_server
    gcs_server.honours_preconditions = True
    gcs_server.refusal = None


@pytest.fixture
def gcs_place(gcs):
    return Place(f"gs://{BUCKET}/{uuid.uuid4().hex}/run [1] é", gcs.options)


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    """Azurite, Microsoft's own emulator. This gives the storage options that reach it."""
    if not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite, which tools/test installs with npm")
    from azure.storage.blob import BlobServiceClient

    key = base64.b64encode(b"the-test-key").decode()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", "0", "--disableTelemetry"]
    with subprocess.Popen(
        [*command, "--inMemoryPersistence", "--silent", "--skipApiVersionCheck"],
        cwd=tmp_path_factory.mktemp("azurite"),
        env=os.environ | {"AZURITE_ACCOUNTS": f"tests:{key}"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            announcement = next(line for line in process.stdout if "listens on" in line)
            endpoint = announcement.split()[-1]
            connection = f"AccountName=tests;AccountKey={key};BlobEndpoint={endpoint}/tests"
            with BlobServiceClient.from_connection_string(connection) as client:
                client.create_container(BUCKET)
            yield {"connection_string": connection}
        finally:
            process.kill()


@pytest.fixture
def azure_place(azure_server):
    return Place(f"az://{BUCKET}/{uuid.uuid4().hex}/run [1] é", azure_server)
