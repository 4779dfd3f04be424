"""Applying the advice of an error about saved training state produces a checkpoint from which torch resumes."""

import os
import pathlib
import re

import pytest
import torch
from advice_parsing import (
    capture_error_message,
    parse_option_alternatives,
    parse_options,
    parse_shell_options,
    parse_shell_steps,
    parse_steps,
)
from helpers import assert_identical, assert_same_tensors, build_net, read_directory_files, train_model
from safetensors.torch import load_file
from torch import nn

import ckptsurgeon as cs


def train_with_adam(model):
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    return model.state_dict(), optimizer.state_dict()


def save_state_directory(path="a", model=None):
    """Save `model` and its optimizer to `path` in the layout of accelerate's `save_state`."""
    weights, optimizer = train_with_adam(model or nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)))
    cs.open(weights).save(f"{path}/")
    torch.save(optimizer, f"{path}/optimizer.bin")
    return weights, optimizer


def zero_weights(weights, prefix):
    return {name: torch.zeros_like(tensor) if name.startswith(prefix) else tensor for name, tensor in weights.items()}


def test_ambiguous_optimizer_advice_resets_keeps_or_drops_optimizer_state(run):
    encoder = nn.Linear(4, 4)
    decoder = nn.Linear(4, 4)
    both = nn.Sequential(encoder, decoder)
    _, state = train_with_adam(both)
    torch.save({"decoder": decoder.state_dict(), "encoder": encoder.state_dict(), "optimizer": state}, "a.pth")
    line = "apply -e 'reinit --init decoder 0'"
    message = run(f"{line} a.pth -o b.pth", code=1).stderr
    results = []
    for option in [*parse_shell_options(message), *parse_shell_steps(message)]:
        run(f"{line} {option} a.pth -o b.pth --overwrite")
        content = torch.load("b.pth")
        results.append(content)
        assert_same_tensors(content["decoder"], zero_weights(decoder.state_dict(), ""))
        assert_same_tensors(content["encoder"], encoder.state_dict())
    reset, retained, dropped = results
    assert_identical(retained["optimizer"], state)
    assert list(dropped) == ["decoder", "encoder"]
    optimizer = torch.optim.Adam(both.parameters())
    optimizer.load_state_dict(reset["optimizer"])
    train_model(both, optimizer, steps=1)
    assert [parameter_state["step"] for parameter_state in optimizer.state.values()] == [1] * 4


def test_advice_resets_removes_or_keeps_optimizer_file():
    model = nn.ModuleDict({"query": nn.Linear(4, 4), "key": nn.Linear(4, 4)})
    model.forward = lambda x: model.key(model.query(x))
    weights, state = save_state_directory(model=model)
    edited = cs.open("a").reinit("key", init=0)
    advised_options = parse_option_alternatives(capture_error_message(edited.save, "b/"))
    for path, option in zip(("reset", "removed", "kept"), advised_options, strict=True):
        edited.save(f"{path}/", **option)
        assert_same_tensors(load_file(f"{path}/model.safetensors"), zero_weights(weights, "key"))
    assert_identical(torch.load("reset/optimizer.bin"), state | {"state": {}})
    assert_identical(torch.load("kept/optimizer.bin"), state)
    assert os.listdir("removed") == ["model.safetensors"]


def test_advice_removes_or_keeps_pickled_optimizer():
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    torch.save({"model": train_model(model, optimizer).state_dict(), "optimizer": optimizer}, "a.pth")
    edited = cs.open("a.pth").pick("model.head", [2, 0])
    remove, keep = parse_option_alternatives(capture_error_message(edited.save, "b.pth"))
    edited.save("b.pth", **remove)
    edited.save("c.pth", **keep)
    removed = torch.load("b.pth")
    retained = torch.load("c.pth", weights_only=False)
    assert list(removed) == ["model"] and torch.equal(removed["model"]["head.bias"], model.head.bias[[2, 0]])
    assert_identical(retained["model"], removed["model"])
    assert_identical(retained["optimizer"].state_dict(), optimizer.state_dict())


def test_optimizer_only_cast_advice_selects_optimizer_state():
    _, state = train_with_adam(build_net())
    opened = cs.open(state)
    opened.cast("bf16", **parse_options(capture_error_message(opened.cast, "bf16"))).save("b.pth")
    for state_tensors in state["state"].values():
        state_tensors |= {key: state_tensors[key].bfloat16() for key in ("exp_avg", "exp_avg_sq")}
    assert_identical(torch.load("b.pth"), state)


def test_score_cast_advice_requires_full_name():
    content = {"w": torch.ones(1), "callbacks": {"best": torch.tensor(0.5)}}
    opened = cs.open(content)
    assert "pass its full name" in capture_error_message(opened.cast, "fp64", only="callbacks")
    opened.cast("fp64", only="callbacks.best").save("b.pth")
    assert_identical(torch.load("b.pth"), content | {"callbacks": {"best": torch.tensor(0.5).double()}})


def test_optimizer_selector_advice_names_separate_file():
    weights, state = save_state_directory()
    message = capture_error_message(cs.open("a").drop, "is:optimizer")
    cs.open("a").save("b/", **parse_options(message))
    assert os.listdir("b") == ["model.safetensors"]
    assert_same_tensors(load_file("b/model.safetensors"), weights)
    file = "a/" + re.search(r"is stored in (\S+)\. Edit that file", message)[1]
    cs.open(file).cast("fp64", only="is:optimizer").save(file, overwrite=True)
    assert_identical(torch.load(file)["state"][0]["exp_avg"], state["state"][0]["exp_avg"].double())


def test_weights_file_advice_names_directory_with_optimizer(run):
    weights, state = save_state_directory()
    save_state_directory("b")
    retained = read_directory_files("b")["optimizer.bin"]
    message = run("reinit --init 1 0 a/model.safetensors --in-place", code=1).stderr
    run(f"reinit --init 1 0 {re.search('Pass the directory, (.+?), ', message)[1]} --in-place")
    assert_same_tensors(load_file("a/model.safetensors"), zero_weights(weights, "1"))
    assert_identical(torch.load("a/optimizer.bin")["state"], {index: state["state"][index] for index in (0, 1)})
    run(f"reinit --init 1 0 b/model.safetensors --in-place {parse_shell_options(message)[0]}")
    assert (
        not load_file("b/model.safetensors")["1.weight"].any()
        and read_directory_files("b")["optimizer.bin"] == retained
    )


@pytest.mark.parametrize("deletes", [False, True])
def test_advice_deletes_or_keeps_stale_optimizer_file_in_output(deletes):
    _, state = save_state_directory("b")
    weights = build_net().state_dict()
    opened = cs.open(weights)
    message = capture_error_message(opened.save, "b/", overwrite=True)
    if deletes:
        os.remove("b/" + re.search("contains (.+?), which", message)[1])
    opened.save("b/", overwrite=True, **{} if deletes else parse_options(message))
    assert_same_tensors(load_file("b/model.safetensors"), weights)
    assert_identical([torch.load(path) for path in pathlib.Path("b").glob("optim*")], [] if deletes else [state])


def test_advice_removes_or_keeps_sharded_master_weights(run):
    weights = nn.Linear(4, 3).state_dict()
    cs.open(weights).save("a/")
    os.mkdir("a/global_step1")
    file = "a/global_step1/mp_rank_00_model_states.pt"
    torch.save({"module": weights}, file)
    torch.save({"master": torch.ones(15)}, "a/global_step1/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    edited = cs.open("a").reinit("bias", init=0)
    before = read_directory_files("a/global_step1")
    for path, option in zip(
        ("removed", "kept"), parse_option_alternatives(capture_error_message(edited.save, "b/")), strict=True
    ):
        edited.save(f"{path}/", **option)
        assert_same_tensors(load_file(f"{path}/model.safetensors"), zero_weights(weights, "bias"))
    assert os.listdir("removed") == ["model.safetensors"] and read_directory_files("kept/global_step1") == before
    line = f"reinit --init module.bias 0 {file} --in-place"
    run(f"{line} {parse_shell_options(run(line, code=1).stderr)[0]}")
    assert_same_tensors(torch.load(file)["module"], zero_weights(weights, "bias"))


def test_safetensors_advice_extracts_model_drops_values_or_changes_format():
    weights, state = train_with_adam(build_net())
    opened = cs.open({"model": weights, "optimizer": state, "epoch": 3})
    message = capture_error_message(opened.save, "b.safetensors")
    extract, drop = parse_steps(message)
    extract(opened).save("b.safetensors")
    assert_same_tensors(load_file("b.safetensors"), weights)
    drop(opened).save("c.safetensors")
    state_tensors = {
        f"optimizer.state.{index}.{key}": tensor
        for index, parameter_state in state["state"].items()
        for key, tensor in parameter_state.items()
    }
    assert_same_tensors(
        load_file("c.safetensors"), {f"model.{name}": weights[name] for name in weights} | state_tensors
    )
    opened.save("b" + re.search(r"save as (\.\w+)", message)[1])
    assert_identical(torch.load("b.pth"), {"model": weights, "optimizer": state, "epoch": 3})
