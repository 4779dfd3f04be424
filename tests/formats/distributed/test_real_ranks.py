"""Checkpoints that four FSDP2 ranks save, edited in one process and resumed by three ranks."""

import os
import pathlib
import shutil

import pytest
import torch
from advice_parsing import capture_error_message
from helpers import assert_same_tensors, build_net, raises_surgery_error, read_directory_files, run_ranks
from torch import nn

import ckptsurgeon as cs

PROGRAM = "formats/distributed/saving_program.py"


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("ranks")
        patch.chdir(directory)
        run_ranks(PROGRAM, 4, "save")
    return directory


@pytest.fixture(autouse=True)
def _copied_checkpoints(saved_directory, tmp_path):
    shutil.copytree(saved_directory, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("directory", ["placements", "parallel"])
def test_dtensors_are_joined_by_placement(directory):
    assert_same_tensors(cs.open(directory), torch.load(f"{directory}.pth"))


@pytest.mark.parametrize("directory", ["dcp", "alone", "safe", "together"])
def test_sharded_training_state_equals_gathered_state(directory):
    assert not cs.diff(directory, "whole.pth")
    assert cs.open(directory).check().ok
    cs.open(directory).save("out.pth")
    assert_same_tensors(torch.load("out.pth")["model"], torch.load("whole.pth")["model"])


def test_verl_directory_converts_with_config_and_tokenizer(run):
    weights = torch.load("whole.pth")["model"]
    assert_same_tensors(torch.load("loaded.pth"), weights)
    os.mkdir("verl/huggingface")
    for name in ("huggingface/config.json", "huggingface/tokenizer.json", "fsdp_config.json"):
        pathlib.Path("verl", name).write_text("{}")
    assert "optim_world_size_4_rank_0.pt" in run("convert verl -o out/").stdout
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert_same_tensors(cs.open("out"), weights)
    assert "can be read but not written" in run("cast bf16 verl --in-place", code=1).stderr


def test_tied_dtensors_remain_tied():
    cs.open("tied").save("out.pth")
    state = torch.load("out.pth")
    assert state["tied.weight"].data_ptr() == state["body.3.weight"].data_ptr()
    assert state["tied.bias"].data_ptr() != state["body.3.bias"].data_ptr()


@pytest.mark.parametrize("rank", [0, 2, 3])
@pytest.mark.parametrize(
    "path_template",
    [
        "verl/model_world_size_4_rank_{}.pt",
        "together/rank_0{}.pt",
        "pipeline/model_rank{}.pt",
        "alone/__{}.metadata",
    ],
)
def test_error_names_missing_rank(path_template, rank):
    os.unlink(path_template.format(rank))
    with raises_surgery_error(f"missing the file of rank {rank}\\."):
        cs.open(os.path.dirname(path_template))


@pytest.mark.parametrize("rank_directory", ["parallel", "apart", None])
def test_consolidated_model_takes_precedence_over_rank_files(rank_directory):
    directory = rank_directory or "mixed"
    for name in ("model.pt", "rng_state_rank0.pth", "rng_state_rank1.pth"):
        cs.open({"w": torch.ones(1)}).save(f"{directory}/{name}")
    with raises_surgery_error("Pass one of its files: .*model.pt"):
        cs.open(directory)


def test_optimizer_or_lora_rank_files_are_not_detected_as_ranks():
    shutil.rmtree("apart/pytorch_model_fsdp_0")
    for rank in (8, 16):
        cs.open({"w": torch.ones(1)}).save(f"adapters/lora_rank{rank}.pt")
    for directory in ("apart", "adapters"):
        with raises_surgery_error("is a directory without model.safetensors"):
            cs.open(directory)


def test_missing_last_rank_is_detected_from_other_ranks():
    for name in ("__3.metadata", "__3_0.distcp"):
        os.unlink(f"alone/{name}")
    with raises_surgery_error("missing the file of rank 3"):
        cs.open("alone")


def test_pipeline_stages_are_combined():
    assert_same_tensors(cs.open("pipeline"), {"stage0": torch.ones(4), "stage1": torch.ones(4)})


def test_differing_replicas_and_partial_tensors_are_rejected():
    checkpoint = cs.open("experts")
    for name in ("expert", "plain"):
        assert f'.drop("{name}")' in capture_error_message(checkpoint.save, "out.pth")
        checkpoint = checkpoint.drop(name)
    assert_same_tensors(checkpoint, {"w": torch.ones(4), "bn.running_mean": torch.zeros(4)})
    with raises_surgery_error("one term of a sum"):
        cs.open("partial")


def test_single_rank_file_error_suggests_directory():
    with raises_surgery_error("Pass the directory"):
        cs.open("parallel/model_rank1.pt").save("out.safetensors")
    model = build_net()
    with raises_surgery_error("Pass the directory", model):
        cs.load(model, "verl/model_world_size_4_rank_0.pt")


def test_dcp_without_collectives_rejects_in_place_edit():
    before = read_directory_files("alone")
    with raises_surgery_error("each rank may have its own values"):
        cs.open("alone").cast("bf16").save("alone", overwrite=True)
    assert read_directory_files("alone") == before


def test_model_subdirectory_resize_requires_optimizer(run):
    assert (
        "Pass the parent directory" in run("resize model.head 5 apart/pytorch_model_fsdp_0 --in-place", code=1).stderr
    )
    run("cast bf16 apart/pytorch_model_fsdp_0 --in-place")
    run("extract pytorch_model_fsdp_0.model apart -o model/")
    assert os.listdir("model") == ["model.safetensors"]
    run("convert apart --weights-only --in-place")
    assert list(read_directory_files("apart/optimizer_0")) == []
    assert "pytorch_model_fsdp_0.model.head.bias" in cs.open("apart")


def test_edited_directories_resume_at_different_world_size(run):
    edits = "apply -e 'resize *.head 5 --fill 0.5' -e 'rename *.head *.fc' -e 'drop *.body.3'"
    for directory in ("dcp", "flat", "apart"):
        run(f"{edits} {directory} --in-place")
    sources = ["alone", "safe", "together", "whole.pth"]
    run(f"{edits} {' '.join(sources)} --format dcp --shard-size 4KB -o 'from-{{stem}}'")
    directories = ["dcp", "flat", "apart", "from-alone", "from-safe", "from-together", "from-whole"]
    run_ranks(PROGRAM, 3, "resume", *directories)

    full_state = torch.load("whole.pth")
    model = build_net()
    model.load_state_dict(full_state["model"])
    model = nn.ModuleDict({"body": model.body[:3], "fc": model.head}).eval()
    optimizer = torch.optim.Adam([{"params": [p], "lr": p.ndim / 100} for p in model.parameters()])
    for name, parameter in model.named_parameters():
        state = optimizer.state[parameter] = full_state["optim"]["state"][name.replace("fc", "head")]
        if name.startswith("fc"):
            rows = torch.zeros(2, *parameter.shape[1:])
            parameter.data = torch.cat([parameter.data, rows + 0.5])
            state.update({state_key: torch.cat([state[state_key], rows]) for state_key in ("exp_avg", "exp_avg_sq")})
    model.fc(model.body(torch.arange(32.0).view(8, 4).sin())).square().mean().backward()
    optimizer.step()
    for directory in directories:
        torch.testing.assert_close(torch.load(f"{directory}.resumed.pth"), dict(model.state_dict()))
