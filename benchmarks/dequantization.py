"""`dequantize` against loading, dequantizing and saving through each format's library. It needs 8 GB of disk.

The inputs are Llama models with random codes, whose other weights are bfloat16.
"""

import json
import pathlib
import tempfile
from functools import partial

import bitsandbytes
import gguf
import numpy as np
import torch
import transformers
from measure import (
    MEMORY_COLUMNS,
    TIME_COLUMNS,
    format_duration,
    format_megabytes,
    format_memory_cells,
    format_time_cells,
    measure_cli,
    measure_interleaved,
    measure_script,
    print_header,
    print_row,
)
from safetensors.torch import save_file

LAYER_COUNTS = (4, 20)  # 0.2B and 0.9B parameters
HUGE_SHAPE = (32768, 32768)
LOAD_CODE = "import torch, transformers; model = transformers.AutoModelForCausalLM.from_pretrained"
BASELINES = {
    "nf4": f"{LOAD_CODE}('in'); model.dequantize(torch.bfloat16); model.save_pretrained('out')",
    "int4": (
        f"{LOAD_CODE}('in', quantization_config=transformers.CompressedTensorsConfig(dequantize=True)); "
        "model.save_pretrained('out')"
    ),
    "gguf": (  # transformers cannot save a model that it has loaded from GGUF
        "import gguf, torch, safetensors.torch; safetensors.torch.save_file({"
        "tensor.name: torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)).bfloat16() "
        "for tensor in gguf.GGUFReader('in/model.gguf').tensors}, 'out.safetensors')"
    ),
}
INT4_SCHEME = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}}
QUANTIZATION_CONFIGS = {
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": INT4_SCHEME},
        "ignore": ["lm_head"],
    },
}


def create_random_bytes(*shape):
    return torch.from_numpy(np.frombuffer(bytearray(np.random.default_rng(0).bytes(np.prod(shape))), np.uint8)).view(
        shape
    )


def create_nf4_tensors(name, shape):
    scales = torch.rand(shape[0] * shape[1] // 64)
    table = bitsandbytes.functional.get_4bit_type("nf4", "cpu")
    state = bitsandbytes.functional.QuantState(scales, shape, table, 64, "nf4", torch.bfloat16)
    tensors = {f"{name}.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
    return tensors | {name: create_random_bytes(shape[0] * shape[1] // 2, 1)}


def create_int4_tensors(name, shape):
    return {
        f"{name}_packed": create_random_bytes(shape[0], shape[1] // 2).view(torch.int32),
        f"{name}_scale": torch.rand(shape[0], shape[1] // 128).bfloat16(),
        f"{name}_shape": torch.tensor(shape),
    }


def save_directory(kind, shapes, config, directory):
    create_tensors = create_nf4_tensors if kind == "nf4" else create_int4_tensors
    tensors = {}
    for name, shape in shapes.items():
        tensors |= create_tensors(name, shape) if "_proj" in name else {name: torch.rand(shape).bfloat16()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    settings = config.to_diff_dict() | {"quantization_config": QUANTIZATION_CONFIGS[kind]}
    (directory / "config.json").write_text(json.dumps(settings))


def save_gguf(shapes, config, directory):
    writer = gguf.GGUFWriter(directory / "model.gguf", "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_vocab_size(config.vocab_size)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, shape in shapes.items():
        gguf_name = name_map.get_name(name, try_suffixes=[".weight"])
        if "_proj" in name:
            byte_shape = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType.Q4_K)
            content = create_random_bytes(*byte_shape).bitwise_and_(0x3F)  # the mask avoids NaN scales
            writer.add_tensor(gguf_name, content.numpy(), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
        else:
            writer.add_tensor(gguf_name, torch.rand(shape).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prepare_input(kind, layer_count, directory):
    """Save a model to `directory / "in"`, or one huge tensor if `layer_count` is 0. Return the command line."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4, "vocab_size": 4096}
    config = transformers.LlamaConfig(
        num_hidden_layers=layer_count or 1, dtype="bfloat16", architectures=["LlamaForCausalLM"], **sizes
    )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    if not layer_count:
        shapes = {"model.layers.0.mlp.up_proj.weight": HUGE_SHAPE}
    (directory / "in").mkdir()
    if kind == "gguf":
        save_gguf(shapes, config, directory / "in")
        return "dequantize bf16 in/model.gguf -o out.safetensors"
    save_directory(kind, shapes, config, directory / "in")
    return "dequantize bf16 in -o out/"


def benchmark_dequantization(options):
    print_header("dequantize bf16, against the library", "input", *TIME_COLUMNS, *MEMORY_COLUMNS)
    for kind, baseline_code in BASELINES.items():
        for layer_count in (*LAYER_COUNTS, 0):
            label = f"{kind}, {layer_count} layers" if layer_count else f"{kind}, one tensor of 1.1B"
            if options.only not in label:
                continue
            with tempfile.TemporaryDirectory(dir=options.directory) as directory:
                measure = partial(measure_cli, prepare_input(kind, layer_count, pathlib.Path(directory)), directory)
                if layer_count:
                    measure_baseline = partial(measure_script, baseline_code, directory)
                    results = measure_interleaved(options.repeats, measure, measure_baseline)
                    print_row(label, *format_time_cells(*results), *format_memory_cells(*results))
                else:
                    result = measure()
                    print_row(label, format_duration(result.seconds), "", "", format_megabytes(result.peak_bytes), "")
