"""Non-persistent buffers of a model that was built on the meta device."""

import copy

import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import build_tiny_model, raises_surgery_error
from torch import nn

import ckptsurgeon as cs

FREQUENCIES = torch.tensor([1.0, 0.5, 0.25, 0.125])


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 0.5 ** torch.arange(4), persistent=False)


class RotaryWithBufferMethod(Rotary):
    def init_non_persistent_buffers(self):
        self.frequencies = 0.5 ** torch.arange(4, device=self.frequencies.device)


class RotaryWithResetMethod(Rotary):
    def reset_parameters(self):
        self.frequencies.copy_(FREQUENCIES)


def build_model(rotary_class=Rotary):
    block = nn.ModuleDict({"attention": nn.Linear(4, 4), "rotary": rotary_class()})
    return nn.ModuleDict({"block": block, "head": nn.Linear(4, 2)})


def fill_memory(model, value):
    """Fill the tensors of `model` with `value`. Writes through `data` do not increment the version counters."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(value)
    return model


def build_empty_model(rotary_class=Rotary, memory_value=None):
    """Build a model on the meta device. With `memory_value`, allocate it and fill its memory with that value."""
    with torch.device("meta"):
        model = build_model(rotary_class)
    if memory_value is None:
        return model
    return fill_memory(model.to_empty(device=torch.get_default_device()), memory_value)


MEMORY_VALUES = [None, 0.0, torch.nan, 1e-42, 1e20]


@pytest.mark.parametrize("memory_value", MEMORY_VALUES)
@pytest.mark.parametrize("rotary_class", [RotaryWithBufferMethod, RotaryWithResetMethod])
def test_load_computes_buffer_with_module_method(device, rotary_class, memory_value):
    model = build_empty_model(rotary_class, memory_value)
    source = build_model().state_dict()
    report = cs.load(model, source)
    assert "block.rotary.frequencies" in report.written and not report.skipped
    assert torch.equal(model.block.rotary.frequencies.cpu(), FREQUENCIES)
    model.block.rotary.frequencies = model.block.rotary.frequencies / 2  # as for a longer context
    cs.load(model, source)
    assert torch.equal(model.block.rotary.frequencies.cpu(), FREQUENCIES / 2)


def test_load_computes_buffer_when_uninitialized_memory_resembles_weights():
    model = build_empty_model(RotaryWithBufferMethod, memory_value=0.1)
    cs.load(model, build_model())
    assert torch.equal(model.block.rotary.frequencies, FREQUENCIES)


@pytest.mark.parametrize("memory_value", MEMORY_VALUES)
def test_uncomputable_buffer_raises_unless_excluded(memory_value):
    model = build_empty_model(memory_value=memory_value)
    source = build_model()
    message = capture_error_message(cs.load, model, source)
    assert "none of its methods computes block.rotary.frequencies" in message
    model.block.rotary.frequencies = FREQUENCIES.clone()
    for _ in range(2):
        cs.load(model, source, **parse_options(message))
    torch.testing.assert_close(model.state_dict(), source.state_dict())
    assert torch.equal(model.block.rotary.frequencies, FREQUENCIES)


def test_init_empty_weights_requires_no_buffer_method():
    accelerate = pytest.importorskip("accelerate")
    assert "accelerate.init_empty_weights()" in capture_error_message(cs.load, build_empty_model(), build_model())
    with accelerate.init_empty_weights():
        model = build_model()
    assert not cs.load(model, build_model()).skipped
    assert torch.equal(model.block.rotary.frequencies, FREQUENCIES)


@pytest.mark.parametrize("memory_value", [None, 0.0])
def test_uncomputable_buffer_raises_only_for_selected_module(memory_value):
    model = build_empty_model(memory_value=memory_value)
    cs.load(model, build_model(), only="head")
    with pytest.raises(cs.SurgeryError, match=r"block\.rotary\.frequencies"):
        cs.load(model, build_model(), only="block")


def test_to_empty_is_detected_after_head_replacement():
    model = build_empty_model(memory_value=0.0)
    model.head = nn.Linear(4, 1000)
    with raises_surgery_error("block.rotary.frequencies", model):
        cs.load(model, build_model(), exclude="head")


def test_load_preserves_buffer_filled_after_to_empty():
    model = build_empty_model(memory_value=0.0)
    model.block.rotary.frequencies.copy_(FREQUENCIES / 2)
    cs.load(model, build_model())
    assert torch.equal(model.block.rotary.frequencies, FREQUENCIES / 2)


def assign_weights(model):
    model.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True)
    return model


@pytest.mark.parametrize("prepare", [copy.deepcopy, lambda model: copy.deepcopy(model).double(), assign_weights])
@pytest.mark.parametrize("rotary_class", [Rotary, RotaryWithResetMethod])
def test_copied_or_assigned_weights_are_not_detected_as_to_empty(prepare, rotary_class):
    model = build_model(rotary_class)
    model.block.rotary.frequencies = FREQUENCIES / 2
    model = prepare(model)
    assert not cs.load(model, build_model()).skipped
    assert torch.equal(model.block.rotary.frequencies.float(), FREQUENCIES / 2)


def test_negative_index_ignores_module_with_only_non_persistent_buffers():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Rotary())
    assert cs.load(model, copy.deepcopy(model), exclude="-1").written == ["0.weight", "0.bias"]


@pytest.mark.parametrize("memory_value", [0.0, 0.1])
@pytest.mark.parametrize("from_pretrained", [False, True])
def test_load_recomputes_transformers_buffers_after_to_empty(from_pretrained, memory_value):
    source = build_tiny_model("llama")
    source.save_pretrained("llama")
    model = type(source).from_pretrained("llama") if from_pretrained else build_tiny_model("llama")
    cs.load(fill_memory(model.to("meta").to_empty(device="cpu"), memory_value), "llama")
    torch.testing.assert_close(dict(model.named_buffers()), dict(source.named_buffers()))


def test_load_preserves_buffer_assigned_after_from_pretrained():
    source = build_tiny_model("llama")
    source.save_pretrained("llama")
    model = type(source).from_pretrained("llama")
    expected = model.model.rotary_emb.inv_freq / 2
    model.model.rotary_emb.inv_freq = expected.clone()
    cs.load(model, "llama")
    assert torch.equal(model.model.rotary_emb.inv_freq, expected)
