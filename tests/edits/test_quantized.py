"""Scaled FP8 weights can be dequantized. Packed weights are copied unchanged, and never used as values."""

import json
import pathlib

import pytest
import torch
from helpers import assert_same_tensors, build_tiny_model, load_pretrained, raises_surgery_error
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FP8 = torch.float8_e4m3fn
LAYER = "model.layers.0.mlp.down_proj"


def save_fine_grained_fp8(directory):
    """Save an FP8 model to `directory`. This calls `Fp8Quantize` directly, since transformers requires a GPU."""
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = build_tiny_model("llama")
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = {}
    for name, tensor in model.state_dict().items():
        tensors |= quantize.convert({name: [tensor]}) if "_proj" in name else {name: tensor}
    model.config.quantization_config = config
    model.save_pretrained(directory, state_dict=tensors)
    return transformers.FineGrainedFP8Config(weight_block_size=(32, 32), dequantize=True)


def save_compressed_tensors(directory, scheme="FP8_DYNAMIC"):
    library = pytest.importorskip("compressed_tensors")
    model = build_tiny_model("llama")
    library.quantization.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    )
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(2e-4, 4e-4)
        elif name.endswith("zero_point"):
            parameter.data.zero_()
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)
    return transformers.CompressedTensorsConfig(dequantize=True)


SCALED = {
    "blocks": save_fine_grained_fp8,
    "rows": save_compressed_tensors,
    "tensors": lambda directory: save_compressed_tensors(directory, "FP8"),
}


def save_bitsandbytes(directory, **options):
    pytest.importorskip("bitsandbytes")
    build_tiny_model("llama").save_pretrained("plain")
    config = transformers.BitsAndBytesConfig(**options)
    transformers.AutoModelForCausalLM.from_pretrained("plain", quantization_config=config).save_pretrained(directory)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
PACKED = {
    "bitsandbytes NF4": lambda directory: save_bitsandbytes(directory, **NF4),
    "bitsandbytes FP4": lambda directory: save_bitsandbytes(
        directory, load_in_4bit=True, bnb_4bit_quant_storage="float32"
    ),
    "bitsandbytes int8": lambda directory: save_bitsandbytes(directory, load_in_8bit=True),
    "int8 with scales": lambda directory: save_compressed_tensors(directory, "W8A8"),
}


@pytest.mark.parametrize("kind", SCALED)
def test_fp8_dequantization_matches_library(run, kind):
    config = SCALED[kind]("fp8")
    model = transformers.AutoModelForCausalLM.from_pretrained("fp8", quantization_config=config, dtype=torch.float32)
    expected = {name: tensor for name, tensor in model.state_dict().items() if name.endswith(".weight")}
    assert "14 weights quantized as FP8" in run("inspect fp8").stdout
    assert cs.open("fp8").inspect(stats=True).to_dict()["tensors"][f"{LAYER}.weight"]["std"] == pytest.approx(
        0.02, rel=0.1
    )
    run("check fp8")
    run("cast bf16 fp8 -o b/")
    assert "quantization_config" not in json.loads(pathlib.Path("b/config.json").read_text())
    assert_same_tensors(
        load_pretrained("b").state_dict(), {name: tensor.bfloat16() for name, tensor in expected.items()}
    )
    plain = build_tiny_model("llama")
    assert cs.load(plain, "fp8").unused == []
    assert_same_tensors(plain.state_dict(), expected)
    merged = cs.open(build_tiny_model("llama")).merge("fp8", weight=1)
    torch.testing.assert_close(dict(merged), expected)
    assert cs.diff("fp8", "b").distances[f"{LAYER}.weight"].relative_l2 < 0.01


@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from([(16, 16), (1, 32), (8, 128), (128, 128)]),
    st.integers(0, 2),
)
def test_dequantization_handles_partial_blocks_and_stacks(rows, columns, block, experts):
    stack = (experts,) if experts else ()
    codes = torch.randn(*stack, rows, columns).to(FP8)
    scales = torch.rand(*stack, -(-rows // block[0]), -(-columns // block[1]))
    expanded_scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    assert_same_tensors(
        cs.open({"w": codes, "w_scale_inv": scales}).cast("fp32"), {"w": codes.float() * expanded_scales}
    )


def test_dequantization_handles_exponent_scales():
    codes = torch.randn(1300, 1000).to(FP8)
    exponents = torch.randint(120, 130, (11, 8), dtype=torch.uint8)
    expanded_scales = (exponents - 127.0).exp2().repeat_interleave(128, 0).repeat_interleave(128, 1)[:1300, :1000]
    save_file({"a.weight": codes, "a.scale": exponents.view(torch.float8_e8m0fnu)}, "a.safetensors")
    cs.open("a.safetensors").cast("bf16").save("b.safetensors")
    assert_same_tensors(load_file("b.safetensors"), {"a.weight": (codes.float() * expanded_scales).bfloat16()})


def list_arithmetic_commands():
    return (
        f"merge q --only {LAYER}",
        "average q",
        f"reinit --init {LAYER} 0",
        f"pick {LAYER}.weight 0,1",
        f"resize {LAYER}.weight 100",
        f"permute {LAYER}.weight 1,0",
        f"split {LAYER} '{{a,b}}'",
        "merge-lora lora",
    )


def save_lora():
    peft = pytest.importorskip("peft")
    peft.get_peft_model(build_tiny_model("llama"), peft.LoraConfig(target_modules=["down_proj"])).save_pretrained(
        "lora"
    )


def test_arithmetic_on_fp8_requires_cast(run):
    save_fine_grained_fp8("q")
    save_lora()
    for line in list_arithmetic_commands():
        error = run(f"{line} q -o out/", code=1).stderr
        assert "quantized as FP8" in error and "`cast bf16`" in error
        run(f'apply -e "cast bf16" -e "{line}" q -o out.safetensors --overwrite')
    assert "Only some weights" in run("cast bf16 --only model.layers.0 q -o out/", code=1).stderr
    assert "Load the values into the unquantized" in run("copy out.safetensors q -o out/", code=1).stderr


@pytest.mark.parametrize("kind", PACKED)
def test_packed_weights_are_preserved_bitwise(run, kind):
    PACKED[kind]("q")
    save_lora()
    assert f"14 weights quantized as {kind}" in run("inspect q").stdout
    run("check q")
    run("cast bf16 q -o b/")
    before = load_file("q/model.safetensors")
    assert_same_tensors(
        load_file("b/model.safetensors"),
        {name: tensor if "_proj" in name else tensor.bfloat16() for name, tensor in before.items()},
    )
    logits = [load_pretrained(directory)(torch.arange(8).view(1, -1)).logits.float() for directory in ("q", "b")]
    torch.testing.assert_close(*logits, atol=0.05, rtol=0)
    for line in list_arithmetic_commands():
        assert f"quantized as {kind}" in run(f"{line} q -o out/", code=1).stderr
    model = build_tiny_model("llama")
    if not kind.startswith("bitsandbytes"):
        with raises_surgery_error(f"quantized as {kind}", model):
            cs.load(model, "q")
    run("apply -e 'drop model.layers.0' -e 'renumber model.layers' -e 'set config.num_hidden_layers 1' q -o one/")
    assert len(load_pretrained("one").model.layers) == 1


@pytest.mark.parametrize(
    ("kind", "group"),
    [
        ("GPTQ or AWQ", {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16, "g_idx": torch.int32}),
        ("MXFP4", {"up_blocks": torch.uint8, "up_scales": torch.uint8}),
        (
            "compressed-tensors",
            {"weight_packed": torch.int32, "weight_scale": torch.float16, "weight_shape": torch.int64},
        ),
    ],
)
def test_packed_layouts_are_preserved_by_cast_and_rejected_by_average(kind, group):
    tensors = {f"fc.{name}": torch.ones(2, 2, dtype=dtype) for name, dtype in group.items()}
    checkpoint = cs.open(tensors | {"fc.bias": torch.ones(2)})
    assert_same_tensors(checkpoint.cast("bf16"), tensors | {"fc.bias": torch.ones(2).bfloat16()})
    with raises_surgery_error(kind):
        checkpoint.average(checkpoint)


def test_edits_of_quantized_weights_apply_to_scales():
    def open_quantized(scale):
        return cs.open(
            {"a.weight": torch.ones(2, 2).to(FP8), "a.weight_scale": torch.tensor(scale), "b": torch.ones(1)}
        )

    checkpoint = open_quantized(3.0)
    assert list(checkpoint.drop("a.weight")) == ["b"]
    assert list(checkpoint.keep("a.weight")) == ["a.weight", "a.weight_scale"]
    assert list(checkpoint.rename("a.weight", "c.w")) == ["c.w", "c.w_scale", "b"]
    assert checkpoint.rename("a.weight_scale", "factor").cast("fp32")["a.weight"].tolist() == [[3, 3]] * 2
    assert checkpoint.copy_from(open_quantized(5.0), only="a.weight")["a.weight_scale"] == 5
    for edit in (lambda: checkpoint.drop("a.weight_scale"), lambda: checkpoint.extract("a.weight")):
        with raises_surgery_error("a part of one FP8 weight"):
            edit()
    with raises_surgery_error("must be loaded together"):
        checkpoint.copy_from({"a.weight": torch.ones(2, 2).to(FP8)}, on_missing="skip")


def test_load_copies_codes_into_model_with_scales(device):
    model = nn.Module()
    model.weight = nn.Buffer(torch.zeros(2, 2).to(FP8))
    model.weight_scale = nn.Buffer(torch.ones(()))
    source = {"weight": torch.ones(2, 2).to(FP8), "weight_scale": torch.tensor(3.0)}
    cs.load(model, source)
    assert_same_tensors(model.state_dict(), source)
    with raises_surgery_error("quantized as FP8", model):
        cs.load(model, {"weight": torch.ones(2, 2)}, only="weight")


def test_load_dequantizes_into_float_weight(device):
    model = nn.Module()
    model.weight = nn.Buffer(torch.zeros(2))
    model.weight_scale = nn.Buffer(torch.ones(()))
    cs.load(model, {"weight": torch.ones(2).to(FP8), "weight_scale": torch.tensor(3.0)})
    assert model.weight.tolist() == [3, 3]


def test_4_bit_weights_copy_to_file_and_load_into_model():
    for directory in "ab":
        save_bitsandbytes(directory, **NF4)
    assert not cs.diff(cs.open("a").copy_from("b"), "b", exclude="config")
    model = load_pretrained("a")
    cs.load(model, "b")
    assert not cs.diff(model, load_pretrained("b"))


def test_cast_rejects_shard_without_scales():
    tensors = {"a.weight": torch.ones(9, 9).to(FP8), "a.weight_scale": torch.tensor(3.0)}
    cs.open(tensors).save("a/", shard_size=81)
    for shard in pathlib.Path("a").glob("*-of-*"):
        with raises_surgery_error("another shard.*directory with all shards"):
            cs.open(shard).cast("bf16")


def test_dequantization_checks_range_of_actual_codes_only():
    def dequantize_code(code):
        return cs.open({"w": torch.full((64, 64), code).to(FP8), "w_scale": torch.tensor(1e3)}).cast("fp16")["w"]

    assert dequantize_code(2.0).unique().tolist() == [2000]
    with raises_surgery_error("contains 448000"):
        dequantize_code(448.0)


@pytest.mark.parametrize("grid", [(3, 1, 1), (3, 300, 1), (3, 3, 9)])
def test_dequantization_handles_matrix_row_and_block_scales(grid):
    codes = torch.randn(3, 300, 1100).to(torch.float8_e5m2)
    scales = torch.rand(grid)
    expanded_scales = (
        scales if grid[2] == 1 else scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :300, :1100]
    )
    assert_same_tensors(
        cs.open({"w": codes, "w_scale": scales}).cast("bf16"), {"w": (codes.float() * expanded_scales).bfloat16()}
    )


def test_skipped_module_list_is_renumbered_with_layers(run):
    save_bitsandbytes("q", **NF4, llm_int8_skip_modules=["lm_head", "model.layers.1.mlp", "model.layers.0.self_attn"])
    run("apply -e 'drop model.layers.0' -e 'renumber model.layers' -e 'set config.num_hidden_layers 1' q -o one/")
    before = load_pretrained("q")
    after = load_pretrained("one")
    tokens = torch.arange(8).view(1, -1)
    before.model.layers[0].forward = lambda hidden, **_: hidden
    torch.testing.assert_close(after(tokens, use_cache=False).logits, before(tokens, use_cache=False).logits)


def test_restored_codes_are_detected_as_quantized():
    cs.open({"a.weight": torch.ones(2).to(FP8), "a.weight_scale": torch.tensor(3.0)}).snapshot("s", store="store")
    restored = cs.open({"a.weight": torch.zeros(2)}).restore("s", store="store")
    assert_same_tensors(restored.cast("fp32"), {"a.weight": torch.full((2,), 3.0)})
