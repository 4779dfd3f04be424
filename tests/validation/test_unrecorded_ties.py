"""Ties in formats that do not record them: an edit changes all names, or the save raises."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from advice_parsing import capture_error_message, parse_options
from safetensors.torch import save_file
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.validation import unrecorded_ties

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build_autoencoder():
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in ("encoder", "decoder")})
    model.decoder.weight = model.encoder.weight
    return model


def build_mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))


def build_towers():
    """Build two networks of equal structure that share only their embedding."""
    embedding = nn.Embedding(6, 16)
    towers = [nn.Sequential(embedding, *(nn.Linear(16, 16) for _ in range(3))) for _ in range(2)]
    return nn.ModuleDict({"query": towers[0], "document": towers[1]})


def build_tied_sequential():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight = model[0].weight
    return model


def save_and_open(state, input_format):
    if input_format == "dcp":
        dcp.save(state, checkpoint_id="input")
        return cs.open("input")
    save_file({name: tensor.clone() for name, tensor in state.items()}, "input.safetensors")
    return cs.open("input.safetensors")


def test_edit_of_one_tied_name_in_dcp_changes_both_tensors():
    model = build_autoencoder()
    expected = 2 * model.encoder.weight.detach()
    save_and_open({"model": model.state_dict()}, "dcp").scale("model.encoder", 2).save("output", format="dcp")
    dcp.load({"model": model.state_dict()}, checkpoint_id="output")
    assert torch.equal(model.encoder.weight, expected)


@pytest.mark.parametrize(
    ("input_format", "build_model", "edited_name", "identical_name"),
    [
        ("safetensors", build_tied_sequential, "0.weight", "1.weight"),
        ("dcp", build_towers, "query.0.weight", "document.0.weight"),
        ("dcp", build_tied_sequential, "0.weight", "1.weight"),
    ],
)
def test_unedited_identical_tensor_raises_with_valid_advice(input_format, build_model, edited_name, identical_name):
    model = build_model()
    original = model.get_parameter(edited_name).detach().clone()
    checkpoint = save_and_open(model.state_dict(), input_format)
    message = capture_error_message(checkpoint.scale(edited_name, 2).save, "output.pth")

    selector = message.partition("Select ")[2].split()[0]
    checkpoint.scale([edited_name, selector], 2).save("tied.pth")
    model.load_state_dict(torch.load("tied.pth"))
    assert torch.equal(model.get_parameter(edited_name), 2 * original)

    checkpoint.scale(edited_name, 2).save("untied.pth", **parse_options(message))
    assert torch.equal(torch.load("untied.pth")[identical_name], original)


@pytest.mark.parametrize("input_format", ["dcp", "safetensors"])
@pytest.mark.parametrize("kind", ["clone", "layers", "constants", "equal sample"])
def test_edit_skips_equal_untied_tensors(input_format, kind):
    network = build_mlp()
    table = torch.randn(40, 10)
    state, selector = {
        "clone": (nn.ModuleDict({"first": network, "second": copy.deepcopy(network)}).state_dict(), "first"),
        "layers": (nn.ModuleList([network, copy.deepcopy(network)]).state_dict(), "0"),
        "constants": ({"norm.weight": torch.ones(4), "gate": torch.ones(4)}, "norm"),
        "equal sample": ({"input": table, "output": torch.cat([-table[:1], table[1:]])}, "input"),
    }[kind]
    edited = save_and_open(state, input_format).scale(selector, 2)
    assert not list(unrecorded_ties.find_violations(edited._index))
    for name, tensor in edited.items():
        assert torch.equal(tensor, state[name] * (2 if name.startswith(selector) else 1))


def test_model_and_clone_ties_remain_separate():
    model = build_autoencoder()
    checkpoint = save_and_open({"model": model.state_dict(), "shadow": copy.deepcopy(model).state_dict()}, "dcp")
    edited = checkpoint.scale("model.encoder", 2)
    changed_names = {name for name in edited if not torch.equal(edited[name], checkpoint[name])}
    assert changed_names == {"model.encoder.weight", "model.decoder.weight"}
