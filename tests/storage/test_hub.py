"""`hf://` against a small server that implements the hub's protocol, with fault injection."""

import json
import pathlib
import re
import shutil
from urllib.parse import unquote

import pytest
import torch
from helpers import raises_surgery_error, read_directory_files
from servers import FileHandler, create_error_fault, run_web_server, sum_response_bytes, withhold_response

import ckptsurgeon as cs

huggingface_hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

COMMIT = "1" * 40
ADDRESS = "hf://org/model"


class HubHandler(FileHandler):
    """Any repository, at any revision, has the files of the directory `repo`."""

    def serve_request(self):
        files = read_directory_files("repo")
        if "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            self.send_status(200, json.dumps(tree).encode())
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            self.send_status(200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode())
        else:
            self.send_file(files[unquote(self.path.partition("/resolve/")[2].partition("/")[2])], X_Repo_Commit=COMMIT)


@pytest.fixture
def hub(no_backoff, monkeypatch, tmp_path):
    with run_web_server(HubHandler) as server:
        settings = {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.address)
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
        server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield server


@pytest.fixture
def tensors():
    tensors = {"w": torch.randn(200_000)}
    cs.open(tensors).save("repo/", config={"hidden_size": 4})
    torch.save(tensors, "repo/pytorch_model.bin")
    pathlib.Path("repo/tokenizer.json").write_text("{}")
    return tensors


def list_cached_files(pattern):
    return [file.name for file in pathlib.Path("cache").rglob(pattern) if "snapshots" in file.parts]


def save_two_models(directory, value):
    cs.open({"w": torch.full((9,), value)}).save(f"{directory}/")
    cs.open({"linear.weight": torch.full((2,), value)}).save(f"{directory}/2_Dense/")
    pathlib.Path(directory, "modules.json").write_text("[]")


def test_multi_model_repository_opens_as_one_checkpoint(hub, run):
    save_two_models("repo", 1.0)
    save_two_models("local", 3.0)
    pathlib.Path("repo/model.onnx").write_text("x")
    run(f"merge local {ADDRESS} -o mean/")
    assert sorted(read_directory_files("mean")) == ["2_Dense/model.safetensors", "model.safetensors", "modules.json"]
    assert cs.open("mean")["2_Dense.linear.weight"].tolist() == [2, 2]
    assert not list_cached_files("*.onnx")


@pytest.mark.parametrize("path_suffix", ["", "/model.safetensors.index.json"])
def test_only_selected_shards_are_downloaded(hub, run, path_suffix):
    cs.open({f"h.{index}.w": torch.full((200_000,), float(index)) for index in range(3)}).save(
        "repo/", shard_size="1MB"
    )
    run(f"keep h.1 {ADDRESS}{path_suffix} -o one.pth")
    assert list_cached_files("*.safetensors") == ["model-00002-of-00003.safetensors"]
    assert torch.load("one.pth")["h.1.w"].unique().tolist() == [1]


def test_torch_file_is_downloaded_lazily_and_once(hub, tensors):
    checkpoint = cs.open(f"{ADDRESS}/pytorch_model.bin")
    assert not list_cached_files("*.bin")
    assert not cs.diff(checkpoint, tensors)
    hub.requests.clear()
    assert not cs.diff(f"{ADDRESS}/pytorch_model.bin", tensors)
    assert sum_response_bytes(hub.requests) < 1_000


@pytest.mark.parametrize(
    ("address", "expected_path"),
    [
        ("hf://models/org/model", "models/org/model"),
        ("hf://datasets/org/model/model.safetensors", "datasets/org/model"),
        ("hf://org/model@refs%2Fpr%2F1", "models/org/model/revision/refs%2Fpr%2F1"),
        ("hf://org/model@refs/pr/1/model.safetensors", "models/org/model/revision/refs%2Fpr%2F1"),
        ("hf://org/model@refs/convert/a-b", "models/org/model/revision/refs%2Fconvert%2Fa-b"),
    ],
)
def test_address_parsing_matches_huggingface_hub(hub, tensors, address, expected_path):
    assert not cs.diff(address, tensors)
    assert f"/api/{expected_path}" in [request.path.partition("?")[0] for request in hub.requests]
    hub.go_offline()
    assert not cs.diff(address, tensors)


def test_invalid_or_missing_address_is_rejected(hub, tensors):
    with raises_surgery_error("not a hub address.*hf://org/repo"):
        cs.open("hf://model")
    with raises_surgery_error("does not exist.*model.safetensors"):
        cs.open(f"{ADDRESS}/nothing.bin")


@pytest.mark.parametrize(
    "fault",
    [create_error_fault(503, 99), create_error_fault(429, 99), withhold_response],
    ids=["503", "429", "silence"],
)
def test_cache_is_used_when_hub_is_unavailable(hub, tensors, monkeypatch, fault):
    cs.open(ADDRESS).save("first/")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.faults.append(fault)
    cs.open(ADDRESS).save("second/")
    assert read_directory_files("second") == read_directory_files("first")
    assert "tokenizer.json" in read_directory_files("second")
    with raises_surgery_error("Cannot fetch hf://org/other"):
        cs.open("hf://org/other")


def test_authorization_error_is_not_hidden_by_cache(hub, tensors):
    cs.open(ADDRESS).save("first/")
    hub.faults.append(create_error_fault(401, 99))
    with raises_surgery_error("hf auth login"):
        cs.open(ADDRESS)


def test_transient_error_retries_range_without_full_download(hub, tensors):
    hub.faults += [
        create_error_fault(503, 2, lambda request: "/api/models" in request.path),
        create_error_fault(429, 1, lambda request: request.headers["Range"]),
    ]
    assert list(cs.open(ADDRESS)) == ["w"]
    assert not list_cached_files("*.safetensors")
    assert sum_response_bytes(hub.requests) < 300_000


def test_connection_dropped_during_range_is_retried(hub, tensors):
    dropped_ranges = []

    def drop_connection(request):
        if not request.headers["Range"] or len(dropped_ranges) == 2:
            return False
        dropped_ranges.append(request.headers["Range"])
        request.close_connection = True
        return request.send_status(206, bytes(100), Content_Length=200_000)

    hub.faults.append(drop_connection)
    assert list(cs.open(ADDRESS)) == ["w"]
    assert len(dropped_ranges) == 2
    assert not list_cached_files("*.safetensors")


@pytest.mark.parametrize("path", ["/api/", "model.safetensors"], ids=["listing", "range"])
@pytest.mark.parametrize("headers", [{"Retry_After": 20}, {"RateLimit": '"api";r=0;t=19'}], ids=str)
def test_requested_retry_delay_is_used(hub, tensors, retry_delays, path, headers):
    hub.faults.append(create_error_fault(429, 1, lambda request: path in request.path, **headers))
    assert list(cs.open(ADDRESS)) == ["w"]
    assert retry_delays == [20]


def test_excessive_retry_delay_raises(hub, tensors, retry_delays):
    hub.faults.append(create_error_fault(429, 1, lambda request: request.headers["Range"], Retry_After=86_400))
    with raises_surgery_error("requested a delay of 86,400 seconds"):
        cs.open(ADDRESS)
    assert retry_delays == []


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_timeout_too_large_for_socket_is_capped(hub, tensors, monkeypatch, setting):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    assert not cs.diff(ADDRESS, tensors)


def test_mirror_without_range_support_is_readable(hub, tensors):
    hub.faults.append(lambda request: request.headers.__delitem__("Range"))
    assert not cs.diff(ADDRESS, tensors)


@pytest.mark.parametrize(
    "fill_cache",
    [
        lambda: cs.open(ADDRESS)["w"],
        lambda: cs.open(f"{ADDRESS}/pytorch_model.bin")["w"],
        lambda: huggingface_hub.hf_hub_download("org/model", "model.safetensors"),
        lambda: huggingface_hub.snapshot_download("org/model", allow_patterns=["*.bin", "config.json"]),
    ],
    ids=["by us", "in the other format", "one file", "some files"],
)
def test_offline_partial_cache_is_readable_but_not_saved_as_directory(hub, tensors, fill_cache):
    fill_cache()
    hub.go_offline()
    cs.open(ADDRESS).save("weights.pth")
    assert not cs.diff("weights.pth", tensors)
    with raises_surgery_error("cache.*cannot be reached") as caught:
        cs.open(ADDRESS).save("out/")
    assert not pathlib.Path("out").exists()
    cs.open(re.search("open (.*) instead", str(caught.value))[1]).save("out/")
    assert not cs.diff("out", tensors)


def test_offline_complete_cache_is_saved_as_directory(hub, tensors):
    huggingface_hub.snapshot_download("org/model")
    hub.go_offline()
    cs.open(ADDRESS).save("out/")
    assert sorted(read_directory_files("out")) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_offline_open_rejects_uncached_submodel(hub):
    save_two_models("repo", 1.0)
    cs.open(ADDRESS).save("first/")
    shutil.rmtree(next(pathlib.Path("cache").rglob("2_Dense")))
    hub.go_offline()
    with raises_surgery_error("2_Dense/model.safetensors of hf://org/model is not in the cache"):
        cs.open(ADDRESS)
