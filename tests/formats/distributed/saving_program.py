"""Saves checkpoints, or resumes from edited ones, as one rank: saving_program.py RANK WORLD_SIZE save|resume DIR..."""

import datetime
import pathlib
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import build_net
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import ckptsurgeon as cs

RANK = int(sys.argv[1])
WORLD_SIZE = int(sys.argv[2])
FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)


def gather_tensors(state):
    if isinstance(state, dict):
        return {key: gather_tensors(value) for key, value in state.items()}
    return state.full_tensor() if isinstance(state, DTensor) else state


def save_rank_file(state, directory, name="model_rank{}.pt"):
    pathlib.Path(directory).mkdir(exist_ok=True)
    torch.save(state, pathlib.Path(directory, name.format(RANK)))


def save_state_on_rank_zero(state, path):
    if RANK == 0:
        torch.save(state, path)


def run_training_step(model, optimizer):
    """Train `model` for one step. All ranks use the same batch, so that the step equals that of a single process."""
    optimizer.zero_grad()
    model.eval()(torch.arange(32.0).view(8, 4).sin()).square().mean().backward()
    optimizer.step()


def create_optimizer(model):
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim], "lr": ndim / 100} for ndim in (1, 2)]
    return torch.optim.Adam(groups)


def save_placements():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    choices = [Replicate(), Shard(0), Shard(1)]
    placements = [(a, b) for a in choices for b in choices]
    placements += [
        (_StridedShard(0, split_factor=factor), loaded_model) for factor in (2, 3) for loaded_model in choices
    ]
    shapes = [(12, 4), (7, 5), (1, 3), (13, 2, 3)]
    full_tensors = {f"{number}.{shape[0]}": torch.randn(shape) for number in range(len(placements)) for shape in shapes}
    state = {}
    for name, tensor in full_tensors.items():
        tensor_placements = placements[int(name.partition(".")[0])]
        for mesh_dim, placement in enumerate(tensor_placements):
            if not placement.is_replicate():
                tensor = placement._split_tensor(tensor, 2, with_padding=False)[0][mesh.get_local_rank(mesh_dim)]
        state[name] = DTensor.from_local(
            tensor, mesh, tensor_placements, shape=full_tensors[name].shape, stride=full_tensors[name].stride()
        )
    save_rank_file(state, "placements")
    save_state_on_rank_zero(full_tensors, "placements.pth")

    model = nn.Sequential(nn.Linear(4, 10), nn.Linear(10, 3), nn.LayerNorm(3))
    save_state_on_rank_zero(model.state_dict(), "parallel.pth")
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    save_rank_file(fully_shard(model, mesh=mesh["dp"]).state_dict(), "parallel")

    local_tensor = torch.full((4,), float(mesh.get_local_rank("tp")))
    shared = {"w": distribute_tensor(torch.ones(4), mesh["dp"], [Shard(0)]), "bn.running_mean": local_tensor.clone()}
    save_rank_file(
        shared | {"expert": distribute_tensor(local_tensor, mesh["dp"], [Shard(0)]), "plain": local_tensor}, "experts"
    )
    save_rank_file({f"stage{mesh.get_local_rank('tp')}": shared["w"]}, "pipeline")
    save_rank_file({"w": DTensor.from_local(local_tensor, mesh["dp"], [Partial()])}, "partial")


def save_training():
    model = build_net()
    model.tied = nn.Linear(8, 8)
    model.tied.weight = model.body[3].weight
    save_rank_file(fully_shard(model).state_dict(), "tied")

    model = fully_shard(build_net())
    optimizer = create_optimizer(model)
    run_training_step(model, optimizer)
    weights, state = get_state_dict(model, optimizer)
    content = {"model": weights, "optim": state, "epoch": 3}
    save_state_on_rank_zero(gather_tensors(content), "whole.pth")
    dcp.save(content, checkpoint_id="dcp")
    dcp.save(content, checkpoint_id="alone", use_collectives=False)
    dcp.save(content, storage_writer=dcp.FileSystemWriter("safe", serialization_format=SerializationFormat.SAFETENSORS))
    dcp.save({"model": weights}, checkpoint_id="apart/pytorch_model_fsdp_0")
    dcp.save({"optim": state}, checkpoint_id="apart/optimizer_0")
    dcp.save({**content, "optim": get_state_dict(model, optimizer, options=FLATTENED)[1]}, checkpoint_id="flat")
    save_rank_file(content, "together", "rank_{:02}.pt")
    for kind, rank_state in {
        "model": model.state_dict(),
        "optim": optimizer.state_dict(),
        "extra_state": {"r": RANK},
    }.items():
        save_rank_file(rank_state, "verl", f"{kind}_world_size_{WORLD_SIZE}_rank_{{}}.pt")

    loaded_model = fully_shard(build_net())
    cs.load(loaded_model, "verl")
    save_state_on_rank_zero(gather_tensors(loaded_model.state_dict()), "loaded.pth")


def resume_training(directory):
    """Load `directory` into the model that the test's edits describe, and train one step."""
    model = build_net(classes=5)
    model.body = model.body[:3]
    model.fc = model._modules.pop("head")
    optimizer = create_optimizer(fully_shard(model))
    options = FLATTENED if "flat" in directory else None
    weights, state = get_state_dict(model, optimizer, options=options)
    if "apart" in directory:
        dcp.load({"model": weights}, checkpoint_id=f"{directory}/pytorch_model_fsdp_0")
        dcp.load({"optim": state}, checkpoint_id=f"{directory}/optimizer_0")
    else:
        content = {"model": weights, "optim": state, "epoch": 0}
        dcp.load(content, checkpoint_id=directory)
        assert content["epoch"] == 3
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
    run_training_step(model, optimizer)
    save_state_on_rank_zero(gather_tensors(model.state_dict()), f"{directory}.resumed.pth")


if __name__ == "__main__":
    address = pathlib.Path("rendezvous").absolute().as_uri()
    dist.init_process_group("gloo", address, datetime.timedelta(seconds=300), WORLD_SIZE, RANK)
    torch.manual_seed(0)
    if sys.argv[3] == "save":
        save_placements()
        save_training()
    for edited in sys.argv[4:]:
        resume_training(edited)
    dist.barrier()
    dist.destroy_process_group()
