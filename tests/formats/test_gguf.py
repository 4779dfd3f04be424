"""GGUF files are read as gguf and transformers read them."""

import json
import pathlib
import struct

import numpy as np
import pytest
import torch
from helpers import assert_same_tensors, build_tiny_model, raises_surgery_error, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import ckptsurgeon as cs

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType

RENAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{i}.attn_norm": "model.layers.{i}.input_layernorm",
    "blk.{i}.ffn_norm": "model.layers.{i}.post_attention_layernorm",
    "blk.{i}.attn_output": "model.layers.{i}.self_attn.o_proj",
    **{f"blk.{{i}}.attn_{name}": f"model.layers.{{i}}.self_attn.{name}_proj" for name in "qkv"},
    **{f"blk.{{i}}.ffn_{name}": f"model.layers.{{i}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def write_gguf(path, tensors, architecture="qwen2", add_metadata=lambda writer: None, **options):
    """Write `tensors`, each an array or a pair of bytes and their type, with gguf's writer."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    add_metadata(writer)
    for name, tensor in tensors.items():
        array, raw_dtype = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(array, ggml_type=Type.Q8_0):
    return gguf.quantize(np.asarray(array), ggml_type), ggml_type


def test_every_type_equals_library_values():
    random = np.random.default_rng(0)
    tensors = {
        dtype.__name__: np.arange(6).reshape(2, 3).astype(dtype)
        for dtype in (np.float16, np.float32, np.float64, np.int8, np.int16, np.int32, np.int64)
    }
    expected = {name: torch.from_numpy(array) for name, array in tensors.items()}
    for ggml_type in gguf.quants._type_traits:
        block_bytes = gguf.GGML_QUANT_SIZES[ggml_type][1]
        content = random.integers(0, 120, (2, 5, 3 * block_bytes), np.uint8)  # a larger byte may encode a NaN
        tensors[ggml_type.name] = (content, ggml_type)
        expected[ggml_type.name] = torch.from_numpy(gguf.dequantize(content, ggml_type))
    expected["BF16"] = expected["BF16"].bfloat16()
    write_gguf("a.gguf", tensors)
    assert_same_tensors(cs.open("a.gguf"), expected)
    assert_same_tensors(
        cs.open("a.gguf").pick("Q4_K", [700, 3], dim=2).keep("Q4_K"), {"Q4_K": expected["Q4_K"][..., [700, 3]]}
    )


def test_metadata_and_sizes_are_shown_without_torch(run):
    def add_metadata(writer):
        writer.add_custom_alignment(128)
        writer.add_file_type(7)
        writer.add_bool("flag", True)
        writer.add_token_list([f"é{index}" for index in range(20_000)])
        writer.add_array("nested", [[1, 2], [3]])

    content, ggml_type = quantize(np.random.default_rng(0).standard_normal((600, 1024), np.float32))
    write_gguf("a.gguf", {"w": (content, ggml_type)}, add_metadata=add_metadata)
    summary = cs.open("a.gguf").inspect().to_dict()
    assert (summary["parameters"], summary["bytes"]) == (600 * 1024, content.size)
    assert summary["quantization"] == {"GGUF Q8_0": 1}
    assert json.loads(summary["metadata"].pop("tokenizer.ggml.tokens"))[-1] == "é19999"
    assert summary["metadata"] == {
        "general.architecture": "qwen2",
        "general.alignment": "128",
        "general.file_type": "7",
        "flag": "true",
        "nested": "[[1, 2], [3]]",
    }
    assert len(run("inspect a.gguf").stdout) < 1000
    run("check a.gguf")
    code = "import sys, ckptsurgeon as cs; cs.open('a.gguf').dequantize('bf16').save('b.safetensors')"
    assert run_python("-c", f"{code}; print('torch' in sys.modules)").strip() == "False"
    assert torch.equal(
        load_file("b.safetensors")["w"], torch.from_numpy(gguf.dequantize(content, ggml_type)).bfloat16()
    )
    assert "general.file_type" not in cs.open("b.safetensors").inspect().to_dict()["metadata"]


def test_llama_file_loads_as_in_transformers():
    transformers = pytest.importorskip("transformers")
    model = build_tiny_model("llama", num_attention_heads=4, num_key_value_heads=2)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    tensors = {
        name_map.get_name(name, try_suffixes=[".weight"]): quantize(tensor) if tensor.ndim == 2 else tensor.numpy()
        for name, tensor in model.state_dict().items()
    }

    def add_metadata(writer):
        writer.add_block_count(2)
        writer.add_embedding_length(64)
        writer.add_feed_forward_length(96)
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        writer.add_vocab_size(96)

    write_gguf("a.gguf", tensors, "llama", add_metadata)
    expected = transformers.AutoModelForCausalLM.from_pretrained(".", gguf_file="a.gguf", dtype=torch.float32)
    assert cs.load(model, "a.gguf", rename=RENAMES).unused == []
    assert_same_tensors(model.state_dict(), expected.state_dict())
    assert not cs.diff(cs.open("a.gguf").merge("a.gguf", weight=1), "a.gguf").distances


@pytest.mark.parametrize("architecture", ["granite", "gemma3", "llama"])  # this llama declares no head count
def test_unknown_layout_is_rejected_as_source_for_other_names(run, architecture):
    write_gguf("a.gguf", {"blk.0.attn_q.weight": np.ones((4, 4), np.float32)}, architecture)
    destination = cs.open({"q.weight": torch.zeros(4, 4)})
    with raises_surgery_error(f"(?s)'{architecture}'.*reordered rows.*convert the file to .safetensors"):
        destination.copy_from("a.gguf", rename={"blk.0.attn_q": "q"})
    assert "reordered rows" in " ".join(run("convert a.gguf -o a.safetensors").output.split())
    assert destination.copy_from("a.safetensors", rename={"blk.0.attn_q": "q"})["q.weight"].all()
    assert not cs.diff(cs.open("a.safetensors").copy_from("a.gguf"), "a.gguf")


def test_tensors_that_comfyui_reshaped_have_original_shapes(run):
    weight = np.random.default_rng(0).standard_normal((9, 256), np.float32)
    tensors = {"quantized.weight": quantize(weight), "plain.weight": weight}

    def write_file(shape):
        def add_shapes(writer):
            for name in tensors:
                writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)

        write_gguf("a.gguf", tensors, "sdxl", add_shapes)

    write_file([32, 8, 3, 3])
    run("dequantize fp32 a.gguf -o a.safetensors")
    values = {"quantized.weight": gguf.dequantize(*tensors["quantized.weight"]), "plain.weight": weight}
    expected = {name: torch.from_numpy(array).view(32, 8, 3, 3) for name, array in values.items()}
    assert_same_tensors(load_file("a.safetensors"), expected)
    for shape, cause in [([32, 8], r"original shape \(32, 8\)"), ([-9, -256], "quantized.weight")]:
        write_file(shape)
        with raises_surgery_error(cause):
            cs.open("a.gguf")


def test_directory_error_lists_gguf_files():
    write_gguf("a.gguf", {"w": np.ones(3, np.float32)})
    with raises_surgery_error("Pass one of its files: a.gguf"):
        cs.open(".")


def test_split_file_opens_whole_from_any_part():
    tensors = {f"w{index}": np.full(3, index, np.float32) for index in range(5)}
    write_gguf(pathlib.Path("a.gguf"), tensors, split_max_tensors=2)
    parts = sorted(pathlib.Path().glob("a-*.gguf"))
    assert len(parts) == 3
    for part in parts:
        cs.open(part).save("a.safetensors", overwrite=True)
        assert_same_tensors(load_file("a.safetensors"), {name: torch.tensor(array) for name, array in tensors.items()})
    parts[1].rename("b.gguf")
    with raises_surgery_error("a-00002-of-00003.gguf is missing"):
        cs.open(parts[0])
    with raises_surgery_error("name does not identify the other parts"):
        cs.open("b.gguf")
    parts[1].write_bytes(parts[2].read_bytes())
    with raises_surgery_error("not part 2 of 3"):
        cs.open(parts[0])


def test_big_endian_file_and_gguf_output_are_rejected(run):
    tensors = {"w": np.ones(3, np.float32)}
    write_gguf("big.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in run("inspect big.gguf", code=1).stderr
    write_gguf("a.gguf", tensors)
    assert "can only be read" in run("convert a.gguf -o b.gguf", code=2).stderr
    assert "read but not written" in run("cast bf16 a.gguf --in-place", code=1).stderr


def test_type_without_decoder_is_an_error_only_when_read():
    write_gguf("a.gguf", {"w": (np.zeros((1, 292), np.uint8), Type.Q8_K), "b": np.ones(2, np.float32)})
    assert cs.open("a.gguf")["b"].tolist() == [1, 1]
    with raises_surgery_error("w is quantized as GGUF Q8_K"):
        cs.open("a.gguf").save("a.safetensors")


def encode_header(metadata=(), tensors=(), version=3):
    return b"".join([struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(metadata)), *metadata, *tensors])


def encode_field(name, layout, *values):
    return struct.pack(f"<Q{len(name)}s{layout}", len(name), name.encode(), *values)


def encode_tensor(name="w", size=32, type_id=0, offset=0):
    return encode_field(name, "IQIQ", 1, size, type_id, offset)


INVALID_HEADERS = {
    "version 1": encode_header(version=1),
    "limit of .* tensors and metadata keys": struct.pack("<4sIQQ", b"GGUF", 3, 1 << 60, 0),
    "limit of .* metadata values": encode_header([encode_field("a", "IIQ", 9, 0, 1 << 60)]),
    "header needs 1,152,921": encode_header([encode_field("a", "IQ", 8, 1 << 60)]),
    "levels of nested arrays": encode_header([encode_field("a", "I", 9) + struct.pack("<IQ", 9, 1) * 200]),
    "unknown type 99": encode_header([encode_field("a", "I", 99)]),
    "key 'a' occurs twice": encode_header([encode_field("a", "IB", 0, 1)] * 2),
    "expected a power of two": encode_header([encode_field("general.alignment", "II", 4, 0)]),
    "limit of .* dimensions": encode_header(tensors=[encode_field("w", "I", 1 << 30)]),
    "truncated": encode_header(tensors=[encode_tensor(size=1 << 60)]),
    "GGUF type 999": encode_header(tensors=[encode_tensor(type_id=999)]),
    "not whole Q8_0 blocks": encode_header(tensors=[encode_tensor(size=33, type_id=8)]),
    "not a multiple of 32": encode_header(tensors=[encode_tensor(offset=1)]),
    "overlap": encode_header(tensors=[encode_tensor(), encode_tensor("v", offset=32)]),
    "name 'w' occurs twice": encode_header(tensors=[encode_tensor(), encode_tensor(offset=128)]),
}


@pytest.mark.parametrize("cause", INVALID_HEADERS)
def test_invalid_header_error_names_cause(cause):
    pathlib.Path("a.gguf").write_bytes(INVALID_HEADERS[cause] + bytes(512))
    with raises_surgery_error(f"a.gguf.*{cause}"):
        cs.open("a.gguf")


@settings(max_examples=200)
@given(st.dictionaries(st.integers(4, 230), st.integers(0, 255), min_size=1, max_size=3))
def test_mutated_header_is_read_or_raises_surgery_error(mutations):
    tensors = {"blk.0.attn_q.weight": quantize(np.ones((4, 32), np.float32)), "b": np.ones(2, np.float32)}
    write_gguf("a.gguf", tensors, "llama", lambda writer: writer.add_head_count(2))
    content = bytearray(pathlib.Path("a.gguf").read_bytes())
    for offset, value in mutations.items():
        content[offset] = value
    pathlib.Path("a.gguf").write_bytes(content)
    try:
        values = dict(cs.open("a.gguf"))
    except cs.SurgeryError as error:
        assert "gguf" in str(error)
    else:
        assert sum(tensor.numel() for tensor in values.values()) <= 8 * len(content)
