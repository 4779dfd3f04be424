"""`gs://` through gcsfs, against a small server that implements the JSON API for one bucket."""

import copy
import io
import json
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
import torch
from helpers import assert_same_tensors, build_net, raises_surgery_error, read_directory_files
from servers import FileHandler, run_web_server

import ckptsurgeon as cs


class GoogleStorageHandler(FileHandler):
    """The server's `objects` has the versions of each key. As without versioning, only the last can be read."""

    def describe_object(self, key):
        versions = self.server.objects[key]
        return {"name": key, "bucket": "b", "size": str(len(versions[-1])), "generation": str(len(versions))}

    def send_json(self, content):
        self.send_status(200, json.dumps(content).encode(), Content_Type="application/json")

    def serve_request(self):
        url = urlsplit(self.path)
        objects = self.server.objects
        key = unquote(url.path.partition("/o/")[2])
        query = dict(parse_qsl(url.query))
        if url.path.endswith("/o"):
            self.send_json({"items": [self.describe_object(key) for key in objects if key.startswith(query["prefix"])]})
        elif key not in objects or query.get("generation") not in (None, str(len(objects[key]))):
            self.send_status(404)
        elif "alt" in query:
            self.send_file(objects[key][-1])
        else:
            self.send_json(self.describe_object(key))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        uploads = self.server.uploads
        if "/moveTo/" in self.path:
            source, destination = map(unquote, urlsplit(self.path).path.partition("/o/")[2].split("/moveTo/o/"))
            self.server.objects.setdefault(destination, []).append(self.server.objects.pop(source)[-1])
            self.send_json(self.describe_object(destination))
            return
        if self.path.startswith("/upload/"):
            key = json.loads(body)["name"]
            uploads[key] = b""
            self.send_status(200, Location=f"{self.server.address}/{key}")
            return
        key = self.path[1:]
        uploads[key] += body
        if self.headers["Content-Range"].endswith("*"):
            self.send_status(308, Range=f"bytes=0-{len(uploads[key]) - 1}")
        else:
            self.server.objects.setdefault(key, []).append(uploads.pop(key))
            self.send_json(self.describe_object(key))

    def do_DELETE(self):
        if "/o/" in self.path:
            del self.server.objects[unquote(urlsplit(self.path).path.partition("/o/")[2])]
        else:
            del self.server.uploads[self.path[1:]]
        self.send_status(200)


@pytest.fixture
def storage(monkeypatch):
    gcsfs = pytest.importorskip("gcsfs")
    fsspec = pytest.importorskip("fsspec")
    # Without a token, this class requests neither credentials nor the bucket's type from a Google server.
    assert fsspec.get_filesystem_class("gs") is gcsfs.core.GCSFileSystem
    with run_web_server(GoogleStorageHandler) as server:
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": server.address})
        server.objects = {}
        server.uploads = {}
        yield server
        gcsfs.GCSFileSystem.clear_instance_cache()


class AppendableWriter:
    """Replaces the gRPC stream to a zonal bucket. It too replaces the object immediately, then appends."""

    _is_stream_open = True

    def __init__(self, server, key):
        self.server = server
        self.key = key
        server.objects.setdefault(key, []).append(b"")

    async def append(self, content):
        self.server.objects[self.key][-1] += content

    async def flush(self):
        pass

    async def close(self, finalize_on_close):
        self.server.finalized_count += finalize_on_close


@pytest.fixture
def zonal_storage(storage, monkeypatch):
    """gcsfs's own code for zonal buckets, without its gRPC clients."""
    extended = pytest.importorskip("gcsfs.extended_gcsfs")
    layout = extended.BucketLayout(
        extended.StorageClass.RAPID, extended.CachingTier.NONE, extended.NamespaceLayout.NON_HIERARCHICAL
    )

    class ZonalFileSystem(extended.ExtendedGcsFileSystem):
        cachable = False
        _get_grpc_client = _get_control_plane_client = None

        async def _get_bucket_layout(self, bucket):
            return layout

        async def _init_aaow(self, bucket, key, *arguments, **options):
            return AppendableWriter(storage, key)

    monkeypatch.setitem(pytest.importorskip("fsspec.registry")._registry, "gs", ZonalFileSystem)
    storage.finalized_count = 0
    return storage


@pytest.mark.parametrize("old_objects", [{}, {"run/a.pth": [b"old"]}], ids=["new", "overwrite"])
def test_zonal_bucket_upload_is_atomic(zonal_storage, old_objects):
    zonal_storage.objects = copy.deepcopy(old_objects)
    tensors = {f"h.{index}": torch.randn(1 << 20) for index in range(3)}

    def interrupt_upload(*_):
        if zonal_storage.objects != old_objects:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cs.open(tensors).save("gs://b/run/a.pth", overwrite=True, progress=interrupt_upload)
    assert zonal_storage.objects == old_objects

    cs.open(tensors).save("gs://b/run/a.pth", overwrite=True)
    assert list(zonal_storage.objects) == ["run/a.pth"]
    assert zonal_storage.finalized_count == 1
    assert_same_tensors(torch.load(io.BytesIO(zonal_storage.objects["run/a.pth"][-1])), tensors)


def test_open_reads_directory(storage):
    model = build_net()
    cs.open(model).save("directory/", shard_size=200)
    storage.objects = {f"directory/{name}": [content] for name, content in read_directory_files("directory").items()}
    assert not cs.diff("gs://b/directory", model)


def test_upload_is_atomic_and_reads_use_one_version(storage):
    tensors = {f"h.{index}": torch.randn(1 << 20) for index in range(3)}
    cs.open(tensors).save("gs://b/a.pth")
    checkpoint = cs.open("gs://b/a.pth")

    def interrupt_upload(*_):
        if storage.uploads:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.cast("fp64").rename("h", "g").save("gs://b/other.pth", progress=interrupt_upload)
    assert (list(storage.objects), storage.uploads) == (["a.pth"], {})
    assert not cs.diff(checkpoint, tensors)
    cs.open(tensors).save("gs://b/a.pth", overwrite=True)
    with raises_surgery_error("changed after it was opened"):
        checkpoint["h.0"]
