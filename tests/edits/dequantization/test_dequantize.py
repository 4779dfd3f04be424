"""`dequantize` gives the values of each format's library, and quantized checkpoints work as sources."""

import json
import pathlib
import re
import sys

import pytest
import torch
from helpers import assert_same_tensors, build_tiny_model, load_pretrained, raises_surgery_error, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs
from ckptsurgeon.names.quantization.packing import CONV1D_MODEL_TYPES, CONV1D_MODULES
from ckptsurgeon.numerics import decoded_tensors

transformers = pytest.importorskip("transformers")
bitsandbytes = pytest.importorskip("bitsandbytes")
compressed_tensors = pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.arange(8).view(1, -1)
WEIGHT = "model.layers.0.mlp.down_proj.weight"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def assert_equal_values(actual, expected):
    """The kernels of bitsandbytes disagree on the sign of a zero in FP4, so this does not compare bytes."""
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def save_bitsandbytes(kind="llama", **options):
    """Save a quantized model to `quantized`, and return the library's dequantized model."""
    build_tiny_model(kind).bfloat16().save_pretrained("plain")
    config = transformers.BitsAndBytesConfig(**options)
    transformers.AutoModelForCausalLM.from_pretrained("plain", quantization_config=config).save_pretrained("quantized")
    return load_pretrained("quantized").dequantize(dtype=torch.bfloat16)


def save_compressed_tensors(preset="W4A16", **weight_settings):
    quantization = compressed_tensors.quantization
    model = build_tiny_model("llama").bfloat16()
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if weight_settings:
        scheme.weights = quantization.QuantizationArgs(**weight_settings)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.copy_(torch.rand(parameter.shape) / 200 + 0.005)
        elif name.endswith("zero_point"):
            parameter.data.copy_(torch.randint(-2, 2, parameter.shape) * (not scheme.weights.symmetric))
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("quantized")
    compressor.update_config("quantized")
    config = transformers.CompressedTensorsConfig(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained("quantized", quantization_config=config)


def create_mxfp4_tensors(name, expert_count, input_count, output_count):
    shape = (expert_count, output_count, input_count // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(116, 122, shape, dtype=torch.uint8),
    }


def save_gpt_oss():
    model = build_tiny_model("gpt_oss").bfloat16()
    tensors = {}
    for name, tensor in model.state_dict().items():
        tensors |= create_mxfp4_tensors(name, *tensor.shape) if name.endswith("_proj") else {name: tensor}
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.dtype = torch.bfloat16
    model.config.architectures = ["GptOssForCausalLM"]
    model.config.save_pretrained("quantized")
    save_file(tensors, "quantized/model.safetensors", {"format": "pt"})
    config = transformers.Mxfp4Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained("quantized", quantization_config=config)


FORMATS = {
    "nested nf4": lambda: save_bitsandbytes(**NF4),
    "fp4 in bfloat16": lambda: save_bitsandbytes(load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"),
    "int8": lambda: save_bitsandbytes(load_in_8bit=True),
    "nf4 Conv1D": lambda: save_bitsandbytes("gpt2", **NF4),
    "int8 Conv1D": lambda: save_bitsandbytes("gpt2", load_in_8bit=True),
    "4-bit groups": lambda: save_compressed_tensors(num_bits=4, group_size=32),
    "3-bit asymmetric groups": lambda: save_compressed_tensors(num_bits=3, group_size=16, symmetric=False),
    "8-bit asymmetric channels": lambda: save_compressed_tensors(num_bits=8, strategy="channel", symmetric=False),
    "4-bit asymmetric tensors": lambda: save_compressed_tensors(num_bits=4, strategy="tensor", symmetric=False),
    "compressed MXFP4": lambda: save_compressed_tensors("MXFP4A16"),
    "gpt-oss MXFP4": save_gpt_oss,
}


@pytest.mark.parametrize("kind", FORMATS)
def test_dequantized_model_equals_library_model_and_works_as_source(run, kind):
    expected_model = FORMATS[kind]()
    run("check quantized")
    run("dequantize bf16 quantized -o out/")
    assert "quantization_config" not in json.loads(pathlib.Path("out/config.json").read_text())
    model = load_pretrained("out")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if "Conv1D" in kind:  # the library's model has linear layers, whose kernel rounds differently
        torch.testing.assert_close(model(TOKENS).logits, expected_model(TOKENS).logits, atol=0.02, rtol=0)
    else:
        assert_equal_values(state, {name: expected_model.state_dict()[name] for name in state})
        assert torch.equal(model(TOKENS).logits, expected_model(TOKENS).logits)
    assert cs.open("quantized").inspect().to_dict()["parameters"] == model.num_parameters()

    cs.reinit(model, init={"*": 0})
    assert cs.load(model, "quantized").unused == []
    assert_same_tensors(model.state_dict(), state)
    zeros = cs.open("out").scale("*", 0)
    assert not cs.diff(zeros.copy_from("quantized"), "out")
    merged = zeros.merge("quantized", weight=0.5)
    assert_equal_values(dict(merged), {name: state[name] / 2 for name in merged})
    for difference in (cs.diff("quantized", "out"), cs.diff(model, "quantized", match=True)):
        assert all(name.startswith("config.") for name in (*difference.added, *difference.removed))
        assert all(distance.relative_l2 < 0.01 for distance in difference.distances.values())


def test_qlora_adapter_merged_into_dequantized_base_equals_peft(run):
    peft = pytest.importorskip("peft")
    dequantized_base = save_bitsandbytes(**NF4).float()
    model = peft.prepare_model_for_kbit_training(load_pretrained("quantized"), use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    model.save_pretrained("adapter")

    assert "`dequantize bf16`" in run("merge-lora adapter quantized -o merged/", code=1).stderr
    run("apply -e 'dequantize fp32' -e 'merge-lora adapter' quantized -o merged/")
    merged = load_pretrained("merged")
    base_logits = dequantized_base(TOKENS).logits
    expected = peft.PeftModel.from_pretrained(dequantized_base, "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), atol=1e-7, rtol=1e-6)
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits, atol=0.01, rtol=0)
    assert (merged(TOKENS).logits - base_logits).abs().max() > 0.1


@pytest.fixture
def without_compilation():
    """bitsandbytes compiles a kernel for each odd shape and large block size, which takes seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield


def quantize_4bit(weight, **options):
    """Return the tensors that bitsandbytes saves for `weight`, and its dequantized values."""
    codes, state = bitsandbytes.functional.quantize_4bit(weight, **options)
    tensors = {"fc.weight": codes} | {f"fc.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    return tensors, bitsandbytes.functional.dequantize_4bit(codes, state)


@pytest.mark.usefixtures("without_compilation")
@settings(max_examples=30)
@given(
    st.tuples(st.integers(3, 200), st.integers(2, 300)),
    st.sampled_from([32, 64, 4096]),
    st.sampled_from(["nf4", "fp4"]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_4_bit_chunks_equal_whole_tensor(shape, block_size, quant_type, is_nested, dtype):
    options = {"blocksize": block_size, "quant_type": quant_type, "compress_statistics": is_nested}
    tensors, expected = quantize_4bit(torch.randn(shape).to(dtype), **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoded_tensors, "CHUNK_ELEMENTS", 750)
        checkpoint = cs.open(tensors).dequantize(dtype)
    assert_equal_values(dict(checkpoint), {"fc.weight": expected})
    assert torch.equal(checkpoint.pick("fc.weight", [2, 1])["fc.weight"], expected[[2, 1]])


def pack_integers(row_count, group_count, bit_count, is_reordered=False):
    """Return the tensors of a random asymmetric weight with groups of 32 columns, and its values."""
    pack = compressed_tensors.compressors.pack_to_int32
    limit = 1 << (bit_count - 1)
    codes = torch.randint(-limit, limit, (row_count, group_count * 32), dtype=torch.int8)
    zero_points = torch.randint(-limit, limit, (row_count, group_count), dtype=torch.int8)
    scales = torch.rand(row_count, group_count)
    group_indices = (torch.randperm if is_reordered else torch.arange)(group_count * 32) // 32
    tensors = {
        "fc.weight_packed": pack(codes, bit_count),
        "fc.weight_zero_point": pack(zero_points, bit_count, packed_dim=0),
        "fc.weight_scale": scales,
        "fc.weight_shape": torch.tensor(codes.shape),
    }
    if is_reordered:
        tensors["fc.weight_g_idx"] = group_indices.int()
    return tensors, (codes.float() - zero_points[:, group_indices]) * scales[:, group_indices]


@settings(max_examples=30)
@given(st.integers(2, 100), st.integers(1, 4), st.integers(1, 8), st.booleans())
def test_packed_integer_chunks_equal_definition(row_count, group_count, bit_count, is_reordered):
    tensors, expected = pack_integers(row_count, group_count, bit_count, is_reordered)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoded_tensors, "CHUNK_ELEMENTS", 175)
        assert_same_tensors(cs.open(tensors).dequantize("fp32"), {"fc.weight": expected})


def test_mxfp4_chunks_equal_whole_tensor():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = create_mxfp4_tensors("experts.down_proj", 3, 640, 1100)
    save_file(tensors, "a.safetensors")
    cs.open("a.safetensors").dequantize("bf16").save("b.safetensors")
    expected = {"experts.down_proj": convert_moe_packed_tensors(*tensors.values())}
    assert_same_tensors(load_file("b.safetensors"), expected)


def encode_quant_state(**changes):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [8, 64]} | changes
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


QUANT_STATE = "fc.weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fc.weight.absmax": torch.ones(7)}, r"absmax is float32 \(7,\), expected float32 \(8,\)"),
        ({QUANT_STATE: encode_quant_state(shape=[1 << 40, 64])}, "256 bytes of codes do not match its shape"),
        ({QUANT_STATE: encode_quant_state(shape=[-8, -64])}, "expected a list of positive integers"),
        ({QUANT_STATE: encode_quant_state(blocksize=0)}, "blocksize in its quant_state is 0"),
        ({QUANT_STATE: encode_quant_state(dtype="load")}, "dtype in its quant_state is 'load'"),
        ({QUANT_STATE: encode_quant_state(rotation=1)}, "'rotation' in its quant_state is not supported"),
        ({QUANT_STATE: torch.zeros(9, dtype=torch.uint8)}, "not a JSON object"),
        ({"fc.weight.nested_absmax": torch.ones(1)}, "nested_blocksize in its quant_state is None"),
        ({"fc.pre_quant_scale": torch.ones(64)}, "role of fc.pre_quant_scale is unknown"),
    ],
)
def test_inconsistent_4_bit_weight_is_rejected_but_can_be_inspected(changes, cause):
    tensors, _ = quantize_4bit(torch.randn(8, 64), quant_type="nf4")
    checkpoint = cs.open(tensors | changes)
    assert checkpoint.inspect(stats=True).to_dict()["quantization"] == {"bitsandbytes NF4": 1}
    with raises_surgery_error(f"(?s)bitsandbytes NF4.*{cause}"):
        checkpoint.dequantize("bf16")
    with raises_surgery_error(cause):
        cs.open({"fc.weight": torch.zeros(8, 64)}).copy_from(checkpoint)


ROTATION = {"config_groups": {"u": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("config_changes", "scheme_changes", "cause"),
    [
        ({"transform_config": ROTATION}, {}, "rotation of activations"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparsity_config in the config"),
        ({"format": "marlin-24"}, {}, "format 'marlin-24'"),
        ({"quant_method": "quark"}, {}, "quant_method 'quark'"),
        ({}, {"num_bits": 3}, "no declared scheme matches"),
        ({}, {"group_size": 48}, "no declared scheme matches"),
        ({}, {"actorder": "group"}, "no declared scheme matches"),
        ({}, {"symmetric": False}, "no declared scheme matches"),
    ],
)
def test_packed_integers_with_unsupported_declaration_are_rejected(config_changes, scheme_changes, cause):
    tensors, _ = pack_integers(8, 2, 4)
    del tensors["fc.weight_zero_point"]
    cs.open(tensors).save("a/")
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 32, "type": "int"} | scheme_changes}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    pathlib.Path("a/config.json").write_text(json.dumps({"quantization_config": config | config_changes}))
    with raises_surgery_error(cause):
        cs.open("a").dequantize("bf16")


def test_dense_sparsity_config_of_older_checkpoints_is_accepted():
    expected = save_compressed_tensors(num_bits=4, group_size=32).state_dict()[WEIGHT]
    path = pathlib.Path("quantized/config.json")
    config = json.loads(path.read_text())
    sparsity = {"format": "dense", "global_sparsity": 14.4, "sparsity_structure": "unstructured"}
    config["quantization_config"]["sparsity_config"] = sparsity
    path.write_text(json.dumps(config))
    assert torch.equal(cs.open("quantized").dequantize("bf16")[WEIGHT], expected)


def test_other_formats_are_rejected_by_name():
    gptq = {"fc.qweight": torch.ones(4, 4, dtype=torch.int32), "fc.scales": torch.ones(1, 4)}
    nvfp4 = {
        "fc.weight_packed": torch.ones(4, 16, dtype=torch.uint8),
        "fc.weight_scale": torch.ones(4, 2).to(torch.float8_e4m3fn),
        "fc.weight_global_scale": torch.ones(1),
    }
    for tensors, cause in [
        (gptq, "quantized as GPTQ or AWQ"),
        (nvfp4, "weight_global_scale is not supported"),
        (create_mxfp4_tensors("w1", 2, 32, 32), "axis order is known only for the experts of gpt-oss"),
        ({"w": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)}, "a quantized tensor of torch"),
        ({"w": torch.ones(2)}, "no quantized weight"),
    ]:
        with raises_surgery_error(cause):
            cs.open(tensors).dequantize("bf16")
    with raises_surgery_error("at least 16 bits"):
        cs.open(gptq).dequantize("fp8_e4m3")


def test_possible_conv1d_requires_config():
    tensors, _ = quantize_4bit(torch.randn(64, 64))
    with raises_surgery_error("(?s)may be a Conv1D.*pass its directory"):
        cs.open({name.replace("fc", "attn.c_proj"): tensor for name, tensor in tensors.items()}).dequantize("bf16")


def test_conv1d_tables_match_transformers():
    model_types = set()
    modules = set()
    for path in pathlib.Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        found = re.findall(r"self\.(\w+) = Conv1D\(", path.read_text(encoding="utf-8"))
        if found:
            modules.update(found)
            model_types.add({"openai": "openai-gpt"}.get(path.parent.name, path.parent.name))
    assert modules == set(CONV1D_MODULES)
    assert model_types == set(CONV1D_MODEL_TYPES) - {"clvp_decoder"}


def test_dequantize_combines_with_other_edits(run):
    expected = save_compressed_tensors(num_bits=4, group_size=32).state_dict()
    assert "Only some weights" in run("dequantize bf16 --only model.layers.0 quantized -o out/", code=1).stderr
    assert_same_tensors(cs.open("quantized").dequantize("bf16").keep(WEIGHT), {WEIGHT: expected[WEIGHT]})
    for index, steps in enumerate(
        [("dequantize bf16", "layers model.layers 1,0,0"), ("layers model.layers 1,0,0", "dequantize bf16")]
    ):
        run(f"apply -e '{steps[0]}' -e '{steps[1]}' quantized -o out{index}/")
        assert torch.equal(load_pretrained(f"out{index}").model.layers[2].mlp.down_proj.weight, expected[WEIGHT])
    run("dequantize fp32 quantized --in-place")
    assert torch.equal(load_pretrained("quantized").state_dict()[WEIGHT], expected[WEIGHT].float())


def test_live_model_and_nested_file_are_dequantized():
    expected = save_bitsandbytes(**NF4).state_dict()
    model = load_pretrained("quantized")
    model(TOKENS)
    assert_same_tensors(cs.open(model).dequantize("bf16"), expected)
    tensors, values = pack_integers(8, 2, 4)
    torch.save({"model": tensors, "step": 3}, "a.pth")
    cs.open("a.pth").dequantize("fp32").save("b.pth")
    assert_equal_values(torch.load("b.pth"), {"model": {"fc.weight": values}, "step": 3})


def test_diff_and_statistics_measure_real_values():
    first, first_values = quantize_4bit(torch.randn(8, 64))
    second, second_values = quantize_4bit(torch.randn(8, 64))
    distance = cs.diff(first, second).distances["fc.weight"]
    assert distance.relative_l2 == pytest.approx(((first_values - second_values).norm() / first_values.norm()).item())
    statistics = cs.open(first).inspect(stats=True).to_dict()["tensors"]["fc.weight"]
    assert statistics["max"] == first_values.max().item()


@pytest.mark.parametrize("match", [False, True])
def test_diff_of_different_layouts_measures_real_values(match):
    nf4 = quantize_4bit(torch.randn(8, 64))
    for (first, first_values), (second, second_values) in [
        (pack_integers(8, 2, 4), pack_integers(8, 2, 8)),
        (nf4, quantize_4bit(torch.randn(8, 64), quant_storage=torch.float32)),
        (nf4, pack_integers(8, 2, 4)),
    ]:
        prefix = "module." if match else ""
        difference = cs.diff({prefix + name: tensor for name, tensor in first.items()}, second, match=match)
        assert (difference.changed, difference.added, difference.removed) == (["fc.weight"], [], [])
        expected = (first_values - second_values).norm() / first_values.norm()
        assert difference.distances["fc.weight"].relative_l2 == pytest.approx(expected.item())


def test_history_measures_real_values():
    first, first_values = quantize_4bit(torch.randn(8, 64))
    second, second_values = pack_integers(8, 2, 4)
    history = cs.history([first, second])
    assert history.norms == {"fc": pytest.approx([first_values.norm().item(), second_values.norm().item()])}
    assert history.step_sizes["fc"][1] == pytest.approx((first_values - second_values).norm().item())


def test_missing_library_is_an_error_only_for_decoded_weights(monkeypatch):
    tensors, _ = quantize_4bit(torch.randn(8, 64))
    source = tensors | {"fc.bias": torch.ones(8)}
    for module in ("bitsandbytes", "bitsandbytes.functional"):
        monkeypatch.setitem(sys.modules, module, None)
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(64, 8)})
    with raises_surgery_error("pip install --upgrade bitsandbytes", model):
        cs.load(model, source)
    assert cs.load(model, source, only="fc.bias").written == ["fc.bias"]
    assert "max" not in cs.open(source).inspect(stats=True).to_dict()["tensors"]["fc.weight"]


def test_inspect_counts_real_parameters_without_torch():
    tensors, _ = quantize_4bit(torch.randn(8, 64), compress_statistics=True)
    packed, _ = pack_integers(8, 2, 4)
    tensors |= {f"other_{name}": tensor for name, tensor in packed.items()}
    save_file(tensors | create_mxfp4_tensors("experts.down_proj", 2, 32, 8), "a.safetensors")
    code = "import sys, ckptsurgeon as cs; print(cs.open('a.safetensors').inspect().to_dict()['parameters'])"
    assert run_python("-c", f"{code}; print('torch' in sys.modules)").split() == [str(3 * 512), "False"]
