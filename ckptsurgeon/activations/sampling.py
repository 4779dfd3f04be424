"""The random weights and the second input on which the search runs.

Real weights hide mistakes: initial biases are all zero, and small initial weights make every attention map uniform.
"""

import math

import torch

from ckptsurgeon.activations.runner import ModelRunner, WeightValues, to_host_float32
from ckptsurgeon.libraries.torch_interception import map_tensors
from ckptsurgeon.model.forward_passes import MASK_THRESHOLD, ExampleInputs, split_example_inputs

_OFFSET_RANGE = 2**18
_VECTOR_STD = 0.3


def sample_weights(model: ModelRunner) -> WeightValues:
    """Return distinct random weights for `model`, scaled so that each has an effect. Constants keep their values."""
    generator = torch.Generator().manual_seed(0)
    # Each tensor is a window of one sample, which is several times as fast as sampling each.
    largest_size = max((tensor.numel() for tensor in model.tensors.values()), default=0)
    sample = torch.randn(largest_size + _OFFSET_RANGE, generator=generator)
    offsets = torch.randperm(_OFFSET_RANGE, generator=generator)
    weights = {}
    for index, (name, tensor) in enumerate(model.tensors.items()):
        if model.is_constant(name):
            weights[name] = to_host_float32(tensor).clone(memory_format=torch.contiguous_format)
        else:
            noise = sample.narrow(0, int(offsets[index % _OFFSET_RANGE]), tensor.numel())
            weights[name] = _scale_noise(noise.view(tensor.shape), tensor)
    return weights


def _scale_noise(noise: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    sizes = noise.squeeze().shape
    if len(sizes) > 1:
        return noise / math.sqrt(math.prod(sizes[1:]))
    values = to_host_float32(tensor)
    is_scale_or_variance = bool((values >= 0).all() and values.any())
    return (noise * _VECTOR_STD).exp() if is_scale_or_variance else noise * _VECTOR_STD


def vary_inputs(inputs: ExampleInputs) -> ExampleInputs:
    """Return other valid inputs: floats get noise, and integers are rotated. Masks are unchanged."""
    generator = torch.Generator().manual_seed(0)
    varied: dict[int, torch.Tensor] = {}  # by id, since self-attention tests whether its arguments are identical

    def vary_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in varied:
            varied[id(tensor)] = _vary_values(to_host_float32(tensor), generator, is_first=not varied)
        return varied[id(tensor)]

    args, kwargs = split_example_inputs(inputs)
    return map_tensors(vary_tensor, kwargs or args)


def _vary_values(values: torch.Tensor, generator: torch.Generator, *, is_first: bool) -> torch.Tensor:
    if not values.ndim:
        return values
    if not values.is_floating_point():
        return values.roll(1, -1) if is_first else values
    is_masked = (values < MASK_THRESHOLD) | values.isinf()
    is_mask = bool(((values == 0) | (values == 1) | is_masked).all())
    if is_mask and (is_masked.any() or not is_first):  # a first input of zeros is a blank image
        return values
    scale = float(values.masked_fill(is_masked, 0).nan_to_num().std(correction=0)) or 1.0
    # The noise is positive, so that a logarithm or a root of the input stays defined.
    return values + scale * torch.rand(values.shape, generator=generator)
