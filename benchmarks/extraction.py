"""`extract-lora` against `mergekit-extract-lora`, as whole processes on a warm cache.

One fine-tune is real: SmolLM2-135M-Instruct, from SmolLM2-135M. The other is random, with two layers as wide as those
of Llama 3.2 1B. mergekit is found on PATH. Without it, only ckptsurgeon is measured. Each tool runs once for each case.
"""

import shutil

import torch
import transformers
from huggingface_hub import snapshot_download
from measure import (
    CLI_PATH,
    MEMORY_COLUMNS,
    TIME_COLUMNS,
    format_duration,
    format_megabytes,
    format_memory_cells,
    format_time_cells,
    measure_process,
    print_header,
    print_row,
)
from safetensors.torch import load_file

MERGEKIT = shutil.which("mergekit-extract-lora")
RANK = 32
COMPARED_LAYERS = ("model.layers.1.self_attn.k_proj", "model.layers.15.", "model.layers.29.")


def measure_excess_error(base, tuned, adapter):
    """Return the largest ratio of a layer's error to the exact SVD's, minus 1, over the `COMPARED_LAYERS`."""
    base_weights, tuned_weights = (load_file(f"{directory}/model.safetensors") for directory in (base, tuned))
    factors = load_file(adapter / "adapter_model.safetensors")
    ratios = []
    for name, weight in tuned_weights.items():
        if name.startswith(COMPARED_LAYERS) and weight.ndim == 2:
            difference = weight.double() - base_weights[name].double()
            a, b = (factors[f"base_model.model.{name.removesuffix('weight')}lora_{letter}.weight"] for letter in "AB")
            ratios.append((difference - b @ a).norm() / torch.linalg.svdvals(difference)[RANK:].norm())
    return max(ratios).item() - 1


def download_smollm(directory):
    return [
        snapshot_download(f"HuggingFaceTB/SmolLM2-135M{suffix}", allow_patterns=["config.json", "model.safetensors"])
        for suffix in ("", "-Instruct")
    ]


def create_wide_models(directory):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 1024}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2))
    model = model.bfloat16().to_empty(device="cpu")
    paths = [str(directory / name) for name in ("wide-base", "wide-tuned")]
    for path in paths:
        for parameter in model.parameters():
            parameter.data.normal_(std=0.02)
        model.save_pretrained(path)
    return paths


INPUTS = {"SmolLM2-135M-Instruct": download_smollm, "two layers of a 1B Llama": create_wide_models}


def measure_case(base, tuned, directory):
    """Return the cells of one table row."""
    adapter = directory / "adapter"
    arguments = ["--base", base, "--rank", str(RANK), tuned, "-o", f"{adapter}/"]
    result = measure_process([CLI_PATH, "extract-lora", *arguments], directory)
    excess_error = f"{measure_excess_error(base, tuned, adapter):.2%}"
    shutil.rmtree(adapter)
    if not MERGEKIT:
        return format_duration(result.seconds), "", "", format_megabytes(result.peak_bytes), "", excess_error
    arguments = ["--base-model", base, "--max-rank", str(RANK), "--model", tuned, "--out-path", "out", "--quiet"]
    baseline = measure_process([MERGEKIT, *arguments], directory)
    return *format_time_cells(result, baseline), *format_memory_cells(result, baseline), excess_error


def benchmark_lora_extraction(options):
    print_header(
        f"LoRA extraction at rank {RANK}", "case", *TIME_COLUMNS, *MEMORY_COLUMNS, "error above the exact SVD's"
    )
    for name, create_inputs in INPUTS.items():
        if options.only in name:
            print_row(name, *measure_case(*create_inputs(options.directory), options.directory))
