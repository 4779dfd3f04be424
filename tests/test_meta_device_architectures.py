"""`load` into timm and torchvision models from the meta device, against the outputs of the source model."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode

import ckptsurgeon as cs

vision_architectures = pytest.importorskip("vision_architectures")

# Rotary embeddings and attention bias indices
ALWAYS_TESTED = ["timm/eva02_tiny_patch14_224", "timm/efficientvit_m1"]
RANDOM_FILLS = {"uniform_", "normal_", "kaiming_uniform_", "trunc_normal_"}
NOISE_SIZE = 65_521  # a prime, so that the rows of a weight differ

pytestmark = pytest.mark.all_architectures


class ZerosForRandomFills(TorchFunctionMode):
    """Replaces random fills by zeros: sampling dominates a constructor's time, and the values are overwritten."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", None) not in RANDOM_FILLS:
            return function(*args, **(kwargs or {}))
        tensor = args[0] if args else kwargs["tensor"]
        tensor.detach().zero_()
        return tensor


def build_model(architecture):
    """Build `architecture`. torchvision's ViTs accept only one image size, so they are built for a small one."""
    arguments = {}
    if architecture.startswith("torchvision/vit_"):
        arguments["image_size"] = 2 * int(architecture.rpartition("_")[2])
    return vision_architectures.build_model(architecture, **arguments)


def build_source_model(architecture):
    """Build `architecture` with nonzero parameters, so that each layer and each buffer affects the outputs."""
    with ZerosForRandomFills():
        model = build_model(architecture).eval()
    noise = torch.randn(NOISE_SIZE)
    for parameter in model.parameters():
        is_matrix = parameter.ndim > 1
        values = noise * (0.3 * parameter[0].numel() ** -0.5) if is_matrix else 0.3 + 0.01 * noise
        for chunk in parameter.detach().view(-1).split(NOISE_SIZE):
            chunk.copy_(values[: len(chunk)])
    return model


def build_meta_model(architecture):
    try:
        with torch.device("meta"):
            return build_model(architecture).eval()
    except RuntimeError:  # the constructor reads a tensor's values
        with ZerosForRandomFills():
            return build_model(architecture).to("meta").eval()


def run_on_smallest_input(model):
    config = getattr(model, "pretrained_cfg", {})
    default_size = config["input_size"][-1] if config else getattr(model, "image_size", 224)
    for size in (64, 96):
        images = torch.randn(1, 3, size, size)
        with contextlib.suppress(AssertionError, RuntimeError, ValueError):
            if not config.get("fixed_input_size"):
                return images, model(images)
    images = torch.randn(1, 3, default_size, default_size)
    return images, model(images)


@contextlib.contextmanager
def poison_new_memory():
    """In this mode, torch fills each uninitialised tensor with NaN or with the largest integer."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def get_non_persistent_buffers(model):
    state = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in state}


def get_test_id(architecture):
    return f"{architecture}-sample" if architecture in ALWAYS_TESTED else vision_architectures.get_test_id(architecture)


@pytest.mark.parametrize("architecture", vision_architectures.ARCHITECTURES, ids=get_test_id)
@torch.no_grad()
def test_load_into_meta_model_reproduces_source_outputs(architecture):
    source = build_source_model(architecture)
    expected_buffers = get_non_persistent_buffers(source)
    images, expected = run_on_smallest_input(source)
    assert expected.isfinite().all()
    for use_to_empty in (False, True) if expected_buffers else (False,):
        model = build_meta_model(architecture)
        with poison_new_memory():
            cs.load(model.to_empty(device="cpu") if use_to_empty else model, source.state_dict())
        torch.testing.assert_close(get_non_persistent_buffers(model), expected_buffers, rtol=0, atol=0)
        torch.testing.assert_close(model(images), expected, rtol=0, atol=0)
