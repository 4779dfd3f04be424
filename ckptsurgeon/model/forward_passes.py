"""Runs a user's module on example inputs, without changing the module, the inputs or the random generators."""

import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from ckptsurgeon.devices.torch_bridge import is_dense_tensor
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.model.random_generators import capture_rng_state, restore_rng_state
from ckptsurgeon.model.structure.view import validate_tensors_materialized
from ckptsurgeon.text import truncate_middle

type ExampleInputs = tuple[Any, ...] | Mapping[str, Any] | torch.Tensor
"""A module's positional arguments, its keyword arguments, or its only argument."""

OUTPUT_ROOT = "output"
"""The first segment of each path that `flatten_outputs` returns."""

MASK_THRESHOLD = -9e3
"""Lower values are taken for additive masks. It is above the weakest common mask value, -1e4, in any dtype."""

_COMPUTE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_CAUSE_LENGTH = 300  # characters


@contextmanager
def isolate_forward_pass(*modules: nn.Module) -> Iterator[None]:
    """Run the block with `modules` in eval mode and without gradients, then undo the side effects of forward passes.

    Each submodule's mode, buffers, hooks and other attributes are restored, as are the global random generators. So two
    consecutive blocks sample the same values. Parameter values are not copied, and so not restored.
    """
    submodules = list(dict.fromkeys(submodule for module in modules for submodule in module.modules()))
    for module in modules:
        validate_tensors_materialized(dict(chain(module.named_parameters(), module.named_buffers())))
    parameters = [parameter for module in modules for parameter in module.parameters()]
    buffers = [buffer for submodule in submodules for buffer in _list_state_tensors(submodule)]
    with ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # a compiled module would ignore new hooks, or be compiled again
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.callback(restore_rng_state, capture_rng_state({tensor.device for tensor in (*parameters, *buffers)}))
        for submodule in submodules:
            # Not `eval()`: an override of it may change weights, as LoRA layers that merge themselves do.
            if submodule.training:
                undo.callback(setattr, submodule, "training", True)
                submodule.training = False
        for buffer in buffers:
            if is_dense_tensor(buffer) and not buffer.is_meta:
                undo.callback(_restore_buffer, buffer, buffer.clone())
        undo.enter_context(_preserve_attributes(submodules, parameters))
        yield


def _list_state_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Return the buffers of `module` itself, and its tensors in plain attributes, such as a key-value cache."""
    attributes = [value for value in vars(module).values() if type(value) is torch.Tensor]
    return [*module.buffers(recurse=False), *attributes]


def _restore_buffer(buffer: torch.Tensor, saved: torch.Tensor) -> None:
    if (buffer.shape, buffer.dtype, buffer.device) != (saved.shape, saved.dtype, saved.device):
        buffer.data = saved  # a quantization observer resizes its statistics
    elif not torch.equal(buffer, saved):
        with torch.inference_mode(buffer.is_inference()):
            buffer.data.copy_(saved)  # `data` bypasses the version counter, which a pending backward pass checks


@contextmanager
def _preserve_attributes(modules: list[nn.Module], parameters: list[nn.Parameter]) -> Iterator[None]:
    """Restore the attributes of `modules` on exit, with the items of those that are containers, such as caches."""
    namespaces = [vars(module) for module in modules]
    attributes = [value for namespace in namespaces for value in namespace.values()]
    containers = [value for value in (*namespaces, *attributes) if isinstance(value, (dict, list, set))]
    saved_containers = [(container, _list_items(container)) for container in containers]
    generator_states = [(value, value.get_state()) for value in attributes if isinstance(value, torch.Generator)]
    versions = [torch_private.get_version_counter(parameter) for parameter in parameters]
    try:
        yield
    finally:
        for generator, state in generator_states:
            generator.set_state(state)
        # A module that rescales its own parameters, as RWKV does, records that in an attribute, which must then stay.
        if versions == [torch_private.get_version_counter(parameter) for parameter in parameters]:
            for container, items in saved_containers:
                _restore_items(container, items)


def _list_items(container: dict[Any, Any] | list[Any] | set[Any]) -> list[Any]:
    """Return the items of `container`. For a dict, keys alternate with values."""
    return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _restore_items(container: dict[Any, Any] | list[Any] | set[Any], items: list[Any]) -> None:
    if list(map(id, _list_items(container))) == list(map(id, items)):
        return  # an unchanged container may be immutable, as a diffusers config is
    container.clear()
    if isinstance(container, dict):
        container.update(zip(items[::2], items[1::2], strict=True))
    elif isinstance(container, list):
        container.extend(items)
    else:
        container.update(items)


def run_forward(module: nn.Module, example_inputs: ExampleInputs, label: str | None = None) -> Any:
    """Call `module` on a copy of `example_inputs`, converted to its device and floating-point dtype.

    Args:
        module: The module to call, inside `isolate_forward_pass`.
        example_inputs: Its arguments.
        label: The module's name in an error message. The default is its class name.

    Raises:
        SurgeryError: The forward pass failed. A `SurgeryError` from a hook or a mode propagates unchanged.
    """
    args, kwargs = split_example_inputs(example_inputs)
    while isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        module = module.module  # the wrapper would split the batch over threads, or wait for the other ranks
    try:
        args, kwargs = _copy_inputs((args, kwargs), module)
        return module(*args, **kwargs)
    except SurgeryError:
        raise
    except Exception as error:
        cause = truncate_middle(" ".join(str(error).split()), _MAX_CAUSE_LENGTH)
        raise SurgeryError(
            f"The forward pass of {label or type(module).__name__} on example_inputs failed with "
            f"{type(error).__name__}: {cause}",
            "example_inputs must be a tuple of its positional arguments, or a dict of its keyword arguments.",
        ) from error


def split_example_inputs(example_inputs: ExampleInputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional arguments and the keyword arguments that `example_inputs` stands for."""
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple):
        return tuple(example_inputs), {}
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    raise SurgeryError(
        "example_inputs must be a tuple of positional arguments, a dict of keyword arguments or a tensor, "
        f"got {type(example_inputs).__name__}.",
        "If it is the model's only argument, pass example_inputs=(value,).",
    )


def _copy_inputs[Inputs](inputs: Inputs, module: nn.Module) -> Inputs:
    """Deep-copy `inputs` for `module`. A tensor that occurs twice is copied once, as self-attention tests identity.

    If one tensor already has the module's device or dtype, the others differ on purpose, and are not converted.
    """
    tensors = [tensor for _, tensor in _iterate_tensors(inputs, "")]
    device = next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)
    if device is not None and (device.type == "meta" or any(tensor.device == device for tensor in tensors)):
        device = None  # the hooks of an offloaded module move its inputs
    dtype = _find_compute_dtype(module)
    floats = [tensor for tensor in tensors if tensor.dtype in _COMPUTE_DTYPES]
    # Vectors beside a batch are time steps or similar, which need their precision.
    floats = [tensor for tensor in floats if tensor.ndim > 1] or floats
    cast_ids = set() if any(tensor.dtype == dtype for tensor in floats) else set(map(id, floats))
    copies = {
        id(tensor): tensor.detach().to(device=device, dtype=dtype if id(tensor) in cast_ids else None, copy=True)
        for tensor in tensors
    }
    return copy.deepcopy(inputs, copies)


def _find_compute_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype of the first weight matrix or kernel. Norm layers often stay in float32."""
    parameters = [parameter for parameter in module.parameters() if parameter.dtype in _COMPUTE_DTYPES]
    weights = [parameter for parameter in parameters if parameter.ndim > 1] or parameters
    return weights[0].dtype if weights else None


def flatten_outputs(output: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in `output` by path: "output" for a tensor, else such as "output.0" or "output.logits".

    Tuples, lists, mappings, dataclasses and distributions are searched. Other objects, such as a cache, are not.
    """
    return dict(_iterate_tensors(output, OUTPUT_ROOT))


def _iterate_tensors(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    for key, child in _list_children(value):
        yield from _iterate_tensors(child, f"{path}.{key}")


def _list_children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (tuple, list)):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, torch.distributions.Distribution):
        return list(vars(value).items())
    return []
