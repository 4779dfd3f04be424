"""Runs a model on substitute weights. Everything runs on the CPU in float32, whatever the model's device and dtype."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ckptsurgeon.devices.device_transfer import to_device
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.libraries.torch_interception import Interceptor, OperatorCall, intercept_operators
from ckptsurgeon.model.forward_passes import ExampleInputs, flatten_outputs, isolate_forward_pass, run_forward
from ckptsurgeon.model.structure.ties import find_ties
from ckptsurgeon.model.structure.view import ModelView, get_tensor_owner, validate_tensors_materialized

type WeightValues = dict[str, torch.Tensor]
"""Values for a model's parameters and persistent buffers. A tie has one value, under its first name."""

# Work is counted in elements computed. An operator's overhead in Python takes about as long as this many.
_WORK_PER_OPERATOR = 20_000
_RUNNING_VARIANCE = "running_var"


class ModelRunner:
    """A model that can be run with other weights, without any change to it.

    Attributes:
        label: The model's name in error messages.
        tensors: The model's own parameters and persistent buffers, with each tie under its first name.
        work: An estimate of the cost of all passes so far, which does not depend on the machine.
    """

    def __init__(self, model: nn.Module, label: str) -> None:
        self.label = label
        self.view = ModelView(model)
        validate_tensors_materialized(self.view.tensors)
        if self.view.may_be_quantized and any(map(_is_quantized, self.view.tensors.values())):
            raise _build_unsupported_error(label, "quantized")
        if not self.view.has_only_ordinary_tensors or self.view.dispatched:
            raise _build_unsupported_error(label, "quantized, sharded or offloaded")
        self.ties = find_ties(self.view.tensors)
        self.tensors = {
            name: tensor for name, tensor in self.view.tensors.items() if self.ties.get_first_name(name) == name
        }
        self.work = 0

    def is_constant(self, name: str) -> bool:
        """Whether `name` is a buffer that another implementation may compute instead, such as a mask.

        The buffers of a batch norm are learned, and a frozen one has its weight and its bias among them.
        """
        tensor = self.tensors[name]
        if not tensor.is_floating_point():
            return True
        module, _ = get_tensor_owner(name, self.view.modules)
        return not isinstance(tensor, nn.Parameter) and _RUNNING_VARIANCE not in torch_private.get_own_buffers(module)

    def read_weights(self) -> WeightValues:
        """Return the model's own values. They may share memory with the model, so they must not be modified."""
        return {name: to_host_float32(tensor) for name, tensor in self.tensors.items()}

    def allocate_weights(self) -> WeightValues:
        return {
            name: torch.zeros(tensor.shape, dtype=_get_compute_dtype(tensor)) for name, tensor in self.tensors.items()
        }

    def run_pass(
        self, weights: Mapping[str, torch.Tensor], inputs: ExampleInputs, interceptor: Interceptor = OperatorCall.run
    ) -> dict[str, torch.Tensor]:
        """Run the model on `weights` and `inputs`, and return its floating-point outputs by path."""

        def count_work(call: OperatorCall) -> Any:
            result = interceptor(call)
            is_computed = isinstance(result, torch.Tensor) and call.reads_values
            self.work += _WORK_PER_OPERATOR + (result.numel() if is_computed else 0)
            return result

        module = self.view.modules[""]
        self.work += _WORK_PER_OPERATOR * len(self.view.modules)
        with isolate_forward_pass(module), self._substitute_tensors(weights), intercept_operators(count_work):
            outputs = flatten_outputs(run_forward(module, inputs, self.label))
        outputs = {path: tensor for path, tensor in outputs.items() if tensor.is_floating_point() and tensor.numel()}
        if not outputs:
            raise SurgeryError(
                f"The output of {self.label} contains no floating-point tensor, so the models cannot be compared.",
                "Pass a submodule, or a wrapper that returns logits or hidden states.",
            )
        return outputs

    @contextmanager
    def _substitute_tensors(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Replace the model's tensors with `weights`, and its other tensors, such as caches, with host copies."""
        with ExitStack() as undo:
            for prefix, module in self.view.modules.items():
                registries = (torch_private.get_own_parameters(module), torch_private.get_own_buffers(module))
                for registry in (*registries, vars(module)):
                    originals = {key: value for key, value in registry.items() if isinstance(value, torch.Tensor)}
                    if not originals:
                        continue
                    undo.callback(registry.update, originals)
                    for key, tensor in originals.items():
                        name = self.ties.get_first_name(prefix + key)
                        registry[key] = weights[name] if name in weights else to_host_float32(tensor).clone()
            yield


def to_host_float32(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` on the CPU, and in float32 if it is a floating-point tensor. A meta tensor is unchanged."""
    return tensor if tensor.is_meta else to_device(tensor.detach(), "cpu").to(_get_compute_dtype(tensor))


def _get_compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _is_quantized(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.element_size() == 1


def _build_unsupported_error(label: str, kind: str) -> SurgeryError:
    return SurgeryError(
        f"example_inputs requires models with plain tensors, but {label} is {kind}.",
        "Match two plain models, which may have fewer layers, and apply the recipe to the checkpoint.",
    )
