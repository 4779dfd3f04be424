"""The inputs of the file benchmarks, all derived from facebook/bart-large-cnn (1.6 GB, float32)."""

import json
import os
import shutil

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs


def quantize_to_fp8(weights):
    """Return four copies of the layers (1.4 GB), with a scale for each block of 128 by 128."""
    tensors = {}
    for name, weight in weights.items():
        if ".layers." not in name or weight.ndim != 2:
            continue
        blocks = weight.view(len(weight) // 128, 128, -1, 128)
        scales = blocks.abs().amax((1, 3)) / 448
        codes = (blocks / scales[:, None, :, None]).view(weight.shape).to(torch.float8_e4m3fn)
        for copy_index in range(4):
            tensors[f"{copy_index}.{name}"] = codes.clone()
            tensors[f"{copy_index}.{name}_scale_inv"] = scales.clone()
    return tensors


def save_training_checkpoint(weights, path):
    optimizer = torch.optim.Adam(weights.values())
    for weight in weights.values():
        optimizer.state[weight] = {"step": torch.tensor(1.0), "exp_avg": weight / 9, "exp_avg_sq": weight.square()}
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, path)


def save_small_files(directory):
    directory.mkdir()
    for file_index in range(200):
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(20)))
        torch.save(model.state_dict(), directory / f"{file_index}.pth")


def save_random_adapter(weight_shapes, directory, rank=16):
    factors = {}
    for name, (row_count, column_count) in weight_shapes.items():
        factors[name.replace("weight", "lora_A.weight")] = torch.rand(rank, column_count)
        factors[name.replace("weight", "lora_B.weight")] = torch.rand(row_count, rank)
    directory.mkdir()
    save_file(factors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 32}))


def create_inputs(directory):
    if (directory / "store").exists():  # written last
        return
    shutil.copy(hf_hub_download("facebook/bart-large-cnn", "model.safetensors"), directory / "a.safetensors")
    weights = load_file(directory / "a.safetensors")
    torch.save(weights, directory / "a.pth")
    torch.save(weights, directory / "legacy.pth", _use_new_zipfile_serialization=False)
    dcp.save(weights, checkpoint_id=directory / "dcp", no_dist=True)
    transforms = {"b": lambda weight: weight * 1.01, "fp16": torch.Tensor.half, "bf16": torch.Tensor.bfloat16}
    for stem, transform in transforms.items():
        save_file({name: transform(weight) for name, weight in weights.items()}, directory / f"{stem}.safetensors")
    save_file(quantize_to_fp8(weights), directory / "fp8.safetensors")
    save_training_checkpoint(weights, directory / "training.pth")
    save_small_files(directory / "small")
    projection_shapes = {name: weight.shape for name, weight in weights.items() if name.endswith("_proj.weight")}
    save_random_adapter(projection_shapes, directory / "adapter")
    cs.open(directory / "b.safetensors").snapshot("b", store=directory / "store")


def save_sharded_copies(source_path, directory, shard_count):
    """Write a model whose shards are copies of `source_path`, each under its own prefix."""
    weights = load_file(source_path)
    directory.mkdir(exist_ok=True)
    weight_map = {}
    for shard_index in range(shard_count):
        file_name = f"model-{shard_index}.safetensors"
        shard = {f"model.{shard_index}.{name}": weight for name, weight in weights.items()}
        save_file(shard, directory / file_name)
        weight_map |= dict.fromkeys(shard, file_name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    os.sync()
