"""Tests for values that only a constructor produces, and for the attributes that init code reads."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from advice_parsing import capture_error_message, parse_options, parse_shell_options
from helpers import assert_same_tensors, build_tied_model, build_tiny_model, raises_surgery_error
from torch import nn

import ckptsurgeon as cs


def init_layer(layer, gain):
    nn.init.orthogonal_(layer.weight, gain)
    return layer


def init_convolutions(module):
    if isinstance(module, nn.Conv1d):
        module.weight.data.normal_(0, 0.02)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(2, 2))
        self.head = nn.Linear(2, 2)


class Direct(Base):
    def __init__(self):
        super().__init__()
        torch.nn.init.orthogonal_(self.head.weight, 0.01)
        self.body[1].bias.data[:] = 1
        self.head.requires_grad_(True)


class ByHelper(Base):
    def __init__(self):
        super().__init__()
        self.head = init_layer(nn.Linear(2, 2), 0.01)


class ByVariable(Base):
    def __init__(self):
        super().__init__()
        last = nn.Linear(2, 2)
        last.bias.data.zero_()
        self.head = last


class ByLoop(Base):
    def __init__(self):
        super().__init__()
        for module in self.modules():
            if isinstance(module, nn.Conv1d):
                nn.init.kaiming_normal_(module.weight)


class ByApply(Base):
    def __init__(self):
        super().__init__()
        self.apply(init_convolutions)


class ByMethod(Base):
    def __init__(self):
        super().__init__()
        self.initialize_layers()

    def initialize_layers(self):
        self.head.weight.data *= 0.01


class AfterInitMethod(Base):
    def __init__(self):
        super().__init__()
        nn.init.ones_(self.body[1].weight)
        self.apply(self._init_weights)
        nn.init.zeros_(self.head.weight)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight)


class ByPartial(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(2, 2).triu_(1), persistent=False)
        self.head.weight.data = self.head.weight.data.float()
        self.note = """
a line in the first column"""
        self.body.apply(partial(init_convolutions))


class ByList(Base):
    def __init__(self):
        super().__init__()
        self.depth = 1
        layers = []
        for _ in range(self.depth):
            layer = nn.Linear(2, 2)
            nn.init.zeros_(layer.bias)
            layers.append(layer)
        self.head = layers[0]


class AddedAfterInitMethod(AfterInitMethod):
    def __init__(self):
        Base.__init__(self)
        self.apply(self._init_weights)
        self.head = nn.Linear(2, 2)


class MethodForOnePart(AfterInitMethod):
    def __init__(self):
        Base.__init__(self)
        self.body.apply(self._init_weights)


class MethodWithArgument(Base):
    def __init__(self, value=3):
        super().__init__()
        self.init_weights(value)

    def init_weights(self, value=0):
        nn.init.constant_(self.head.bias, value)


class ConditionalMethod(MethodWithArgument):
    def __init__(self, initialize=False):
        Base.__init__(self)
        if initialize:
            self.init_weights()


class UncalledMethod(MethodWithArgument):
    def __init__(self):
        Base.__init__(self)


class ByChildMethod(Base):
    def __init__(self):
        super().__init__()
        self.head = ByMethodOnRequest(2, 2)
        self.head.shrink()


class ByMethodOnRequest(nn.Linear):
    def shrink(self):
        self.weight.data *= 0.01


class ByArgument(Base):
    def __init__(self, function=nn.init.zeros_):
        super().__init__()
        function(self.head.weight)


class ByEnumeration(Base):
    def __init__(self):
        super().__init__()
        for parameter in self.head.parameters():
            parameter.detach().zero_()


class ChildScalingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = ByMethod()
        self.init_weights()

    def init_weights(self):
        self.inner.head.weight.data.mul_(2)


class WeightReplacingLinear(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.weight = nn.Parameter(torch.eye(2))


WEIGHTS = ["body.0.weight", "body.1.weight", "head.weight"]
BIASES = ["body.0.bias", "body.1.bias", "head.bias"]


@pytest.mark.parametrize(
    ("model_class", "rejected_names"),
    [
        (Direct, [*BIASES, "head.weight"]),
        (ByHelper, WEIGHTS),
        (ByVariable, BIASES),
        (ByLoop, WEIGHTS),
        (ByApply, WEIGHTS),
        (ByPartial, WEIGHTS),
        (ByList, BIASES),
        (ByMethod, ["head.weight"]),
        (AfterInitMethod, ["body.0.weight", "head.weight"]),
        (AddedAfterInitMethod, ["head.weight"]),
        (MethodForOnePart, WEIGHTS),
        (MethodWithArgument, ["head.bias"]),
        (ConditionalMethod, ["head.bias"]),
        (UncalledMethod, ["head.bias"]),
        (ByChildMethod, ["head.weight", "head.bias"]),
        (ByArgument, ["head.weight"]),
        (ByEnumeration, ["head.weight", "head.bias"]),
        (ChildScalingModule, ["inner.head.weight"]),
        (WeightReplacingLinear, ["weight"]),
    ],
)
def test_reinit_rejects_constructor_init_code_with_valid_advice(model_class, rejected_names):
    model = model_class()
    with raises_surgery_error(rf"Cannot reproduce.*factory=lambda: {model_class.__name__}\(", model) as caught:
        cs.reinit(model)
    advised = parse_options(str(caught.value))
    all_names = set(model.state_dict())
    assert all_names - set(cs.reinit(model, exclude=advised["exclude"]).written) == set(rejected_names)
    assert set(cs.reinit(model, init=advised["init"]).written) == all_names
    cs.reinit(model, factory=model_class, seed=3)
    torch.manual_seed(3)
    assert_same_tensors(model.state_dict(), model_class().state_dict())


class Plain(nn.Module):
    """A module whose constructor accesses parameters without modifying their values."""

    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(4, 2)
        self.layers = nn.ModuleList(nn.Linear(2, 2, bias=config.bias) for _ in range(2))
        self.head = nn.Linear(self.embed.weight.shape[1], 4, bias=config.bias)
        self.head.weight = self.embed.weight
        self.embed.weight.requires_grad = False
        if self.head.bias is not None:
            self.head.bias._no_weight_decay = True
        for parameter in self.layers.parameters():
            parameter.requires_grad_(False)


class InitMethodCaller(Base):
    def __init__(self):
        super().__init__()
        nn.init.ones_(self.head.weight)
        self.reset_parameters()

    def reset_parameters(self):
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight)


def build_without_source():
    namespace = {"nn": nn}
    exec("class Net(nn.Module):\n def __init__(self): super().__init__(); self.fc = nn.Linear(2, 2)", namespace)
    return namespace["Net"]()


@pytest.mark.parametrize("build", [Base, lambda: Plain(SimpleNamespace(bias=True)), build_without_source])
def test_reinit_accepts_plain_constructor(build):
    model = build()
    expected = build()
    cs.reinit(model, seed=0)
    cs.reinit(expected, init="reset_parameters", seed=0)
    assert_same_tensors(model.state_dict(), expected.state_dict())


def test_reinit_accepts_method_overwriting_earlier_init_code():
    assert len(cs.reinit(InitMethodCaller()).written) == 6


@pytest.mark.parametrize("path", ["bert.encoder.layer.1", "bert.encoder.layer.1.output.dense"])
def test_reinit_rejects_standalone_transformers_submodule(path):
    model = build_tiny_model("bert")
    with raises_surgery_error("initialised with a transformers model.*pass that model", model):
        cs.reinit(model.get_submodule(path))
    cs.reinit(model, model.get_submodule(path))
    assert model.bert.encoder.layer[1].output.dense.weight.std().item() == pytest.approx(0.02, rel=0.05)


def test_reinit_detects_init_code_of_first_tied_owner():
    model = nn.Sequential(ByMethod(), nn.Linear(2, 2))
    model[1].weight = model[0].head.weight
    with raises_surgery_error("ByMethod.__init__ has init code", model):
        cs.reinit(model)


def test_reinit_rejects_weight_norm_before_init_method():
    class Normed(AfterInitMethod):
        def __init__(self):
            Base.__init__(self)
            nn.utils.parametrizations.weight_norm(self.head)
            self.apply(self._init_weights)

    with raises_surgery_error("weight norm is applied before Normed._init_weights"):
        cs.reinit(Normed())


class WithScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.logit_scale = nn.Parameter(torch.tensor(2.66))


with_scale = WithScale()


def test_reinit_advises_factory_for_uncovered_parameter(run):
    model = WithScale()
    cs.reinit(model, init=7)
    message = capture_error_message(cs.reinit, model)
    assert "covers logit_scale" in message and "factory=lambda: WithScale(" in message
    cs.reinit(model, exclude=parse_options(message)["exclude"])
    assert model.logit_scale == 7 and model.fc.weight.abs().max() < 1
    assert "exclude" not in capture_error_message(cs.reinit, model, "logit_scale")
    cs.open(model).save("a.pth")
    cs.reinit(model, factory=WithScale)
    assert model.logit_scale.item() == pytest.approx(2.66)
    command = "reinit a.pth --model test_constructors:with_scale -o b.pth"
    factory, exclude = parse_shell_options(run(command, code=1).output, MODULE="test_constructors", FACTORY="WithScale")
    run(f"{command} {exclude}")
    run(f"reinit a.pth {factory} -o c.pth")
    assert cs.open("b.pth")["logit_scale"] == 7 and cs.open("c.pth")["logit_scale"].item() == pytest.approx(2.66)


def test_init_function_reads_custom_parameter_attributes():
    def init_like_mamba(module):
        if isinstance(module, nn.Linear) and not getattr(module.bias, "_no_reinit", False):
            nn.init.zeros_(module.bias)

    model = Base()
    model.head.bias._no_reinit = True
    assert cs.reinit(model, init=init_like_mamba).written == ["body.1.bias"] and model.head.bias.all()


@pytest.mark.parametrize("std", [np.sqrt(0.04), torch.tensor(0.2), np.float32(0.2)])
def test_init_partial_accepts_numpy_and_tensor_scalars(std):
    actual = Base()
    cs.reinit(actual, init=partial(nn.init.normal_, std=std), seed=0)
    expected = Base()
    cs.reinit(expected, init="normal(std=0.2)", seed=0)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    with raises_surgery_error("passes 0.5 as the tensor argument"):
        cs.reinit(actual, init=partial(nn.init.normal_, 0.5))


def test_random_scheme_zeroes_padding_row(device):
    model = build_tied_model()
    model.embed.padding_idx = 2
    in_file = cs.open(model).reinit(init="normal", model=model, seed=0)["head.weight"]
    cs.reinit(model, init="normal", seed=0)
    assert model.head.weight.any(1).tolist() == [True, True, False, True, True, True]
    assert torch.equal(in_file, model.head.weight.cpu())
    cs.reinit(model, init=1)
    assert model.head.weight.all()


@pytest.mark.parametrize("to_empty", [True, False])
@pytest.mark.parametrize("call", ["load", "reinit"])
def test_meta_model_receives_rotary_frequencies(device, to_empty, call):
    trained = build_tiny_model("llama")
    trained.save_pretrained("directory")
    with torch.device("meta"):
        model = build_tiny_model("llama")
    if to_empty:
        model.to_empty(device=device).model.rotary_emb.inv_freq.fill_(torch.nan)
    report = cs.load(model, "directory") if call == "load" else cs.reinit(model)
    assert "model.rotary_emb.inv_freq" in report.written and not report.skipped
    torch.testing.assert_close(dict(model.named_buffers()), dict(trained.named_buffers()))
    model.model.rotary_emb.inv_freq /= 2  # as for a longer context
    cs.load(model, "directory")
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, trained.model.rotary_emb.inv_freq / 2)


def test_load_preserves_buffers_of_replaced_module():
    model = build_tiny_model("llama")
    model.model.rotary_emb = rotary = type(model.model.rotary_emb)(model.config)
    expected = rotary.inv_freq.div_(4).clone()
    cs.load(model, build_tiny_model("llama"))
    assert torch.equal(rotary.inv_freq, expected)


def test_load_advises_retying_after_to_empty():
    trained = build_tiny_model("gpt2")
    trained.save_pretrained("directory")
    with torch.device("meta"):
        model = build_tiny_model("gpt2")
    message = capture_error_message(cs.load, model.to_empty(device="cpu"), "directory")
    assert "Call model.tie_weights() first" in message and "skip" not in message
    model.tie_weights()
    cs.load(model, "directory")
    assert torch.equal(*(module.eval()(torch.arange(3)[None]).logits for module in (model, trained)))
