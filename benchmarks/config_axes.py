"""Edits of a config key against the transformers script for the same job, and against a copy of the directory."""

import random
import shutil
from functools import partial

import torch
import transformers
from measure import (
    MEMORY_COLUMNS,
    TIME_COLUMNS,
    format_duration,
    format_memory_cells,
    format_time_cells,
    measure_call,
    measure_cli,
    measure_copy,
    measure_interleaved,
    measure_script,
    print_header,
    print_row,
)

import ckptsurgeon as cs

INTERMEDIATE_SIZE = 8192
LAYER_COUNT = 12
PRUNING_SCRIPT = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("axes-llama")
neurons = torch.tensor([int(line) for line in open("neurons.txt")])
for layer in model.model.layers:
    for projection, dim in ((layer.mlp.gate_proj, 0), (layer.mlp.up_proj, 0), (layer.mlp.down_proj, 1)):
        projection.weight.data = projection.weight.data.index_select(dim, neurons)
model.config.intermediate_size = len(neurons)
model.save_pretrained("out")
"""
VOCABULARY_SCRIPT = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("axes-llama")
model.resize_token_embeddings(32064)
model.save_pretrained("out")
"""
CASES = {  # name -> the method, its arguments, and the baseline
    "prune 25% of the neurons": ("pick", "config.intermediate_size", "@neurons.txt", PRUNING_SCRIPT),
    "add 64 tokens": ("resize", "config.vocab_size", "32064", VOCABULARY_SCRIPT),
}


def prepare_inputs(directory):
    neurons = sorted(random.Random(0).sample(range(INTERMEDIATE_SIZE), INTERMEDIATE_SIZE * 3 // 4))
    (directory / "neurons.txt").write_text("".join(f"{neuron}\n" for neuron in neurons))
    if (directory / "axes-llama").exists():
        return
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=INTERMEDIATE_SIZE, num_hidden_layers=LAYER_COUNT, num_key_value_heads=8
    )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    values = {shape: torch.randn(shape, dtype=torch.bfloat16) / 50 for shape in set(shapes.values())}
    settings = config.to_dict() | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    state = {name: values[shape].clone() for name, shape in shapes.items()}
    cs.open(state).save(f"{directory}/axes-llama/", config=settings)


def measure_save(checkpoint, directory):
    measurement = measure_call(lambda: checkpoint.save(f"{directory}/out/"))
    shutil.rmtree(directory / "out")
    return measurement


def benchmark_config_axes(options):
    directory = options.directory
    prepare_inputs(directory)
    title = "Config keys of a 1.7 GB Llama: whole processes, and the save alone once the libraries are imported"
    print_header(title, "job", *TIME_COLUMNS, *MEMORY_COLUMNS, "save alone", "cp and sync")
    for name, (method, key, argument, script) in CASES.items():
        if options.only not in name:
            continue
        edited = getattr(cs.open(directory / "axes-llama"), method)(key, argument.replace("@", f"@{directory}/"))
        result, baseline, save, copy = measure_interleaved(
            min(options.repeats, 2),
            partial(measure_cli, f"{method} {key} {argument} axes-llama -o out/", directory),
            partial(measure_script, script, directory),
            partial(measure_save, edited, directory),
            partial(measure_copy, "axes-llama", directory),
        )
        durations = (format_duration(save.seconds), format_duration(copy.seconds))
        print_row(name, *format_time_cells(result, baseline), *format_memory_cells(result, baseline), *durations)
