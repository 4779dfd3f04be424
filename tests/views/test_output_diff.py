"""`diff(example_inputs=)` after the edits that users make."""

import copy
import json
from collections import OrderedDict

import pytest
import torch
from helpers import assert_identical, build_net, build_tiny_model, copy_state_dict, raises_surgery_error, train_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import ckptsurgeon as cs
from ckptsurgeon.model.activation_sketches import sketch_tensor

BATCH = torch.linspace(-2, 2, 20).view(5, 4)
TOKENS = {"input_ids": torch.arange(40).view(2, 20)}


def compare_after(model, edit, example_inputs=BATCH):
    edited = copy.deepcopy(model)
    with torch.no_grad():
        edit(edited)
    return cs.diff(model, edited, example_inputs=example_inputs)


def test_diff_of_equal_models_is_false_and_has_no_side_effects(device):
    model = build_net().to(device)
    before = copy_state_dict(model)
    rng_state = torch.get_rng_state()
    difference = cs.diff(model, copy.deepcopy(model).cpu(), example_inputs=BATCH)
    assert not difference
    assert model.training and model.drop.training
    assert not model.head._forward_hooks
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert_identical(model.state_dict(), before)
    assert "outputs  identical" in str(cs.diff(model, model, example_inputs=BATCH))


def test_diff_reports_distance_and_first_pruned_layer():
    model = build_tiny_model("llama").eval()
    pruned = copy.deepcopy(model)
    prune.l1_unstructured(pruned.model.layers[1].mlp.up_proj, "weight", 0.5)
    difference = cs.diff(model, pruned, example_inputs=TOKENS)
    old, new = (module(**TOKENS).logits.detach() for module in (model, pruned))
    expected = float((new - old).norm() / old.norm())
    assert difference.outputs.distances["output.logits"].relative_l2 == pytest.approx(expected, rel=1e-4)
    assert difference.outputs.first_divergence.name == "model.layers.1.mlp.up_proj"
    assert "from     model.layers.1.mlp.up_proj  (rel L2 0." in str(difference)
    outputs = json.loads(json.dumps(difference.to_dict()))["outputs"]
    assert (outputs["changed"], outputs["first_divergence"]["name"]) == (True, "model.layers.1.mlp.up_proj")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_cast_is_within_rounding_and_does_not_hide_later_edit(dtype):
    model = build_net()
    difference = compare_after(model, lambda edited: edited.to(dtype))
    assert not difference.outputs.changed
    assert "within the rounding tolerance" in str(difference)
    outputs = compare_after(model, lambda edited: edited.to(dtype).body[3].weight.neg_()).outputs
    assert outputs.first_divergence.name == "body.3"


def test_small_edit_is_not_rounding_between_two_bfloat16_models():
    outputs = compare_after(
        nn.Sequential(nn.Linear(4, 8, bias=False)).bfloat16(), lambda edited: edited[0].weight.mul_(1.03)
    ).outputs
    assert outputs.first_divergence.name == "0"


def test_diff_names_removed_and_inserted_layer():
    full = nn.Sequential(OrderedDict(first=nn.Linear(4, 4), middle=nn.Linear(4, 4), last=nn.Linear(4, 4)))
    short = nn.Sequential(OrderedDict(first=full.first, last=full.last))
    assert str(cs.diff(full, short, example_inputs=BATCH).outputs.first_divergence) == "middle  (runs only in a)"
    assert str(cs.diff(short, full, example_inputs=BATCH).outputs.first_divergence) == "middle  (runs only in b)"


def test_diff_names_dropped_transformer_layer():
    model = build_tiny_model("gpt2")
    outputs = compare_after(model, lambda edited: edited.transformer.h.pop(1), TOKENS | {"use_cache": False}).outputs
    assert outputs.first_divergence.name == "transformer.h.1.attn.c_attn"


def test_diff_sees_replaced_in_place_activation_despite_equal_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    replaced = nn.Sequential(model[0], nn.Identity(), model[2])
    for difference in (cs.diff(model, replaced, example_inputs=BATCH), cs.diff(replaced, model, example_inputs=BATCH)):
        assert difference and not difference.changed
        assert difference.outputs.first_divergence.name == "1"


def test_renamed_layers_do_not_diverge():
    model = build_net()
    renamed = nn.Sequential(OrderedDict(features=model.body, classifier=copy.deepcopy(model.head)))
    assert not cs.diff(model, renamed, example_inputs=BATCH).outputs.changed
    renamed.classifier.bias.data.add_(1)
    assert str(cs.diff(model, renamed, example_inputs=BATCH).outputs.first_divergence).startswith("head -> classifier")


def test_equivalent_block_does_not_diverge():
    def permute_units_and_edit_head(model):
        order = torch.randperm(96)
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight.copy_(mlp.up_proj.weight[order])
        mlp.gate_proj.weight.copy_(mlp.gate_proj.weight[order])
        mlp.down_proj.weight.copy_(mlp.down_proj.weight[:, order])
        model.lm_head.weight[5] = 0

    outputs = compare_after(build_tiny_model("llama"), permute_units_and_edit_head, TOKENS).outputs
    assert outputs.first_divergence.name == "lm_head"


def test_diff_reports_changed_head_shape():
    difference = compare_after(build_net(3), lambda edited: setattr(edited, "head", nn.Linear(8, 7)))
    assert difference.outputs.details == {"output": "(5, 3) -> (5, 7)"}
    assert str(difference.outputs.first_divergence) == "head  ((5, 3) -> (5, 7))"


class RepeatedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.scale = 1.0
        self.mask_value = 0.0

    def forward(self, x):
        hidden = self.layer(self.layer(x) * self.scale)
        return hidden.masked_fill(x < 0, self.mask_value) + 0 * torch.rand(1), torch.rand(2)


def test_diff_counts_calls_of_reused_module():
    divergence = compare_after(RepeatedLayer(), lambda edited: setattr(edited, "scale", 2.0)).outputs.first_divergence
    assert (divergence.name, divergence.call_index) == ("layer", 1)


def test_diff_attributes_change_outside_submodules_to_model():
    outputs = compare_after(RepeatedLayer(), lambda edited: setattr(edited, "mask_value", 1.0)).outputs
    assert outputs.first_divergence.name == ""
    assert outputs.distances["output.1"].max_abs == 0  # both models sample the same values


@pytest.mark.parametrize("mask_value", [-1e4, -1e9, torch.finfo().min, -torch.inf, torch.nan])
def test_masked_outputs_do_not_hide_change(mask_value):
    model = RepeatedLayer()
    model.mask_value = mask_value
    assert not compare_after(model, lambda edited: None)
    assert compare_after(model, lambda edited: edited.layer.bias.add_(0.01)).outputs.changed


def test_diff_locates_first_nan():
    difference = compare_after(build_net(), lambda edited: edited.body[1].running_var[2].fill_(-1))
    assert difference.outputs.details == {"output": "0 -> 15 NaN of 15 elements"}
    assert str(difference.outputs.first_divergence) == "body.1  (NaN or infinite values differ)"


def test_diff_runs_snapshot_in_copy_of_model():
    model = build_net()
    snapshots = cs.SnapshotManager(model)
    original = copy.deepcopy(model)
    train_model(model)
    expected = cs.diff(original, model, example_inputs=BATCH).outputs
    assert expected.changed
    assert cs.diff(snapshots["init"], model, example_inputs=BATCH).outputs == expected


def test_diff_runs_unpruned_checkpoint_without_mask():
    model = build_net()
    torch.save(model.state_dict(), "dense.pth")
    prune.l1_unstructured(model.head, "weight", 0.5)
    assert cs.diff("dense.pth", model, example_inputs=BATCH).outputs.first_divergence.name == "head"


@pytest.mark.parametrize(
    ("build_model", "cause"),
    [
        (lambda: build_net(5), r"head.weight is \(3, 8\)"),
        (lambda: build_net()[:1], "lacks head"),
        (lambda: build_net().bfloat16(), "would round its"),
    ],
)
def test_diff_rejects_checkpoint_that_model_cannot_represent(build_model, cause):
    with raises_surgery_error(f"{cause}.*pass both models"):
        cs.diff(build_net().state_dict(), build_model(), example_inputs=BATCH)


def test_diff_rejects_two_checkpoints():
    with raises_surgery_error("both are checkpoints"):
        cs.diff(build_net().state_dict(), build_net().state_dict(), example_inputs=BATCH)


def test_failing_forward_pass_names_submodule():
    with raises_surgery_error(r"head of b \(Sequential\) cannot process its input.*shapes cannot be multiplied"):
        compare_after(build_net(), lambda edited: setattr(edited, "head", nn.Linear(7, 3)))


def test_diff_sees_through_wrappers():
    model = build_net()
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    compiled.body[3].bias.data.add_(1)
    assert cs.diff(nn.DataParallel(model), compiled, example_inputs=BATCH).outputs.first_divergence.name == "body.3"


@given(st.integers(1, 600), st.sampled_from([64, 768, 4096]), st.booleans())
def test_sketch_estimates_distance_of_changed_channel_or_row(row_count, width, changes_channel):
    old = torch.randn(row_count, width)
    new = old.clone()
    (new[:, 3] if changes_channel else new[-1]).zero_()
    expected = float((new - old).norm() / old.norm())
    assert sketch_tensor(old).estimate_distance(sketch_tensor(new)) == pytest.approx(expected, rel=0.2)
