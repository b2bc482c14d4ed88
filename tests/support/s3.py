import logging
import threading
import urllib.request
from contextlib import contextmanager

BUCKET = "experience"
KEY, SECRET = "the-test-key", "the-test-secret"


def refusal(status, code):
    from werkzeug.wrappers import Response

    body = f"<Error><Code>{code}</Code><Message>The server says {code}</Message></Error>"
    return Response(body, status, content_type="application/xml")


class S3Server:
    """moto on loopback. It logs requests, checks the access key, and lets a test step in."""

    def __init__(self):
        # The quick tier lacks these libraries, and imports this module for its names.
        from moto.server import DomainDispatcherApplication, create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests = []
        # Given a request and a function that serves it, returns the response.
        self.intercept = None
        self._moto = DomainDispatcherApplication(create_backend_app)
        # moto checks a condition and then writes, which S3 does as one step.
        self._one_at_a_time = threading.Lock()
        self._start(port=0)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        self.options = {
            "key": KEY,
            "secret": SECRET,
            "client_kwargs": {"endpoint_url": self.endpoint, "region_name": "us-east-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        signed = f"AWS4-HMAC-SHA256 Credential={KEY}/20260101/us-east-1/s3/aws4_request"
        create = urllib.request.Request(
            f"{self.endpoint}/{BUCKET}", None, {"Authorization": signed}, method="PUT"
        )
        urllib.request.urlopen(create).close()

    def _start(self, port):
        from werkzeug.serving import make_server

        self._server = make_server("127.0.0.1", port, self._serve, threaded=True)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True)
        self._thread.start()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self._start(self._server.port)

    def stop(self):
        self._server.shutdown()
        self._thread.join()

    def _serve(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        request = Request(environ, shallow=True)
        self.requests.append((request.method, request.path))

        def serve():
            with self._one_at_a_time:
                return Response.from_app(self._moto, environ, buffered=True)

        if f"Credential={KEY}/" not in request.headers.get("Authorization", ""):
            response = refusal(403, "InvalidAccessKeyId")
        else:
            response = self.intercept(request, serve) if self.intercept else serve()
        return response(environ, start_response)
