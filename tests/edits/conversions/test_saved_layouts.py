"""Checkpoints whose tensors transformers fuses, splits or transposes on loading."""

import re

import pytest
import torch
from advice_parsing import capture_error_message, parse_option_alternatives, parse_options
from helpers import (
    assert_same_tensors,
    build_tiny_model,
    copy_state_dict,
    find_changed_names,
    load_pretrained,
    measure_peak_memory,
    raises_surgery_error,
)
from safetensors.torch import load_file, save_file
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.storage.file_reader import LocalFile

EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w1.weight"


def build_mixtral(**settings):
    return build_tiny_model("mixtral", **{"num_local_experts": 12} | settings)


@pytest.fixture
def trained():
    model = build_mixtral()
    model.save_pretrained("run", max_shard_size="500KB")
    return model


@pytest.fixture
def bytes_read(monkeypatch):
    read_sizes = []
    read = LocalFile._read_chunk
    monkeypatch.setattr(
        LocalFile, "_read_chunk", lambda *arguments: read_sizes.append(arguments[1].size) or read(*arguments)
    )
    return read_sizes


def test_load_of_one_layer_reads_only_its_tensors(device, trained, bytes_read):
    source = cs.open("run")
    model = build_mixtral()
    before = copy_state_dict(model)
    bytes_read.clear()
    report = cs.load(model, source, only="model.layers.1")
    assert_same_tensors(model.model.layers[1].state_dict(), trained.model.layers[1].state_dict())
    assert all(name.startswith("model.layers.1.") for name in find_changed_names(model, before))
    assert sum(bytes_read) == sum(parameter.nbytes for parameter in model.model.layers[1].parameters())
    assert report.unused == [name for name in source if not name.startswith("model.layers.1.")]


@pytest.mark.parametrize(("dtype", "passes"), [(torch.float64, 1), (torch.float16, 2)])
@pytest.mark.parametrize("cast_first", [False, True])
def test_load_with_cast_rereads_only_for_range_check(trained, bytes_read, dtype, passes, cast_first):
    source = cs.open("run")
    model = build_mixtral().to(dtype)
    source = source.cast(dtype) if cast_first else source
    bytes_read.clear()
    cs.load(model, source)
    assert sum(bytes_read) == passes * sum(parameter.nbytes for parameter in trained.parameters())
    assert_same_tensors(model.state_dict(), trained.to(dtype).state_dict())


def test_load_converts_with_renames_prefixes_and_wrappers(device, trained):
    model = build_mixtral()
    cs.load(model, "run", only="model.layers.0", rename={"model.layers.1": "model.layers.0"})
    assert_same_tensors(model.model.layers[0].state_dict(), trained.model.layers[1].state_dict())
    base = build_mixtral().model
    cs.load(base, "run")
    assert_same_tensors(base.state_dict(), trained.model.state_dict())
    layer = build_mixtral().model.layers[0]
    cs.load(layer, "run", rename={"model.layers.1": ""})
    assert_same_tensors(layer.state_dict(), trained.model.layers[1].state_dict())
    saved = dict(cs.open("run"))
    both = {"state_dict": {"net": {name: -tensor for name, tensor in saved.items()}, "ema": saved}}
    model = build_mixtral()
    wrapper = nn.ModuleDict({"policy": torch.compile(model)})
    choices = parse_option_alternatives(capture_error_message(cs.load, wrapper, both))
    cs.load(wrapper, both, **next(choice for choice in choices if "ema" in str(choice)))
    assert_same_tensors(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("source", ["pretrained", "pretrained/model.safetensors"])
def test_load_converts_transposed_qwen3_vl_experts(device, dtype, source):
    pytest.importorskip("architectures")
    from architectures import find_model_factory

    build = find_model_factory("qwen3_vl_moe")
    trained = build()
    trained.save_pretrained("pretrained")
    stored = load_file("pretrained/model.safetensors")
    stored |= {name: tensor.mT.contiguous() for name, tensor in stored.items() if ".experts." in name}
    save_file(stored, "pretrained/model.safetensors", {"format": "pt"})
    model = build().to(dtype)
    cs.load(model, source)
    assert_same_tensors(model.state_dict(), trained.to(dtype).state_dict())


@pytest.mark.parametrize("expert", [0, 3])
def test_load_reports_missing_expert_without_renumbering(trained, expert):
    source = {
        name: tensor for name, tensor in cs.open("run").items() if f".1.block_sparse_moe.experts.{expert}." not in name
    }
    model = build_mixtral()
    with raises_surgery_error(re.escape(EXPERT.format(expert)) + " is missing", model) as caught:
        cs.load(model, source, on_mismatch="overlap")
    assert "skip" not in str(caught.value)
    assert all("is missing" in reason for reason in cs.load(model, source, on_missing="skip").skipped.values())


def test_overlap_policy_adds_experts_and_rejects_fused_dimension(trained):
    larger_model = build_mixtral(num_local_experts=14)
    cs.load(
        larger_model,
        "run",
        **parse_option_alternatives(capture_error_message(cs.load, larger_model, "run", only="*.experts"))[1],
    )
    assert torch.equal(
        larger_model.model.layers[0].mlp.experts.gate_up_proj[:12], trained.model.layers[0].mlp.experts.gate_up_proj
    )
    wider = build_mixtral(intermediate_size=128)
    assert "overlap" not in capture_error_message(cs.load, wider, "run")
    for source in ("run", trained):
        with raises_surgery_error("does not apply: it is fused", wider):
            cs.load(wider, source, on_mismatch="overlap")


def test_load_dequantizes_fp8_experts(trained):
    stored = dict(cs.open("run"))
    dequantized = dict(cs.open("run"))
    for name in [name for name in stored if ".experts." in name or ".gate." in name]:
        scale = stored[name].abs().max() / 400
        stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        stored[name + "_scale"] = scale
        dequantized[name] = stored[name].float() * scale
    model = build_mixtral()
    assert cs.load(model, stored).unused == []
    expected = build_mixtral()
    cs.load(expected, dequantized)
    assert_same_tensors(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("model_type", ["mixtral", "kimi_k25", "ergo"])
def test_copy_merge_and_diff_convert_between_layouts(model_type, run):
    pytest.importorskip("architectures")
    from architectures import find_model_factory

    build = find_model_factory(model_type)
    first = build()
    second = build()
    first.save_pretrained("pretrained")
    torch.save(second.state_dict(), "own.pth")
    run("diff pretrained own.pth --match", code=1)
    cs.open("own.pth").copy_from("pretrained").save("filled.pth")
    assert_same_tensors(torch.load("filled.pth"), first.state_dict())
    cs.open("pretrained").copy_from("own.pth").save("filled/")
    assert_same_tensors(load_pretrained("filled", type(first)).state_dict(), second.state_dict())
    cs.open("pretrained").merge("own.pth").save("mean/")
    for name, tensor in load_pretrained("mean", type(first)).state_dict().items():
        torch.testing.assert_close(tensor, (first.state_dict()[name] + second.state_dict()[name]) / 2)
    run("diff pretrained filled.pth --match")
    run("diff own.pth filled --match")


def test_copy_applies_renames_before_conversions(trained):
    swap = {"*.experts.0": "*.experts.1", "*.experts.1": "*.experts.0"}
    model = build_mixtral()
    cs.load(model, "run", rename=swap)
    assert not cs.diff(cs.open(build_mixtral()).copy_from("run", rename=swap), model)
    experts = model.model.layers[0].mlp.experts
    assert torch.equal(experts.down_proj[0], trained.model.layers[0].mlp.experts.down_proj[1])


def test_copy_extracts_one_expert_from_live_model(trained):
    other = build_mixtral()
    copied = cs.open("run").copy_from(other, only=EXPERT.format(10))
    assert cs.diff("run", copied).changed == [EXPERT.format(10)]
    assert torch.equal(copied[EXPERT.format(10)], other.model.layers[1].mlp.experts.gate_up_proj[10, :96])


def test_diff_of_different_layouts_suggests_match_option(device, trained):
    trained.model.layers[1].mlp.experts.down_proj.data[3] += 1
    for pair in [("run", trained), (trained, "run")]:
        difference = cs.diff(*pair, **parse_options(str(cs.diff(*pair))))
        assert difference.changed == ["model.layers.1.mlp.experts.down_proj"]
        assert difference.added == difference.removed == []


def test_diff_with_match_option_reports_added_and_removed_names():
    destination = {"a.weight": torch.ones(2), "a.bias": torch.ones(2), "new": torch.ones(1), "epoch": 1}
    source = {"module.a.gamma": torch.ones(2), "module.a.beta": torch.zeros(2), "old": torch.ones(1), "epoch": 1}
    difference = cs.diff(source, destination, match=True)
    assert (difference.changed, difference.added, difference.removed) == (["a.bias"], ["new"], ["old"])


def test_file_reinit_matches_model_reinit_for_fused_experts(trained):
    cs.open("run").reinit("model.layers.1", model=build_mixtral(), seed=1).save("reinitialized/")
    cs.reinit(trained, "model.layers.1", seed=1)
    assert_same_tensors(load_pretrained("reinitialized").state_dict(), trained.state_dict())


MEMORY_SCRIPT = """
import sys, torch, transformers, ckptsurgeon as cs, ckptsurgeon.edits.conversions.tracing
config = transformers.MixtralConfig(vocab_size=8, hidden_size=1024, intermediate_size=4096, num_hidden_layers=1)
with torch.device("meta"):
    model = transformers.MixtralForCausalLM(config)
model.to_empty(device="cpu")
for parameter in model.parameters():
    parameter.data.fill_(1)
model.save_pretrained("big")
model.half()
open("/proc/self/clear_refs", "w").write("5")
print(next(line for line in open("/proc/self/status") if line.startswith("VmRSS")).split()[1])
cs.load(model, "big")
"""


def test_load_of_400_mb_of_experts_uses_under_40_mb_of_memory():
    pytest.importorskip("transformers")
    (before,), peak = measure_peak_memory(MEMORY_SCRIPT)
    assert peak - int(before) < 40_000
