"""`select`, and the selectors that are tensors or slices."""

import copy
from typing import get_args

import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import build_net, build_tied_model, copy_state_dict, find_changed_names, raises_surgery_error, train_model
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.api.argument_types import AverageMethodName, FloatDTypeName, MergeMethodName
from ckptsurgeon.edits.merging.methods import METHODS
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME, parse_float_dtype


def test_selected_parameters_can_be_frozen_and_unfrozen(device):
    model = build_net()
    for parameter in cs.select(model, "body").values():
        parameter.requires_grad_(False)
    initial_state = copy_state_dict(model)
    assert find_changed_names(train_model(model.eval()), initial_state) == ["head.weight", "head.bias"]
    for parameter in cs.select(model, "body").values():
        parameter.requires_grad_(True)
    assert "body.1.weight" in find_changed_names(train_model(model.train()), initial_state)


@pytest.mark.parametrize("build_model", [build_net, build_tied_model])
@pytest.mark.parametrize("selector", ["*.bias", "head", nn.Linear])
def test_selection_and_complement_partition_parameters(build_model, selector):
    model = build_model()
    model.extra = nn.LayerNorm(2)
    selected = cs.select(model, selector)
    complement = cs.select(model, exclude=selected)
    optimizer = torch.optim.AdamW([{"params": selected.values()}, {"params": complement.values()}])
    grouped_ids = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    assert sorted(grouped_ids) == sorted(map(id, model.parameters()))


def test_select_omits_buffers_by_default():
    model = build_net()
    assert list(cs.select(model, "body.1")) == ["body.1.weight", "body.1.bias"]
    assert cs.select(model, "*.running_var")["body.1.running_var"] is model.body[1].running_var
    normalization = nn.BatchNorm1d(2, affine=False)
    suggested_options = parse_options(capture_error_message(cs.select, normalization))
    assert list(cs.select(normalization, **suggested_options)) == list(normalization.state_dict())


def test_select_omits_wrapper_segments_and_accepts_dict():
    model = build_net()
    selected = cs.select({"train": nn.DataParallel(model), "other": build_net()}, "train.head.bias")
    assert list(selected) == ["train.head.bias"]
    assert selected["train.head.bias"] is model.head.bias


def test_select_returns_registered_parameters_of_offloaded_model():
    model = pytest.importorskip("accelerate").cpu_offload(build_net(), torch.device("cpu"))
    assert cs.select(model, model.head.bias)["head.bias"] is model.head.bias


def test_every_api_function_accepts_parameter_as_selector(device):
    model = build_net()
    snapshots = cs.SnapshotManager(model, exclude=model.head.bias)
    assert cs.reinit(model, model.head.weight).written == ["head.weight"]
    assert cs.diff(snapshots["init"], model, only=list(model.body[0].parameters())).changed == []
    assert cs.load(model, build_net(), only=[model.head.bias, model.body[1].running_var]).written == [
        "body.1.running_var",
        "head.bias",
    ]
    cs.reinit(model, "head", init={model.head.weight: 2, model.head.bias: 3})
    assert snapshots.restore(only=model.head.weight).written == ["head.weight"]
    assert model.head.bias.tolist() == [3, 3, 3]


def test_tied_parameter_selects_all_tied_names():
    model = build_tied_model()
    assert cs.reinit(model, exclude=model.head.weight).written == ["mix.weight", "mix.bias"]


def test_container_slice_selects_children():
    model = build_net()
    model.blocks = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
    model.scales = nn.ParameterList(torch.ones(1) for _ in range(3))
    assert cs.reinit(model, model.body[2:]).written == ["body.3.weight", "body.3.bias"]
    assert list(cs.select(model, [model.blocks[::2], model.scales[-1:]])) == [
        "blocks.0.weight",
        "blocks.2.weight",
        "scales.2",
    ]
    for empty_slice in (model.body[2:3], model.body[9:]):
        with raises_surgery_error("matches no tensor"):
            cs.select(model, empty_slice)


def test_objects_of_another_model_are_rejected():
    model = build_net()
    with raises_surgery_error("Linear is not a part of the model"):
        cs.select(model, copy.deepcopy(model).body[:2])
    with raises_surgery_error(r"Tensor of shape \(3,\) is not a tensor of the model.*\.data"):
        cs.select(model, model.head.bias.data)
    with raises_surgery_error("no modules, so the given Parameter cannot"):
        cs.open(model.state_dict()).keep(model.head.bias)
    with raises_surgery_error("A dict is not a selector"):
        cs.reinit(model, {"head": "normal"})
    with raises_surgery_error(r"iterated only once.*list\("):
        cs.select(model, model.head.parameters())
    assert len(cs.select(model, list(model.head.parameters()))) == 2


def test_literal_types_list_accepted_values():
    assert set(get_args(MergeMethodName)) | set(get_args(AverageMethodName)) == set(METHODS)
    float_dtypes = {dtype for dtype in DTYPES_BY_NAME.values() if dtype.kind == "float"}
    assert set(map(parse_float_dtype, get_args(FloatDTypeName))) == float_dtypes
