"""Sources and models that `load` must handle correctly or reject before its first write."""

import pathlib

import pytest
import torch
from advice_parsing import capture_error_message
from helpers import assert_same_tensors, build_tied_model, copy_state_dict, corrupt_file, raises_surgery_error
from torch import nn

import ckptsurgeon as cs


def build_layers():
    return nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))


@pytest.fixture
def corrupt_path():
    source = build_layers()
    torch.save(source.state_dict(), "corrupt.pth")
    corrupt_file("corrupt.pth", source[1].weight.detach().numpy().tobytes())
    return "corrupt.pth"


@pytest.mark.parametrize("arguments", [{}, {"dry_run": True}, {"rows": [3]}, {"strength": 0.5}])
def test_crc_error_in_small_file_does_not_modify_model(corrupt_path, arguments):
    model = build_layers()
    with raises_surgery_error("CRC of its record data/2 is wrong", model) as caught:
        cs.load(model, corrupt_path, **arguments)
    assert "partly written" not in str(caught.value)


def test_crc_error_outside_selection_is_ignored(corrupt_path):
    assert cs.load(build_layers(), corrupt_path, only="0").written == ["0.weight", "0.bias"]


def test_large_file_crc_is_verified_by_dry_run_or_during_read(corrupt_path, monkeypatch):
    monkeypatch.setattr("ckptsurgeon.tensors.checksums.SMALL_FILE_SIZE", pathlib.Path(corrupt_path).stat().st_size)
    model = build_layers()
    with raises_surgery_error("CRC", model):
        cs.load(model, corrupt_path, dry_run=True)
    with raises_surgery_error("CRC.*partly written"):
        cs.load(model, corrupt_path)


def test_crc_error_in_small_remote_file_does_not_modify_model(corrupt_path, tmp_path):
    fsspec = pytest.importorskip("fsspec")
    address = f"memory://{tmp_path.name}/corrupt.pth"
    fsspec.filesystem("memory").pipe(address, pathlib.Path(corrupt_path).read_bytes())
    model = build_layers()
    with raises_surgery_error("CRC", model):
        cs.load(model, address)


def build_peft_model(base, method):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], r=4, init_lora_weights=method))


@pytest.mark.parametrize("arguments", [{}, {"on_missing": "skip"}, {"only": "*.base_layer"}])
@pytest.mark.parametrize("method", ["pissa", "pissa_niter_4", "olora"])
def test_load_rejects_plain_base_under_residual_adapter(method, arguments):
    source = build_layers()
    model = build_peft_model(build_layers(), method)
    with raises_surgery_error("before get_peft_model", model):
        cs.load(model, source, **arguments)
    base = build_layers()
    cs.load(base, source)
    inputs = torch.randn(2, 32)
    torch.testing.assert_close(build_peft_model(base, method)(inputs), source(inputs))


def test_load_accepts_residual_base_after_config_change():
    trained = build_peft_model(build_layers(), "pissa")
    inputs = torch.randn(2, 32)
    expected = trained(inputs)
    adapter = {name: tensor for name, tensor in copy_state_dict(trained).items() if "lora_" in name}
    residual = trained.unload()
    model = build_peft_model(build_layers(), "pissa")
    assert "set init_lora_weights to True in model.peft_config" in capture_error_message(
        cs.load, model, residual, on_missing="skip"
    )
    model.peft_config["default"].init_lora_weights = True
    cs.load(model, residual, on_missing="skip")
    cs.load(model, adapter)
    torch.testing.assert_close(model(inputs), expected)


def test_residual_adapter_allows_unadapted_layers_and_full_load():
    model = build_peft_model(build_layers(), "pissa")
    assert len(cs.load(model, build_layers(), only="base_model.model.1").written) == 2
    source = build_peft_model(build_layers(), "pissa")
    cs.load(model, source)
    cs.load(model, source, only="*.base_layer")
    assert_same_tensors(model.state_dict(), source.state_dict())


def test_mnasnet_loads_without_module_versions():
    torchvision = pytest.importorskip("torchvision")
    source = torchvision.models.mnasnet0_5()
    cs.open(source).save("mnasnet.safetensors")
    model = torchvision.models.mnasnet0_5()
    cs.load(model, "mnasnet.safetensors")
    assert_same_tensors(model.state_dict(), source.state_dict())


def test_load_rejects_plain_weights_for_torchao_model():
    quantization = pytest.importorskip("torchao.quantization")

    def quantize_model(model):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return model

    source = build_layers()
    quantized = quantize_model(build_layers())
    inputs = torch.randn(2, 32)
    expected = quantized(inputs)
    message = capture_error_message(cs.load, quantized, source)
    assert "0.weight in the model is quantized by torchao" in message and "then call torchao's quantize_" in message
    assert torch.equal(quantized(inputs), expected)
    model = build_layers()
    cs.load(model, source)
    cs.load(quantized, quantize_model(model))
    assert torch.equal(quantized(inputs), quantize_model(source)(inputs))


def offload_to_disk(model):
    return pytest.importorskip("accelerate").disk_offload(model, "offloaded", torch.device("cpu"))


@pytest.mark.parametrize(
    "change_embedding",
    [
        lambda model: cs.load(model, build_tied_model(), only="embed"),
        lambda model: cs.reinit(model, ["embed", "head"], init="normal"),
    ],
    ids=["load", "reinit"],
)
def test_disk_offloaded_tie_is_rejected_until_reassigned(change_embedding):
    model = offload_to_disk(build_tied_model())
    before = dict(cs.open(model))
    assert "assign embed.weight to head.weight again" in capture_error_message(change_embedding, model)
    model.head.weight = model.embed.weight
    change_embedding(model)
    embedding = model.embed(torch.arange(6))
    assert not torch.equal(embedding, before["embed.weight"])
    torch.testing.assert_close(model.head(torch.eye(4)) - model.head(torch.zeros(4)), embedding.T)


def test_disk_offload_allows_full_load_and_untied_layers():
    model = offload_to_disk(build_tied_model())
    source = build_tied_model()
    cs.load(model, source, only="mix")
    cs.load(model, source)
    assert_same_tensors(dict(cs.open(model)), source.state_dict())
