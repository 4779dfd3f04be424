"""`extract-lora` at full rank on each architecture of transformers, loaded in peft."""

import copy
import random
from contextlib import suppress

import pytest
import torch
from torch.utils import _pytree as pytree

import ckptsurgeon as cs
from ckptsurgeon.libraries import transformers_api

architectures = pytest.importorskip("architectures")
peft = pytest.importorskip("peft")

MODEL_TYPES = architectures.list_model_types()
SAMPLE = {"deberta-v2", "wavlm", "qwen3_moe", *random.Random(0).sample(MODEL_TYPES, 3)}

pytestmark = [
    pytest.mark.all_architectures,
    pytest.mark.filterwarnings("ignore::UserWarning", "error:Found missing adapter keys"),
]


def compute_outputs(model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = pytree.tree_leaves(model.eval()(**inputs))
    return [output for output in outputs if isinstance(output, torch.Tensor) and output.is_floating_point()]


def find_example_inputs(model):
    """Return keyword arguments on which `model` runs, or None."""
    for inputs in transformers_api.build_example_inputs(model)[-1:]:
        inputs.pop("use_cache", None)
        main_input = inputs[model.main_input_name]
        main_input.copy_(torch.randint(4, 50, main_input.shape) / (50 if main_input.is_floating_point() else 1))
        with suppress(Exception):
            compute_outputs(model, inputs)
            return inputs
    return None


@pytest.mark.parametrize("kind", MODEL_TYPES, ids=lambda kind: f"{kind}-sample" if kind in SAMPLE else kind)
def test_extracted_adapter_reproduces_fine_tune(kind, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some configs fetch their backbone's
    build = architectures.find_model_factory(kind)
    if build is None:
        pytest.skip("it does not build from a shrunken config")
    base = build()
    base.save_pretrained("base")
    base = type(base).from_pretrained("base")
    tuned = copy.deepcopy(base)
    for parameter in tuned.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.02 * torch.randn_like(parameter)
    tuned.save_pretrained("tuned")
    tuned = type(tuned).from_pretrained("tuned")

    cs.open("tuned").extract_lora(base="base", rank=100_000).save("adapter/")
    model = peft.PeftModel.from_pretrained(base, "adapter")
    inputs = find_example_inputs(tuned)
    if inputs is not None:
        torch.testing.assert_close(compute_outputs(model, inputs), compute_outputs(tuned, inputs), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(model.merge_and_unload().state_dict(), tuned.state_dict(), atol=1e-4, rtol=1e-4)
