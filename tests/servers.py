"""Real servers on loopback for the tests of remote addresses: moto's S3, and an HTTP server with fault injection."""

import hashlib
import http.server
import logging
import pathlib
import threading
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest


class Request(NamedTuple):
    method: str
    path: str
    body_size: int  # the size of the response's body


def sum_response_bytes(requests):
    return sum(request.body_size for request in requests)


def create_s3_environment(port):
    """Return environment variables that prevent clients from seeking credentials or a server anywhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "none",
        "AWS_SHARED_CREDENTIALS_FILE": "none",
        "no_proxy": "127.0.0.1",
    }


class S3Server:
    """moto with a request log. `request_hook(environ)` runs before each request, and may return an error status."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.environment = create_s3_environment(self._server.server_port)
        self.requests = []
        self.request_hook = lambda environ: None
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _handle_request(self, environ, start_response):
        status = self.request_hook(environ)
        if status:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{status} Failed", [("Content-Length", "0")])
            return []
        body = b"".join(self._moto(environ, start_response))
        self.requests.append(Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], len(body)))
        return [body]

    def close(self):
        self._server.shutdown()


class Bucket:
    def __init__(self, server, name):
        import boto3

        self.server = server
        self.name = name
        self.address = f"s3://{name}"
        self.client = boto3.client("s3", endpoint_url=server.environment["AWS_ENDPOINT_URL"])
        self.client.create_bucket(Bucket=name)

    def upload_path(self, path):
        """Upload the local file or directory `path` under the same key, and return its address."""
        local = pathlib.Path(path)
        for file in filter(pathlib.Path.is_file, [local, *local.rglob("*")]):
            self[file.as_posix()] = file.read_bytes()
        self.server.requests.clear()
        return f"{self.address}/{path}"

    def __setitem__(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def __getitem__(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def list_unfinished_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


class FileHandler(http.server.BaseHTTPRequestHandler):
    """Serves the working directory by range. A function in `server.faults` returns true if it has responded."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if not any(fault(self) for fault in self.server.faults):
            self.serve_request()

    do_HEAD = do_GET

    def serve_request(self):
        file = pathlib.Path(unquote(urlsplit(self.path).path[1:]))
        if file.is_file():
            self.send_file(file.read_bytes())
        else:
            self.send_status(404)

    def send_file(self, content, max_bytes=None, **headers):
        headers.setdefault("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        range_header = self.headers["Range"]
        if not range_header:
            return self.send_status(200, content, **headers)
        first, last = map(int, range_header.removeprefix("bytes=").split("-"))
        content_range = content[first : last + 1][:max_bytes]
        if not content_range:
            return self.send_status(416)
        return self.send_status(
            206,
            content_range,
            Content_Range=f"bytes {first}-{first + len(content_range) - 1}/{len(content)}",
            **headers,
        )

    def send_status(self, status, body=b"", **headers):
        sent_body = b"" if self.command == "HEAD" else body
        self.server.requests.append(Request(self.command, self.path, len(sent_body)))
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(sent_body)
        return True

    def log_message(self, *_):
        pass


class _QuietServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):  # a client may disconnect before the response is complete
        pass


@contextmanager
def run_web_server(handler=FileHandler):
    with _QuietServer(("127.0.0.1", 0), handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        server.requests = []
        server.faults = []
        server.shutdown_event = threading.Event()
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown_event.set()
            server.shutdown()


def create_error_fault(status, failure_count, predicate=lambda request: True, **headers):
    """Return a fault that sends `status` and `headers` to the first `failure_count` requests matching `predicate`."""
    remaining_failures = iter(range(failure_count))

    def send_error(request):
        return (
            predicate(request) and next(remaining_failures, None) is not None and request.send_status(status, **headers)
        )

    return send_error


def withhold_response(request):
    """Block `request` without a response until the server shuts down."""
    return request.server.shutdown_event.wait()
