"""`http://`, against a server that simulates the faults of real servers."""

import gzip
import pathlib
import time

import pytest
import torch
from helpers import build_net, raises_surgery_error
from safetensors.torch import save_file
from servers import create_error_fault, sum_response_bytes, withhold_response

import ckptsurgeon as cs


@pytest.fixture
def tensors():
    tensors = {f"h.{index}": torch.randn(100_000) for index in range(4)}
    save_file(tensors, "a.safetensors")
    return tensors


def read_file_bytes():
    return pathlib.Path("a.safetensors").read_bytes()


def test_only_selected_tensors_are_fetched(web, tensors):
    assert torch.equal(cs.open(f"{web.address}/a.safetensors")["h.2"], tensors["h.2"])
    assert sum_response_bytes(web.requests) < 410_000


def test_signed_url_is_sent_verbatim_with_get(web, tensors):
    signed_path = "/a.safetensors?Credential=a%2Fb%3Ac&Signature=x%7E%2B"
    web.faults.append(lambda request: request.path == "/moved" and request.send_status(302, Location=signed_path))
    web.faults.append(
        lambda request: (request.command, request.path) != ("GET", signed_path) and request.send_status(403)
    )
    for path in (signed_path, "/moved"):
        assert not cs.diff(web.address + path, tensors)


def test_url_with_space_is_readable(web):
    model = build_net()
    cs.open(model).save("my modèle.pth")
    assert not cs.diff(f"{web.address}/my modèle.pth", model)


@pytest.mark.parametrize("status", [429, 503])
def test_transient_status_is_retried(web, tensors, status):
    web.faults.append(create_error_fault(status, 3))
    assert not cs.diff(f"{web.address}/a.safetensors", tensors)
    web.faults.append(create_error_fault(status, 99))
    with raises_surgery_error(f"status {status}"):
        cs.open(f"{web.address}/a.safetensors")


@pytest.mark.parametrize(
    ("header", "expected_delay"),
    [
        ("10", 10),
        ("Thu, 01 Jan 1970 00:00:30 GMT", 30),
        ("Thu, 01 Jan 99999999999 00:00:30 GMT", 0),
        ("soon", 0),
        ("-5", 0),
    ],
)
def test_retry_after_header_sets_delay(web, tensors, retry_delays, header, expected_delay):
    web.faults.append(create_error_fault(429, 2, Retry_After=header))
    assert not cs.diff(f"{web.address}/a.safetensors", tensors)
    assert retry_delays == [expected_delay] * 2


@pytest.mark.parametrize(("header", "expected_delays"), [("3600", []), ("150", [150, 150])])
def test_total_retry_delay_is_bounded(web, tensors, retry_delays, header, expected_delays):
    web.faults.append(create_error_fault(503, len(expected_delays) + 1, Retry_After=header))
    with raises_surgery_error(f"requested a delay of {int(header):,} seconds.*Try again"):
        cs.open(f"{web.address}/a.safetensors")
    assert retry_delays == expected_delays
    assert not cs.diff(f"{web.address}/a.safetensors", tensors)


def test_broken_connection_is_retried(web, tensors):
    checkpoint = cs.open(f"{web.address}/a.safetensors")
    remaining_failures = iter(range(2))

    def drop_connection(request):
        if request.headers["Range"] != "bytes=0-0" and next(remaining_failures, None) is not None:
            request.close_connection = True
            return request.send_file(read_file_bytes(), Content_Length=10_000_000)
        return False

    web.faults.append(drop_connection)
    assert not cs.diff(checkpoint, tensors)
    assert list(remaining_failures) == []


def test_short_range_responses_are_continued(web, tensors):
    web.faults.append(
        lambda request: request.send_file(read_file_bytes(), max_bytes=3_000 + 97_000 * (len(web.requests) > 4))
    )
    assert not cs.diff(f"{web.address}/a.safetensors", tensors)


def test_unresponsive_server_times_out(web, monkeypatch):
    monkeypatch.setattr("ckptsurgeon.storage.remote.http_driver._TIMEOUT", 0.05)
    web.faults.append(withhold_response)
    with raises_surgery_error("the request timed out"):
        cs.open(f"{web.address}/a.safetensors")


@pytest.mark.parametrize(
    "fault",
    [
        lambda request: request.send_status(200, read_file_bytes()),
        lambda request: request.send_status(200, read_file_bytes(), Content_Length=None, Connection="close"),
        lambda request: request.send_status(200, gzip.compress(bytes(9)), Content_Encoding="gzip"),
        lambda request: request.send_status(206, read_file_bytes()[:4096], Content_Range="bytes 0-4095/*"),
        lambda request: request.send_status(
            206, read_file_bytes()[:1], Content_Range=f"bytes 0-0/{len(read_file_bytes())}"
        ),
    ],
    ids=["no ranges", "no length", "compressed", "no size", "always the first range"],
)
def test_invalid_range_response_is_rejected(web, tensors, fault):
    web.faults.append(fault)
    with raises_surgery_error("does not return the requested byte range"):
        cs.open(f"{web.address}/a.safetensors")["h.3"]


def test_small_file_is_readable_without_range_support(web):
    tensors = {"w": torch.randn(9_000)}
    cs.open(tensors).save("a.safetensors")
    web.faults.append(lambda request: request.send_status(200, read_file_bytes()))
    assert not cs.diff(f"{web.address}/a.safetensors", tensors)


@pytest.mark.parametrize("version_header", ["ETag", "Last-Modified"])
def test_replaced_file_raises(web, tensors, version_header):
    modified = time.ctime(0)
    if version_header != "ETag":
        web.faults.append(lambda request: request.send_file(read_file_bytes(), ETag=None, Last_Modified=modified))
    checkpoint = cs.open(f"{web.address}/a.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, "a.safetensors")
    modified = time.ctime(60)
    with raises_surgery_error("changed after it was opened"):
        checkpoint["h.3"]


@pytest.mark.parametrize("path_suffix", ["", "model.safetensors.index.json"])
def test_directory_url_is_rejected(web, path_suffix):
    cs.open(build_net()).save("directory/", shard_size=200)
    with raises_surgery_error("cannot list its files"):
        cs.open(f"{web.address}/directory/{path_suffix}")


def test_missing_or_empty_file_raises(web):
    with raises_surgery_error("does not exist"):
        cs.open(f"{web.address}/a.pth")
    pathlib.Path("a.pth").touch()
    with raises_surgery_error("is empty"):
        cs.open(f"{web.address}/a.pth")
