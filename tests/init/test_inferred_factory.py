"""The factory that is inferred for timm's and torchvision's models."""

import copy
from functools import partial

import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import assert_same_tensors, raises_surgery_error
from torch import nn
from torch.nn.utils import prune

import ckptsurgeon as cs
from ckptsurgeon.init.constructors.inferred_factory import infer_factory

timm = pytest.importorskip("timm")
models = pytest.importorskip("torchvision.models")


def get_shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def test_timm_factory_has_recorded_arguments():
    model = timm.create_model("test_resnet", num_classes=7, zero_init_last=False)
    factory = infer_factory(model)
    assert factory.description == "timm.create_model('test_resnet', num_classes=7, zero_init_last=False)"
    assert get_shapes(factory.build()) == get_shapes(model)


def test_timm_factory_matches_replaced_head():
    model = timm.create_model("test_vit")
    model.reset_classifier(5)
    assert get_shapes(infer_factory(model).build()) == get_shapes(model)
    model.head = nn.Linear(model.head.in_features, 3)
    assert get_shapes(infer_factory(model).build()) == get_shapes(model)


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "regnet_y_400mf", "squeezenet1_1"])
def test_torchvision_builder_is_found_by_shapes(name):
    with torch.device("cpu"):
        model = models.get_model(name, num_classes=7)
    generator_state = torch.get_rng_state()
    assert infer_factory(model).description == f"torchvision.models.{name}(num_classes=7)"
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_torchvision_builder_is_found_after_pruning_and_stem_replacement():
    model = models.shufflenet_v2_x0_5()
    model.conv1[0] = nn.Conv2d(1, 24, 3)
    model.fc = nn.Identity()
    prune.identity(model.conv5[0], "weight")
    assert infer_factory(model).description == "torchvision.models.shufflenet_v2_x0_5()"


def test_infer_factory_returns_none_for_unrecognized_model():
    assert infer_factory(nn.Linear(2, 2)) is None
    assert infer_factory(timm.models.test_resnet()) is None  # an entry point records no arguments
    assert infer_factory(models.mobilenet_v2(width_mult=0.25)) is None


def build_small_resnet(**arguments):
    return timm.create_model("test_resnet", **arguments)


@pytest.mark.parametrize("zero_init_last", [True, False])
def test_reinit_uses_recorded_shape_independent_argument(zero_init_last):
    model = build_small_resnet(zero_init_last=zero_init_last)
    cs.reinit(model, init=7)
    assert "timm.create_model('test_resnet'" in str(cs.reinit(model))
    assert model.layer1[0].bn2.weight.eq(0 if zero_init_last else 1).all()


def test_reinit_rejects_values_contradicting_torchvision_default():
    build = partial(models.resnet18, zero_init_residual=True)
    model = build()
    message = capture_error_message(cs.reinit, model, "layer1")
    assert "zero_init_residual=False" in message
    cs.reinit(model, "layer1", exclude=parse_options(message)["exclude"])
    cs.reinit(model, "layer1", factory=build)
    assert not model.layer1[0].bn2.weight.any()


@pytest.mark.parametrize(
    ("name", "arguments"), [("googlenet", {"init_weights": False}), ("convnext_tiny", {"layer_scale": 0.1})]
)
def test_other_unrecorded_arguments_are_detected(name, arguments):
    assert infer_factory(models.get_model(name, **arguments)).unrecorded_argument.is_contradicted


def test_seeded_values_match_exact_init_methods():
    model = timm.create_model("test_vit")
    expected = copy.deepcopy(model)
    cs.reinit(model, seed=0)
    cs.reinit(expected, init="reset_parameters", seed=0)
    assert_same_tensors(model.state_dict(), expected.state_dict())


def test_seeded_values_do_not_depend_on_selection():
    full_model = build_small_resnet()
    partial_model = build_small_resnet()
    cs.reinit(full_model, seed=0)
    cs.reinit(partial_model, ["layer2", "fc"], seed=0)
    assert_same_tensors(full_model.layer2.state_dict(), partial_model.layer2.state_dict())
    assert_same_tensors(full_model.fc.state_dict(), partial_model.fc.state_dict())


@pytest.mark.parametrize("build", [partial(timm.create_model, "test_vit"), models.mobilenet_v3_small])
def test_custom_head_receives_own_constructor_values(build):
    model = build()
    head = nn.Sequential(nn.Linear(64, 500), nn.ReLU(), nn.Linear(500, 3))
    setattr(model, "head" if hasattr(model, "head") else "classifier", head)
    cs.reinit(model, init=7)
    cs.reinit(model)
    assert head[0].bias.abs().max().item() == pytest.approx(1 / 8, rel=0.05)
    assert all(parameter.abs().max() < 7 for parameter in model.parameters())


class TwoBackbones(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = build_small_resnet(num_classes=0)
        self.second = build_small_resnet(num_classes=0)
        self.head = nn.Linear(4, 4)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.BatchNorm2d):
            nn.init.constant_(module.bias, 2)


def test_reinit_infers_factory_of_nested_backbones():
    model = TwoBackbones()
    cs.reinit(model, init=7)
    cs.reinit(model, seed=0)
    assert not torch.equal(model.first.conv1[0].weight, model.second.conv1[0].weight)
    assert not model.first.layer1[0].bn2.weight.any()
    assert model.first.layer1[0].bn2.bias.eq(2).all()
    assert model.head.weight.abs().max() <= 0.5


def test_reinit_infers_factory_with_adapters_and_converted_norms():
    peft = pytest.importorskip("peft")
    base = nn.SyncBatchNorm.convert_sync_batchnorm(build_small_resnet())
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=r"layer1.0.conv\d", modules_to_save=["fc"]))
    cs.reinit(model, init=7)
    cs.reinit(model)
    block = base.layer1[0]
    assert not block.bn2.weight.any() and not block.conv1.lora_B.default.weight.any()
    assert all(parameter.abs().max() < 7 for parameter in model.parameters())


def test_reinit_rejects_standalone_timm_submodule():
    with raises_surgery_error("initialised with a timm model.*pass that model"):
        cs.reinit(build_small_resnet().layer1)


def test_reinit_rejects_resized_body_layer():
    model = build_small_resnet()
    model.layer1[0].conv1 = nn.Conv2d(5, 5, 3, bias=False)
    with raises_surgery_error(r"layer1.0.conv1.weight has shape \(5, 5, 3, 3\), but is built as", model):
        cs.reinit(model)


def test_base_layer_attribute_is_not_treated_as_peft_wrapper():
    assert cs.reinit(timm.create_model("dla46_c"), "base_layer.0").written == ["base_layer.0.weight"]
