"""Web servers on loopback that publish a local folder, with the habits of real ones."""

import http.server
import json
import os
import re
import threading
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Serving:
    """A server of the standard library that runs in a thread until its `with` block ends."""

    def __init__(self, kind, handler):
        self._server = kind(("127.0.0.1", 0), handler, bind_and_activate=False)
        # With the default of five, parallel reads would wait a second for a connection.
        self._server.request_queue_size = 128
        self._server.server_bind()
        self._server.server_activate()
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()


class WebServer(Serving):
    """`python -m http.server`, which lists folders and ignores ranges, or a variation of it.

    `missing` is what it answers for a missing file, and for a folder that it does not list: a
    status, or "page" for its home page.
    """

    def __init__(self, root, *, listings=True, ranges=False, missing=404, handler=None):
        self.listings, self.ranges, self.missing = listings, ranges, missing
        self.requests = []
        # Given the handler, says whether it has dealt with the request.
        self.intercept = lambda handler: False
        handler = partial(handler or _Handler, self, directory=str(root))
        super().__init__(http.server.ThreadingHTTPServer, handler)


class _Handler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, owner, *arguments, **options):
        self.owner = owner
        super().__init__(*arguments, **options)

    def log_message(self, *_):
        return

    def do_GET(self):
        self.owner.requests.append(self.path)
        if not self.owner.intercept(self):
            self.serve()

    def serve(self):
        path = Path(self.translate_path(self.path))
        if path.is_dir() and self.owner.listings:
            super().do_GET()
        elif path.is_file():
            self.send_file(path)
        elif self.owner.missing == "page":
            self.send(200, b"<!doctype html><h1>Welcome</h1>", "text/html")
        else:
            self.send_error(self.owner.missing)

    def send_file(self, path):
        data = path.read_bytes()
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (asked and self.owner.ranges):
            self.send(200, data)
        elif int(asked[1]) >= len(data):
            self.send_error(416)
        else:
            self.send(206, data[int(asked[1]) : int(asked[2]) + 1])

    def send(self, status, body, kind="application/octet-stream", headers=()):
        self.send_response(status)
        for name, value in [("Content-Type", kind), ("Content-Length", len(body)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class HubHandler(_Handler):
    """The three requests of the Hugging Face Hub that reading takes, for one dataset repository."""

    repository = "someone/experience"

    def serve(self):
        url = unquote(urlsplit(self.path).path)
        api, files = (
            f"/api/datasets/{self.repository}",
            f"/datasets/{self.repository}/resolve/main/",
        )
        if url.startswith(files):
            self.send_file(Path(self.directory, url.removeprefix(files)))
        elif url == api:
            self.send_json({"id": self.repository})
        elif url.startswith(f"{api}/tree/main"):
            self.send_tree(Path(self.directory, url.removeprefix(f"{api}/tree/main").strip("/")))
        else:
            self.send(404, b"{}", headers=[("X-Error-Code", "RepoNotFound")])

    def send_tree(self, folder):
        if not folder.is_dir():
            self.send(404, b"{}", headers=[("X-Error-Code", "EntryNotFound")])
            return
        self.send_json(
            [
                {
                    "type": "directory" if path.is_dir() else "file",
                    "path": os.path.relpath(path, self.directory),
                    "size": path.stat().st_size,
                    "oid": "0",
                }
                for path in folder.iterdir()
            ]
        )

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), "application/json")
