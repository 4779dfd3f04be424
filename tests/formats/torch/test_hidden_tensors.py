"""Tensors that a state_dict does not list, and empty tensors that resemble weights."""

import io
import pickle

import pytest
import torch
from helpers import assert_same_tensors, build_net, raises_surgery_error, save_torchscript
from torch import nn

import ckptsurgeon as cs


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.randn(4, 4), persistent=False)

    def forward(self, x):
        return x @ self.matrix


def test_edits_apply_to_non_persistent_buffers_of_pickled_model(run):
    model = nn.Sequential(nn.Linear(4, 4), Rotation())
    torch.save({"model": model}, "a.pth")
    run("snapshot s a.pth")
    run("apply -e 'rename model net' -e 'cast fp64' a.pth -o b.pth")
    ones = torch.ones(4).double()
    assert torch.equal(torch.load("b.pth", weights_only=False)["net"](ones), model.double()(ones))
    run("cast bf16 --only model.1 a.pth --in-place")
    assert cs.diff("a.pth", cs.open("a.pth").restore("s")).changed == ["model.1.matrix"]
    run("apply -e 'extract model' -e 'cast fp16' -e 'convert --state-dict' a.pth -o c.pth")
    assert list(torch.load("c.pth")) == list(model.state_dict())


def test_cast_applies_to_schnetpack_buffers(corpus):
    path = corpus / "more/schnetpack_si16.model"
    cs.open(path).cast("fp64").save("a.pth")
    buffers = cs.open("a.pth")._index.non_persistent_buffers
    assert {entry.data.dtype.name for entry in buffers.values()} == {"float64", "int64"}
    assert "representation.so3convs.0.clebsch_gordan" in cs.diff(path, "a.pth").changed


@pytest.mark.filterwarnings("ignore")
def test_quantized_torchscript_save_does_not_drop_packed_weights():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3)))
    save_torchscript(model, "a.pt")
    for output in ("b.safetensors", "b.pth"):
        with raises_surgery_error("quantized"):
            cs.open("a.pt").save(output)
    assert cs.open("a.pt").drop("0").save("b.pth").written == ["1.weight", "1.bias"]


@pytest.mark.parametrize("dump", [torch.save, pickle.dump])
def test_embedded_checkpoint_is_editable_only_after_extract(dump):
    model = build_net()
    buffer = io.BytesIO()
    dump({"module": model.state_dict(), "lr": 0.1}, buffer)
    torch.save({"blob": buffer.getvalue(), "other": b"\x80\x02torch?", "epoch": 1}, "a.pth")
    checkpoint = cs.open("a.pth")
    assert_same_tensors(checkpoint.extract("blob.module"), model.state_dict())
    checkpoint.snapshot("s")
    checkpoint.cast("bf16").restore("s").set("epoch", 2).save("b.pth")
    assert torch.load("b.pth")["blob"] == buffer.getvalue()
    with raises_surgery_error('bytes object.*extract\\("blob.module"\\)'):
        checkpoint.cast("bf16").save("c.pth")
    checkpoint.extract("blob").cast("bf16").save("c.pth")
    assert torch.load("c.pth")["module"]["head.bias"].dtype is torch.bfloat16


def test_skorch_module_is_extractable(corpus):
    checkpoint = cs.open(corpus / "more/skorch_net_cuda.pkl")
    assert checkpoint.check().ok
    assert checkpoint.check().tensors > 0
    checkpoint.extract("__cuda_dependent_attributes__.module_").save("a.safetensors")
    assert all(name.endswith(("weight", "bias")) for name in cs.open("a.safetensors"))


def test_check_distinguishes_empty_tensors_from_placeholders():
    by_design = {"lin.weight": torch.ones(9), "lin.bias": torch.empty(0), "tp.weight": torch.empty(0)}
    assert cs.open(by_design).check().ok
    assert cs.open({"tp.weight": torch.empty(0), "tp.output_mask": torch.ones(3)}).check().ok
    assert "ZeRO-3" in cs.open({"fc.weight": torch.empty(0), "fc.bias": torch.empty(0)}).check().problems[0]


def test_save_rejects_zero3_placeholders(corpus):
    checkpoint = cs.open(corpus / "zero/z3fp32/global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert "ZeRO-3" in checkpoint.check().problems[0]
    with raises_surgery_error("placeholders.*Pass the directory"):
        checkpoint.extract("module").save("a.safetensors")
