"""The advice in errors about a file's snapshots leads to the recorded values."""

import glob
import pathlib
import re

import torch
from advice_parsing import capture_error_message, parse_options, parse_shell_options
from helpers import assert_identical, assert_same_tensors, build_net, corrupt_file, get_tensor_bytes, train_model

import ckptsurgeon as cs


def save_and_snapshot(name="s", path="a.pth", **store_options):
    weights = build_net().state_dict()
    torch.save(weights, path)
    cs.open(path).snapshot(name, **store_options)
    return weights


def test_store_advice_resolves_dict_without_default_store():
    weights = build_net().state_dict()
    checkpoint = cs.open(weights)
    store_options = parse_options(capture_error_message(checkpoint.snapshot, "s"), DIR="store")
    checkpoint.snapshot("s", **store_options)
    assert_same_tensors(cs.open(build_net().state_dict()).restore("s", **store_options), weights)


def test_store_advice_resolves_store_in_other_directory(run):
    save_and_snapshot("early", store="store")
    assert "pass DIR" in run("snapshots a.pth", code=1).stderr
    assert "early" in run("snapshots store").stdout


def test_snapshot_advice_corrects_misspelled_name():
    weights = save_and_snapshot("before")
    save_and_snapshot("after")
    name = re.search(r"Did you mean (\w+)", capture_error_message(cs.open("a.pth").restore, "befor"))[1]
    assert_same_tensors(cs.open("a.pth").restore(name), weights)


def test_open_advice_names_manifest_in_store():
    weights = save_and_snapshot()
    assert_same_tensors(
        cs.open(re.search(r"such as (.+)\.", capture_error_message(cs.open, "a.pth.snapshots"))[1]), weights
    )


def test_restore_advice_resolves_store_of_another_file(run):
    other_weights = save_and_snapshot(store="theirs")
    own_weights = {"w": torch.ones(1)}
    cs.open(own_weights).save("b.pth")
    run("snapshot s b.pth --store ours")
    run("reinit --init w 0 b.pth --in-place")
    message = run("restore s --store theirs b.pth --in-place", code=1).stderr
    run(f"restore s {parse_shell_options(message, DIR='ours')[0]} b.pth --in-place")
    assert_same_tensors(torch.load("b.pth"), own_weights)
    assert "convert its manifest" in message
    run(f"convert {glob.glob('theirs/*.snapshot.json')[0]} -o back.pth")
    assert_identical(torch.load("back.pth"), other_weights)


def test_snapshot_advice_resolves_edited_optimizer_file():
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    cs.open(model).save("a/")
    torch.save(optimizer.state_dict(), "a/optimizer.bin")
    edited = cs.open("a").pick("*", [2])
    assert "Save the directory first" in capture_error_message(edited.snapshot, "s")
    edited.save("b/")
    cs.open("b").snapshot("s", store="store")
    cs.open("a").restore("s", store="store").save("c/")
    assert torch.equal(cs.open("c")["bias"], model.bias[2:])
    assert torch.equal(torch.load("c/optimizer.bin")["state"][1]["exp_avg"], optimizer.state[model.bias]["exp_avg"][2:])


def test_restore_advice_resolves_corrupt_snapshot(run):
    weights = {name: save_and_snapshot(name) for name in ("good", "hit")}
    content = get_tensor_bytes(weights["hit"]["head.weight"])
    for path in pathlib.Path("a.pth.snapshots").rglob("*"):
        if path.is_file() and content in path.read_bytes():
            corrupt_file(path, content)
    message = run("restore hit a.pth -o b.pth", code=1).stderr
    command = re.search("`ckptsurgeon (.+)`", message)[1].replace("STORE", "a.pth.snapshots")
    (intact,) = re.findall(r'snapshot "(.+)": ok', run(command, code=1).stdout)
    run(f"restore {intact} a.pth -o b.pth")
    assert_same_tensors(torch.load("b.pth"), weights["good"])
