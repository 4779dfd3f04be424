import types
import uuid

import pytest
from servers import Bucket, S3Server, run_web_server

from ckptsurgeon.storage.remote import retries


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto.server")
    server = S3Server()
    yield server
    server.close()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    yield Bucket(s3_server, uuid.uuid4().hex)
    s3_server.request_hook = lambda environ: None


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(retries, "_BACKOFF_DELAYS", [0] * len(retries._BACKOFF_DELAYS))


@pytest.fixture
def retry_delays(monkeypatch):
    """The delays before retries, which are recorded instead of slept. The clock is fixed at the epoch."""
    delays = []
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(sleep=delays.append, time=lambda: 0))
    return delays


@pytest.fixture
def web(no_backoff):
    pytest.importorskip("fsspec.implementations.http")
    with run_web_server() as server:
        yield server
